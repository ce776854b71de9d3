"""Lists the image files in a directory tree."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from vit_jax.data.codecs.images import SUFFIXES
from vit_jax.errors import UserError

# Skipping these would silently drop images.
_UNSUPPORTED_SUFFIXES = (".jxl", ".jp2", ".dcm")


def list_entries(directory: str | os.PathLike) -> list[os.DirEntry]:
    """Lists `directory`, without workdirs, hidden files and operating system metadata."""
    with os.scandir(os.fspath(directory)) as iterator:
        visible = [x for x in iterator if not x.name.startswith((".", "__MACOSX", "@eaDir"))]
    return [x for x in visible if not (x.is_dir() and _is_workdir(x.path))]


def _is_workdir(directory: str) -> bool:
    """A run or a sweep contains images, such as batch.png, that are not data."""
    manifests = (Path(directory, name) for name in ("run.json", "sweep.json"))
    return any(x.is_file() and b'"vit_jax_format"' in x.read_bytes() for x in manifests)


def is_image(entry: os.DirEntry) -> bool:
    name = entry.name.lower()
    if name.endswith(SUFFIXES):
        return True
    if name.endswith(_UNSUPPORTED_SUFFIXES):
        raise UserError(f"Cannot read {entry.path}. Convert such files to JPEG or PNG.")
    return False


def walk_images(directory: str | os.PathLike, skipped: list[str] | None = None) -> Iterator[str]:
    """Walks a directory tree.

    Args:
        directory: The root of the tree.
        skipped: If given, receives the paths of the files that are not images.

    Yields:
        The path of each image, in no particular order.
    """
    for entry in list_entries(directory):
        if entry.is_dir():
            yield from walk_images(entry.path, skipped)
        elif is_image(entry):
            yield entry.path
        elif skipped is not None:
            skipped.append(entry.path)


def find_images(paths: Iterable[str | os.PathLike]) -> list[str]:
    """Expands directories to the images that they contain, recursively.

    Args:
        paths: Image files and directories.

    Returns:
        Image paths. Those from one directory are in natural sort order.
    """
    images: list[str] = []
    for path in map(str, paths):
        if not os.path.exists(path):
            raise UserError(f"There is no file or directory {path}.")
        matches = (
            sorted(walk_images(path), key=get_natural_sort_key) if os.path.isdir(path) else [path]
        )
        if not matches:
            raise UserError(f"There are no images in {path}.")
        images += matches
    return images


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that orders "2" before "10"."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
