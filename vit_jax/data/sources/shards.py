"""Builds a dataset from the shards that the table, tar, Parquet, .npz and IDX readers return."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from vit_jax.console import log_info
from vit_jax.data.codecs.images import ImageLike
from vit_jax.data.dataset import Dataset, Example, Split, get_stratified_order
from vit_jax.data.labels import collect_class_names
from vit_jax.data.sources.features import FeatureRequest, RawFeatures, attach_features
from vit_jax.data.sources.file_cache import create_shard_locator
from vit_jax.data.sources.label_values import NoClassLabelsError, is_missing_label, merge_spellings
from vit_jax.errors import UserError

MAX_CLASSES = 1_000_000


@dataclasses.dataclass(frozen=True)
class Shard:
    """The examples that one file contributes to one split."""

    split: str
    read_image: Callable[[int], ImageLike]
    # For each image: a class index or name, a tuple of them if multi-label, or a missing label
    # (see `is_missing_label`). All are None if labels were not requested.
    labels: Sequence | np.ndarray
    fingerprint: str  # Changes when the examples do.
    class_names: Sequence[str] = ()  # By class index, if the file stores them.
    features: RawFeatures | None = None


def build_dataset(name: str, shards: Iterable[Shard], request: FeatureRequest) -> Dataset:
    """Concatenates each split's shards, in an order that makes any slice representative."""
    shards_by_split = _group_by_split(shards, request.with_labels)
    if not shards_by_split:
        raise NoClassLabelsError(f"{name} has no {'labeled ' * request.with_labels}images.")
    splits = {split: _concatenate_images(shards_by_split[split]) for split in shards_by_split}
    dataset = Dataset(name, (), splits, fingerprint="")
    orders: dict[str, np.ndarray] = {}
    if request.with_labels:
        dataset, orders = _attach_labels(dataset, shards_by_split)
    shard_fingerprints = [shard.fingerprint for shard in shards_by_split.get("train", [])]
    digest = hashlib.sha256(ascii([*shard_fingerprints, *dataset.class_names]).encode())
    dataset = dataclasses.replace(dataset, fingerprint=digest.hexdigest())
    if request.types:
        raw_features = {
            split: [shard.features for shard in split_shards if shard.features]
            for split, split_shards in shards_by_split.items()
        }
        dataset = attach_features(dataset, raw_features, request, shuffle=not request.with_labels)
    splits = {
        split: examples.take(orders[split]) if orders else examples
        for split, examples in sorted(dataset.splits.items())
    }
    return dataclasses.replace(dataset, splits=splits)


def _group_by_split(shards: Iterable[Shard], with_labels: bool) -> dict[str, list[Shard]]:
    shards_by_split = collections.defaultdict(list)
    unlabeled_counts: collections.Counter[str] = collections.Counter()
    for shard in shards:
        filtered = _drop_unlabeled(shard) if with_labels else shard
        unlabeled_counts[shard.split] += len(shard.labels) - len(filtered.labels)
        if len(filtered.labels):
            shards_by_split[shard.split].append(filtered)
    for split, count in (+unlabeled_counts).items():
        log_info(f"Skipping {count:,} {split} images that have no labels.")
    return shards_by_split


def _drop_unlabeled(shard: Shard) -> Shard:
    labels, read_image = _convert_to_list(shard.labels), shard.read_image
    rows = np.flatnonzero([not is_missing_label(label) for label in labels])
    if len(rows) == len(labels):
        return shard
    return dataclasses.replace(
        shard,
        read_image=lambda index: read_image(int(rows[index])),
        labels=[labels[row] for row in rows.tolist()],
        features=shard.features and shard.features.take(rows.tolist()),
    )


def _concatenate_images(shards: list[Shard]) -> Split:
    readers, sizes = [x.read_image for x in shards], [len(x.labels) for x in shards]
    locate_row = create_shard_locator(sizes)

    def read_example(index: int) -> Example:
        shard_index, row = locate_row(index)
        return {"image": readers[shard_index](row)}

    return Split(sum(sizes), read_example)


def _attach_labels(
    dataset: Dataset, shards_by_split: Mapping[str, list[Shard]]
) -> tuple[Dataset, dict[str, np.ndarray]]:
    """Returns the labeled dataset, and a stratified order for each split."""
    shards = [shard for split_shards in shards_by_split.values() for shard in split_shards]
    labels = {
        split: [x for shard in split_shards for x in _convert_to_list(shard.labels)]
        for split, split_shards in shards_by_split.items()
    }
    multi_label = any(isinstance(shard.labels[0], tuple) for shard in shards)
    label_sets = {split: _find_distinct_labels(values) for split, values in labels.items()}
    stored_names = {tuple(shard.class_names) for shard in shards} - {()}
    if len(stored_names) > 1:
        raise UserError(f"The files of {dataset.name} list different classes.")
    classes = merge_spellings(dataset.name, set().union(*label_sets.values()))
    class_sets = {split: {classes[x] for x in values} for split, values in label_sets.items()}
    class_names, class_indices = _index_classes(
        dataset.name, class_sets, next(iter(stored_names), ())
    )
    label_indices = {label: class_indices[classes[label]] for label in classes}
    splits, orders = {}, {}
    for split, images in dataset.splits.items():
        splits[split], orders[split] = _add_labels(
            images, labels[split], label_indices, len(class_names), multi_label
        )
    return Dataset(dataset.name, class_names, splits, "", multi_label=multi_label), orders


def _convert_to_list(labels: Sequence | np.ndarray) -> Sequence:
    return labels.tolist() if isinstance(labels, np.ndarray) else labels


def _find_distinct_labels(labels: list) -> set:
    return {x for label in set(labels) for x in (label if isinstance(label, tuple) else [label])}


def _index_classes(
    name: str, class_sets: dict[str, set], stored_names: tuple[str, ...]
) -> tuple[tuple[str, ...], dict]:
    """Returns the class names, and each label's index among them."""
    labels = set().union(*class_sets.values())
    if not labels:
        raise NoClassLabelsError(f"{name} has no labeled images.")
    if all(isinstance(label, int) for label in labels):
        limit = len(stored_names) or MAX_CLASSES
        if invalid := sorted(label for label in labels if not 0 <= label < limit):
            raise UserError(
                f"{name} has the label {invalid[0]}. Labels must be in [0, {limit - 1:,}]."
            )
        class_names = stored_names or tuple(map(str, range(max(labels) + 1)))
        return class_names, {label: label for label in labels}
    if not all(isinstance(label, str) for label in labels):
        raise UserError(f"The labels of {name} must be all integers or all names.")
    class_names = collect_class_names(name, class_sets)
    return class_names, {label: index for index, label in enumerate(class_names)}


def _add_labels(
    images: Split, labels: list, label_indices: dict, class_count: int, multi_label: bool
) -> tuple[Split, np.ndarray]:
    if multi_label:
        index_lists = [
            [label_indices[x] for x in (label if isinstance(label, tuple) else [label])]
            for label in labels
        ]
        first_indices = np.array([min(indices, default=-1) for indices in index_lists])
    else:
        first_indices = np.array([label_indices[label] for label in labels])

    def read_example(row: int) -> Example:
        if multi_label:
            return images.read(row) | {"label": np.isin(np.arange(class_count), index_lists[row])}
        return images.read(row) | {"label": int(first_indices[row])}

    # Files are often sorted by class, and a slice such as train[:80%] must contain every class.
    return Split(len(images), read_example), get_stratified_order(first_indices)
