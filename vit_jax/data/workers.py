"""Loads chunks in Grain's threads or processes, and collates them in order."""

import contextlib
import itertools
import math
import multiprocessing.util
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from typing import Any

import grain
import jax

from vit_jax import process
from vit_jax.errors import UserError
from vit_jax.runtime import hardware

MAX_THREADS = 4  # More threads only contend for the GIL, and starve the training loop.
_MAX_PROCESSES = 48
_SHARED_MEMORY_DIRECTORY, _SHARED_BYTES_PER_PROCESS = "/dev/shm", 2**27
_PREFETCH_BATCH_COUNT = 2


def get_default_worker_count(image_count: int, size: tuple[int, int] | None = None) -> int:
    """Returns the worker count for loading `image_count` images of resolution `size`."""
    # Processes take seconds to start, and a CPU that also runs the model needs few images.
    # Small images are bound by the GIL, so a second thread halves the throughput.
    threads = 1 if size and max(size) <= 64 else min(hardware.get_cpu_count(), MAX_THREADS)
    if jax.default_backend() == "cpu" or image_count < 50_000:
        return threads
    free_bytes = (
        shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free
        if os.path.isdir(_SHARED_MEMORY_DIRECTORY)
        else 0
    )
    processes = min(
        hardware.get_cpu_count() - 2, _MAX_PROCESSES, free_bytes // _SHARED_BYTES_PER_PROCESS
    )
    return processes if processes > MAX_THREADS else threads


def get_process_count(workers: int) -> int:
    """Returns the number of processes that `workers` workers run in."""
    return workers if workers > MAX_THREADS else 1


@contextlib.contextmanager
def prefetch_batches(
    load_chunk: Callable[[int], Any],
    chunk_indices: range,
    chunks_per_batch: int,
    collate: Callable[[Any], Any],
    workers: int,
) -> Iterator[Iterator[Any]]:
    """Yields a prefetching iterator of `collate` applied to each `chunks_per_batch` chunks."""
    chunks = grain.MapDataset.range(chunk_indices.start, chunk_indices.stop).map(load_chunk)
    if has_processes := get_process_count(workers) > 1:
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=2)
        loaded = chunks.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(
            options, _initialize_worker
        )
    else:
        loaded = chunks.to_iter_dataset(grain.ReadOptions(workers, 3 * workers))
    batches = grain.experimental.ThreadPrefetchIterDataset(
        loaded.batch(chunks_per_batch, batch_fn=list).map(collate),
        prefetch_buffer_size=_PREFETCH_BATCH_COUNT,
    )
    with contextlib.closing(iter(batches)) as iterator:
        initial_batches = []
        if has_processes:
            with process.hide_main_module():  # Until each process has returned a chunk.
                initial_batches = list(
                    itertools.islice(
                        _translate_worker_errors(iterator), math.ceil(workers / chunks_per_batch)
                    )
                )
        yield _translate_worker_errors(itertools.chain(iter(initial_batches), iterator))


def _translate_worker_errors(batches: Iterator[Any]) -> Iterator[Any]:
    try:
        for batch in batches:  # noqa: UP028  `yield from` would propagate close() to `batches`.
            yield batch
    except RuntimeError as error:
        if "terminated unexpectedly" not in str(error):
            raise
        raise UserError("A data worker died, perhaps for lack of memory. Lower workers.") from error


def _initialize_worker(*_: int) -> None:
    """Ignores SIGINT and SIGTERM, which the parent handles, and exits if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Grain joins workers sequentially, so they skip JAX's one-second teardown. Grain checks the
    # exit status only if a worker exits unexpectedly.
    multiprocessing.util.Finalize(None, os._exit, args=(1,), exitpriority=-100)
    process.exit_with_parent()
