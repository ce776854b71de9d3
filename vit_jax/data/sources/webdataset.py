"""Reads tar shards: WebDataset's KEY.jpg with KEY.cls or KEY.json, or plain archives of images."""

import collections
import functools
import json
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.codecs.images import SUFFIXES, EncodedImage
from vit_jax.data.sources.features import FeatureRequest, RawFeatures
from vit_jax.data.sources.file_cache import load_index, read_span
from vit_jax.data.sources.label_values import NoClassLabelsError
from vit_jax.data.sources.shards import Shard
from vit_jax.data.split_names import get_file_split, normalize_split_name
from vit_jax.errors import UserError, format_truncated_list

_LABEL_FIELDS = ("cls", "class", "label")
_FEATURE_CACHE_FILE = "features.json"


def read_tar(file: Path, request: FeatureRequest) -> Iterator[Shard]:
    variant = (sorted(request.types), request.with_labels) if request.types else ()
    directory, index = load_index(file, functools.partial(_scan_tar, file, request), variant)
    spans, names, labels = index["spans"], index["names"], index["labels"]

    def get_image_name(row: int) -> str:
        return f"{file}:{names[row].decode(errors='replace')}"

    def read_image(rows: np.ndarray, position: int) -> EncodedImage:
        return EncodedImage(get_image_name(rows[position]), read_span(file, *spans[rows[position]]))

    features = None
    if request.types:
        available_names, columns = json.loads((directory / _FEATURE_CACHE_FILE).read_text())
        features = RawFeatures(str(file), available_names, columns, get_image_name)
    for split in np.unique(index["splits"]).tolist():
        rows = np.flatnonzero(index["splits"] == split)
        yield Shard(
            split or get_file_split(file),
            functools.partial(read_image, rows),
            labels[rows] if request.with_labels else [None] * len(rows),
            f"{file.name} {file.stat().st_size}",
            features=features and features.take(rows.tolist()),
        )


def _scan_tar(file: Path, request: FeatureRequest, cache_directory: Path) -> dict[str, list]:
    try:
        members, fields = _read_members(file)
        keys = [_find_key(member.name, fields) for member in members]
        # A stray README.txt is not a label, but any other label file must belong to an image.
        has_label_files = any(key in fields for key in keys) or any(
            set(sample_fields) != {"txt"} for sample_fields in fields.values()
        )
        samples = [fields.get(key, {}) for key in keys]
        metadata = [json.loads(sample.get("json", "{}")) for sample in samples]
        metadata = [x if isinstance(x, dict) else {} for x in metadata]
        if request.types:
            _extract_features(metadata, request, cache_directory / _FEATURE_CACHE_FILE)
        if not request.with_labels:
            labels = []
        elif has_label_files:
            labels = _parse_labels(file, members, samples, metadata)
        else:  # As ImageNet is published: one archive or directory per class.
            parents = (posixpath.basename(posixpath.dirname(x.name)) for x in members)
            labels = [parent.lstrip(".") or file.stem for parent in parents]
    except (tarfile.TarError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{file} is truncated, compressed or corrupt: {error}.") from error
    image_counts = collections.Counter(keys if has_label_files else (x.name for x in members))
    if duplicates := [name for name, count in image_counts.items() if count > 1]:
        raise UserError(f"{file} has more than one image for {format_truncated_list(duplicates)}.")
    return {
        "spans": [(member.offset_data, member.size) for member in members],
        "names": [member.name.encode(errors="replace") for member in members],
        "labels": labels,
        "splits": [_find_member_split(member.name, has_label_files) for member in members],
    }


def _read_members(file: Path) -> tuple[list[tarfile.TarInfo], dict[str, dict[str, bytes]]]:
    """Returns the image members, and the contents of the label files by key and extension."""
    images: list[tarfile.TarInfo] = []
    fields: dict[str, dict[str, bytes]] = collections.defaultdict(dict)
    with tarfile.open(file, "r:") as archive:
        for member in archive:
            directory, name = posixpath.split(member.name)
            if not member.isfile() or name.startswith(".") or "__MACOSX" in directory:
                continue
            key, _, field = member.name.rpartition(".")
            if name.lower().endswith(SUFFIXES):
                images.append(member)
            elif field.lower() in (*_LABEL_FIELDS, "json", "txt"):
                fields[key][field.lower()] = read_span(file, member.offset_data, member.size)
        # tarfile does not detect a file that is truncated between two members.
        if read_span(file, archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end marker")
    return images, fields


def _extract_features(metadata: list[dict], request: FeatureRequest, output_file: Path) -> None:
    """Moves the requested keys from `metadata` to `output_file`, so none is read as a label."""
    available_names = list(dict.fromkeys(key for values in metadata for key in values))
    keys = request.match_keys(available_names)
    columns = {name: [values.get(key) for values in metadata] for name, key in keys.items()}
    output_file.write_text(json.dumps([available_names, columns]))
    for values in metadata:
        for key in keys.values():
            values.pop(key, None)


def _find_key(name: str, fields: dict[str, dict[str, bytes]]) -> str:
    """Returns a.v2 for a.v2.jpg if that has a label file, and otherwise WebDataset's key, a."""
    if (key := name.rpartition(".")[0]) in fields:
        return key
    return posixpath.join(posixpath.dirname(name), posixpath.basename(name).partition(".")[0])


def _find_member_split(name: str, has_label_files: bool) -> str:
    """Finds a split directory in `name`. Without label files, the last directory is a class."""
    directories = name.split("/")[: -1 if has_label_files else -2]
    return next(filter(None, map(normalize_split_name, reversed(directories))), "")


def _parse_labels(
    file: Path, images: list[tarfile.TarInfo], samples: list[dict[str, bytes]], metadata: list[dict]
) -> list[Any]:
    labels = [
        _parse_label(values | {field: content.decode() for field, content in sample.items()})
        for sample, values in zip(samples, metadata, strict=True)
    ]
    if None in labels:
        raise (NoClassLabelsError if set(labels) == {None} else UserError)(
            f"{file}:{images[labels.index(None)].name} has no label in a .cls, .json or one-word "
            ".txt file beside it."
        )
    return labels


def _parse_label(values: dict[str, Any]) -> int | str | None:
    label = next((values[name] for name in _LABEL_FIELDS if name in values), None)
    if label is None and len(values.get("txt", "").split()) == 1:  # A caption is not a class.
        label = values["txt"]
    if not isinstance(label, int | str):
        return None
    text = str(label).strip()
    return int(text) if text.removeprefix("-").isdecimal() else text
