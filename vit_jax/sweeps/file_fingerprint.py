"""Fingerprints local data and weights, independently of their location and modification times."""

import contextlib
import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vit_jax.data.sources.registry import open_dataset
from vit_jax.errors import UserError
from vit_jax.reports.records import SWEEP_FILE
from vit_jax.workdir import CHECKPOINTS_DIRECTORY, MANIFEST_FILE

# Every file's name and size count. Content is sampled, to bound the time on large datasets.
_MAX_SAMPLED_FILES = 512
_SAMPLED_BYTES = 2**20  # From each end of a file.
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")


def fingerprint_files(name: str) -> str | None:
    """Takes a directory, a file or a pattern. Returns None if `name` matches no local file."""
    path = Path(name).expanduser()
    if (path / MANIFEST_FILE).is_file():  # A run's logs and report are not part of its weights.
        path /= CHECKPOINTS_DIRECTORY
    if path.is_dir():
        files = {str(file.relative_to(path)): file for file in _list_files(path)}
    else:
        pattern = re.sub(r"\{\d+\.\.\d+\}", "*", str(path))
        matches = [path] if path.is_file() else map(Path, sorted(glob.glob(pattern)))
        files = {
            f"{index}:{file.name}": file for index, file in enumerate(matches) if file.is_file()
        }
    if not files:
        return None
    digest, sampled = hashlib.sha256(), set(_sample(list(files)))
    for relative_path, file in files.items():
        digest.update(ascii((relative_path, file.stat().st_size)).encode())
        if file.suffix.lower() in _TABLE_SUFFIXES:
            digest.update(file.read_bytes())
        elif relative_path in sampled:
            digest.update(_read_ends(file))
    if path.is_file() and path.suffix.lower() in _TABLE_SUFFIXES:
        for file in _sample_table_images(name):
            digest.update(_read_ends(file))
    return digest.hexdigest()


def _sample_table_images(table: str) -> Iterator[Path]:
    with contextlib.suppress(UserError):  # The trial that reads the table reports the error.
        for split in open_dataset(table).splits.values():
            for image in (split[index]["image"] for index in _sample(range(len(split)))):
                if isinstance(image, str | os.PathLike) and Path(image).is_file():
                    yield Path(image)


def _list_files(directory: Path) -> Iterator[Path]:
    """Skips hidden entries, and the runs and sweeps inside `directory`."""
    visited = set()
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        if MANIFEST_FILE in file_names or SWEEP_FILE in file_names or parent.resolve() in visited:
            directory_names.clear()
            continue
        visited.add(parent.resolve())
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        files = (parent / name for name in sorted(file_names) if not name.startswith("."))
        yield from filter(Path.is_file, files)


def _sample[T](items: Sequence[T]) -> Sequence[T]:
    return items[:: 1 + len(items) // _MAX_SAMPLED_FILES]


def _read_ends(file: Path) -> bytes:
    with file.open("rb") as stream:
        start = stream.read(_SAMPLED_BYTES)
        stream.seek(max(len(start), file.stat().st_size - _SAMPLED_BYTES))
        return start + stream.read()
