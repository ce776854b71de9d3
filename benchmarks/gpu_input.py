"""Measures GPU throughput of `vit-jax train` on JPEG files, relative to the isolated step.

The images are symlinked repeatedly into a temporary dataset, and the decoded-image cache is off.
"""

import argparse
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import launches
from benchmarks.cases import Case
from benchmarks.isolation import CandidateProcess

_FILE_COUNT, _BATCH_SIZE, _STEP_COUNT, _WARMUP_STEPS = 4000, 256, 200, 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path, help="a directory of JPEG files")
    parser.add_argument("--models", nargs="+", default=["ViT-S/16", "ViT-B/16"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        files, packed = (
            link_dataset(options.image_directory, Path(temporary_directory, "files")),
            Path(temporary_directory, "packed"),
        )
        launches.run_module(["vit_jax", "pack", files, packed, "--size=320"])
        for model in options.models:
            with CandidateProcess("vit_jax_candidates") as worker:
                step = worker.get_candidate(
                    "create_training_candidate", Case(model, 224, _BATCH_SIZE)
                )
                step.measure_seconds_per_call(3)
                step_speed = _BATCH_SIZE / step.measure_seconds_per_call(30)
            for dataset in files, packed:
                speed, wait_fraction = measure_training(model, dataset)
                cells = f"{speed:,.0f} | {step_speed:,.0f} | {speed / step_speed:.0%}"
                print(f"| {model} | {dataset.name} | {cells} | {wait_fraction:.0%} |", flush=True)


def link_dataset(image_directory: Path, dataset: Path) -> Path:
    """Creates 1,000 classes, so that the model is the one whose isolated step is timed."""
    files = itertools.cycle(sorted(image_directory.resolve().rglob("*.jpg")))
    for index, file in zip(range(_FILE_COUNT), files, strict=False):
        class_directory = dataset / str(index % 1000)
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index}.jpg").symlink_to(file)
    return dataset


def measure_training(model: str, dataset: Path) -> tuple[float, float]:
    """Returns images per second, and the fraction of the time spent waiting for input."""
    fields = {
        "dataset": dataset,
        "pp.train": "train[:100%]",
        "pp.test": "none",
        "pp.val": "none",
        "cache_mb": 0,
    }
    fields |= {"model.pool": "token", "model.positions": "learned", "model.gelu": "exact"}
    fields |= {"optimizer": "adamw", "base_lr": 1e-4, "scales": 1, "batch": _BATCH_SIZE}
    fields |= {"total_steps": _STEP_COUNT, "progress_every": 1, "report": False}
    with tempfile.TemporaryDirectory() as workdir:
        launches.run_module(launches.create_train_command(f"pretrain:{model}", fields, workdir))
        lines = Path(workdir, "metrics.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines[_WARMUP_STEPS:-1]]
    speeds = [record["train/images_per_second"] for record in records]
    wait_fractions = [record["train/input_wait"] for record in records]
    return statistics.harmonic_mean(speeds), statistics.fmean(
        wait_fractions, [1 / x for x in speeds]
    )


if __name__ == "__main__":
    main()
