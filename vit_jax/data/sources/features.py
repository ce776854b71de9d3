"""Validates and converts the named features that the readers find beside each image."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.console import log_info
from vit_jax.data.dataset import Dataset, Example, FeatureType, Split
from vit_jax.data.sources.label_values import NULL_MARKERS
from vit_jax.errors import UserError, format_suggestion, format_truncated_list

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
# Converting such a string to float64 would lose its leading zeros or its last digits.
_DIGIT_IDENTIFIER = re.compile(r"0\d+|\d{16,}")
_MAX_LISTED_NAMES = 12


@dataclasses.dataclass(frozen=True)
class FeatureRequest:
    """What to read beside each image. A type of None keeps numbers or text as they are stored."""

    types: Mapping[str, FeatureType | None] = dataclasses.field(default_factory=dict)
    with_labels: bool = True

    def __post_init__(self) -> None:
        if not (self.types or self.with_labels):
            raise ValueError("with_labels=False requires features.")
        if "image" in self.types:
            raise UserError("A feature cannot be named 'image'. Rename its column.")
        if self.with_labels and "label" in self.types:
            raise UserError("A feature cannot be named 'label' when class labels are also read.")

    def match_keys(self, keys: Iterable[str]) -> dict[str, str]:
        """Maps each feature in `keys` to its key, ignoring case and punctuation if necessary."""
        exact = {key: key for key in keys}
        normalized = {normalize_key(key): key for key in reversed(exact)}
        matches = {x: exact.get(x) or normalized.get(normalize_key(x)) for x in self.types}
        return {name: key for name, key in matches.items() if key}

    def require_no_features(self, source: str, contents: str = "images and class labels") -> None:
        """Raises UserError if features are requested of a `source` that cannot store any."""
        if self.types:
            raise UserError(
                f"{source} has no feature {format_truncated_list(map(repr, self.types))}: it has "
                f"only {contents}. List the images and their features in a CSV file."
            )


@dataclasses.dataclass(frozen=True)
class RawFeatures:
    """The unvalidated feature values of one file's rows in one split."""

    source: str
    available_names: Sequence[str]
    columns: Mapping[str, Sequence]  # By requested name. Omits features that the file lacks.
    describe_row: Callable[[int], str]  # Returns a row's location, for error messages.

    def take(self, rows: Sequence[int]) -> "RawFeatures":
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return dataclasses.replace(
            self, columns=columns, describe_row=lambda index: self.describe_row(rows[index])
        )


def normalize_key(key: str) -> str:
    """Lowercases `key` and removes its punctuation and whitespace."""
    return re.sub(r"[\W_]", "", key.lower())


def is_missing_value(value: Any, feature_type: FeatureType | None) -> bool:
    if isinstance(value, str):
        return not value or (feature_type != "text" and value in NULL_MARKERS)
    return value is None or (isinstance(value, float | np.floating) and bool(np.isnan(value)))


def attach_features(
    dataset: Dataset,
    raw_features: Mapping[str, Sequence[RawFeatures]],
    request: FeatureRequest,
    *,
    shuffle: bool,
) -> Dataset:
    """Adds the requested features to every example, and to the fingerprint.

    Args:
        dataset: A dataset whose splits have the same row order as `raw_features`.
        raw_features: The values of each split's files.
        request: The features' names and types.
        shuffle: If true, apply a fixed permutation to each split.

    Returns:
        The dataset, without any held-out split in which a feature has no values.
    """
    splits, digest = {}, hashlib.sha256(dataset.fingerprint.encode())
    for split_name in _select_splits_with_values(raw_features, request):
        columns = {
            name: _convert_column(raw_features[split_name], name, feature_type)
            for name, feature_type in request.types.items()
        }
        split = _add_columns(dataset.splits[split_name], columns)
        if shuffle:  # NumPy guarantees that RandomState's stream never changes.
            split = split.take(np.random.RandomState(0).permutation(len(split)))
        splits[split_name] = split
        if split_name == "train":
            for name in sorted(columns):
                content = json.dumps([name, columns[name]], default=lambda array: array.tolist())
                digest.update(content.encode())
    return dataclasses.replace(dataset, splits=splits, fingerprint=digest.hexdigest())


