"""Expands an experiment's stages into trials, and resolves each trial's config."""

import collections
import dataclasses
import hashlib
import itertools
import json
import math
import re
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from vit_jax.errors import UserError, format_suggestion
from vit_jax.fields import flatten_fields
from vit_jax.sweeps.axes import check_trial_count
from vit_jax.sweeps.budgets import link_budgets
from vit_jax.sweeps.experiment import Experiment, Stage
from vit_jax.tasks.directions import find_direction
from vit_jax.tasks.registry import get_task_type
from vit_jax.training import config_files
from vit_jax.training.config import MUTUALLY_EXCLUSIVE_FIELDS, TrainConfig

_MAX_NAME_LENGTH = 120
_MIN_SCIENTIFIC_LABEL = 1e6


@dataclasses.dataclass(eq=False)
class Trial:
    name: str  # The trial directory, relative to the sweep directory.
    stage: Stage
    labels: dict[str, Any]
    settings: dict[str, Any]
    sources: Sequence["Trial"]  # The `after` trial, or the `best_of` candidates.
    previous: "Trial | None" = None  # The trial with the next smaller budget.
    competitors: Sequence["Trial"] = ()  # The trials among which halving ranks `previous`.

    @property
    def dependencies(self) -> list["Trial"]:
        return [*self.sources, *filter(None, [self.previous]), *self.competitors]


class ResolvedTrial(TypedDict):
    """A trial with its dependencies on source trials resolved. Stored in the result file."""

    name: str
    stage: str
    settings: dict[str, Any]
    weights_from: str | None  # A trial's name.
    chosen: dict[str, Any]
    branches_from: NotRequired[str]  # The name of the trial whose steps this one continues.


class TrialOutcome(TypedDict):
    order: ResolvedTrial
    results: dict[str, Any]


def expand_trials(
    experiment: Experiment,
    config_directory: Path,
    overrides: Mapping[str, Any],
    stored_trials: Sequence[Mapping[str, Any]] = (),
) -> list[Trial]:
    """Returns trials in dependency order.

    Args:
      experiment: The stages to expand.
      config_directory: It is searched for config files.
      overrides: Config fields for every trial.
      stored_trials: The trials of the sweep.json being resumed, whose names are kept.
    """
    stored_names = {json.dumps([x["stage"], x["labels"]]): x["name"] for x in stored_trials}
    by_stage: dict[Stage, list[Trial]] = {}
    for stage in experiment.stages:
        if (upstream := stage.after or stage.best_of) and upstream not in by_stage:
            raise UserError(f"List the stage '{upstream.name}' ahead of '{stage.name}'.")
        source_groups = (
            list(_group_source_trials(stage, by_stage[upstream])) if upstream else [({}, [])]
        )
        count = len(source_groups) * math.prod(map(len, stage.axes))
        check_trial_count(count + sum(map(len, by_stage.values())))
        by_stage[stage] = list(_create_trials(stage, source_groups, config_directory, overrides))
        for trial in by_stage[stage]:
            trial.name = stored_names.get(json.dumps([stage.name, trial.labels]), trial.name)
        link_budgets(by_stage[stage])
        if stage.budgets:
            by_stage[stage].sort(key=lambda trial: trial.labels[trial.stage.budgets or ""])
    trials = [trial for stage in by_stage.values() for trial in stage]
    counts = collections.Counter(trial.name.casefold() for trial in trials)
    for name in (name for name, count in counts.items() if count > 1):
        raise UserError(f"Two trials would be {name}. Remove the value or stage that repeats.")
    if not trials:
        raise UserError("The experiment has no trials.")
    return trials


def resolve_trial(trial: Trial, outcomes: Mapping[str, TrialOutcome]) -> ResolvedTrial:
    """Resolves `trial` from `outcomes`, which has at least one of its sources, if any."""
    resolved_trial = ResolvedTrial(
        name=trial.name,
        stage=trial.stage.name,
        settings=trial.settings,
        weights_from=None,
        chosen={},
    )
    if trial.stage.after:
        resolved_trial["weights_from"] = trial.sources[0].name
    elif trial.stage.best_of:
        best_trial = _rank_trials(trial.stage, trial.sources, outcomes)[0][0]
        upstream = outcomes[best_trial.name]["order"]
        resolved_trial["settings"] = merge_settings(upstream["settings"], trial.settings)
        resolved_trial["weights_from"] = upstream["weights_from"]
        resolved_trial["chosen"] = {name: best_trial.labels[name] for name in trial.stage.choosing}
    if trial.previous and trial.previous.name in outcomes:
        resolved_trial["branches_from"] = trial.previous.name
    return resolved_trial


def is_stopped(
    trial: Trial, outcomes: Mapping[str, TrialOutcome], stopped_names: Collection[str]
) -> bool:
    """Returns whether successive halving stops `trial`, once its dependencies have ended."""
    for required in (trial.sources, [trial.previous] if trial.previous else []):
        if required and all(x.name in stopped_names for x in required):
            return True
    if not (trial.stage.halving and trial.previous and trial.previous.name in outcomes):
        return False
    competitors = [x for x in trial.competitors if x.name not in stopped_names]
    ranking = _rank_trials(trial.stage, competitors, outcomes)
    promoted = ranking[: math.ceil(len(ranking) / trial.stage.halving)]
    return not any(trial.previous in group for group in promoted)


def get_train_config(resolved_trial: ResolvedTrial) -> TrainConfig:
    """Returns the config, naming source weights by trial so that the sweep is relocatable."""
    upstream = (
        {"pretrained": resolved_trial["weights_from"]} if resolved_trial["weights_from"] else {}
    )
    settings = merge_settings({"report": False}, resolved_trial["settings"], upstream)
    config = config_files.resolve_paths(config_files.parse_settings(settings))
    return dataclasses.replace(
        config, pretrained=resolved_trial["weights_from"] or config.pretrained
    )


