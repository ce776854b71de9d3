"""Schedules a sweep: starts each unfinished trial once its dependencies have ended."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax import fields
from vit_jax.console import log_info
from vit_jax.data.dataset_sizes import PLACEHOLDER_DATASETS
from vit_jax.errors import UserError
from vit_jax.filesystem import read_json, write_json
from vit_jax.locking import lock_workdir
from vit_jax.reports import records, views
from vit_jax.reports.records import FAILURE_FILE, RESULT_FILE, STOPPED_FILE, SWEEP_FILE
from vit_jax.sweeps import actions
from vit_jax.sweeps.execution import LOG, write_failure
from vit_jax.sweeps.experiment import Experiment, Source
from vit_jax.sweeps.inputs import list_inputs, require_inputs
from vit_jax.sweeps.local import LocalExecutor
from vit_jax.sweeps.planning import resolve_planned_trials
from vit_jax.sweeps.provenance import Provenance
from vit_jax.sweeps.trials import (
    ResolvedTrial,
    Trial,
    expand_trials,
    get_train_config,
    is_stopped,
    resolve_trial,
)
from vit_jax.tasks.registry import get_task_type
from vit_jax.training.preemption import raise_for_signal
from vit_jax.training.run_validation import list_changes
from vit_jax.workdir import FIRST_STAGE_DIRECTORY, list_checkpoint_steps


def sweep(
    experiment: str | os.PathLike,
    workdir: str | os.PathLike,
    *,
    scale: str = "small",
    options: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    parallel: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    imports: Sequence[str | os.PathLike] = (),
) -> list[dict[str, Any]]:
    """Runs or resumes a sweep, and writes its report.

    Args:
      experiment: A file's path, or the name of a bundled experiment.
      workdir: The sweep's directory. An existing sweep in it is resumed.
      scale: smoke, small or paper.
      options: For the experiment's `get_experiment`, as text.
      overrides: Config fields, by their dotted names, for every trial.
      parallel: How many trials run at a time. By default one, or on Slurm all.
      slurm: To submit the trials: each one's `partition`, `time`, `nodes`, `gpus` and `cpus`.
      imports: Files that each trial's process imports first.

    Returns:
      Each trial's `name`, `stage`, `labels`, `state`, `results` and `failure`.
    """
    fields.require_at_least(1, parallel=parallel)
    if "://" in os.fspath(workdir):
        raise UserError(f"A sweep needs a local or mounted directory, not {workdir}.")
    source, directory = (
        Source.create(experiment, scale, options, imports),
        Path(workdir).expanduser(),
    )
    definition, directory = source.read(), directory.resolve()
    stored_trials = _read_stored_trials(directory)
    trials = expand_trials(definition, source.file.parent, overrides or {}, stored_trials)
    _check_trials(trials, directory)
    executor = _create_executor(source, directory, parallel, slurm)
    directory.mkdir(parents=True, exist_ok=True)
    with lock_workdir(directory), _exit_on_sigterm():
        provenance = Provenance()
        progress = _Scheduler(trials, directory, provenance)
        write_json(directory / SWEEP_FILE, _create_manifest(definition, source, trials))
        with executor:
            progress.run(executor)
        # Revalidate: a new trial may have changed the selection of a `best_of` stage.
        _Scheduler(trials, directory, provenance)
        from vit_jax.reports.generation import report  # Matplotlib is slow to import.

        log_info(f"Report: {report(directory)}")
    keys = ("name", "stage", "labels", "state", "results", "failure")
    return [{key: getattr(x, key) for key in keys} for x in records.read_study([directory]).trials]


class _Scheduler:
    def __init__(self, trials: list[Trial], directory: Path, provenance: Provenance):
        """Reuses the trials that finished before, if their settings and inputs are unchanged."""
        self._provenance = provenance
        self._directory, self._trial_count = directory, len(trials)
        self._outcomes: dict[str, Any] = {}
        self._failed: set[str] = set()
        self._stopped: set[str] = set()  # By successive halving.
        self._pending = [trial for trial in trials if not self._has_finished(trial)]

    def run(self, executor: Any) -> None:
        if self._outcomes:
            log_info(
                f"{len(self._outcomes):,} of {self._trial_count:,} trials have already finished."
            )
        running_count = 0
        while self._pending or running_count:
            for trial in list(self._pending):
                if executor.has_capacity() and all(map(self._has_ended, trial.dependencies)):
                    self._pending.remove(trial)
                    running_count += self._start(trial, executor)
            for name in executor.wait() if running_count else ():
                running_count -= 1
                self._record_completion(name)

    def _has_ended(self, trial: Trial) -> bool:
        return (
            trial.name in self._outcomes
            or trial.name in self._failed
            or trial.name in self._stopped
        )

    def _resolve_trial(self, trial: Trial) -> ResolvedTrial | None:
        can_run = not trial.sources or any(x.name in self._outcomes for x in trial.sources)
        return resolve_trial(trial, self._outcomes) if can_run else None

    def _has_finished(self, trial: Trial) -> bool:
        directory = self._directory / trial.name
        if not (file := directory / RESULT_FILE).exists():
            has_checkpoint = list_checkpoint_steps(directory) or list_checkpoint_steps(
                directory / FIRST_STAGE_DIRECTORY
            )
            if has_checkpoint and (resolved_trial := self._resolve_trial(trial)):
                self._provenance.require_unchanged(directory, resolved_trial, trial.stage.action)
            return False
        stored, resolved_trial = (
            read_json(file, ("order", "config", "results")),
            self._resolve_trial(trial),
        )
        if not resolved_trial:
            raise UserError(
                f"{file.parent} came from a source trial that no longer exists. Remove it too."
            )
        if changes := list_changes(stored["config"], get_train_config(resolved_trial).to_json()):
            raise UserError(
                f"{file.parent} finished with other settings: {', '.join(changes)}. "
                "Change them back, remove that directory, or use a new workdir."
            )
        self._provenance.require_unchanged(directory, resolved_trial, trial.stage.action)
        self._outcomes[trial.name] = stored
        return True

    def _start(self, trial: Trial, executor: Any) -> bool:
        directory = self._directory / trial.name
        directory.mkdir(parents=True, exist_ok=True)
        for name in (FAILURE_FILE, STOPPED_FILE):
            (directory / name).unlink(missing_ok=True)
        if is_stopped(trial, self._outcomes, self._stopped):
            (directory / STOPPED_FILE).touch()
            self._stopped.add(trial.name)
            self._log_progress(trial.name, "was stopped by successive halving.")
            return False
        is_blocked = trial.previous and trial.previous.name in self._failed
        if resolved_trial := None if is_blocked else self._resolve_trial(trial):
            self._provenance.record(directory, resolved_trial, trial.stage.action)
            executor.start(resolved_trial)
        else:
            failed_name = next(x.name for x in trial.dependencies if x.name in self._failed)
            write_failure(directory, f"It needs {failed_name}, which failed.")
            self._record_completion(trial.name)
        return bool(resolved_trial)

    def _record_completion(self, name: str) -> None:
        directory = self._directory / name
        if (directory / RESULT_FILE).exists():
            self._outcomes[name] = read_json(directory / RESULT_FILE)
            message = f"finished in {self._outcomes[name]['results']['seconds']:,.0f} s."
        else:
            self._failed.add(name)
            if not (directory / FAILURE_FILE).exists():
                write_failure(
                    directory, f"Its process was stopped, or ran out of memory. See {LOG}."
                )
            message = f"failed. {(directory / FAILURE_FILE).read_text('utf-8').strip()}"
        self._log_progress(name, message)

    def _log_progress(self, name: str, message: str) -> None:
        ended_count = len(self._outcomes) + len(self._failed) + len(self._stopped)
        log_info(f"[{ended_count}/{self._trial_count}] {name} {message}")


def _check_trials(trials: list[Trial], directory: Path) -> None:
    """Validates every trial's config and inputs up front, so that errors precede any training."""
    resolved_trials = resolve_planned_trials(trials)[0]
    for resolved_trial in resolved_trials:
        config = get_train_config(resolved_trial)
        get_task_type(config.task)
        if (name := config.dataset) in PLACEHOLDER_DATASETS:
            raise UserError(
                f"{name} is not public in a form that vit-jax can fetch. Name your data in its "
                "place with --set, as the experiment's docstring shows."
            )
    # A user's action may create the inputs of later stages, or need none.
    if all(getattr(x.stage.action, "__module__", "") == actions.__name__ for x in trials):
        new_trials = (x for x in resolved_trials if not _has_started(directory / x["name"]))
        require_inputs(list_inputs(new_trials))


