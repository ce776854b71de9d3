"""A run's training compute, counted as in the ViT paper from the model's matmuls."""

import dataclasses

from vit_jax.errors import UserError
from vit_jax.models.description import Description
from vit_jax.tasks.registry import get_task_type
from vit_jax.training.config import TrainConfig
from vit_jax.training.phases import create_phases

_INITIAL_STEP_ESTIMATE = 10**6


def count_example_flops(config: TrainConfig, description: Description) -> int:
    return get_task_type(config.task).count_example_flops(description, config.task_options)


def count_training_flops(config: TrainConfig, description: Description) -> int:
    return config.batch * sum(
        count_example_flops(config, phase.description) * len(phase.steps)
        for phase in create_phases(config, description)
    )


def convert_flops_to_steps(config: TrainConfig, description: Description) -> TrainConfig:
    """Replaces `total_flops` by the nearest `total_steps`."""
    budget = config.total_flops or 0
    config = dataclasses.replace(config, total_flops=None, total_steps=_INITIAL_STEP_ESTIMATE)
    for _ in range(2):  # A very short run uses one resolution, which changes the cost of a step.
        step_flops = count_training_flops(config, description) / config.steps
        if not (steps := round(budget / step_flops)):
            raise UserError(f"total_flops={budget:.3g} is less than one step, of {step_flops:.3g}.")
        config = dataclasses.replace(config, total_steps=steps)
    return config
