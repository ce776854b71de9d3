"""The state of a run, and its layout in a checkpoint."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from vit_jax.models.weights import Weights
from vit_jax.tasks.task import TASK_HEAD_PREFIX, Task
from vit_jax.training import parameter_groups
from vit_jax.training.config import TrainConfig
from vit_jax.training.optimizers import create_optimizer
from vit_jax.training.schedules import get_hyperparameters


class TrainState(NamedTuple):
    """With the step index, this determines the rest of a run."""

    weights: Weights  # Of the model, of its LoRA adapters and of the task's head.
    optimizer: optax.OptState
    average: Weights  # The EMA of the model's weights. Empty without `average_decay`.
    task: Weights  # See `Task.init_state`.

    def to_trees(self) -> dict[str, Weights]:
        """Returns flat dictionaries, of which `weights` and `average` each load as a model."""
        head = {x: y for x, y in self.weights.items() if x.startswith(TASK_HEAD_PREFIX)}
        optimizer = {_format_path(x): y for x, y in jax.tree.leaves_with_path(self.optimizer)}
        trees = {
            "weights": {name: array for name, array in self.weights.items() if name not in head},
            "task_head": head,
            "optimizer": optimizer,
            "average": self.average,
            "task_state": self.task,
        }
        return {name: tree for name, tree in trees.items() if tree}

    def replace_arrays(self, trees: dict[str, Weights]) -> "TrainState":
        """Returns a state with this structure and the arrays of `trees`."""
        return TrainState(
            trees["weights"] | trees.get("task_head", {}),
            jax.tree.map_with_path(
                lambda x, _: trees["optimizer"][_format_path(x)], self.optimizer
            ),
            trees.get("average", {}),
            trees.get("task_state", {}),
        )


def init_state(weights: Weights, config: TrainConfig, task: Task) -> TrainState:
    """Returns the state before the first step."""
    scales = task.get_parameter_scales()
    weights = weights | {name: x.offset + x.scale * weights[name] for name, x in scales.items()}
    trainable = {name: weights[name] for name in parameter_groups.list_trainable(config, weights)}
    optimizer = create_optimizer(config, weights, get_hyperparameters(config, 0))
    # With LoRA, a copy of the frozen weights would double the state.
    average = {
        name: array.copy()
        for name, array in (trainable if config.lora_rank else weights).items()
        if config.average_decay and not name.startswith(TASK_HEAD_PREFIX)
    }
    task_state = jax.tree.map(jnp.array, task.init_state(weights))  # Copies, since steps donate.
    return TrainState(weights, optimizer.init(trainable), average, task_state)


def _format_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
