"""The length of a run, and the hyperparameters of each step."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vit_jax.errors import UserError, create_conflict_error
from vit_jax.training.config import ScheduleConfig, TrainConfig

_LINEAR_FINAL_LEARNING_RATE = 1e-5


class StepHyperparameters(NamedTuple):
    """Arguments of the step, so that runs which differ only in them share its program."""

    step: Any  # The number of completed steps.
    seed: Any
    learning_rate: Any
    weight_decay: Any
    grad_norm_clip: Any


def get_hyperparameters(config: TrainConfig, step: int) -> StepHyperparameters:
    weight_decay = config.weight_decay
    if (final := config.final_weight_decay) is not None:
        cosine = math.cos(math.pi * step / config.steps)
        weight_decay = final + (weight_decay - final) * (1 + cosine) / 2
    floats = compute_learning_rate(config, step), weight_decay, config.grad_norm_clip or 0
    return StepHyperparameters(np.int32(step), np.int32(config.seed), *map(np.float32, floats))


def compute_learning_rate(config: ScheduleConfig, step: Any) -> Any:
    """Returns the learning rate after `step` completed steps. Warm-up starts from 0."""
    warmup, peak, final = config.warmup_steps or 0, config.base_lr, config.final_lr
    if final is None:
        final = min(_LINEAR_FINAL_LEARNING_RATE, peak) if config.decay_type == "linear" else 0
    since_warmup = np.maximum(step - warmup, 0)
    progress = np.minimum(since_warmup / max(config.steps - warmup, 1), 1)
    if config.decay_type == "cosine":
        factor = (1 + np.cos(np.pi * progress)) / 2
    elif config.decay_type == "linear":
        factor = 1 - progress
    elif config.decay_type == "constant":
        factor = np.ones_like(progress)
    elif config.decay_type == "step":
        factor = 0.1 ** sum(np.greater_equal(step, round(x * config.steps)) for x in config.drops)
    else:
        factor = (1 + since_warmup / (config.rsqrt_timescale or warmup or 1)) ** -0.5
    if config.cooldown_steps:
        factor = factor * np.clip((config.steps - step) / config.cooldown_steps, 0, 1)
    learning_rate = final + (peak - final) * factor
    return learning_rate * np.minimum(step / warmup, 1) if warmup else learning_rate


def resolve_steps(
    config: TrainConfig,
    example_count: int,
    class_count: int,
    stored: Mapping[str, Any] | None = None,
) -> TrainConfig:
    """Returns `config` with `total_steps`, `warmup_steps` and `cooldown_steps` set.

    Args:
      config: A config whose `total_flops`, if it had any, is already converted to steps.
      example_count: The size of the training split.
      class_count: The number of outputs, which the default length of fine-tuning depends on.
      stored: The config.json of the run being resumed or forked, whose length and warm-up
        replace the defaults.
    """
    stored = stored or {}
    if config.total_steps is not None:
        steps = config.total_steps
    elif config.total_epochs is not None:
        steps = max(1, round(config.total_epochs * example_count / config.batch))
    elif not config.is_transfer:
        raise UserError("Training from scratch needs total_steps or total_epochs, or total_flops.")
    else:
        # Fine-tuning needs fewer epochs with more examples, and more with more classes.
        image_count = 12 * math.sqrt(example_count * class_count)
        steps_per_epoch = example_count / math.ceil(config.batch / config.pp.policy.repeats)
        default_steps = max(40, round(image_count / config.batch), math.ceil(steps_per_epoch))
        steps = stored.get("total_steps") or default_steps
    default_warmup = stored.get("warmup_steps", round(steps / 10))
    warmup = default_warmup if config.warmup_steps is None else config.warmup_steps
    if config.warmup_epochs is not None:
        warmup = round(config.warmup_epochs * example_count / config.batch)
    cooldown = config.cooldown_steps or round((config.cooldown_fraction or 0) * steps)
    step_settings = {"cooldown_steps": cooldown, "keep_steps": max(config.keep_steps, default=0)}
    for name, value in step_settings.items():
        if value > steps:
            raise create_conflict_error(f"{name}={value}", f"a run of {steps:,} steps")
    resolved: Any = dict(total_steps=steps, warmup_steps=warmup, cooldown_steps=cooldown)
    replaced: Any = dict.fromkeys(("total_epochs", "warmup_epochs", "cooldown_fraction"))
    return dataclasses.replace(config, **resolved, **replaced)
