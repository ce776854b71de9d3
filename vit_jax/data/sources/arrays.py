"""Reads image arrays from .npz files and MNIST's IDX files, by memory mapping."""

import functools
import gzip
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.sources.features import FeatureRequest, RawFeatures
from vit_jax.data.sources.file_cache import get_file_cache_directory
from vit_jax.data.sources.label_values import NoClassLabelsError
from vit_jax.data.sources.shards import Shard
from vit_jax.data.split_names import get_file_split, normalize_split_name
from vit_jax.errors import UserError, format_truncated_list, summarize_error

IDX_IMAGES_PATTERN = re.compile(r"images([-.])idx[34]-ubyte(\.gz)?$")
_ROLES = dict.fromkeys(("x", "images", "image", "imgs", "data"), "images")
_ROLES |= dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels")
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    ValueError,
    ArithmeticError,
)
_IDX_UINT8_MAGIC = b"\0\0\x08"


class _MappedArray(NamedTuple):
    """A picklable reference to an array in a file. Pickling a memmap would copy its data."""

    file: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Any

    @classmethod
    def from_npy(cls, file: Path) -> "_MappedArray":
        with np.errstate(over="raise"):  # A corrupt header's shape can overflow the byte count.
            array = np.load(file, mmap_mode="r")
        order = "F" if array.flags.fnc else "C"
        return cls(str(array.filename), array.offset, array.shape, array.dtype, order)

    @property
    def array(self) -> np.ndarray:
        return _open_memmap(self, os.stat(self.file).st_mtime_ns)


@functools.lru_cache(maxsize=64)
def _open_memmap(mapped: _MappedArray, _mtime_ns: int) -> np.ndarray:
    file, offset, shape, dtype, order = mapped
    return np.asarray(np.memmap(file, dtype, "r", offset, shape, order))


def read_npz(file: Path, request: FeatureRequest) -> Iterator[Shard]:
    """Accepts keys such as images and labels, x_train and y_train, test_images, or age_train."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            feature_keys = _find_feature_keys(members, file, request)
            roles = {
                key: role
                for key in members
                if key not in feature_keys.values()
                and (role := _parse_role(key, file))
                and (request.with_labels or role[1] == "images")
            }
            used_keys = [*roles, *feature_keys.values(), *members.keys() & {"class_names"}]
            directory = get_file_cache_directory(
                file,
                lambda output: archive.extractall(output, [members[x] for x in used_keys]),
                variant=tuple(sorted(used_keys)) if request.types else (),
            )
        arrays = {key: _MappedArray.from_npy(directory / members[key]) for key in used_keys}
    except _CORRUPTION_ERRORS as error:
        raise UserError(f"Cannot read {file}: {summarize_error(error)}") from error
    keys = {role: key for key, role in roles.items()}
    splits = sorted({split for split, _ in keys})
    role_count = 2 if request.with_labels else 1
    if not splits or len(keys) != len(roles) or len(roles) != role_count * len(splits):
        expected = "an array 'images', or one such as 'x_train'"
        if request.with_labels:
            expected = "arrays 'images' and 'labels', or a pair such as 'x_train' and 'y_train'"
        has_labels = any(role == "labels" for _, role in keys)
        raise (UserError if has_labels else NoClassLabelsError)(
            f"{file} needs {expected} for each split, but has {format_truncated_list(members, 8)}."
        )
    class_names = list(map(str, arrays["class_names"].array)) if "class_names" in arrays else []
    for split in splits:
        name, images = f"{file}:{keys[split, 'images']}", arrays[keys[split, "images"]]
        labels = arrays[keys[split, "labels"]].array if request.with_labels else None
        columns = {x: arrays[key].array for (s, x), key in feature_keys.items() if s == split}
        features = _create_raw_features(file, name, images.shape, columns, list(members))
        yield _create_shard(file, name, split, images, labels, class_names, features)


def read_idx(file: Path, request: FeatureRequest) -> Iterator[Shard]:
    request.require_no_features(str(file))
    label_file = file.with_name(IDX_IMAGES_PATTERN.sub(r"labels\1idx1-ubyte\2", file.name))
    split, images = get_file_split(file), _map_idx(file)
    yield _create_shard(file, str(file), split, images, _map_idx(label_file).array)


def _parse_key(key: str) -> tuple[str | None, str]:
    """Separates the split from the rest of `key`: x_train becomes ("train", "x")."""
    words = key.split("_")
    splits = list(filter(None, map(normalize_split_name, words)))
    if len(splits) != 1:
        return None, key
    return splits[0], "_".join(word for word in words if not normalize_split_name(word))


def _parse_role(key: str, file: Path) -> tuple[str, str] | None:
    """Returns the array's split, and "images" or "labels". Returns None for any other array."""
    split, name = _parse_key(key)
    role = _ROLES.get(name.lower())
    return (split or get_file_split(file), role) if role else None


