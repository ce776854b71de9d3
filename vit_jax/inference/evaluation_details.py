"""Per-image and per-class results of an evaluation, and the intervals of its accuracies."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vit_jax.data.codecs.images import get_image_name
from vit_jax.data.dataset import Split
from vit_jax.errors import UserError
from vit_jax.evaluation.accuracy import AccuracyEvaluator, MultiLabelEvaluator
from vit_jax.evaluation.evaluator import Evaluator, PerExampleEvaluator, concatenate_batches
from vit_jax.evaluation.intervals import (
    Interval,
    compute_balanced_interval,
    compute_wilson_interval,
)
from vit_jax.reports.csv_files import write_csv


class EvaluationDetails(NamedTuple):
    """The final state of an evaluator over `split`."""

    split: Split
    output_names: Sequence[str]
    evaluator: Evaluator
    state: Any

    def compute_intervals(self, metrics: dict[str, float]) -> dict[str, Interval]:
        """Returns an interval for each accuracy in `metrics`."""
        if not (class_counts := self._count_by_class()):
            return {}
        count, names = int(metrics["count"]), [x for x in ("top1", "top5") if x in metrics]
        intervals = {x: compute_wilson_interval(metrics[x] * count, count) for x in names}
        return intervals | {"balanced": compute_balanced_interval(*class_counts)}

    def write_tables(self, directory: Path) -> None:
        """Creates `directory` with images.csv and, for a classifier, classes.csv."""
        columns = self._get_image_columns()
        paths = (get_image_name(self.split[index]["image"]) for index in range(len(self.split)))
        columns = {"index": range(len(self.split)), "path": paths, **columns}
        directory.mkdir()
        write_csv(directory / "images.csv", columns, zip(*columns.values(), strict=True))
        if class_counts := self._count_by_class():
            rows = (
                [name, count, correct, correct / count, *compute_wilson_interval(correct, count)]
                for name, correct, count in zip(self.output_names, *class_counts, strict=True)
                if count
            )
            headings = "class", "count", "correct", "accuracy", "low", "high"
            write_csv(directory / "classes.csv", headings, rows)

    def _count_by_class(self) -> tuple[list[int], list[int]] | None:
        """Returns the numbers of correctly recognized and of all images of each class."""
        if isinstance(self.evaluator, AccuracyEvaluator):
            outputs, size = concatenate_batches(self.state), len(self.output_names)
            correct_labels = outputs["label"][outputs["top1"]]
            correct, total = (
                np.bincount(x, minlength=size) for x in (correct_labels, outputs["label"])
            )
        elif isinstance(self.evaluator, MultiLabelEvaluator):
            outputs = concatenate_batches(self.state)
            total = outputs["labels"].sum(0)
            correct = (outputs["labels"] & (outputs["logits"] > 0)).sum(0)
        else:
            return None
        return correct.tolist(), total.tolist()

    def _get_image_columns(self) -> dict[str, Iterable[Any]]:
        if not isinstance(self.evaluator, PerExampleEvaluator):
            raise UserError("The evaluator of this task keeps no per-image results to write.")
        outputs, names = concatenate_batches(self.state), np.array(self.output_names, object)
        if isinstance(self.evaluator, AccuracyEvaluator):
            return {
                "label": names[outputs["label"]],
                "prediction": names[outputs["guess"]],
                "probability": outputs["probability"],
                "correct": outputs["top1"].astype(int),
                "in_top5": outputs["top5"].astype(int),
                "loss": outputs["loss"],
            }
        if isinstance(self.evaluator, MultiLabelEvaluator):
            return {
                "labels": ("; ".join(names[mask]) for mask in outputs["labels"]),
                "predictions": ("; ".join(names[mask]) for mask in outputs["logits"] > 0),
            }
        columns: dict[str, Iterable[Any]] = {}
        for key, array in outputs.items():
            if array.ndim == 1:
                columns[key] = array
            elif array.shape[1:] == names.shape:
                columns |= {f"{key}/{name}": x for name, x in zip(names, array.T, strict=True)}
        return columns
