"""Training progress: a bar on a terminal, and plain lines in a log file."""

import contextlib
import datetime
import time

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from vit_jax.console import console, log_info
from vit_jax.training.metrics_writer import ScalarMetrics

_LOG_INTERVAL_SECONDS = 10
_INPUT_BOUND_FRACTION = 0.25
_INPUT_WARNING_DELAY_SECONDS = 5  # A small dataset loads slowly only until it is cached.


class TrainingProgress(contextlib.AbstractContextManager):
    def __init__(self, first_step: int, total_steps: int, batch_size: int):
        self._total_steps, self._batch_size = total_steps, batch_size
        self._last_log_time = -float("inf")
        self._input_bound_seconds = 0.0
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(
            *columns, console=console, disable=not console.is_terminal, refresh_per_second=4
        )
        self._task = self._bar.add_task("compiling", total=total_steps, completed=first_step)
        self._bar.start()

    def show_step(self, step: int, metrics: ScalarMetrics, is_timed: bool) -> None:
        """Shows the loss and, if `is_timed`, the throughput and the remaining time."""
        status, speed = f"loss {metrics['train/loss']:.4f}", metrics["train/images_per_second"]
        if is_timed:
            seconds = round((self._total_steps - step) * self._batch_size / speed)
            status += f"  {speed:,.1f} images/s  {datetime.timedelta(seconds=seconds)} left"
        self._warn_if_input_bound(metrics["train/input_wait"], self._batch_size / speed * is_timed)
        self._bar.update(self._task, completed=step, description=status)
        is_due = time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS
        if self._bar.disable and (is_due or step == self._total_steps):
            log_info(f"step {step}/{self._total_steps}  {status}")
            self._last_log_time = time.monotonic()

    def _warn_if_input_bound(self, wait_fraction: float, step_seconds: float) -> None:
        previous_seconds = self._input_bound_seconds
        self._input_bound_seconds += step_seconds * (wait_fraction > _INPUT_BOUND_FRACTION)
        if previous_seconds < _INPUT_WARNING_DELAY_SECONDS <= self._input_bound_seconds:
            log_info(
                f"Input is the bottleneck: {wait_fraction:.0%} of the time goes to waiting for it. "
                "Try more cores, or smaller files: vit-jax pack DATASET DEST --size 320"
            )

    def show_evaluation(self, step: int, metrics: ScalarMetrics) -> None:
        items = (f"{x} {y:{',' if isinstance(y, int) else '.4g'}}" for x, y in metrics.items())
        if scores := "  ".join(items):
            log_info(f"step {step}  {scores}")

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
