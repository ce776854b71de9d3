"""The splits, transforms and loader of a run."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax import workdir
from vit_jax.data.assignment import FILE_NAME, SplitAssignment
from vit_jax.data.codecs.crop_decoding import RegionReader
from vit_jax.data.dataset import Dataset, Example, Split
from vit_jax.data.loader import Batch, Batches, create_training_loader
from vit_jax.data.split_selection import resolve_splits
from vit_jax.data.transforms.augmentation import Augmentation
from vit_jax.data.transforms.transform import Compose, Transform
from vit_jax.data.workers import get_default_worker_count, get_process_count
from vit_jax.errors import UserError, create_conflict_error
from vit_jax.inference.datasets import open_task_dataset
from vit_jax.tasks.registry import get_task_type
from vit_jax.tasks.task import Task
from vit_jax.training.class_balance import read_labels
from vit_jax.training.config import DataConfig, TrainConfig
from vit_jax.training.phases import Phase
from vit_jax.training.splitting import create_splits, restore_splits


@dataclasses.dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    train: Split
    held_out: dict[str, Split]  # By the prefix of their metrics: "val" and "eval".
    class_names: tuple[str, ...]  # Empty if the task needs no labels.
    automatic_splits: dict[str, np.ndarray]  # Their signatures, if the run created its splits.
    # The class of each training example, for the `class_balance` method that is selected.
    weighting_labels: np.ndarray | None = None
    sampling_labels: np.ndarray | None = None

    @property
    def multi_label(self) -> bool:
        return self.dataset.multi_label and bool(self.class_names)


def open_training_data(
    config: TrainConfig, resumed_workdir: Path | None = None
) -> tuple[TrainConfig, TrainingData]:
    """Opens the dataset, and selects its splits.

    Args:
      config: The run's config.
      resumed_workdir: The run to resume or fork, whose splits are restored.

    Returns:
      `config` with the defaults of `pp` resolved, and the data.
    """
    manifest = workdir.read_manifest(resumed_workdir) if resumed_workdir else None
    dataset, pp = _open_dataset(config, manifest), config.pp
    automatic_splits: dict[str, np.ndarray] = {}
    if resumed_workdir and manifest:
        fingerprint = manifest["fingerprint"]
        if get_task_type(config.task).get_features(config.task_options):
            fingerprint = dataset.fingerprint  # Image signatures do not detect changed features.
        dataset = _restore_dataset(dataset, resumed_workdir / FILE_NAME, fingerprint)
    elif (
        not dataset.test_split
        and not (pp.test or "train").startswith("train")
        and (pp.train == "train" or Path(str(config.dataset)).is_dir())
    ):
        dataset, automatic_splits = create_splits(dataset, config.pretrained)
    pp = dataclasses.replace(pp, **resolve_splits(dataset, pp.train, pp.val, pp.test)._asdict())
    if pp.upright is None:  # Published ImageNet results ignore EXIF orientation.
        pp = dataclasses.replace(pp, upright=not str(config.dataset).startswith("imagenet2012"))
    train = dataset.select(pp.train)
    expressions = {"val": pp.val, "eval": pp.test}
    held_out = {prefix: dataset.select(split) for prefix, split in expressions.items() if split}
    if (config.weights == "best" or config.best_by) and "val" not in held_out:
        hint = "set it, as in pp.train=train[:98%] and pp.val=train[98%:]"
        raise create_conflict_error(
            "weights=best" if config.weights == "best" else "best_by", "no pp.val", hint
        )
    class_names = dataset.class_names if get_task_type(config.task).needs_labels else ()
    labels = read_labels(config, train, class_names)
    by_method = (labels if config.class_balance == x else None for x in ("weights", "sampling"))
    data = TrainingData(dataset, train, held_out, class_names, automatic_splits, *by_method)
    return dataclasses.replace(config, pp=pp), data


def _open_dataset(config: TrainConfig, manifest: workdir.RunManifest | None) -> Dataset:
    if not (name := config.dataset):
        raise UserError("Name the data to train on: --config.dataset=DIRECTORY, or a TFDS name.")
    task = get_task_type(config.task)
    dataset = open_task_dataset(
        task,
        config.task_options,
        name,
        division=manifest["division"] if manifest else None,
        tfds_data_dir=config.tfds_data_dir,
        tfds_manual_dir=config.tfds_manual_dir,
    )
    if task.needs_labels and len(dataset.class_names) < 2:
        raise UserError(
            f"{name} has only the class '{dataset.class_names[0]}', and training needs two. "
            "Give the directory that holds the class directories, or the CSV file of labels."
        )
    return dataset


def _restore_dataset(dataset: Dataset, assignment_file: Path, fingerprint: str) -> Dataset:
    assignment = SplitAssignment.read(assignment_file) if assignment_file.exists() else None
    if not (assignment and assignment.automatic):
        return dataset
    if not (restored := restore_splits(dataset, assignment)):
        raise UserError(
            f"The training images in {dataset.name} have changed since the run began. "
            "Restore them to resume, or use a new workdir."
        )
    return dataclasses.replace(restored, fingerprint=fingerprint)


def create_transform(
    config: DataConfig, task: Task, size: tuple[int, int], reader: RegionReader | None = None
) -> Transform:
    """Returns the task's training transform, for images of `size`."""
    pp, preprocessing = config.pp, task.description.preprocessing
    reader = reader or _create_reader(config, task, cache_bytes=0)
    augmentation = Augmentation(reader, size, preprocessing, pp.random_crop, pp.flip, pp.policy)
    transform = task.create_transform(augmentation)
    if task.needs_labels or task.get_features(task.options):
        return transform
    return Compose((_drop_label, transform))


