"""Opens a dataset with a task's features, or with the splits and classes of a model's run."""

import os
from pathlib import Path
from typing import Any

from vit_jax.checkpoints.provenance import load_assignment
from vit_jax.console import log_info
from vit_jax.data.assignment import apply_splits, match_splits
from vit_jax.data.dataset import Dataset, Split
from vit_jax.data.labels import create_label_mapper, match_classes
from vit_jax.data.signatures import scan_split
from vit_jax.data.sources.directories import open_unlabeled_directory
from vit_jax.data.sources.registry import open_dataset
from vit_jax.errors import UserError, format_truncated_list
from vit_jax.filesystem import resolve_directory
from vit_jax.models.description import Model
from vit_jax.tasks.task import Task
from vit_jax.workdir import find_manifest


def open_task_dataset(task: type[Task], options: Any, name: str, **source_options: Any) -> Dataset:
    """Opens `name` with the task's features. `source_options` are those of `open_dataset`."""
    if features := task.get_features(options):
        return open_dataset(
            name, features=features, with_labels=task.needs_labels, **source_options
        )
    unlabeled = None if task.needs_labels else open_unlabeled_directory(Path(name).expanduser())
    return unlabeled or open_dataset(name, **source_options)


def open_model_dataset(
    model: Model,
    dataset: str | os.PathLike,
    tfds_data_dir: str | None,
    split: str | None = None,
    task: Task | None = None,
) -> tuple[Dataset, str]:
    """Opens a dataset so that the model's training images are not scored by default.

    Args:
      model: A model. If `load` read it from a run, that run's splits are restored.
      dataset: A directory, a file, a pattern or a TFDS name.
      tfds_data_dir: The directory of TFDS datasets.
      split: The split expression that the user requested, if any.
      task: The task whose features to read. By default, examples have an image and a label.

    Returns:
      The dataset, and the expression of its default test split.
    """
    source = getattr(model, "source", None) if split != "all" else None
    run = (
        find_manifest(resolve_directory(source)) if source and not source.endswith(".npz") else None
    )
    name, division = os.fspath(dataset), run["division"] if run else None
    if task:
        data = open_task_dataset(
            type(task), task.options, name, division=division, tfds_data_dir=tfds_data_dir
        )
    else:
        data = open_dataset(name, division=division, tfds_data_dir=tfds_data_dir)
    if data.test_split and not data.division:
        return data, data.test_split
    if run and data.division and run["test_split"]:
        return data, run["test_split"]
    if not (assignment := load_assignment(source)) or (split and not assignment.automatic):
        if run and not split and not assignment:
            if data.fingerprint == run["fingerprint"] and run["test_split"]:
                return data, run["test_split"]
            raise UserError(
                f"Cannot tell which images of {data.name} {source} trained on. Set --split."
            )
        return data, "all"
    signatures = scan_split(data.select("all"))
    indices = match_splits(signatures, assignment.automatic if split else assignment.used)
    seen_count = len(indices["train"])
    if seen_count <= len(signatures) // 100:  # Other data, with a few duplicates at most.
        if seen_count:
            log_info(f"The model trained on duplicates of {seen_count:,} of these images.")
        return data, "all"
    held_out = next((name for name in ("test", "validation") if len(indices.get(name, ()))), None)
    if not (selected := split or held_out):
        raise UserError(
            f"The model trained on {seen_count:,} images of {data.name}, and held none of them "
            "out. Set --split=all to score them anyway."
        )
    log_info(f"The model trained on images of {data.name}, so its run's splits are used.")
    return apply_splits(data, indices), selected


def select_labeled_split(model: Model, data: Dataset, split: str, multi_label: bool) -> Split:
    """Returns a split whose labels are indices of the model's classes."""
    classes = model.description.labels
    map_label = create_label_mapper(
        match_classes(data.class_names, classes), len(classes), multi_label
    )
    log_split(data, split)
    return data.select(split).map_labels(map_label)


def log_split(data: Dataset, split: str) -> None:
    classes = f" of {len(data.class_names):,} classes ({format_truncated_list(data.class_names)})"
    count = len(data.select(split))
    log_info(
        f"Data: {data.name}, split {split}: {count:,} images{classes * bool(data.class_names)}."
    )
