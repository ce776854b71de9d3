"""Times `pretrain` against five minutes of timm with AdamW, from scratch on Fashion-MNIST.

Both train the same small ViT on 55,000 images with random flips. The other 5,000 images select each
library's learning rate.
"""

import argparse
from collections.abc import Callable, Sequence

from benchmarks import launches

TIMM_SECONDS = 300
VIT_JAX_FIELDS = {
    "model.name": "ViT-Ti/7",
    "model.depth": 4,
    "model.width": 96,
    "model.mlp_width": 384,
    "model.channels": 1,
    "model.positions": "learned",
    "model.gelu": "exact",
    "pp.crop": 28,
    "pp.random_crop": "none",
    "pp.train": "train[:55000]",
    "pp.val": "train[55000:]",
    "batch": 128,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", help="contains Fashion-MNIST's four IDX files")
    parser.add_argument("--steps", type=int, default=2000, help="the number of vit-jax steps")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2, 2e-2])
    parser.add_argument("--timm-rates", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3, 8e-3])
    options = parser.parse_args()

    def run_timm(learning_rate: float, *flags: str) -> dict[str, float]:
        return launches.time_reference_script(
            "timm_pretrain", options.data_directory, f"--learning-rate={learning_rate}", *flags
        )

    def run_vit_jax(learning_rate: float) -> dict[str, float]:
        fields = {
            "dataset": options.data_directory,
            "total_steps": options.steps,
            "base_lr": learning_rate,
        }
        return launches.time_training("pretrain", VIT_JAX_FIELDS | fields)

    # timm runs for TIMM_SECONDS in its faster mode. The trial also warms its caches.
    trials = {mode: run_timm(1e-3, "--steps=200", *mode) for mode in ((), ("--compile",))}
    mode = min(trials, key=lambda mode: trials[mode]["seconds_per_step"])
    step_count = round(TIMM_SECONDS / trials[mode]["seconds_per_step"])
    name = f"timm, {'compiled' if mode else 'eager'}, {step_count:,} steps"
    timm_result = _select_learning_rate(
        name,
        lambda learning_rate: run_timm(learning_rate, f"--steps={step_count}", *mode),
        options.timm_rates,
    )
    vit_jax_result = _select_learning_rate(
        f"vit-jax, {options.steps:,} steps", run_vit_jax, options.rates
    )
    speedup = timm_result["seconds"] / vit_jax_result["seconds"]
    print(
        f"Test: {vit_jax_result['eval/top1']:.2%} against {timm_result['eval/top1']:.2%}, "
        f"{speedup:.2f}x faster"
    )


def _select_learning_rate(
    name: str, run: Callable[[float], dict], learning_rates: Sequence[float]
) -> dict[str, float]:
    results = []
    for learning_rate in learning_rates:
        results.append(result := run(learning_rate))
        scores = f"{result['val/top1']:.2%} on validation, {result['seconds']:.0f} s"
        print(f"{name}, lr {learning_rate:g}: {scores}", flush=True)
    return max(results, key=lambda result: result["val/top1"])


if __name__ == "__main__":
    main()
