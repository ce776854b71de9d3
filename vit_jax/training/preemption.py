"""Turns signals and a timer into requests to save or stop between two steps."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.runtime import distributed, sharding

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Request(NamedTuple):
    stop_signal: int = 0
    should_save: bool = False


class PreemptionHandler(contextlib.AbstractContextManager):
    """Defers SIGTERM and Ctrl-C until `poll`. A second Ctrl-C interrupts immediately."""

    def __init__(self, mesh: Mesh, save_interval_minutes: float | None):
        self._mesh = mesh
        self._save_interval_seconds = 60 * (save_interval_minutes or float("inf"))
        self._signal, self._defers_signals = 0, True
        self._reduce_max = jax.jit(
            lambda x: x.max(0), out_shardings=sharding.get_replicated_sharding(mesh)
        )
        self._last_save_time = time.monotonic()
        self._pending_request: jax.Array | None = None
        is_main = threading.current_thread() is threading.main_thread()
        self._old_handlers = {x: signal.signal(x, self._handle_signal) for x in _SIGNALS if is_main}

    def poll(self, step_outputs: object) -> Request:
        """Returns the same request on every host, provided that all poll after every step."""
        elapsed = time.monotonic() - self._last_save_time
        local = Request(self._signal, elapsed > self._save_interval_seconds)
        if distributed.is_single_process():
            return local
        per_device = np.tile(np.array(local, np.int32), (jax.local_device_count(), 1))
        distributed.block_if_cpu(step_outputs)
        reduced = distributed.block_if_cpu(
            self._reduce_max(sharding.shard_batch(per_device, self._mesh))
        )
        # The reduction is read one step later, so that the device never waits for the host.
        previous, self._pending_request = self._pending_request, reduced
        return Request() if previous is None else Request(*np.asarray(previous).tolist())

    def reset_timer(self) -> None:
        self._last_save_time = time.monotonic()
        self._pending_request = None

    @contextlib.contextmanager
    def allow_immediate_interrupt(self) -> Iterator[None]:
        """For long work that can be discarded. Several hosts cannot agree to, so they finish it."""
        self._defers_signals = not distributed.is_single_process()
        try:
            if self._signal and not self._defers_signals:
                raise_for_signal(self._signal)
            yield
        finally:
            self._defers_signals = True

    def _handle_signal(self, number: int, _: object) -> None:
        is_repeated, self._signal = self._signal == number == signal.SIGINT, number
        if is_repeated or not self._defers_signals:
            raise_for_signal(number)

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)


def raise_for_signal(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
