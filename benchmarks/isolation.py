"""Runs each library's candidates in a separate process, to isolate memory and threads."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib
import multiprocessing
import os
import resource
import warnings
from collections.abc import Callable
from typing import Any

from benchmarks.cases import Case
from vit_jax.runtime import allocator


class CandidateProcess(contextlib.AbstractContextManager):
    """A worker process that creates candidates from one module, by function name.

    Args:
        module: The module name within `benchmarks`.
        tune_allocator: If true, use the glibc settings of `vit-jax`, which speed up every library.
    """

    def __init__(self, module: str, tune_allocator: bool = True):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the GPU.
        self._module = f"benchmarks.{module}"
        self._pool = concurrent.futures.ProcessPoolExecutor(
            1,
            multiprocessing.get_context("spawn"),
            allocator.retain_freed_memory if tune_allocator else None,
        )

    def get_candidate(self, function_name: str, case: Case) -> "RemoteCandidate":
        return RemoteCandidate(
            functools.partial(self._run_in_worker, _measure_seconds_per_call, function_name, case)
        )

    def compile(self, function_name: str, case: Case) -> None:
        self._run_in_worker(_compile, function_name, case)

    def profile_kernels(self, function_name: str, case: Case) -> dict[str, float]:
        return self._run_in_worker(_profile_kernels, function_name, case)

    def call_function(self, function_name: str) -> Any:
        return self._run_in_worker(_call_function, function_name)

    def get_peak_bytes(self) -> int:
        """Returns peak device memory on a GPU, and the peak RSS of the process on a CPU."""
        return self.call_function("get_peak_device_bytes") or self._run_in_worker(
            _get_peak_resident_bytes
        )

    def _run_in_worker(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._pool.submit(function, self._module, *arguments).result()

    def close(self) -> None:
        self._pool.shutdown()

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclasses.dataclass(frozen=True)
class RemoteCandidate:
    """A proxy for a `Candidate` in a worker process."""

    measure_seconds_per_call: Callable[[int], float]


def _call_function(module: str, function_name: str, *arguments: object) -> Any:
    warnings.simplefilter("ignore")  # The reference exporters warn on every model.
    return getattr(importlib.import_module(module), function_name)(*arguments)


_get_cached_candidate = functools.cache(_call_function)


def _measure_seconds_per_call(
    module: str, function_name: str, case: Case, call_count: int
) -> float:
    return _get_cached_candidate(module, function_name, case).measure_seconds_per_call(call_count)


def _compile(module: str, function_name: str, case: Case) -> None:
    _get_cached_candidate(module, function_name, case).compile()


def _profile_kernels(module: str, function_name: str, case: Case) -> dict[str, float]:
    return _call_function(
        "benchmarks.kernel_profile",
        "profile_kernels",
        _get_cached_candidate(module, function_name, case),
    )


def _get_peak_resident_bytes(_: str) -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
