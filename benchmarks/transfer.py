"""Times a linear probe and LoRA on DINOv2-small against transformers and peft, launch to result."""

import argparse
import statistics
import tempfile

from benchmarks import launches
from benchmarks.transformers_transfer import LORA_RANK, WEIGHTS

LORA_FIELDS = {"pretrained": WEIGHTS, "lora_rank": LORA_RANK}
# The config's name and its overrides.
RUNS = {"probe": ("linear_probe", {}), "lora": ("finetune", LORA_FIELDS)}


def compare_launches(method: str, dataset: str, seed_count: int, sizes: list[int]) -> None:
    config, fields = RUNS[method]
    runs: dict[str, list[dict[str, float]]] = {}
    for size in sizes:
        for seed in range(seed_count):
            flags = f"--size={size}", f"--seed={seed}"
            runs.setdefault(f"transformers, {size} px", []).append(
                launches.time_reference_script("transformers_transfer", method, dataset, *flags)
            )
            overrides = fields | {"dataset": dataset, "seed": seed, "pp.crop": size}
            runs.setdefault(f"vit-jax, {size} px", []).append(
                launches.time_training(config, overrides)
            )
    for label, results in runs.items():
        seconds = statistics.mean(result["seconds"] for result in results)
        print(f"{method:6}{label:22}{seconds:6.1f} s  {launches.format_top1(results)}", flush=True)


def compare_peak_memory(dataset: str) -> None:
    for rank in (0, LORA_RANK):
        fields = LORA_FIELDS | {"lora_rank": rank, "dataset": dataset, "total_steps": 3}
        with tempfile.TemporaryDirectory() as workdir:
            command = launches.create_train_command("finetune", fields | {"pp.test": None}, workdir)
            peak_bytes = launches.measure_peak_rss("-m", *command)
        print(f"lora_rank={rank}: peak RSS {peak_bytes / 2**30:.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=(*RUNS, "memory"))
    parser.add_argument("data_directory", help="contains train/CLASS/ and test/CLASS/")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--sizes", type=int, nargs="+", default=[224])
    options = parser.parse_args()
    if options.comparison == "memory":
        compare_peak_memory(options.data_directory)
    else:
        compare_launches(options.comparison, options.data_directory, options.seeds, options.sizes)


if __name__ == "__main__":
    main()
