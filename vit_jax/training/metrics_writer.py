"""A run's metrics, as JSON lines and TensorBoard events."""

import contextlib
import json
import math
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vit_jax import process
from vit_jax.errors import UserError
from vit_jax.filesystem import is_gcs_path
from vit_jax.runtime import distributed
from vit_jax.workdir import IS_BEST_KEY, METRICS_FILE, read_metrics

ScalarMetrics = dict[str, float]

_UPLOAD_INTERVAL_SECONDS = 60


class MetricsWriter(contextlib.AbstractContextManager):
    """Appends one record per logged step. Only the primary process writes."""

    def __init__(self, workdir: Path, first_step: int):
        """Discards the records after `first_step`, because those steps run again."""
        self._workdir = workdir
        self.last: ScalarMetrics = {"step": 0}
        self.best: ScalarMetrics = {}
        self.best_steps: list[int] = []  # Each step that was the best so far.
        valid_bytes = 0
        for record, length in read_metrics(workdir):
            if record["step"] > first_step:
                break
            self._track_record(record)
            valid_bytes += length
        self._files = (
            _LogFiles(workdir, valid_bytes, first_step) if distributed.is_primary() else None
        )

    def write(self, step: int, record: ScalarMetrics) -> None:
        self._track_record({"step": step, **record})
        if self._files:
            with self._translate_write_errors():
                self._files.append(step, record)

    def flush(self) -> None:
        """Makes the records so far durable."""
        if self._files:
            with self._translate_write_errors():
                self._files.flush()

    def _track_record(self, record: ScalarMetrics) -> None:
        self.last = record
        if record.get(IS_BEST_KEY):
            self.best = record
            self.best_steps.append(int(record["step"]))

    def __exit__(self, *exception: object) -> None:
        if self._files:
            with self._translate_write_errors():
                self._files.close()

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write the log in {self._workdir}: {error.strerror or error}. Once that is "
                "fixed, the same command resumes from the last checkpoint."
            ) from error


class _LogFiles:
    """Objects in a bucket cannot be appended to, so they are written locally and uploaded."""

    def __init__(self, workdir: Path, valid_bytes: int, first_step: int):
        # Slow to import. Its SummaryWriter is not used, because it hangs on a full disk.
        with process.block_import("torch"):  # It imports torch, slowly, for a type hint.
            from tensorboardX.proto import event_pb2
            from tensorboardX.record_writer import RecordWriter

        self._workdir, self._directory, self._last_flush_time = workdir, workdir, time.monotonic()
        self._stack = contextlib.ExitStack()
        if is_gcs_path(workdir):
            self._directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            if valid_bytes:
                (self._directory / METRICS_FILE).write_bytes((workdir / METRICS_FILE).read_bytes())
        self._lines = self._stack.enter_context((self._directory / METRICS_FILE).open("a+b"))
        self._lines.truncate(valid_bytes)
        self._lines.seek(max(valid_bytes - 1, 0))
        if self._lines.read(1) not in (b"", b"\n"):  # An editor removed the last line ending.
            self._lines.write(b"\n")
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        # The writer would take a relative path such as "s3:x" for a bucket.
        self._events = RecordWriter(str(self._directory.resolve() / name))
        self._stack.callback(self._events.close)
        self._event_type: Any = event_pb2.Event
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=first_step + 1, session_log={"status": "START"})  # Drops later steps.

    def append(self, step: int, record: ScalarMetrics) -> None:
        # JSON has no NaN.
        line = {name: x if math.isfinite(x) else None for name, x in record.items()}
        self._lines.write(json.dumps({"step": step, **line}).encode() + b"\n")
        self._lines.flush()
        values = [{"tag": name, "simple_value": value} for name, value in record.items()]
        self._add_event(step=step, summary={"value": values})
        if time.monotonic() - self._last_flush_time > _UPLOAD_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        os.fsync(self._lines.fileno())
        for file in self._directory.iterdir() if is_gcs_path(self._workdir) else ():
            (self._workdir / file.name).write_bytes(file.read_bytes())
        self._last_flush_time = time.monotonic()

    def close(self) -> None:
        with self._stack:
            self.flush()

    def _add_event(self, **content: Any) -> None:
        self._events.write(self._event_type(wall_time=time.time(), **content).SerializeToString())
        self._events.flush()
