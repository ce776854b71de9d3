"""Reads and writes .npz archives, with vit-jax metadata that NumPy ignores."""

import contextlib
import json
import math
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.lib import format as npy

from vit_jax.errors import UserError, summarize_error
from vit_jax.formats.tensors import LazyTensors, Shape

# The metadata is JSON in the members' comments. Google's loader would treat an extra member as a
# parameter.
_MAX_COMMENT_BYTES = 60_000
_METADATA_PREFIX = b'{"vit_jax_format"'


@contextlib.contextmanager
def open_archive(file: Path) -> Iterator[tuple[LazyTensors, dict[str, Any] | None]]:
    """Yields the tensors in `file`, and its metadata or None."""
    read_lock = threading.Lock()  # Concurrent reads are corrupted in some Python releases.
    try:
        with zipfile.ZipFile(file) as archive:
            members = {
                member.filename.removesuffix(".npy"): member for member in archive.infolist()
            }
            if not all(member.filename.endswith(".npy") for member in members.values()):
                raise UserError(f"{file} is a zip file, but not an .npz. Pickles are never read.")

            def read_shape(name: str) -> Shape:
                with archive.open(members[name]) as stream:
                    return _read_validated_shape(stream, name, members[name].file_size)

            def read_tensor(name: str) -> np.ndarray:
                with read_lock, archive.open(members[name]) as stream:
                    array = npy.read_array(stream, allow_pickle=False)
                # NumPy's format has no name for bfloat16.
                return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array

            metadata = b"".join(member.comment for member in members.values())
            tensors = LazyTensors({name: read_shape(name) for name in members}, read_tensor)
            yield tensors, json.loads(metadata) if metadata.startswith(_METADATA_PREFIX) else None
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise UserError(
            f"{file} is not a valid .npz file ({summarize_error(error)}). It may be truncated, or "
            f"be "
            "a pickle, which is never read."
        ) from error


def write_archive(file: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, Any]) -> None:
    """Creates `file` from `arrays`, with `metadata` in the zip comments."""
    remaining = json.dumps(metadata).encode()
    if len(remaining) > _MAX_COMMENT_BYTES * len(arrays):
        raise UserError("The class names are too long to store in an .npz file.")
    with zipfile.ZipFile(file, "x") as archive:
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            member.comment, remaining = (
                remaining[:_MAX_COMMENT_BYTES],
                remaining[_MAX_COMMENT_BYTES:],
            )
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, np.ascontiguousarray(array), allow_pickle=False)


def _read_validated_shape(stream: IO[bytes], name: str, stored_bytes: int) -> Shape:
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise UserError(f"{name} is a pickle. It is not read, because opening one can run code.")
    if math.prod(shape) * dtype.itemsize > stored_bytes:
        raise UserError(f"{name} declares the shape {shape}, but has only {stored_bytes:,} bytes.")
    return shape