def create_loader(
    config: TrainConfig,
    task: Task,
    phases: list[Phase],
    split: Split,
    steps: range,
    local_indices: range,
    shard_batch: Callable[[Batch], Batch],
    balanced_labels: np.ndarray | None = None,
) -> Batches:
    """Returns a context that yields the rows `local_indices` of the batch of each of `steps`."""
    image_count = len(steps) * len(local_indices)
    workers = config.workers or get_default_worker_count(
        image_count, task.description.spec.image_size
    )
    cache_bytes = config.cache_mb * 2**20 // get_process_count(workers)
    # The cache helps only if the run reads an image more than once.
    reader = _create_reader(config, task, cache_bytes if image_count > len(split) else 0)
    transforms = {
        phase.steps: create_transform(config, task, phase.description.spec.image_size, reader)
        for phase in phases
    }
    return create_training_loader(
        split,
        functools.partial(_find_transform, transforms),
        batch_size=config.batch,
        seed=config.seed,
        steps=steps,
        local_indices=local_indices,
        repeats=config.pp.policy.repeats,
        balanced_labels=balanced_labels,
        shard_batch=shard_batch,
        workers=workers,
    )


def create_placeholder_example(task: Task) -> Example:
    """Returns a blank example with scalar features, for planning without the dataset."""
    spec, values = task.description.spec, {"float": 0.0, "int": 0, "text": ""}
    label = np.zeros(spec.num_classes, bool) if task.description.multi_label else 0
    features = {name: values[kind] for name, kind in task.get_features(task.options).items()}
    example: Example = {"image": np.zeros(spec.input_shape, np.uint8), **features}
    return example | {"label": label} if task.needs_labels else example


def _create_reader(config: DataConfig, task: Task, cache_bytes: int) -> RegionReader:
    channels, value_range = (
        task.description.spec.channels,
        task.description.preprocessing.value_range,
    )
    return RegionReader(channels, bool(config.pp.upright), cache_bytes, value_range)


def _find_transform(transforms: dict[range, Transform], step: int) -> Transform:
    return next(transform for steps, transform in transforms.items() if step in steps)


def _drop_label(example: Example, _: Any) -> Example:
    return {name: value for name, value in example.items() if name != "label"}
