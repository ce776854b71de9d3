"""Times one epoch of fine-tuning ViT-B/16 on CIFAR-10 with a GPU, from launch to test accuracy.

timm runs eagerly, because compiling would take longer than the whole epoch.
"""

import argparse
import tempfile

import vit_jax
from benchmarks import launches

_BATCH_SIZE, _STEP_COUNT = 128, 390


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the directory with CIFAR-10's train and test splits")
    parser.add_argument("--pretrained", default="google/vit-base-patch16-224-in21k")
    options = parser.parse_args()
    fields = {"dataset": options.dataset, "pretrained": options.pretrained, "base_lr": 3e-4}
    fields |= {"batch": _BATCH_SIZE, "total_steps": _STEP_COUNT}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in ("vit-jax", "vit-jax, warm cache"):
            print_run(
                name, launches.time_training("finetune", fields, f"{temporary_directory}/cache")
            )
        vit_jax.convert(
            options.pretrained, f"{temporary_directory}/timm", to="timm", num_classes=10
        )
        flags = f"--steps={_STEP_COUNT}", f"--batch={_BATCH_SIZE}", "--size=224", "--seed=0"
        weights = f"--weights=local-dir:{temporary_directory}/timm"
        print_run(
            "timm",
            launches.time_reference_script("timm_finetune", options.dataset, weights, *flags),
        )


def print_run(name: str, record: dict[str, float]) -> None:
    print(f"| {name} | {record['seconds']:.0f} s | {record['eval/top1']:.2%} |", flush=True)


if __name__ == "__main__":
    main()
