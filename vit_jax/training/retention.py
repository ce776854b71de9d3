"""Selects the checkpoints that a run keeps in addition to its most recent ones."""

from collections.abc import Sequence

from vit_jax.training.config import TrainConfig


def list_fork_steps(config: TrainConfig) -> set[int]:
    """Returns the steps to save and never delete, from which the run can be forked."""
    return {*config.keep_steps, config.cooldown_start}


def list_preserved_steps(config: TrainConfig, best_steps: Sequence[int]) -> set[int]:
    """Returns the fork steps, and the best step as of each of them and as of the last step."""
    fork_steps = list_fork_steps(config)
    return fork_steps | {
        max((step for step in best_steps if step <= limit), default=0)
        for limit in (*fork_steps, config.steps)
    }
