"""Random-access datasets, and slices of their splits."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from vit_jax.data.split_names import normalize_split_name
from vit_jax.errors import UserError, format_suggestion

_SLICE_PATTERN = re.compile(r"([\w.-]+)(?:\[(-?\d+|-?[\d.]+%)?:(-?\d+|-?[\d.]+%)?\])?")


# Named features. `image` is an ImageLike. `label`, if present, is a class index or, in multi-label
# data, a boolean per class.
type Example = dict[str, Any]
# A requested feature is read as np.float32, np.int32 or str.
type FeatureType = Literal["float", "int", "text"]


@dataclasses.dataclass(frozen=True)
class Split:
    """A sequence of examples that `read` loads by index, on demand."""

    size: int
    read: Callable[[int], Example]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < self.size:
            raise IndexError(index)
        return self.read(index)

    def take(self, indices: Sequence[int] | np.ndarray) -> "Split":
        return Split(len(indices), lambda index: self.read(int(indices[index])))

    def map(self, function: Callable[[Example], Example]) -> "Split":
        return Split(self.size, lambda index: function(self.read(index)))

    def map_labels(self, map_label: Callable[[Any], Any]) -> "Split":
        return self.map(lambda example: example | {"label": map_label(example["label"])})

    def __add__(self, other: "Split") -> "Split":
        return Split(
            self.size + other.size,
            lambda index: self.read(index) if index < self.size else other.read(index - self.size),
        )


class DirectorySplitAssignment(TypedDict):
    """The automatic split of an image directory, as runs in format 1 stored it."""

    files: dict[str, dict[str, list[str]]]  # By split, then by class.
    witnesses: dict[str, str]  # Digests of a few training files, which identify a copy.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Named splits of examples. `class_names` is empty if the examples have no labels."""

    name: str
    class_names: tuple[str, ...]
    splits: Mapping[str, Split]
    fingerprint: str  # Changes when the list of training examples does.
    division: DirectorySplitAssignment | None = None
    multi_label: bool = False

    def select(self, expression: str) -> Split:
        """Selects examples in TFDS's slicing notation.

        Args:
            expression: Such as "test", "train[:98%]", "train[:500]+val", or "all".

        Returns:
            The concatenated slices. Raises UserError if they are empty.
        """
        first, *rest = (
            self.splits[name].take(rows) for name, rows in self.parse_slices(expression)
        )
        if not len(split := sum(rest, first)):
            raise UserError(f"The split '{expression}' of {self.name} has no images.")
        return split

    def count_overlap(self, first: str, second: str) -> int:
        """Returns the number of rows that both expressions select."""
        return sum(
            len(range(max(rows.start, other.start), min(rows.stop, other.stop)))
            for name, rows in self.parse_slices(first)
            for other_name, other in self.parse_slices(second)
            if name == other_name
        )

    def select_train_excluding(self, expression: str) -> Split:
        """Returns the training examples that `expression` does not select."""
        train = self.select("train")
        is_included = np.ones(len(train), bool)
        for name, rows in self.parse_slices(expression):
            if name == "train":
                is_included[rows.start : rows.stop] = False
        return train.take(np.flatnonzero(is_included))

    @property
    def test_split(self) -> str | None:
        """The split for final evaluation: test if it exists, and otherwise validation."""
        return next((name for name in ("test", "validation") if self.splits.get(name)), None)

    @property
    def validation_split(self) -> str | None:
        """The split for checkpoint selection, which is never `test_split`."""
        return "validation" if self.splits.get("validation") and self.splits.get("test") else None

    def parse_slices(self, expression: str) -> list[tuple[str, range]]:
        """Returns the split name and the row range of each slice in `expression`."""
        parts = self.splits if expression == "all" else expression.replace(" ", "").split("+")
        return [self._parse_slice(part) for part in parts]

    def _parse_slice(self, expression: str) -> tuple[str, range]:
        if not (match := _SLICE_PATTERN.fullmatch(expression)):
            raise UserError(f"Cannot parse the split '{expression}'. Write it as train[:98%].")
        name = match[1] if match[1] in self.splits else normalize_split_name(match[1])
        if name is None or name not in self.splits:
            hint = format_suggestion(match[1], self.splits)
            raise UserError(f"{self.name} has no split '{match[1]}'. {hint}")
        split = self.splits[name]
        start, stop = (_parse_bound(bound, len(split)) for bound in (match[2], match[3]))
        return name, range(len(split))[start:stop]


def get_stratified_order(labels: np.ndarray, sort_keys: np.ndarray | None = None) -> np.ndarray:
    """Orders examples so that any slice, such as train[:10%], has the overall class proportions.

    Args:
        labels: The class index of each example.
        sort_keys: Orders the examples within each class. Defaults to the input order.

    Returns:
        A permutation of the example indices.
    """
    class_order = np.lexsort((labels,) if sort_keys is None else (sort_keys, labels))
    _, starts, counts = np.unique(labels[class_order], return_index=True, return_counts=True)
    quantiles = (np.arange(len(labels)) - np.repeat(starts, counts)) / np.repeat(counts, counts)
    return class_order[np.argsort(quantiles, kind="stable")]


def _parse_bound(bound: str | None, size: int) -> int | None:
    if bound is None or not bound.endswith("%"):
        return None if bound is None else int(bound)
    if not re.fullmatch(r"-?(100|\d\d?)(\.\d+)?%", bound):
        raise UserError(f"A split cannot be sliced at {bound}. Use 0% to 100%.")
    return round(float(bound[:-1]) * size / 100)
