"""Estimates a sweep's cost before it runs."""

import dataclasses
import os
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import jax

from vit_jax.errors import UserError
from vit_jax.models.cost import estimate_cost
from vit_jax.sweeps import actions
from vit_jax.sweeps.budgets import require_branchable
from vit_jax.sweeps.experiment import Source
from vit_jax.sweeps.inputs import list_inputs
from vit_jax.sweeps.trials import (
    ResolvedTrial,
    Trial,
    TrialOutcome,
    expand_trials,
    get_train_config,
    is_stopped,
    resolve_trial,
)
from vit_jax.tasks.registry import get_task_type
from vit_jax.training.config import TrainConfig
from vit_jax.training.dry_run import resolve_run
from vit_jax.training.flops import count_training_flops
from vit_jax.training.step_timing import measure_step_seconds


def plan_sweep(
    experiment: str | os.PathLike,
    *,
    scale: str = "small",
    options: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    throughput: float | Literal["measure"] | None = None,
) -> dict[str, Any]:
    """Estimates the cost of a sweep. A `best_of` stage is counted with its first candidate.

    Args:
      experiment: The path of an experiment file, or the name of a bundled experiment.
      scale: smoke, small or paper.
      options: Keyword arguments of the experiment's `get_experiment`.
      overrides: Config fields, by dotted name, for every trial.
      throughput: The training FLOP/s of one device, or "measure" to time each distinct step here.

    Returns:
      `trials`, each with its `parameters`, `steps`, training `flops`, `disk_bytes` and, with a
      `throughput`, `device_hours`. It also has the totals of the last three, and the `inputs`.
    """
    if throughput not in (None, "measure") and not (
        isinstance(throughput, Real) and throughput > 0
    ):
        raise UserError(f"throughput must be FLOP/s above 0 or 'measure', not {throughput}.")
    source = Source.create(experiment, scale, options)
    trials = expand_trials(source.read(), source.file.parent, overrides or {})
    resolved_trials, stopped = resolve_planned_trials(trials)
    inputs = list_inputs(resolved_trials)
    missing_inputs = {x["name"] for x in inputs if x["state"] == "missing"}
    estimator = _CostEstimator(throughput, missing_inputs, stopped)
    rows: list[dict[str, Any]] = [
        {"name": trial.name, "stage": trial.stage.name, "labels": trial.labels}
        | estimator.estimate_trial(trial, resolved_trial)
        for trial, resolved_trial in zip(trials, resolved_trials, strict=True)
    ]
    names = ["flops", "disk_bytes", *["device_hours"] * bool(throughput)]
    return {"trials": rows, "inputs": inputs} | {x: sum(row[x] for row in rows) for x in names}


def resolve_planned_trials(trials: list[Trial]) -> tuple[list[ResolvedTrial], set[str]]:
    """Resolves `trials` as if their metrics were equal, and names those that halving then stops."""
    resolved_trials, stopped = [], set[str]()
    outcomes: dict[str, TrialOutcome] = {}
    metrics = {trial.stage.by for trial in trials if trial.stage.by}
    for trial in trials:
        if is_stopped(trial, outcomes, stopped):
            stopped.add(trial.name)
        resolved_trials.append(resolved_trial := resolve_trial(trial, outcomes))
        config = get_train_config(resolved_trial)
        if trial.previous:
            previous = get_train_config(outcomes[trial.previous.name]["order"])
            require_branchable(trial.stage.name, config, previous)
        scores = dict.fromkeys([*metrics, f"val/{get_task_type(config.task).scores[0]}"], 0)
        outcomes[trial.name] = TrialOutcome(order=resolved_trial, results=scores)
    return resolved_trials, stopped


@dataclasses.dataclass
class _CostEstimator:
    """Estimates trials in dependency order."""

    throughput: float | Literal["measure"] | None
    missing_inputs: set[str]
    stopped: set[str]
    configs: dict[str, TrainConfig] = dataclasses.field(default_factory=dict)
    cooldown_starts: dict[str, int] = dataclasses.field(default_factory=dict)
    step_seconds: dict[Any, float] = dataclasses.field(default_factory=dict)

    def estimate_trial(self, trial: Trial, resolved_trial: ResolvedTrial) -> dict[str, Any]:
        config = get_train_config(resolved_trial)
        if resolved_trial["weights_from"]:
            config = _inherit_model(self.configs[resolved_trial["weights_from"]], config)
        self.configs[trial.name] = config
        cost: dict[str, Any] = dict.fromkeys(("parameters", "steps", "flops", "disk_bytes"), 0)
        cost |= {"device_hours": 0.0} if self.throughput else {}
        lacks_weights = config.pretrained in self.missing_inputs and "name" not in config.model
        if trial.stage.action is not actions.train or lacks_weights or trial.name in self.stopped:
            return cost
        try:
            config, description, *_ = resolve_run(config)
        except UserError as error:
            raise UserError(f"{trial.name}: {error}") from error
        self.cooldown_starts[trial.name] = config.cooldown_start
        steps = config.steps - (self.cooldown_starts[trial.previous.name] if trial.previous else 0)
        parameter_count = estimate_cost(description).parameter_count
        cost |= {
            "parameters": parameter_count,
            "steps": steps,
            "flops": count_training_flops(config, description) * steps // config.steps,
            "disk_bytes": _estimate_checkpoint_bytes(config, parameter_count),
        }
        if self.throughput == "measure":
            key = (
                description,
                config.batch,
                config.task,
                config.optimizer,
                config.scales,
                config.lora_rank,
            )
            if key not in self.step_seconds:
                self.step_seconds[key] = measure_step_seconds(config, description)
            cost["device_hours"] = steps * self.step_seconds[key] * jax.device_count() / 3600
        elif self.throughput:
            cost["device_hours"] = cost["flops"] / self.throughput / 3600
        return cost


def _estimate_checkpoint_bytes(config: TrainConfig, parameter_count: int) -> int:
    """Returns an upper bound, as if every parameter were trained and every checkpoint kept."""
    array_count = (2 if config.optimizer == "sgd" else 3) + bool(config.average_decay)
    has_earlier_best = bool(config.eval_every and config.pp.val)
    kept_count = len({*config.keep_steps, config.cooldown_start, config.steps})
    checkpoint_count = kept_count * (1 + has_earlier_best) + 1
    return 4 * parameter_count * array_count * checkpoint_count


def _inherit_model(source_config: TrainConfig, config: TrainConfig) -> TrainConfig:
    """Copies the model of a source trial that has not run. Fine-tuning drops `pre_logits`."""
    model = {
        name: x for name, x in source_config.model.items() if name != "pre_logits"
    } | config.model
    return dataclasses.replace(
        config,
        model=model,
        pp=dataclasses.replace(config.pp, crop=config.pp.crop or source_config.pp.crop),
        pretrained=source_config.pretrained or "(an earlier trial)",
        pretrained_dir=source_config.pretrained_dir,
    )
