"""Runs Python modules as subprocesses, and times them from launch to exit."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

# The glibc settings that `vit-jax` applies to itself, so that PyTorch also benefits from them.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def time_training(
    config: str, fields: Mapping[str, Any], cache_directory: str = ""
) -> dict[str, float]:
    """Runs `vit-jax train`.

    Args:
        config: The config name.
        fields: Config overrides by dotted name.
        cache_directory: The compilation cache. Defaults to a new, empty one.

    Returns:
        The final metrics, and the wall time as `seconds`.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        variables = {"JAX_COMPILATION_CACHE_DIR": cache_directory or f"{temporary_directory}/cache"}
        return _time_command(
            create_train_command(config, fields, f"{temporary_directory}/run"), variables
        )


def create_train_command(config: str, fields: Mapping[str, Any], workdir: object) -> list[str]:
    """Returns the module name and arguments of a `vit-jax train` command."""
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    return ["vit_jax", "train", f"--config={config}", f"--workdir={workdir}", "--json", *flags]


def time_reference_script(module: str, *arguments: object) -> dict[str, float]:
    """Runs `benchmarks.<module>`, and returns its JSON output and the wall time as `seconds`."""
    return _time_command([f"benchmarks.{module}", *arguments], TUNED_ALLOCATOR)


def format_top1(runs: Sequence[Mapping[str, float]]) -> str:
    """Formats the mean top-1 accuracy of `runs`, followed by that of each run."""
    accuracies = [run["eval/top1"] for run in runs]
    return f"{statistics.mean(accuracies):.2%} ({', '.join(f'{x:.2%}' for x in accuracies)})"


def run_module(
    module_and_arguments: Sequence[object], variables: Mapping[str, str] | None = None
) -> str:
    """Runs `python -m` with additional environment `variables`, and returns its stdout."""
    command = [sys.executable, "-m", *map(str, module_and_arguments)]
    result = subprocess.run(
        command, env=create_environment(variables), capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def measure_peak_rss(*arguments: object) -> int:
    """Runs Python with `arguments`, and returns the peak RSS of that process in bytes."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return 1024 * usage.ru_maxrss


def create_environment(variables: Mapping[str, str] | None) -> dict[str, str]:
    return {**os.environ, **(variables or {})}


def _time_command(command: Sequence[object], variables: Mapping[str, str]) -> dict[str, float]:
    start_time = time.perf_counter()
    return json.loads(run_module(command, variables)) | {
        "seconds": time.perf_counter() - start_time
    }