def _select_splits_with_values(
    raw_features: Mapping[str, Sequence[RawFeatures]], request: FeatureRequest
) -> list[str]:
    empty_features = {
        split: name
        for split, files in raw_features.items()
        for name, feature_type in reversed(list(request.types.items()))
        if all(is_missing_value(x, feature_type) for f in files for x in f.columns.get(name, ()))
    }
    selected = [split for split in raw_features if split not in empty_features]
    if not selected or "train" in empty_features:
        return sorted(raw_features, key=lambda split: split != "train")  # Conversion raises.
    for split, name in empty_features.items():
        log_info(f"Skipping the {split} split, which has no values of '{name}'.")
    return selected


def _convert_column(
    files: Sequence[RawFeatures], name: str, feature_type: FeatureType | None
) -> Sequence | np.ndarray:
    for file in files:
        if name not in file.columns:
            raise _create_missing_feature_error(file, name)
    if feature_type is None and any(_is_text(x) for file in files for x in file.columns[name]):
        feature_type = "text"
    values = []
    for file in files:
        for row, value in enumerate(file.columns[name]):
            try:
                values.append(_convert_value(value, feature_type))
            except ValueError as error:
                raise UserError(f"{file.describe_row(row)}, column '{name}': {error}.") from error
    # One array is much cheaper than a list of scalars to pickle for a worker process.
    is_stackable = feature_type in ("float", "int") and len({x.shape for x in values}) == 1
    return np.array(values) if is_stackable else values


def _create_missing_feature_error(file: RawFeatures, name: str) -> UserError:
    hint = format_suggestion(name, file.available_names)
    available = (
        format_truncated_list(file.available_names, _MAX_LISTED_NAMES) or "no named features"
    )
    message = f"{file.source} has no feature '{name}'. It has {available}."
    return UserError(f"{message} {hint}" if hint.startswith("Did you mean") else message)


def _is_text(value: Any) -> bool:
    if isinstance(value, bytes):
        return True
    if not isinstance(value, str) or is_missing_value(value, None):
        return False
    return _parse_numbers(value) is None or bool(_DIGIT_IDENTIFIER.fullmatch(value))


def _parse_numbers(value: Any) -> np.ndarray | None:
    """Returns a float64 array, or None if `value` is not a number or a rectangular list of them."""
    try:
        if isinstance(value, bytes):
            value = value.decode()
        if isinstance(value, str):
            value = float(value) if _NUMBER.fullmatch(value.strip()) else json.loads(value.lower())
        return np.asarray(value, np.float64)
    except (ValueError, TypeError, OverflowError):
        return None


def _convert_value(value: Any, feature_type: FeatureType | None) -> Any:
    """Raises ValueError with the cause if `value` is not valid for `feature_type`."""
    if is_missing_value(value, feature_type):
        raise ValueError("the value is missing or NaN. Fill it in, or remove the row")
    if feature_type == "text":
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        return value.decode() if isinstance(value, bytes) else str(value)
    if (numbers := _parse_numbers(value)) is None:
        raise ValueError(f"expected a number or a list of numbers, got {_format_value(value)}")
    if not (np.abs(numbers) <= np.finfo(np.float32).max).all():
        raise ValueError(f"expected a finite float32 value, got {_format_value(value)}")
    if feature_type == "float":
        return numbers.astype(np.float32)[()]
    is_int32 = ((numbers % 1 == 0) & (numbers >= -(2**31)) & (numbers < 2**31)).all()
    if feature_type == "int" and not is_int32:
        raise ValueError(f"expected a 32-bit integer, got {_format_value(value)}")
    return (numbers.astype(np.int32) if is_int32 else numbers)[()]


def _format_value(value: Any) -> str:
    return repr(" ".join(str(value).split())[:60])


def _add_columns(split: Split, columns: Mapping[str, Sequence | np.ndarray]) -> Split:
    def read_example(index: int) -> Example:
        values = {name: column[index] for name, column in columns.items()}
        # Copies keep an in-place transform from modifying the column.
        return split.read(index) | {
            name: x.copy() if isinstance(x, np.ndarray) else x for name, x in values.items()
        }

    return Split(len(split), read_example)
