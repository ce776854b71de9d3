"""The packed format: ArrayRecord shards, and a JSON manifest that lists them.

A record is a one-line JSON header, followed by the encoded image. The header has the image's
`name`, its `signature` and its `label`. Format 2 adds `features`, and makes `label` optional.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax import console
from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.dataset import Dataset, Example, Split
from vit_jax.data.signatures import PackedImage
from vit_jax.data.sources.features import FeatureRequest, RawFeatures, attach_features
from vit_jax.data.sources.file_cache import get_file_cache_directory
from vit_jax.data.sources.label_values import NoClassLabelsError
from vit_jax.errors import UserError, format_truncated_list, summarize_error
from vit_jax.filesystem import read_json

FORMAT_VERSION = 2
FORMAT_VERSION_WITHOUT_FEATURES = 1
MANIFEST_FILE = "packed.json"
PLAN_FILE = "packing.json"  # Exists instead of the manifest until packing finishes.
_FEATURE_CACHE_FILE = "features.json"


def encode_record(
    image: EncodedImage, label: Any, signature: tuple[int, ...], features: Mapping[str, Any]
) -> bytes:
    """Serializes one example. `label` is None in a dataset without classes."""
    assert isinstance(image.content, bytes)
    header: dict[str, Any] = {"name": image.name}
    if label is not None:
        header["label"] = np.flatnonzero(label).tolist() if np.ndim(label) else int(label)
    header["signature"] = signature
    if features:
        header["features"] = features
    return json.dumps(header, default=lambda array: array.tolist()).encode() + b"\n" + image.content


def open_packed(directory: Path, request: FeatureRequest) -> Dataset:
    """Opens a directory that `vit_jax.pack` wrote."""
    if not (directory / MANIFEST_FILE).exists():
        raise UserError(f"Packing {directory} was not finished. Run the same vit-jax pack again.")
    manifest = read_json(
        directory / MANIFEST_FILE, ("vit_jax_format", "class_names", "multi_label", "splits")
    )
    if manifest["vit_jax_format"] > FORMAT_VERSION:
        raise UserError(f"{directory} was packed by a newer vit-jax. Upgrade to read it.")
    stored_features, has_labels = manifest.get("features", []), bool(manifest["class_names"])
    if request.with_labels and not has_labels:
        raise NoClassLabelsError(
            f"{directory} has no class labels, only the features "
            f"{format_truncated_list(stored_features)}."
        )
    class_names = tuple(manifest["class_names"]) if request.with_labels else ()
    multi_label = manifest["multi_label"] and request.with_labels
    shard_sizes = {name: sizes for name, sizes in manifest["splits"].items() if sizes}
    splits = {
        name: _open_split(directory, sizes, len(class_names), multi_label)
        for name, sizes in shard_sizes.items()
    }
    fingerprint = hashlib.sha256((directory / MANIFEST_FILE).read_bytes()).hexdigest()
    dataset = Dataset(str(directory), class_names, splits, fingerprint, multi_label=multi_label)
    if not request.types:
        return dataset
    raw_features = {
        name: [
            _read_features(directory, {file: size}, stored_features, request)
            for file, size in console.track_progress(sizes.items(), "Indexing", len(sizes))
        ]
        for name, sizes in shard_sizes.items()
    }
    # A dataset without labels was shuffled before it was packed.
    shuffle = has_labels and not request.with_labels
    return attach_features(dataset, raw_features, request, shuffle=shuffle)


def _open_records(directory: Path, shard_sizes: Mapping[str, int]) -> Any:
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    try:
        records = ArrayRecordDataSource([str(directory / name) for name in shard_sizes])
        if len(records) != sum(shard_sizes.values()):
            raise ValueError("a shard is missing or truncated")
    except (RuntimeError, ValueError, OSError) as error:
        raise UserError(f"Cannot read {directory}: {summarize_error(error)}") from error
    return records


def _read_record(directory: Path, records: Any, index: int) -> tuple[dict[str, Any], bytes]:
    try:
        header, _, content = records[index].partition(b"\n")
    except RuntimeError as error:
        raise UserError(f"{directory} is corrupt: {summarize_error(error)}") from error
    return json.loads(header), content


def _open_split(
    directory: Path, shard_sizes: Mapping[str, int], class_count: int, multi_label: bool
) -> Split:
    records = _open_records(directory, shard_sizes)

    def read_example(index: int) -> Example:
        header, content = _read_record(directory, records, index)
        image = EncodedImage(header["name"], content)
        if "signature" in header:
            image = PackedImage(header["name"], content, tuple(header["signature"]))
        if not class_count:
            return {"image": image}
        label = np.isin(np.arange(class_count), header["label"]) if multi_label else header["label"]
        return {"image": image, "label": label}

    return Split(len(records), read_example)


def _read_features(
    directory: Path, shard_size: dict[str, int], stored_names: list[str], request: FeatureRequest
) -> RawFeatures:
    """Reads one shard's features, which are cached because each header precedes an image."""
    [(file_name, record_count)] = shard_size.items()
    file = directory / file_name

    def write_cache(cache_directory: Path) -> None:
        records = _open_records(directory, shard_size)
        rows = [_read_record(directory, records, i)[0]["features"] for i in range(record_count)]
        (cache_directory / _FEATURE_CACHE_FILE).write_text(json.dumps(rows))

    columns = {}
    if keys := request.match_keys(stored_names):
        cache_file = get_file_cache_directory(file, write_cache) / _FEATURE_CACHE_FILE
        rows = json.loads(cache_file.read_text())
        columns = {name: [row[key] for row in rows] for name, key in keys.items()}
    return RawFeatures(str(directory), stored_names, columns, lambda row: f"{file}[{row}]")
