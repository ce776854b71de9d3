"""Local and Cloud Storage paths, atomic writes and JSON files."""

import contextlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from vit_jax.errors import UserError, summarize_error


def resolve_directory(name: str | os.PathLike) -> Path:
    """Resolves a directory name to a path object.

    Args:
        name: A local path or a gs:// URL.

    Returns:
        A `Path`, or for a URL an `epath.Path`, which has the `Path` methods that vit-jax uses.
    """
    if "://" not in os.fspath(name):
        return Path(name).expanduser()
    if not is_gcs_path(name):
        raise UserError(
            f"{name} is not a local or gs:// directory. Mount it, and pass the mount path."
        )
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{name} needs the gcs extra: pip install 'vit-jax[gcs]'")
    import fsspec.config
    from etils import epath

    # Writes by Orbax and other hosts bypass gcsfs, whose cached listings never expire by default.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return cast(Path, epath.Path(name))


def get_absolute_path(path: Path) -> Path:
    """Makes a path absolute.

    Args:
        path: A local or gs:// path.

    Returns:
        The resolved local path, or the gs:// path unchanged.
    """
    return path if is_gcs_path(path) else path.resolve()


def is_gcs_path(path: str | os.PathLike) -> bool:
    """Checks whether a path is in Cloud Storage.

    Args:
        path: A local path or a URL.

    Returns:
        True for a gs:// URL.
    """
    return os.fspath(path).startswith("gs://")


@contextlib.contextmanager
def stage_output(destination: str | os.PathLike) -> Iterator[Path]:
    """Stages a new file or directory, and renames it to `destination` on success.

    Args:
        destination: A local path that does not exist.

    Yields:
        The temporary path to write to. Sibling files of that path are moved with it.
    """
    if "://" in os.fspath(destination):
        raise UserError(f"Write to a local or mounted path, not {destination}.")
    target = Path(os.path.abspath(os.path.expanduser(destination)))
    _require_nonexistent(target)
    existing_ancestor = next(parent for parent in target.parents if parent.exists())
    with tempfile.TemporaryDirectory(
        prefix=f".{target.name}.partial-", dir=existing_ancestor
    ) as staging_directory:
        yield Path(staging_directory, target.name)
        staged_paths = sorted(
            Path(staging_directory).iterdir(), key=lambda path: path.name == target.name
        )
        for path in staged_paths:
            _require_nonexistent(target.with_name(path.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        for path in staged_paths:
            path.rename(target.with_name(path.name))


def _require_nonexistent(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} already exists. Remove it, or choose another name.")


def write_atomically(file: Path, content: bytes) -> None:
    """Replaces a file. If the write fails or the process is killed, the old content remains.

    Args:
        file: A local or gs:// path.
        content: The new content.
    """
    if is_gcs_path(file):  # Uploads are atomic.
        file.write_bytes(content)
        return
    temporary_file = file.with_name(f".{file.name}.partial")
    try:
        temporary_file.write_bytes(content)
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    """Writes a JSON object atomically.

    Args:
        file: A local or gs:// path.
        content: The object to serialize.
    """
    write_atomically(file, (json.dumps(content, indent=2) + "\n").encode())


def read_json(file: Path, required_keys: Iterable[str] = ()) -> dict[str, Any]:
    """Reads a JSON object, and raises a `UserError` if it is malformed.

    Args:
        file: A local or gs:// path.
        required_keys: The keys that the object must have.

    Returns:
        The parsed object.
    """
    try:
        content = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {summarize_error(error)}") from error
    require_keys(content, required_keys, file)
    return content


def require_keys(content: Mapping[str, Any], keys: Iterable[str], file: Path) -> None:
    """Raises a `UserError` if a JSON object lacks a required key.

    Args:
        content: The parsed object.
        keys: The required keys.
        file: The source file, for the error message.
    """
    if missing_keys := [key for key in keys if key not in content]:
        raise UserError(f"{file} is damaged: it has no key {', '.join(map(repr, missing_keys))}.")
