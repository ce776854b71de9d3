"""Locates and executes config and experiment files."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any, Literal

from vit_jax.errors import UserError, format_suggestion

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# configs/ and experiments/ are inside an installed package, and next to it in a checkout.
_SCRIPT_ROOT = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "configs").is_dir() else _PACKAGE_DIRECTORY.parent
)
EXECUTED_FILES: set[Path] = set()  # Those of `import_file`, which are not in `sys.modules`.


def find_script(name: str, kind: Literal["config", "experiment"]) -> Path:
    """Locates a config or experiment file.

    Args:
        name: A file path, or the name of a bundled file.
        kind: Which bundled directory to search.

    Returns:
        The path of the file.
    """
    if (file := Path(name).expanduser()).is_file():
        return file
    bundled_files = {file.stem: file for file in sorted((_SCRIPT_ROOT / f"{kind}s").glob("*.py"))}
    short_name = name.removeprefix(f"{kind}s/").removesuffix(".py")
    if short_name not in bundled_files:
        raise UserError(
            f"There is no {kind} '{name}'. {format_suggestion(short_name, bundled_files)}"
        )
    return bundled_files[short_name]


def import_file(file: str | os.PathLike) -> dict[str, Any]:
    """Executes a user's Python file. Like a script, it can import modules from its directory.

    Args:
        file: The path of the file.

    Returns:
        The file's global namespace.
    """
    if not Path(file).is_file():
        raise UserError(f"There is no file {file}.")
    directory = Path(file).resolve().parent
    if str(directory) not in sys.path and directory not in (
        _SCRIPT_ROOT / "configs",
        _SCRIPT_ROOT / "experiments",
    ):
        sys.path.append(str(directory))
    EXECUTED_FILES.add(Path(file).resolve())
    return runpy.run_path(os.fspath(file))
