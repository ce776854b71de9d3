"""Normalizes the label values that tables, tar files, Parquet files and arrays store."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from vit_jax.errors import UserError, format_truncated_list

NULL_MARKERS = frozenset(("NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NULL", "null"))
_MISSING_LABELS = NULL_MARKERS | {"-1", "-1.0"}
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_INTEGER = re.compile(r"(-?\d+)\.0*")


class NoClassLabelsError(UserError):
    """The source has no class labels, but can still be opened for its features."""


def is_missing_label(label: Any) -> bool:
    if isinstance(label, str):
        return label in _MISSING_LABELS
    return label is None or label == -1 or (isinstance(label, float) and math.isnan(label))


def merge_spellings(dataset_name: str, labels: Iterable[Any]) -> dict[Any, Any]:
    """Maps each distinct label to its class. "1" and "1.0" are one class, as are NFC and NFD."""
    labels = sorted(labels, key=lambda label: (len(str(label)), str(label)))
    if all(_NUMBER.fullmatch(str(label)) for label in labels) and (
        fractions := [str(label) for label in labels if float(str(label).replace(",", ".")) % 1]
    ):
        raise NoClassLabelsError(
            f"The labels of {dataset_name} must be all integers or all names, but include "
            f"{format_truncated_list(fractions)}. Use class names, or a regression task."
        )
    shortest_spellings: dict[str, str] = {}

    def get_class(label: Any) -> Any:
        if not isinstance(label, str):
            return int(label) if isinstance(label, bool | float) else label
        match = _INTEGER.fullmatch(label)
        key = match[1] if match else unicodedata.normalize("NFC", label)
        return shortest_spellings.setdefault(key, label)

    return {label: get_class(label) for label in labels}


def decode_indicator_vectors(labels: Sequence[tuple]) -> Sequence[tuple]:
    """Converts 0/1 vectors to tuples of class indices, and returns any other `labels` as they are.

    A list of indices never repeats a value, which distinguishes it from an indicator vector.
    """
    has_repeat = any(len(set(label)) < len(label) for label in labels)
    has_one_length = len({len(label) for label in labels}) == 1
    values = {str(value).removesuffix(".0") for label in labels for value in label}
    if not (has_repeat and has_one_length and values <= {"0", "1", "False", "True"}):
        return labels
    return [
        tuple(index for index, value in enumerate(label) if str(value) in ("1", "1.0", "True"))
        for label in labels
    ]