def _find_feature_keys(
    keys: Iterable[str], file: Path, request: FeatureRequest
) -> dict[tuple[str, str], str]:
    """Returns the key of each (split, feature name) that the file has."""
    parsed_keys = {key: _parse_key(key) for key in keys}
    base_names = request.match_keys(base_name for _, base_name in parsed_keys.values())
    return {
        (split or get_file_split(file), name): key
        for key, (split, base_name) in parsed_keys.items()
        for name in base_names
        if base_names[name] == base_name
    }


def _create_raw_features(
    file: Path, name: str, image_shape: tuple, columns: Mapping[str, Any], keys: list[str]
) -> RawFeatures:
    for feature, values in columns.items():
        if values.shape[:1] != image_shape[:1]:
            raise UserError(
                f"{name} has images of shape {image_shape} and '{feature}' of shape "
                f"{values.shape}. Their first dimensions must be equal."
            )
    return RawFeatures(str(file), keys, columns, lambda row: f"{name}[{row}]")


def _create_shard(
    file: Path,
    name: str,
    split: str,
    images: _MappedArray,
    labels: np.ndarray | None,
    class_names: Sequence[str] = (),
    features: RawFeatures | None = None,
) -> Shard:
    def read_image(row: int) -> EncodedImage:
        return EncodedImage(f"{name}[{row}]", images.array[row])

    shape = images.shape
    if len(shape) not in (3, 4):
        raise UserError(f"{name} has images of shape {shape}, not (N, height, width[, channels]).")
    if labels is None:
        return Shard(split, read_image, [None] * shape[0], f"{file.name} {shape}", (), features)
    if labels.ndim not in (1, 2) or shape[0] != len(labels):
        raise UserError(
            f"{name} has images of shape {shape} and labels of shape {labels.shape}. "
            "They must be (N, height, width[, channels]) and (N,) or (N, classes)."
        )
    values: Sequence | np.ndarray = np.array(labels).ravel()
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not np.isin(labels, (0, 1)).all():
            raise UserError(f"The labels of {name} have one column per class, so must be 0 or 1.")
        class_names = class_names or [str(index) for index in range(labels.shape[1])]
        values = [tuple(np.flatnonzero(row).tolist()) for row in labels]
        values = labels.argmax(1) if (labels.sum(1) == 1).all() else values
    elif labels.dtype.kind in "bf" and (labels == np.rint(labels.astype(float))).all():
        values = labels.astype(int).ravel()
    fingerprint = f"{file.name} {shape} {zlib.crc32(labels.tobytes())}"
    return Shard(split, read_image, values, fingerprint, class_names, features)


def _map_idx(file: Path) -> _MappedArray:
    def decompress_file(directory: Path) -> None:
        with gzip.open(file) as source, (directory / "idx").open("wb") as target:
            shutil.copyfileobj(source, target)

    try:
        is_compressed = file.suffix == ".gz"
        path = get_file_cache_directory(file, decompress_file) / "idx" if is_compressed else file
        content = np.memmap(path, mode="r")
        if content[:3].tobytes() != _IDX_UINT8_MAGIC:
            raise ValueError("it is not a uint8 IDX file")
        offset = 4 + 4 * int(content[3])
        shape = content[offset:].reshape(content[4:offset].view(">u4")).shape
        return _MappedArray(str(content.filename), offset, shape, np.dtype(np.uint8), "C")
    except _CORRUPTION_ERRORS as error:
        raise UserError(f"Cannot read {file}: {summarize_error(error)}") from error
