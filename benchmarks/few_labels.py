"""Measures gains from self-supervision and distillation on 1% of Fashion-MNIST labels."""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vit_jax import process

process.tune_memory()  # Must precede any thread's start, as in `vit-jax`.

import vit_jax
from benchmarks.launches import format_top1
from benchmarks.pretrain import VIT_JAX_FIELDS

SEEDS = range(3)
LEARNING_RATES = (1e-3, 3e-3)  # Selected per initialization by validation top-1 with seed 0.
FEW_LABEL_FIELDS = {
    "pp.train": "train[:600]",
    "pp.val": "train[59000:]",
    "batch": 32,
    "total_steps": 300,
}
FINETUNE_FIELDS = FEW_LABEL_FIELDS | {"layer_decay": 1, "head_lr_factor": 1}
PRETRAINING_FIELDS = {"total_steps": 1200, "warmup_steps": 120, "pp.val": None, "pp.test": None}
PRETRAINING_FIELDS |= {"optimizer": "muon", "base_lr": 3e-3}
GRAYSCALE_FIELDS = {"pp.mean": 0.5, "pp.std": 0.5, "pp.resize": "squash", "pp.crop_fraction": 1}
MAE_FIELDS = {"mae.decoder_depth": 2, "mae.decoder_width": 64, "mae.decoder_heads": 4}
MAE_FIELDS |= {"mae.crop_area": ()}
DINO_FIELDS = {"dino.output_count": 1024, "dino.hidden_width": 256, "dino.bottleneck_width": 64}
DINO_FIELDS |= {"dino.local_crop_count": 2, "dino.local_crop_size": 14, "batch": 64}
DINO_FIELDS |= {"pp.random_crop": "inception", "average_decay": 0.99, "base_lr": 1e-3}
SCRATCH = "scratch"
# The config's name and its overrides.
PRETRAINING_RUNS = {
    **{
        target: ("masked_patches", PRETRAINING_FIELDS | {"masking.target": target})
        for target in ("colour", "colours-4x4", "pixels")
    },
    "mae": ("mae", PRETRAINING_FIELDS | GRAYSCALE_FIELDS | MAE_FIELDS),
    "dino": ("dino", PRETRAINING_FIELDS | GRAYSCALE_FIELDS | DINO_FIELDS),
}
STUDENT_FIELDS = FEW_LABEL_FIELDS | {"pp.val": None, "pp.mixup": 0.8, "model.pool": "token"}


class TrainingRunner:
    def __init__(self, dataset: str, temporary_directory: Path):
        self.dataset, self.temporary_directory = dataset, temporary_directory

    def __call__(self, config_name: str, fields: dict[str, Any]) -> dict[str, Any]:
        """Trains, and returns the final metrics and the `workdir`."""
        workdir = tempfile.mkdtemp(dir=self.temporary_directory)
        config = vit_jax.read_config(
            config_name, VIT_JAX_FIELDS | {"dataset": self.dataset} | fields
        )
        return vit_jax.train(config, workdir) | {"workdir": workdir}


def compare_pretraining(train: TrainingRunner, names: Iterable[str]) -> None:
    for name in names:
        pretrained = train(*PRETRAINING_RUNS[name])["workdir"] if name != SCRATCH else None
        fields = FINETUNE_FIELDS | {"pretrained": pretrained}
        results_by_lr = {
            learning_rate: train("finetune", fields | {"base_lr": learning_rate})
            for learning_rate in LEARNING_RATES
        }
        learning_rate = max(
            LEARNING_RATES, key=lambda learning_rate: results_by_lr[learning_rate]["val/top1"]
        )
        other_seed_results = [
            train("finetune", fields | {"base_lr": learning_rate, "seed": x}) for x in SEEDS[1:]
        ]
        scores = format_top1([results_by_lr[learning_rate], *other_seed_results])
        print(f"{name:14}lr {learning_rate:<8g}{scores}", flush=True)


def compare_distillation(train: TrainingRunner) -> None:
    teacher = train("pretrain", {"total_steps": 600})
    print(f"{'teacher':14}{format_top1([teacher])}", flush=True)
    hard_fields = {"model.distillation": "head", "distill.teacher": teacher["workdir"]}
    soft_fields = hard_fields | {"distill.kind": "soft", "distill.temperature": 3}
    for name, fields in {"alone": {}, "hard": hard_fields, "soft": soft_fields}.items():
        runs = [train("pretrain", STUDENT_FIELDS | fields | {"seed": seed}) for seed in SEEDS]
        print(f"{name:14}{format_top1(runs)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=("pretraining", "distillation"))
    parser.add_argument("data_directory", help="contains Fashion-MNIST's four IDX files")
    names = [SCRATCH, *PRETRAINING_RUNS]
    parser.add_argument("--only", nargs="+", choices=names, help="the pre-training rows to run")
    options = parser.parse_args()
    if options.only and options.comparison != "pretraining":
        parser.error("--only applies to the pretraining comparison")
    with tempfile.TemporaryDirectory() as temporary_directory:
        train = TrainingRunner(options.data_directory, Path(temporary_directory))
        if options.comparison == "pretraining":
            compare_pretraining(train, options.only or names)
        else:
            compare_distillation(train)


if __name__ == "__main__":
    main()
