"""Presents checkpoint directories to Orbax under paths that it interprets literally.

Orbax expands glob patterns in a directory's path, TensorStore splits it at backslashes, and etils
parses `/gs/...` as a URI. Such a directory is passed as a symlink in the temporary directory.
"""

import asyncio
import concurrent.futures
import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from orbax.checkpoint.type_handlers import get_ts_context, merge_ocdbt_per_process_files

from vit_jax.errors import UserError
from vit_jax.filesystem import get_absolute_path, is_gcs_path

MANIFEST_NAME = "manifest.ocdbt"  # Orbax finalizes a tree by merging per-process manifests.

_LITERAL_PATH = re.compile(r"(?!/(gs|s3|az|hf)/)[\w ./:,=+@~()-]+")
_TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"


@contextlib.contextmanager
def alias_directory(directory: Path) -> Iterator[Path]:
    """Yields an absolute path to the existing `directory` that Orbax interprets literally."""
    directory = get_absolute_path(directory)
    if is_gcs_path(directory) or _LITERAL_PATH.fullmatch(directory.as_posix()):
        yield directory
        return
    with _create_link_directory() as link_directory:
        (link := link_directory / "directory").symlink_to(directory, target_is_directory=True)
        yield link


@contextlib.contextmanager
def alias_checkpoint(checkpoint: Path) -> Iterator[Path]:
    """Yields a path from which Orbax can read `checkpoint`, which is not modified.

    A checkpoint that was saved under a misinterpreted path has only per-process manifests. They
    are merged in a temporary tree of symlinks.
    """
    checkpoint = get_absolute_path(checkpoint)
    trees = [] if is_gcs_path(checkpoint) else [x.parent for x in checkpoint.glob("*/_METADATA")]
    if all((tree / MANIFEST_NAME).exists() for tree in trees):
        with alias_directory(checkpoint) as alias:
            yield alias
        return
    with _create_link_directory() as link_directory:
        overlay = link_directory / "checkpoint"
        _link_entries(overlay, [x for x in checkpoint.iterdir() if x not in trees])
        for tree in trees:
            _link_entries(overlay / tree.name, [*_find_displaced_entries(tree), *tree.iterdir()])
            if not (tree / MANIFEST_NAME).exists():
                _merge_manifests(overlay / tree.name)
        yield overlay


def _find_displaced_entries(tree: Path) -> list[Path]:
    """Lists the entries of `tree` that TensorStore wrote with backslashes replaced by slashes."""
    temporary_path = f"{tree.parent}{_TEMPORARY_SUFFIX}/{tree.name}{_TEMPORARY_SUFFIX}"
    return list(Path(temporary_path.replace("\\", "/")).glob("*")) if "\\" in temporary_path else []


def _link_entries(directory: Path, targets: list[Path]) -> None:
    directory.mkdir()
    for name, target in {target.name: target for target in targets}.items():
        (directory / name).symlink_to(target, target_is_directory=target.is_dir())


def _merge_manifests(tree: Path) -> None:
    merge = merge_ocdbt_per_process_files(
        tree, get_ts_context(), use_zarr3=True, enable_validation=False
    )
    with concurrent.futures.ThreadPoolExecutor(1) as executor:  # Notebooks already run a loop.
        executor.submit(asyncio.run, merge).result()


@contextlib.contextmanager
def _create_link_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="vit-jax-") as name:
        if not _LITERAL_PATH.fullmatch(Path(name).as_posix()):
            raise UserError(
                f"Orbax cannot use the temporary directory {name}. Set TMPDIR to a path without "
                "special characters."
            )
        yield Path(name)