def _has_started(directory: Path) -> bool:
    return (directory / RESULT_FILE).exists() or bool(list_checkpoint_steps(directory))


def _read_stored_trials(directory: Path) -> list[dict[str, Any]]:
    """Returns the trials of the sweep in `directory`, which may also be new or empty."""
    if (directory / SWEEP_FILE).exists():
        return records.read_manifest(directory)["trials"]
    if directory.is_file() or any(not x.name.startswith(".") for x in directory.glob("*")):
        raise UserError(f"{directory} is not empty, and is not a sweep. Use a new workdir.")
    return []


def _create_executor(
    source: Source, directory: Path, parallel: int | None, slurm: Mapping | None
) -> Any:
    if slurm is None:
        return LocalExecutor(source, directory, parallel or 1)
    from vit_jax.sweeps.slurm import Resources, SlurmExecutor

    return SlurmExecutor(source, directory, parallel, fields.parse_dataclass(Resources, slurm))


def _create_manifest(definition: Experiment, source: Source, trials: list[Trial]) -> dict[str, Any]:
    options = "".join(f", {name}={value}" for name, value in source.options)
    finding = [f"The paper found: {definition.finding}"] if definition.finding else []
    return {
        "vit_jax_format": records.FORMAT_VERSION,
        "title": definition.title,
        "notes": [f"{source.file.name} at scale {source.scale}{options}.", *finding],
        "views": [views.serialize_view(view) for view in definition.views],
        "trials": [{"name": x.name, "stage": x.stage.name, "labels": x.labels} for x in trials],
    }


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Converts SIGTERM to SystemExit, so that running trials are signaled to checkpoint."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(
                signal.SIGTERM, lambda number, _: raise_for_signal(number)
            )
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield
