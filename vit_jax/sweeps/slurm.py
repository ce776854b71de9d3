"""Runs each trial as a Slurm job, through submitit."""

import contextlib
import dataclasses
import getpass
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import submitit

from vit_jax import process
from vit_jax.console import log_info
from vit_jax.errors import UserError, summarize_error
from vit_jax.fields import require_at_least
from vit_jax.runtime import distributed
from vit_jax.sweeps.execution import run_trial
from vit_jax.sweeps.experiment import Source
from vit_jax.sweeps.trials import ResolvedTrial

_JOB_ID = "slurm_job.txt"
_MAX_REQUEUES = 1000
_POLL_INTERVAL_SECONDS = 5
_CHECKPOINT_GRACE_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Resources:
    """The Slurm resources of one trial."""

    partition: str | None = None
    time: int = 240  # Minutes.
    nodes: int = 1
    gpus: int = 0  # Per node, with one process per GPU.
    cpus: int | None = None

    def __post_init__(self) -> None:
        require_at_least(1, nodes=self.nodes, cpus=self.cpus)
        require_at_least(0, gpus=self.gpus)
        require_at_least(5, time=self.time)  # Includes the checkpoint grace period.


class SlurmExecutor(contextlib.AbstractContextManager):
    """Submits trials as jobs, which outlive this process. A relaunch reattaches to them."""

    def __init__(
        self, source: Source, sweep_directory: Path, limit: int | None, resources: Resources
    ):
        if not shutil.which("sbatch"):
            raise UserError("--slurm needs Slurm's sbatch, which is not on this machine's PATH.")
        self._source, self._sweep_directory, self._limit = source, sweep_directory, limit
        self._running: dict[str, str] = {}
        self._executor = submitit.SlurmExecutor(
            sweep_directory / "slurm", max_num_timeout=_MAX_REQUEUES
        )
        self._executor.update_parameters(
            job_name="vit-jax",
            partition=resources.partition,
            time=resources.time,
            nodes=resources.nodes,
            ntasks_per_node=resources.gpus or 1,
            gpus_per_node=resources.gpus or None,
            cpus_per_task=resources.cpus,
            signal_delay_s=_CHECKPOINT_GRACE_SECONDS,
            stderr_to_stdout=True,
            additional_parameters={"requeue": True},
        )

    def has_capacity(self) -> bool:
        return not self._limit or len(self._running) < self._limit

    def start(self, resolved_trial: ResolvedTrial) -> None:
        file = self._sweep_directory / resolved_trial["name"] / _JOB_ID
        if not (file.exists() and file.read_text() in _list_queued_jobs()):
            try:
                job = self._executor.submit(
                    _Job(), self._source, resolved_trial, self._sweep_directory
                )
            except submitit.core.utils.FailedJobError as error:
                raise UserError(
                    f"Slurm refused {resolved_trial['name']}: {summarize_error(error)}"
                ) from error
            file.write_text(job.job_id)
        self._running[file.read_text()] = resolved_trial["name"]

    def wait(self) -> list[str]:
        while not (ended := self._running.keys() - _list_queued_jobs()):
            time.sleep(_POLL_INTERVAL_SECONDS)
        return [self._running.pop(job) for job in ended]

    def __exit__(self, *exception: object) -> None:
        if self._running:
            log_info(
                f"The jobs are still running. To cancel them: scancel {' '.join(self._running)}"
            )


class _Job(submitit.helpers.Checkpointable):
    def __call__(
        self, source: Source, resolved_trial: ResolvedTrial, sweep_directory: Path
    ) -> None:
        process.configure_cli_process()
        if int(os.environ.get("SLURM_NTASKS", 1)) > 1:
            distributed.join_cluster()
        requeue: Any = signal.getsignal(signal.SIGUSR2)
        default_handler, received_signals = signal.getsignal(signal.SIGTERM), []

        def checkpoint_before_requeue(*signal_args: Any) -> None:
            """submitit would requeue the job at once, and lose the steps since its last save."""
            if signal.getsignal(signal.SIGTERM) == default_handler:
                return requeue(*signal_args)
            received_signals.append(signal_args)
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGUSR2, checkpoint_before_requeue)
        try:
            run_trial(source, resolved_trial, sweep_directory)
        except SystemExit:
            if received_signals:
                requeue(*received_signals[0])
            raise


def _list_queued_jobs() -> set[str]:
    """Returns job IDs from squeue. submitit uses sacct, which requires Slurm accounting."""
    command = ["squeue", "--noheader", "--format=%A", f"--user={getpass.getuser()}"]
    while (listing := subprocess.run(command, capture_output=True, text=True)).returncode:
        log_info(f"squeue failed; retrying. {listing.stderr.strip()}")
        time.sleep(12 * _POLL_INTERVAL_SECONDS)
    return set(listing.stdout.split())
