"""A profiler trace of a few steps, for TensorBoard, XProf or Perfetto."""

import contextlib
from pathlib import Path
from typing import Any

import jax

from vit_jax.console import log_info

_WARMUP_STEPS = 3


class Profiler(contextlib.AbstractContextManager):
    def __init__(self, directory: Path, step_count: int, first_step: int, total_steps: int):
        start = max(first_step, min(first_step + _WARMUP_STEPS, total_steps - step_count))
        self._directory, self._steps = directory, range(start, start + step_count)
        self._trace = contextlib.ExitStack()

    def start_or_stop(self, step: int, state: Any) -> None:
        """Call it before each step."""
        if not self._steps or step not in (self._steps.start, self._steps.stop):
            return
        jax.block_until_ready(state)
        if step == self._steps.stop:
            return self._trace.close()
        log_info(f"Profiling {len(self._steps)} steps into {self._directory}/plugins/profile.")
        self._trace.enter_context(jax.profiler.trace(str(self._directory)))

    def __exit__(self, *exception: object) -> None:
        self._trace.close()