def merge_settings(*settings: Mapping[str, Any]) -> dict[str, Any]:
    """Merges settings. Later fields override earlier and mutually exclusive ones."""
    result: dict[str, Any] = {}
    for fields in map(flatten_fields, settings):
        replaced = {
            name for names in MUTUALLY_EXCLUSIVE_FIELDS if fields.keys() & names for name in names
        }
        result = {name: x for name, x in result.items() if name not in replaced} | fields
    return result


def _group_source_trials(
    stage: Stage, upstream: list[Trial]
) -> Iterator[tuple[dict[str, Any], list[Trial]]]:
    """Yields the inherited labels and source trials of each repetition of `stage`."""
    if not stage.best_of:
        yield from ((trial.labels, [trial]) for trial in upstream)
        return
    has_seeds = any("seed" in point.labels for axis in stage.best_of.axes for point in axis)
    groups = collections.defaultdict(list)
    budget = stage.best_of.budgets if stage.best_of.halving else None
    continued = {trial.previous for trial in upstream if budget}  # Halving ends at the last budget.
    for trial in (trial for trial in upstream if trial not in continued):
        for name in (name for name in stage.choosing if name not in trial.labels):
            hint = format_suggestion(name, trial.labels)
            raise UserError(f"The stage '{stage.best_of.name}' does not vary {name}. {hint}")
        dropped = (*stage.choosing, "seed" if has_seeds else None, budget)
        groups[json.dumps({k: x for k, x in trial.labels.items() if k not in dropped})].append(
            trial
        )
    yield from ((json.loads(labels), group) for labels, group in groups.items())


def _create_trials(
    stage: Stage,
    source_groups: Sequence[tuple[dict, list]],
    config_directory: Path,
    overrides: Mapping[str, Any],
) -> Iterator[Trial]:
    for (inherited, sources), *points in itertools.product(source_groups, *stage.axes):
        axis_labels = {name: x for point in points for name, x in point.labels.items()}
        for name in axis_labels.keys() & overrides:
            raise UserError(f"The stage '{stage.name}' varies {name}, so it cannot be overridden.")
        prefix = f"{sources[0].stage.name}." if sources else ""
        labels = {
            prefix * (name in axis_labels) + name: x for name, x in inherited.items()
        } | axis_labels
        if stage.only and not stage.only(labels):
            continue
        shared = stage.settings(labels) if callable(stage.settings) else stage.settings
        settings = merge_settings(shared, *(point.settings for point in points), overrides)
        if (config_directory / (config := str(settings.get("config"))).partition(":")[0]).is_file():
            settings["config"] = str(config_directory / config)
        labels, settings = json.loads(json.dumps([labels, settings], default=_to_json_value))
        label_text = ",".join(f"{name}={_format_label(value)}" for name, value in labels.items())
        yield Trial(
            f"{_sanitize_name(stage.name)}/{_sanitize_name(label_text or 'only')}",
            stage,
            labels,
            settings,
            sources,
        )


def _rank_trials(
    stage: Stage, trials: Sequence[Trial], outcomes: Mapping[str, TrialOutcome]
) -> list[list[Trial]]:
    """Groups the finished `trials` by their values of `stage.choosing`, with the best first."""
    finished = [trial for trial in trials if trial.name in outcomes]
    task = get_task_type(get_train_config(outcomes[finished[0].name]["order"]).task)
    metric = stage.by or f"val/{task.scores[0]}"
    groups = collections.defaultdict(list)
    for trial in finished:
        if outcomes[trial.name]["results"].get(metric) is None:
            raise UserError(f"{trial.name} has no {metric} to choose by. Set its pp.val.")
        groups[json.dumps([trial.labels[name] for name in stage.choosing])].append(trial)
    sign = 1 if _is_higher_better(stage, metric, task.higher_is_better) else -1

    def compute_mean(group: list[Trial], name: str) -> float:
        return statistics.fmean(outcomes[trial.name]["results"].get(name) or 0 for trial in group)

    def get_sort_key(group: list[Trial]) -> tuple[int, float, float]:
        """Ranks by finished seed count, then by `metric`, then by validation loss."""
        score = sign * compute_mean(group, metric)
        return (
            len(group),
            -math.inf if math.isnan(score) else score,
            -compute_mean(group, "val/loss"),
        )

    return sorted(groups.values(), key=get_sort_key, reverse=True)


def _is_higher_better(stage: Stage, metric: str, declared: Mapping[str, bool]) -> bool:
    if stage.higher_is_better is not None:
        return stage.higher_is_better
    direction = find_direction(metric, declared)
    if direction is None:
        raise UserError(
            f"The stage '{stage.name}' selects by={metric}, whose direction is unknown. "
            "Declare it in the task's higher_is_better, or pass higher_is_better to the stage."
        )
    return direction


def _format_label(value: Any) -> str:
    if isinstance(value, float) and abs(value) >= _MIN_SCIENTIFIC_LABEL:
        return np.format_float_scientific(value, trim="-", exp_digits=1).replace("+", "")
    return str(value)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _sanitize_name(text: str) -> str:
    """Returns a directory name, with a digest if more than slashes and spaces were changed."""
    name = re.sub(r"[^\w.,=+-]", "_", text, flags=re.ASCII).lstrip(".")[:_MAX_NAME_LENGTH]
    is_lossless = name == text.replace("/", "_").replace(" ", "_")
    return name if is_lossless else f"{name}-{hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"
