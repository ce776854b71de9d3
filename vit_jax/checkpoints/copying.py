"""Copies and moves a run's checkpoints, so that an incomplete one never appears committed."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vit_jax.filesystem import is_gcs_path
from vit_jax.workdir import COMMIT_MARKER_FILE


def copy_checkpoint(source: Path, destination: Path) -> None:
    """Commits the copy as Orbax does: by renaming it or, in a bucket, by its marker file."""
    if is_gcs_path(destination):
        _copy_tree(source, destination, excluded_name=COMMIT_MARKER_FILE)
        (destination / COMMIT_MARKER_FILE).write_text("")
        return
    staging = destination.parents[1] / f".{destination.name}.partial"
    _copy_tree(source, staging)
    destination.parent.mkdir(exist_ok=True)
    staging.rename(destination)


def move_checkpoint(source: Path, destination: Path) -> None:
    """Moves a checkpoint within one workdir, and creates the parents of `destination`."""
    if not is_gcs_path(source):
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)
        return
    bucket_path: Any = source  # A bucket has neither atomic renames nor empty directories.
    copy_checkpoint(source, destination)
    (source / COMMIT_MARKER_FILE).unlink()
    bucket_path.rmtree()


def copy_files(source: Path, destination: Path, names: Iterable[str]) -> None:
    """Copies those of the files `names` that exist from one directory to another."""
    destination.mkdir(parents=True, exist_ok=True)
    for name in (name for name in names if (source / name).exists()):
        with (source / name).open("rb") as reader, (destination / name).open("wb") as writer:
            shutil.copyfileobj(reader, writer)


def _copy_tree(source: Path, destination: Path, excluded_name: str = "") -> None:
    for path in source.iterdir():
        if path.is_dir():
            _copy_tree(path, destination / path.name)
        elif path.name != excluded_name:
            copy_files(source, destination, [path.name])
