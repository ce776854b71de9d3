"""An on-disk cache of data derived from a data file, such as its record offsets."""

import bisect
import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from vit_jax.process import get_cache_directory

_CACHE_VERSION = 2


def get_file_cache_directory(
    file: str | os.PathLike, populate: Callable[[Path], object], variant: tuple = ()
) -> Path:
    """Returns a directory that `populate` writes once per file size, mtime and `variant`."""
    stat = os.stat(file)
    key = os.path.realpath(file), stat.st_size, stat.st_mtime_ns, *variant
    return get_cached_directory(key, populate)


def get_cached_directory(key: tuple, populate: Callable[[Path], object]) -> Path:
    """Returns the cache directory of `key`, creating it atomically on a cache miss.

    Args:
        key: Identifies the contents by its `ascii` representation.
        populate: Writes the contents into the directory that it receives.

    Returns:
        The populated directory.
    """
    digest = hashlib.sha256(ascii((_CACHE_VERSION, *key)).encode()).hexdigest()
    directory = get_cache_directory() / "data" / digest[:32]
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory.parent) as temporary:
            (staging_directory := Path(temporary, "staging")).mkdir()
            populate(staging_directory)
            if not directory.exists():  # Another process may have created it meanwhile.
                staging_directory.rename(directory)
    return directory


def load_index(
    file: str | os.PathLike, scan: Callable[[Path], Mapping[str, Sequence]], variant: tuple = ()
) -> tuple[Path, dict[str, np.ndarray]]:
    """Returns the cache directory, where `scan` may write files, and the columns it returned."""

    def write_index(directory: Path) -> None:
        np.savez(directory / "index.npz", allow_pickle=False, **scan(directory))

    directory = get_file_cache_directory(file, write_index, variant)
    with np.load(directory / "index.npz") as index:
        return directory, dict(index)


def read_span(file: str | os.PathLike, offset: int, length: int) -> bytes:
    # Reopened on each call: a dataset may have more shards than the file descriptor limit.
    with open(file, "rb", buffering=0) as stream:
        stream.seek(offset)
        return stream.read(length)


def create_shard_locator(sizes: Sequence[int]) -> Callable[[int], tuple[int, int]]:
    """Returns a function from a global index to (shard index, row) for shards of these `sizes`."""
    starts = [0, *itertools.accumulate(sizes)]

    def locate_row(index: int) -> tuple[int, int]:
        shard_index = bisect.bisect_right(starts, index) - 1
        return shard_index, index - starts[shard_index]

    return locate_row
