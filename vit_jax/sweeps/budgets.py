"""Links the trials of a stage's budgets, for branching and successive halving."""

import collections
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vit_jax.errors import UserError, format_suggestion
from vit_jax.training.branching import LENGTH_FIELDS, find_length_dependence
from vit_jax.training.config import TrainConfig
from vit_jax.training.run_validation import list_changes

if TYPE_CHECKING:
    from vit_jax.sweeps.trials import Trial


def link_budgets(trials: Sequence["Trial"]) -> None:
    """Sets `previous` and `competitors` of one stage's `trials`, in place."""
    if not trials or not (budget := (stage := trials[0].stage).budgets):
        return
    for trial in trials:
        for name in (budget, *(stage.choosing if stage.halving else ())):
            if name not in trial.labels:
                hint = format_suggestion(name, trial.labels)
                raise UserError(f"The stage '{stage.name}' does not vary {name}. {hint}")
        if not isinstance(value := trial.labels[budget], int | float):
            raise UserError(f"The budgets of '{stage.name}' must be numbers, not {value!r}.")
    for branch in _group_trials(trials, [budget]).values():
        branch.sort(key=lambda trial: trial.labels[budget])
        for previous, trial in itertools.pairwise(branch):
            trial.previous = previous
    if stage.halving:
        varied = [*stage.choosing, "seed"]
        groups = _group_trials(trials, varied)
        for trial in (trial for trial in trials if trial.previous):
            assert trial.previous
            trial.competitors = groups[_serialize_labels(trial.previous.labels, varied)]


def require_branchable(stage_name: str, config: TrainConfig, previous: TrainConfig) -> None:
    """Raises UserError unless a run of `config` begins like one of `previous`."""
    length_fields = (*LENGTH_FIELDS, "total_epochs", "total_flops", "cooldown_fraction")
    if setting := find_length_dependence(config):
        problem = f"{setting} depends on the budget. Use decay_type=constant or rsqrt"
    elif config.warmup_steps is None and config.warmup_epochs is None:
        problem = "the default warm-up depends on the budget. Set warmup_steps"
    elif changes := list_changes(previous.to_json(), config.to_json(), length_fields):
        problem = f"they also differ in {', '.join(changes)}"
    else:
        return
    raise UserError(f"The budgets of '{stage_name}' cannot share their steps: {problem}.")


def _group_trials(trials: Sequence["Trial"], varied: Collection[str]) -> dict[str, list["Trial"]]:
    groups = collections.defaultdict(list)
    for trial in trials:
        groups[_serialize_labels(trial.labels, varied)].append(trial)
    return groups


def _serialize_labels(labels: Mapping[str, Any], omitted: Collection[str]) -> str:
    return json.dumps({name: value for name, value in labels.items() if name not in omitted})
