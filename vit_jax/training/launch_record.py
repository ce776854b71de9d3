"""Records what each launch of a run executed: its command, code, libraries and hardware."""

import datetime
import hashlib
import importlib.metadata
import inspect
import os
import platform
import site
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import jax

import vit_jax
from vit_jax import user_modules
from vit_jax.console import log_info
from vit_jax.filesystem import read_json, write_json
from vit_jax.runtime import hardware
from vit_jax.workdir import LAUNCHES_FILE

_LIBRARIES = (
    "jax jaxlib flax optax orbax-checkpoint grain tensorflow-datasets ml-collections numpy pillow"
).split()
_PACKAGE_DIRECTORY = Path(vit_jax.__file__).resolve().parent
_GIT_TIMEOUT_SECONDS = 10


def record_launch(workdir: Path, step: int) -> None:
    """Appends this launch to launches.json, and logs the files that changed since the last one."""
    file, digests = workdir / LAUNCHES_FILE, _hash_user_files()
    launches = read_json(file, ["launches"])["launches"] if file.exists() else []
    for path, digest in launches[-1]["files"].items() if launches else ():
        if digests.get(path, digest) != digest:
            log_info(f"{path} has changed since the previous launch of this run.")
    directories = dict.fromkeys([_PACKAGE_DIRECTORY, *(Path(path).parent for path in digests)])
    repositories = filter(None, map(_describe_repository, directories))
    launch = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": sys.argv,  # In a sweep's worker process, these are the sweep's arguments.
        "directory": os.getcwd(),
        "git": dict(repositories),
        "files": digests,
        "versions": {
            "python": platform.python_version(),
            "vit-jax": vit_jax.__version__,
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        "hardware": {
            "platform": platform.platform(),
            "device": jax.local_devices()[0].device_kind,
            "device_count": jax.device_count(),
            "process_count": jax.process_count(),
            "cpu_count": hardware.get_cpu_count(),
        },
    }
    write_json(file, {"launches": [*launches, launch]})


def _hash_user_files() -> dict[str, str]:
    """Returns the SHA-256 of each executed file that is not part of an installed package."""
    installed = (
        *site.getsitepackages(),
        site.getusersitepackages(),
        *map(sysconfig.get_path, ("stdlib", "scripts")),
        str(Path(vit_jax.__file__).parent),
    )
    # A static lookup does not trigger the import behind a lazy module.
    names = [inspect.getattr_static(x, "__file__", None) for x in list(sys.modules.values())]
    prefixes = tuple(os.path.join(directory, "") for directory in installed)
    imported = {Path(x) for x in names if isinstance(x, str) and not x.startswith(prefixes)}
    return {
        str(path.resolve()): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(imported | user_modules.EXECUTED_FILES)
        if path.is_file()
    }


def _describe_repository(directory: Path) -> tuple[str, dict[str, Any]] | None:
    """Returns the root and the state of the git repository that tracks files in `directory`."""

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(directory), *arguments]
        options: Any = dict(capture_output=True, check=True, timeout=_GIT_TIMEOUT_SECONDS)
        return os.fsdecode(subprocess.run(command, **options).stdout).strip()

    try:
        if not run_git("ls-files", "*.py"):  # Such as a virtual environment inside a repository.
            return None
        root, commit = run_git("rev-parse", "--show-toplevel", "HEAD").rsplit("\n", 1)
        is_modified = bool(run_git("status", "--porcelain", "--untracked-files=no"))
    except (OSError, subprocess.SubprocessError):  # There is no git, repository or commit.
        return None
    return root, {"commit": commit, "is_modified": is_modified}
