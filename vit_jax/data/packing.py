"""Writes any dataset in the packed format."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from PIL import Image

from vit_jax import console
from vit_jax.data.codecs import images
from vit_jax.data.codecs.crop_decoding import RegionReader
from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.codecs.sample_encoding import encode_samples
from vit_jax.data.dataset import Dataset, Split
from vit_jax.data.signatures import compute_signature
from vit_jax.data.sources import packed
from vit_jax.data.sources.features import FeatureRequest
from vit_jax.data.sources.label_values import NoClassLabelsError
from vit_jax.data.sources.registry import open_source
from vit_jax.data.transforms.preprocessing import resize
from vit_jax.errors import UserError, summarize_error
from vit_jax.fields import require_at_least
from vit_jax.filesystem import read_json, write_json
from vit_jax.runtime import hardware

IMAGES_PER_SHARD = 8192
_JPEG_QUALITY = 90
_MAX_PENDING_IMAGES = 256


def pack(
    dataset: str | os.PathLike,
    destination: str | os.PathLike,
    *,
    size: int | None = None,
    features: Sequence[str] = (),
    skip_unreadable: bool = False,
    tfds_data_dir: str | None = None,
) -> dict[str, Any]:
    """Packs every split. After an interruption, the same call resumes at the first missing shard.

    Args:
        dataset: The name or path of the source dataset.
        destination: The output directory, which must be new or empty.
        size: The maximum length of the shorter side, in pixels. A larger image is downscaled and
            stored as JPEG, with its EXIF orientation applied. Other images keep their bytes.
        features: The names of columns to store with each image, as numbers or text. Class labels
            are also stored if the source has a label column that is not among them.
        skip_unreadable: If true, omit unreadable images instead of raising UserError.
        tfds_data_dir: The directory of prepared TFDS datasets.

    Returns:
        `counts`, the number of images by split, and `unreadable`, a list of error messages.
    """
    require_at_least(1, size=size)
    features = [features] if isinstance(features, str) else list(dict.fromkeys(features or ()))
    data = _open_input(os.fspath(dataset), features, tfds_data_dir)
    directory = Path(destination).expanduser()
    plan: dict[str, Any] = {
        "vit_jax_format": packed.FORMAT_VERSION_WITHOUT_FEATURES,
        "class_names": list(data.class_names),
        "multi_label": data.multi_label,
        "size": size,
        "source": {"fingerprint": data.fingerprint} | {k: len(x) for k, x in data.splits.items()},
    }
    if features:
        plan |= {"vit_jax_format": packed.FORMAT_VERSION, "features": features}
    _prepare_directory(directory, plan)
    shards = [
        (name, f"{name}-{start // IMAGES_PER_SHARD:05}.array_record", split.take(rows))
        for name, split in data.splits.items()
        for start in range(0, len(split), IMAGES_PER_SHARD)
        if (rows := range(len(split))[start : start + IMAGES_PER_SHARD])
    ]
    pending_shards = [
        (directory / file, examples)
        for _, file, examples in shards
        if not (directory / file).exists()
    ]
    with (
        filelock.FileLock(directory / ".lock"),
        ThreadPoolExecutor(hardware.get_cpu_count()) as pool,
    ):
        results = (
            x
            for file, examples in pending_shards
            for x in _write_shard(file, examples, features, size, skip_unreadable, pool)
        )
        total = sum(len(examples) for _, examples in pending_shards)
        try:
            unreadable = [
                message for message in console.track_progress(results, "Packing", total) if message
            ]
        except RuntimeError as error:  # ArrayRecord raises this for I/O errors.
            raise UserError(f"Cannot write to {directory}: {summarize_error(error)}") from error
    for message in unreadable:
        console.log_info(message)
    if unreadable and not skip_unreadable:
        raise UserError(
            f"The {len(unreadable):,} image(s) above cannot be read. Replace them and run this "
            "again, or add --skip-unreadable."
        )
    splits: dict[str, dict[str, int]] = {name: {} for name in data.splits}
    for name, file, _ in shards:
        splits[name][file] = ArrayRecordReader(str(directory / file)).num_records()
    write_json(directory / packed.MANIFEST_FILE, plan | {"splits": splits})
    (directory / packed.PLAN_FILE).unlink()
    return {
        "counts": {name: sum(x.values()) for name, x in splits.items()},
        "unreadable": unreadable,
    }


def _open_input(name: str, features: Sequence[str], tfds_data_dir: str | None) -> Dataset:
    """Opens the dataset with its class labels, which are optional if there are `features`."""
    types = dict.fromkeys(features)
    if "label" not in features:
        try:
            return open_source(name, FeatureRequest(types), tfds_data_dir=tfds_data_dir)
        except NoClassLabelsError:
            if not features:
                raise
    dataset = open_source(name, FeatureRequest(types, False), tfds_data_dir=tfds_data_dir)
    console.log_info(f"Packing {name} without class labels.")
    return dataset


def _prepare_directory(directory: Path, plan: dict[str, Any]) -> None:
    if directory.parts and directory.parts[0].endswith(":"):  # Path turns gs:// into gs:/.
        raise UserError(f"Pack into a local or mounted directory, not {directory}.")
    if (directory / packed.PLAN_FILE).exists():
        if read_json(directory / packed.PLAN_FILE) != plan:
            raise UserError(
                f"{directory} is partially packed, from other data or at another size. Remove it."
            )
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} already exists. Remove it, or choose another name.")
    directory.mkdir(parents=True, exist_ok=True)
    write_json(directory / packed.PLAN_FILE, plan)


def _write_shard(
    file: Path,
    split: Split,
    features: Sequence[str],
    size: int | None,
    skip_unreadable: bool,
    pool: Executor,
) -> Iterator[str | None]:
    """Yields once for each image: an error message if it is unreadable, and otherwise None."""

    def encode_example(index: int) -> bytes | str:
        try:
            example = split[index]
            values = {name: example.pop(name) for name in features}
            image = images.read_encoded_image(example["image"])
            return packed.encode_record(
                _encode_image(image, size), example.get("label"), compute_signature(image), values
            )
        except UserError as error:
            return str(error)

    partial_file, is_complete = file.with_name(f".{file.name}.partial"), True
    # group_size:1 allows random access, and images are compressed already.
    with contextlib.closing(
        ArrayRecordWriter(str(partial_file), "group_size:1,uncompressed")
    ) as writer:
        for start in range(0, len(split), _MAX_PENDING_IMAGES):
            for result in pool.map(
                encode_example, range(len(split))[start : start + _MAX_PENDING_IMAGES]
            ):
                if isinstance(result, bytes):
                    writer.write(result)
                is_complete &= isinstance(result, bytes)
                yield result if isinstance(result, str) else None
    if is_complete or skip_unreadable:
        partial_file.replace(file)


def _encode_image(image: EncodedImage, size: int | None) -> EncodedImage:
    """Returns the bytes to store. Always decodes the image, to verify that it is readable."""
    if encoded := encode_samples(image, size):
        return encoded
    with images.translate_decoder_errors(image.name):
        array = images.get_raw_array(image)
    channels = 3 if array is None else np.atleast_3d(array).shape[-1]
    shape = (0, 0)

    def select_full_image(height: int, width: int) -> tuple[int, int, int, int]:
        nonlocal shape
        shape = height, width
        return 0, 0, height, width

    pixels = RegionReader(channels, upright=True).read(
        image, select_full_image, (size or 1, size or 1)
    )
    scale = (size or min(shape)) / min(shape)
    if scale >= 1 and isinstance(image.content, bytes):
        return image
    if scale < 1:
        pixels = resize(pixels, (round(shape[0] * scale), round(shape[1] * scale)), "bicubic")
    file = io.BytesIO()
    if array is None:
        Image.fromarray(pixels).save(file, "JPEG", quality=_JPEG_QUALITY)
    else:
        np.save(file, pixels)
    return EncodedImage(image.name, file.getvalue())
