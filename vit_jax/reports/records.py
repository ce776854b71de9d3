"""Reads run and sweep directories into a common representation: a list of trials."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vit_jax import workdir
from vit_jax.errors import UserError
from vit_jax.fields import flatten_fields
from vit_jax.filesystem import read_json, require_keys
from vit_jax.reports import views
from vit_jax.tasks.directions import find_direction
from vit_jax.workdir import CONFIG_FILE, IS_BEST_KEY, read_metrics

FORMAT_VERSION = 1
SWEEP_FILE, RESULT_FILE, FAILURE_FILE = "sweep.json", "result.json", "failure.txt"
STOPPED_FILE = "stopped"  # Marks a trial that successive halving eliminated.
FINISHED, STOPPED = "finished", "stopped"
_THROUGHPUT_METRIC = "train/images_per_second"


@dataclasses.dataclass(frozen=True)
class TrialRecord:
    """A run, or a trial of a sweep."""

    name: str
    directory: Path
    state: str
    results: dict[str, Any]
    labels: dict[str, Any] = dataclasses.field(default_factory=dict)
    stage: str = ""
    failure: str = ""
    # The task's metrics, with the primary one first. Empty if the run does not store them.
    metric_names: tuple[str, ...] = ()
    higher_is_better: dict[str, bool] = dataclasses.field(default_factory=dict)  # By metric name.

    @property
    def values(self) -> dict[str, Any]:
        """Labels and results. Intermediate results are omitted, since they would look final."""
        return {"trial": self.name} | self.labels | (self.results if self.state == FINISHED else {})


@dataclasses.dataclass(frozen=True)
class Study:
    """The trials that one report covers, and the views to display."""

    title: str
    trials: list[TrialRecord]
    notes: Sequence[str] = ()
    views: Sequence["views.View"] = ()
    is_single_run: bool = False


def read_study(directories: Sequence[Path]) -> Study:
    """Reads runs and sweeps.

    Args:
      directories: Run or sweep directories.

    Returns:
      All their trials. Those of several directories are labeled by the config fields that differ.
    """
    studies = [_read_sweep(x) if (x / SWEEP_FILE).exists() else _read_run(x) for x in directories]
    if len(studies) == 1:
        return studies[0]
    trials = [
        x if study.is_single_run else dataclasses.replace(x, name=f"{directory}/{x.name}")
        for directory, study in zip(directories, studies, strict=True)
        for x in study.trials
    ]
    return Study(f"{len(trials)} runs", _label_by_config_differences(trials))


def read_manifest(directory: Path) -> dict[str, Any]:
    """Reads and validates sweep.json.

    Args:
      directory: A sweep directory.

    Returns:
      The parsed file.
    """
    manifest = read_json(directory / SWEEP_FILE)
    if "vit_jax_format" not in manifest:
        raise UserError(f"{directory / SWEEP_FILE} was not written by vit-jax. Use a new workdir.")
    if manifest["vit_jax_format"] > FORMAT_VERSION:
        raise UserError(f"{directory} was written by a newer vit-jax. Upgrade to read it.")
    require_keys(manifest, ("title", "notes", "views", "trials"), directory / SWEEP_FILE)
    return manifest


def read_run_results(directory: Path) -> dict[str, Any]:
    """Reads the results of a run.

    Args:
      directory: The run's workdir.

    Returns:
      The metrics of the selected (best or last) checkpoint, the cost and the median throughput.
    """
    records = [record for record, _ in read_metrics(directory)]
    uses_best = read_json(directory / CONFIG_FILE, ["weights"])["weights"] == "best"
    candidates = [x for x in records if uses_best and x.get(IS_BEST_KEY)] or records or [{}]
    cost_path = directory / workdir.COST_FILE
    results = candidates[-1] | (read_json(cost_path) if cost_path.exists() else {})
    # The last measurement covers only a few steps, so the median is more representative.
    if throughputs := [x[_THROUGHPUT_METRIC] for x in records if _THROUGHPUT_METRIC in x]:
        results[_THROUGHPUT_METRIC] = statistics.median(throughputs)
    return results


def find_metric_direction(metric: str, trials: Sequence[TrialRecord]) -> bool | None:
    """Returns whether higher values of `metric` are better in `trials`, or None if unknown."""
    declared = {name: x for trial in trials for name, x in trial.higher_is_better.items()}
    return find_direction(metric, declared)


def _read_run(directory: Path) -> Study:
    if not (workdir.read_manifest(directory) and (directory / CONFIG_FILE).exists()):
        raise UserError(f"{directory} is not a run or sweep directory.")
    last_step = max((record["step"] for record, _ in read_metrics(directory)), default=0)
    total_steps = read_json(directory / CONFIG_FILE, ["total_steps"])["total_steps"]
    state = FINISHED if last_step == total_steps else "unfinished"
    run = TrialRecord(str(directory), directory, state, read_run_results(directory))
    return Study(directory.name or str(directory), [_add_task_metrics(run)], is_single_run=True)


def _read_sweep(directory: Path) -> Study:
    manifest = read_manifest(directory)
    trials = [_add_task_metrics(_read_trial(directory / x["name"], x)) for x in manifest["trials"]]
    sweep_views = [views.deserialize_view(view) for view in manifest["views"]]
    return Study(manifest["title"], trials, manifest["notes"], sweep_views)


def _read_trial(directory: Path, entry: dict[str, Any]) -> TrialRecord:
    trial = TrialRecord(entry["name"], directory, "unfinished", {}, entry["labels"], entry["stage"])
    if (directory / RESULT_FILE).exists():
        result = read_json(directory / RESULT_FILE, ("order", "results"))
        return dataclasses.replace(
            trial,
            state=FINISHED,
            results=result["results"],
            labels=result["order"]["chosen"] | trial.labels,
            higher_is_better=result.get("higher_is_better", {}),
        )
    if (directory / STOPPED_FILE).exists():
        return dataclasses.replace(trial, state=STOPPED)
    if (directory / FAILURE_FILE).exists():
        failure = (directory / FAILURE_FILE).read_text("utf-8").strip()
        return dataclasses.replace(trial, state="failed", failure=failure)
    return trial


def _add_task_metrics(trial: TrialRecord) -> TrialRecord:
    """Adds the metric names and directions from run.json, which only training trials have."""
    path = trial.directory / workdir.MANIFEST_FILE
    metadata = read_json(path) if path.exists() else {}
    return dataclasses.replace(
        trial,
        metric_names=tuple(metadata.get("scores", ())),
        higher_is_better=metadata.get("higher_is_better", {}) | trial.higher_is_better,
    )


def _label_by_config_differences(trials: list[TrialRecord]) -> list[TrialRecord]:
    configs = [
        flatten_fields(read_json(x.directory / CONFIG_FILE))
        if (x.directory / CONFIG_FILE).exists()
        else {}
        for x in trials
    ]
    names = dict.fromkeys(name for config in configs for name in config)
    varying = [x for x in names if len({json.dumps(c.get(x)) for c in configs if c}) > 1]
    return [
        dataclasses.replace(
            trial, labels={x: config.get(x) for x in varying} | trial.labels, stage=""
        )
        for trial, config in zip(trials, configs, strict=True)
    ]
