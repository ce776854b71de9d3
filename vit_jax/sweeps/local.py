"""Runs trials locally, in persistent worker processes that reuse compiled programs."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax import process
from vit_jax.errors import UserError
from vit_jax.sweeps.execution import run_trial
from vit_jax.sweeps.experiment import Source
from vit_jax.sweeps.trials import ResolvedTrial


class _Worker:
    """A single-process pool, so that a crash (such as out of memory) fails only one trial."""

    def __init__(self, allocation: dict[str, list[int]]):
        context = multiprocessing.get_context("spawn")
        self.allocation = allocation
        self.pool = concurrent.futures.ProcessPoolExecutor(1, context, _init_worker, (allocation,))
        with process.hide_main_module():
            self._pid = self.pool.submit(os.getpid)

    def interrupt(self) -> None:
        with contextlib.suppress(ProcessLookupError, concurrent.futures.BrokenExecutor):
            os.kill(self._pid.result(), signal.SIGTERM)


class LocalExecutor(contextlib.AbstractContextManager):
    def __init__(self, source: Source, sweep_directory: Path, count: int):
        self._source, self._sweep_directory = source, sweep_directory
        self._free_allocations = _partition_resources(count)
        self._idle: list[_Worker] = []
        self._busy: dict[concurrent.futures.Future, tuple[_Worker, str]] = {}

    def has_capacity(self) -> bool:
        return bool(self._idle or self._free_allocations)

    def start(self, resolved_trial: ResolvedTrial) -> None:
        worker = self._idle.pop() if self._idle else _Worker(self._free_allocations.pop())
        future = worker.pool.submit(run_trial, self._source, resolved_trial, self._sweep_directory)
        self._busy[future] = worker, resolved_trial["name"]

    def wait(self) -> list[str]:
        """Blocks until a trial finishes or fails, and returns the names of all that have."""
        names = []
        for future in concurrent.futures.wait(self._busy, return_when="FIRST_COMPLETED").done:
            worker, name = self._busy.pop(future)
            names.append(name)
            if future.exception():
                worker.pool.shutdown()
                self._free_allocations.append(worker.allocation)
            else:
                self._idle.append(worker)
        return names

    def __exit__(self, *exception: object) -> None:
        """Sends SIGTERM to running trials, and waits for them to save a checkpoint."""
        busy = [worker for worker, _ in self._busy.values()]
        for worker in busy:
            worker.interrupt()
        for worker in busy + self._idle:
            worker.pool.shutdown()


def _partition_resources(count: int) -> list[dict[str, list[int]]]:
    """Returns the GPU or core IDs allocated to each of `count` workers."""
    if count == 1:
        return [{}]
    probe_worker = _Worker({})  # Listing devices acquires them, so use a subprocess.
    with probe_worker.pool:
        kind, units = probe_worker.pool.submit(_list_compute_units).result()
    if len(units) < count:
        raise UserError(f"--parallel={count} needs as many {kind}, and there are {len(units)}.")
    return [{kind: part.tolist()} for part in np.array_split(units, count)]


def _list_compute_units() -> tuple[str, list[Any]]:
    if jax.default_backend() == "gpu":
        return "GPUs", [device.local_hardware_id for device in jax.local_devices()]
    if jax.default_backend() == "cpu":
        has_affinity = hasattr(os, "sched_getaffinity")
        return "cores", sorted(
            os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
        )
    return "hosts", [0]  # One process holds all of a host's TPUs.


def _init_worker(allocation: dict[str, list[int]]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent forwards it as SIGTERM.
    process.exit_with_parent()
    process.configure_cli_process()
    if "GPUs" in allocation:
        for vendor in ("cuda", "rocm"):
            jax.config.update(
                f"jax_{vendor}_visible_devices", ",".join(map(str, allocation["GPUs"]))
            )
    if "cores" in allocation and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, allocation["cores"])
