"""Collects a dataset's classes, and matches them to a model's."""

import collections
import functools
import importlib.metadata
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.data.sources.listing import get_natural_sort_key
from vit_jax.errors import UserError, format_suggestion, format_truncated_list


@functools.cache
def load_imagenet_ids() -> tuple[str, ...]:
    """Returns the WordNet ids of ImageNet's 1,000 classes, in label order."""
    package = importlib.metadata.distribution("tensorflow-datasets")  # Not imported: it is slow.
    file = package.locate_file("tensorflow_datasets/datasets/imagenet2012/labels.txt")
    return tuple(file.read_text().split())


def collect_class_names(
    dataset: str, names_by_split: Mapping[str, Iterable[str]]
) -> tuple[str, ...]:
    """Returns the classes of all splits, in label order. The train split must have all of them."""
    all_names = {name for names in names_by_split.values() for name in names}
    spellings: dict[str, str] = {}
    for name in sorted(all_names):
        normalized = unicodedata.normalize("NFC", name)
        # Single letters may differ only in case, as in a dataset of characters.
        key = normalized.casefold() if len(normalized) > 1 else normalized
        if (other := spellings.setdefault(key, name)) != name:
            raise UserError(f"{dataset} has both '{other}' and '{name}'. Spell each class one way.")
    if unknown := all_names.difference(names_by_split.get("train", all_names)):
        raise UserError(
            f"{dataset} has no training images of the class "
            f"{format_truncated_list(map(repr, sorted(unknown)))}, "
            "which another split has. Add some, or correct or remove that class."
        )
    return tuple(sorted(all_names, key=get_natural_sort_key))


def match_classes(class_names: Sequence[str], model_classes: Sequence[str]) -> list[int]:
    """Matches classes by name, WordNet id or index.

    Args:
        class_names: The names to look up.
        model_classes: The model's class names, in label order.

    Returns:
        The index in `model_classes` of each of `class_names`.
    """
    tables = [
        _build_name_index([name] for name in model_classes),
        _build_name_index([_normalize_name(name)] for name in model_classes),
    ]
    tables.append(
        _build_name_index(map(_normalize_name, name.split(",")) for name in model_classes)
    )
    if len(model_classes) == 1000 and model_classes[0].startswith("tench"):
        tables.append(_build_name_index([wordnet_id] for wordnet_id in load_imagenet_ids()))
    if not any(name.isdecimal() for name in model_classes):  # Otherwise a number is a name.
        tables.append(_build_name_index([str(index)] for index in range(len(model_classes))))

    def find_index(name: str) -> int:
        for table in tables:
            indices = table.get(name) or table.get(_normalize_name(name), [])
            if len(indices) > 1:
                raise UserError(f"'{name}' names the model's classes {indices}. Use the index.")
            if indices:
                return indices[0]
        raise UserError(
            f"The model has no class '{name}'. {format_suggestion(name, model_classes)}"
        )

    return [find_index(name) for name in class_names]


def create_label_mapper(
    indices: Sequence[int], class_count: int, multi_label: bool
) -> Callable[[Any], Any]:
    """Creates a function that converts a dataset's label to a model's.

    Args:
        indices: The result of `match_classes`.
        class_count: The model's number of classes.
        multi_label: If true, the function returns a boolean per class instead of an index.

    Returns:
        The function.
    """
    if not multi_label:
        return indices.__getitem__
    index_array = np.array(indices)
    return lambda label: np.bincount(np.atleast_1d(index_array[label]), minlength=class_count) > 0


def _build_name_index(names_by_class: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    table = collections.defaultdict(list)
    for index, names in enumerate(names_by_class):
        for name in set(names):
            table[name].append(index)
    return table


def _normalize_name(name: str) -> str:
    """Normalizes letter case, separators and leading zeros."""
    name = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
    return str(int(name)) if name.isdecimal() else name
