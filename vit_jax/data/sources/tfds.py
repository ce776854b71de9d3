"""Reads TensorFlow Datasets from ArrayRecord or TFRecord files, without TensorFlow."""

import contextlib
import importlib.util
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds

from vit_jax.console import log_info, track_progress
from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.dataset import Dataset, Example, Split
from vit_jax.data.sources.features import FeatureRequest, RawFeatures, attach_features
from vit_jax.data.sources.label_values import NoClassLabelsError
from vit_jax.data.sources.tfrecord import open_records
from vit_jax.errors import UserError, summarize_error


class DerivedLabel(NamedTuple):
    """Computes a class label from a record's other features."""

    class_count: int
    get_label: Callable[[Any], Any]


def open_by_name(
    name: str,
    data_dir: str | None,
    manual_dir: str | None,
    request: FeatureRequest,
    derived_label: DerivedLabel | None = None,
) -> Dataset:
    try:
        with _suppress_absl_warnings():  # TFDS warns of a dataset that is not prepared yet.
            builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
            is_prepared = builder.is_prepared()
    except tfds.core.DatasetNotFoundError as error:
        match = re.search(r"Did you mean: \S+ -> (\S+)", str(error))
        hint = f"Did you mean '{match[1]}'?" if match else "Check the path."
        raise UserError(f"'{name}' is neither a directory nor a TFDS dataset. {hint}") from error
    except (ValueError, ImportError, AssertionError) as error:
        raise UserError(f"TFDS cannot open '{name}': {summarize_error(error)}") from error
    if not is_prepared:
        _prepare_dataset(name, builder.data_dir_root, manual_dir)
        builder = tfds.builder(name, data_dir=data_dir, try_gcs=False)
    return _create_dataset(builder, request, derived_label)


@contextlib.contextmanager
def _suppress_absl_warnings() -> Iterator[None]:
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _prepare_dataset(name: str, data_dir: Any, manual_dir: str | None) -> None:
    """Downloads and prepares in a subprocess, so that TensorFlow cannot claim the accelerators."""
    if not importlib.util.find_spec("tensorflow"):
        raise UserError(
            f"The TFDS dataset '{name}' is not in {data_dir}. Set tfds_data_dir, or let vit-jax "
            "prepare it, which needs the tfds extra: pip install tensorflow 'numpy<2.6'"
        )
    log_info(f"Preparing {name} in {data_dir}.")
    command = [
        sys.executable,
        "-m",
        "vit_jax.data.sources.tfds_preparation",
        name,
        data_dir,
        manual_dir or "",
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        cause = result.stdout.strip() or f"its process ended with status {result.returncode}"
        raise UserError(f"TFDS could not prepare '{name}': {cause}")


def open_by_directory(directory: str, request: FeatureRequest) -> Dataset:
    return _create_dataset(tfds.builder_from_directory(directory), request)


def _create_dataset(
    builder: Any, request: FeatureRequest, derived_label: DerivedLabel | None = None
) -> Dataset:
    info = builder.info
    formats = {file_format.value for file_format in info.available_file_formats()} or {"tfrecord"}
    if not formats & {"array_record", "tfrecord"}:
        raise UserError(f"{builder.data_dir} contains neither ArrayRecord nor TFRecord files.")
    image_key = "image" if "image" in info.features else (info.supervised_keys or ("",))[0]
    if (image := dict(info.features.items()).get(image_key)) is None:
        raise UserError(f"{info.name} needs an image and a class label: {sorted(info.features)}.")
    feature_keys = request.match_keys(info.features.keys())
    class_names: tuple[str, ...] = ()
    get_label = None
    if derived_label:
        class_names, get_label = (
            tuple(map(str, range(derived_label.class_count))),
            derived_label.get_label,
        )
    elif request.with_labels:
        class_names, get_label = _find_stored_labels(info)
    # TFDS must not decode, so that every source yields identical pixels for the same file.
    is_encoded = isinstance(image, tfds.features.Image)
    decoders = {image_key: tfds.decode.SkipDecoding()} if is_encoded else None

    def open_split_records(name: str) -> Split:
        size = info.splits[name].num_examples
        if "array_record" in formats:
            source = builder.as_data_source(name, decoders=decoders, file_format="array_record")
            read_record = source.__getitem__
        else:
            read_bytes = open_records(
                [x.filename for x in info.splits[name].file_instructions], size
            )

            def read_record(index: int) -> Any:
                return info.features.deserialize_example_np(read_bytes(index), decoders=decoders)

        return Split(size, read_record)

    def open_split(name: str, records: Split) -> Split:
        def read_example(index: int) -> Example:
            record = records.read(index)
            content = bytes(record[image_key]) if is_encoded else record[image_key]
            example = {"image": EncodedImage(f"{info.name} {name}[{index}]", content)}
            return example | {"label": get_label(record)} if get_label else example

        return Split(len(records), read_example)

    records = {x: open_split_records(x) for x in info.splits if info.splits[x].num_examples}
    splits = {name: open_split(name, records[name]) for name in records}
    has_stored_labels = request.with_labels and not derived_label
    if has_stored_labels:  # Some test splits, ImageNet's among them, have -1 for every label.
        splits = {name: split for name, split in splits.items() if np.min(split[0]["label"]) >= 0}
    sizes = {name: len(split) for name, split in splits.items()}
    multi_label = has_stored_labels and any(np.ndim(x[0]["label"]) for x in splits.values())
    fingerprint = f"{info.full_name} {sizes}"
    dataset = Dataset(info.name, class_names, splits, fingerprint, multi_label=multi_label)
    if not request.types:
        return dataset
    raw_features = {x: [_read_features(info, x, records[x], feature_keys)] for x in splits}
    return attach_features(dataset, raw_features, request, shuffle=not request.with_labels)


def _read_features(info: Any, split: str, records: Split, keys: dict[str, str]) -> RawFeatures:
    columns: dict[str, list] = {name: [] for name in keys}
    for index in track_progress(range(len(records)), "Indexing", len(records)) if keys else ():
        record = records.read(index)
        for name, key in keys.items():
            # A ClassLabel of -1 is TFDS's marker for a withheld label.
            is_class = isinstance(info.features[key], tfds.features.ClassLabel)
            columns[name].append(None if is_class and record[key] < 0 else record[key])
    available_names = sorted(info.features.keys())  # The order in TFDS varies between processes.
    return RawFeatures(info.name, available_names, columns, lambda x: f"{info.name} {split}[{x}]")


def _find_stored_labels(info: Any) -> tuple[tuple[str, ...], Callable[[Any], Any]]:
    key = "label" if "label" in info.features else (info.supervised_keys or ("", ""))[1]
    feature = dict(info.features.items()).get(key)
    is_list = isinstance(feature, tfds.features.Sequence)
    label: Any = feature.feature if feature is not None and is_list else feature
    if not isinstance(label, tfds.features.ClassLabel):
        raise NoClassLabelsError(
            f"{info.name} needs an image and a class label: {sorted(info.features)}."
        )
    names = tuple(label.names)
    if is_list:
        return names, lambda record: np.isin(np.arange(len(names)), record[key])
    return names, lambda record: int(record[key])
