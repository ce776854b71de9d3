"""Measures the imbalance between classes, and computes the weights that correct it."""

import dataclasses

import numpy as np

from vit_jax.data.dataset import Split
from vit_jax.errors import create_conflict_error
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.task import Task
from vit_jax.training.config import TaskConfig

_MIN_REPORTED_RATIO = 2


def read_labels(
    config: TaskConfig, train: Split, class_names: tuple[str, ...]
) -> np.ndarray | None:
    """Returns the class index of every training example, if `class_balance` needs them."""
    if config.class_balance == "none":
        return None
    if not class_names or np.ndim(train[0]["label"]):
        raise create_conflict_error(
            f"class_balance={config.class_balance}", "data without exactly one class per image"
        )
    return np.array([train[index]["label"] for index in range(len(train))], np.int32)


def apply_class_weights(task: Task, labels: np.ndarray) -> Task:
    """Weights each class by its inverse frequency, so that the examples' mean weight is 1."""
    if not isinstance(task, Classification) or type(task).loss is not Classification.loss:
        raise create_conflict_error("class_balance=weights", "a task with its own loss")
    counts = np.bincount(labels, minlength=task.description.spec.num_classes)
    weights = len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))
    return dataclasses.replace(task, class_weights=tuple(weights.tolist()))


def format_imbalance(config: TaskConfig, labels: np.ndarray, class_names: tuple[str, ...]) -> str:
    """Names the most and least frequent classes in `labels`, unless they are similar."""
    counts = np.bincount(labels, minlength=len(class_names))
    most, least = counts.argmax(), counts.argmin()
    if counts[most] < _MIN_REPORTED_RATIO * counts[least] and config.class_balance == "none":
        return ""
    actions = {
        "none": "Set class_balance=weights or sampling to give the classes equal influence",
        "weights": "The loss weights each class by its inverse frequency",
        "sampling": "Each class is sampled equally often",
    }
    return (
        f"        Imbalance: of {len(labels):,} training images, {class_names[most]} has "
        f"{counts[most]:,} and {class_names[least]} has {counts[least]:,}. "
        f"{actions[config.class_balance]}."
    )
