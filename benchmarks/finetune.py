"""Times `finetune` against timm, from launch to the final accuracy, with the AugReg Ti/16."""

import argparse
import statistics
from pathlib import Path

from benchmarks import launches

TIMM_STEPS = {"flowers-1000": 40, "cifar10-12k": 156}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help=f"the directory that contains {' and '.join(TIMM_STEPS)}"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--lower-size",
        type=int,
        default=128,
        help="a second resolution for timm, run with one seed",
    )
    options = parser.parse_args()
    for name, steps in TIMM_STEPS.items():
        dataset, runs = options.data / name, {}
        for seed in range(options.seeds):
            vit_jax_result = launches.time_training("finetune", {"dataset": dataset, "seed": seed})
            runs.setdefault("vit-jax", []).append(vit_jax_result)
            for size in (224, options.lower_size) if seed == 0 else (224,):
                flags = f"--steps={steps}", f"--size={size}", f"--seed={seed}"
                timm_result = launches.time_reference_script("timm_finetune", dataset, *flags)
                runs.setdefault(f"timm, {size} px", []).append(timm_result)
        print(name)
        seconds = {label: statistics.mean(run["seconds"] for run in runs[label]) for label in runs}
        for label in runs:
            timing = f"{seconds[label]:6.1f} s  {seconds['timm, 224 px'] / seconds[label]:.2f}x"
            print(f"  {label:14}{timing}  {launches.format_top1(runs[label])}", flush=True)


if __name__ == "__main__":
    main()
