"""The training step."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from vit_jax.models.description import Description
from vit_jax.models.weights import Weights, enable_batch_norm_updates
from vit_jax.runtime import hardware, sharding
from vit_jax.tasks.task import Metrics, ParameterScale, Task
from vit_jax.training import mup, parameter_groups
from vit_jax.training.config import TrainConfig
from vit_jax.training.optimizers import create_optimizer
from vit_jax.training.schedules import StepHyperparameters
from vit_jax.training.state import TrainState

FEATURES_KEY = "cached_features"  # Replaces `image` in the batches of a linear probe.


class LossAuxiliary(NamedTuple):
    metrics: Metrics
    statistics: Weights  # BatchNorm's updated running statistics.
    normalizer: Array | None = None  # The number of terms that the loss averages.


def create_train_step(
    task: Task, description: Description, config: TrainConfig, mesh: Mesh, accum_steps: int = 1
) -> Any:
    """Creates the jitted step.

    Args:
      task: The objective.
      description: The model to run: the task's, with a phase's resolution, `scan` and `remat`.
      config: The optimizer's settings.
      mesh: The devices.
      accum_steps: The number of micro-batches.

    Returns:
      `train_step(state, batch, hyperparameters, **constants) -> (state, metrics)`, which
      donates `state`.
    """
    loss_parameters = inspect.signature(task.loss).parameters
    updates_from_metrics = "metrics" in inspect.signature(task.update_state).parameters
    update_factors = mup.compute_update_factors(config, task)

    def train_step(
        state: TrainState, batch: Any, hyperparameters: StepHyperparameters, **constants: Any
    ) -> tuple[TrainState, Metrics]:
        step = hyperparameters.step
        optional = {"state": state.task, "step": step}
        constants |= {name: x for name, x in optional.items() if name in loss_parameters}

        def compute_loss(trainable: Weights, batch: Any, key: Array) -> tuple[Array, LossAuxiliary]:
            model = task.bind_weights(state.weights | trainable, description)
            variables = enable_batch_norm_updates(model, trainable)
            if FEATURES_KEY in batch:
                output = task.compute_output_loss(model.head(batch[FEATURES_KEY]), batch)
            else:
                output = task.loss(model, batch, key, **constants)
            loss, metrics, *normalizer = output
            statistics = {name: variable[...] for name, variable in variables.items()}
            return loss, LossAuxiliary({"loss": loss, **metrics}, statistics, *normalizer)

        # Initialization uses the seed's own key, so the steps use a key derived from it.
        key = jax.random.fold_in(jax.random.key(hyperparameters.seed), 2**31)
        key = jax.random.fold_in(key, step)
        names = parameter_groups.list_trainable(config, state.weights)
        trainable = {name: state.weights[name] for name in names}
        gradient_fn = jax.grad(compute_loss, has_aux=True)
        with sharding.enable_activation_constraints(mesh):
            if accum_steps == 1:
                gradients, auxiliary = gradient_fn(trainable, batch, key)
                gradients = sharding.constrain_state_sharding(gradients, mesh)
            else:
                gradients, auxiliary = _accumulate_gradients(
                    gradient_fn, trainable, batch, key, accum_steps, mesh
                )

        scales = {x: y for x, y in task.get_parameter_scales().items() if x in trainable}
        standardized = {x: (trainable[x] - y.offset) / y.scale for x, y in scales.items()}
        gradients = _apply_scales(gradients, scales)
        optimizer = create_optimizer(config, state.weights, hyperparameters, update_factors)
        updates, optimizer_state = optimizer.update(
            gradients, state.optimizer, trainable | standardized
        )
        trainable = optax.apply_updates(trainable, _apply_scales(updates, scales))

        weights = state.weights | auxiliary.statistics | trainable
        metrics = auxiliary.metrics
        state_inputs = {"metrics": metrics} if updates_from_metrics else {}
        task_state = task.update_state(state.task, weights, step, **state_inputs)
        if updates_from_metrics:
            metrics = {name: x for name, x in metrics.items() if not jnp.ndim(x)}
        if task_average := task.get_average_weights(task_state):
            average = {name: task_average[name] for name in state.average}
        else:
            average = _update_ema(state.average, weights, config.average_decay, step + 1)
        state = TrainState(weights, optimizer_state, average, task_state)
        metrics = metrics | {
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": hyperparameters.learning_rate,
        }
        metrics = jax.lax.with_sharding_constraint(metrics, sharding.get_replicated_sharding(mesh))
        return sharding.constrain_state_sharding(state, mesh), metrics

    return jax.jit(train_step, donate_argnums=0, compiler_options=hardware.get_compiler_options())


def _accumulate_gradients(
    gradient_fn: Callable[..., Any],
    weights: Weights,
    batch: Any,
    key: Array,
    count: int,
    mesh: Mesh,
) -> tuple[Weights, LossAuxiliary]:
    """Averages over `count` micro-batches, weighted by their normalizers if they have any."""

    def add_micro_batch(total: Weights, inputs: tuple[Any, Array]) -> tuple[Weights, LossAuxiliary]:
        gradients, auxiliary = gradient_fn(weights, *inputs)
        weight = 1 / count if auxiliary.normalizer is None else jnp.float32(auxiliary.normalizer)
        total = optax.tree.add_scale(total, weight, gradients)
        return sharding.constrain_state_sharding(total, mesh), auxiliary

    inputs = sharding.split_micro_batches(batch, count, mesh), jax.random.split(key, count)
    gradients, stacked = jax.lax.scan(add_micro_batch, optax.tree.zeros_like(weights), inputs)
    auxiliary = jax.tree.map(lambda x: x.mean(0), stacked)
    if stacked.normalizer is None:
        return gradients, auxiliary
    total = stacked.normalizer.sum()
    total = jnp.where(total > 0, total, 1)
    metrics = {
        name: (jnp.moveaxis(x, 0, -1) * stacked.normalizer).sum(-1) / total
        for name, x in stacked.metrics.items()
    }
    return optax.tree.scale(1 / total, gradients), auxiliary._replace(metrics=metrics)


def _apply_scales(tree: Any, scales: dict[str, ParameterScale]) -> Weights:
    return tree | {name: tree[name] * x.scale for name, x in scales.items()}


def _update_ema(average: Weights, weights: Weights, decay: float | None, count: Array) -> Weights:
    """Applies Adam's bias correction, so that the initial weights do not contribute."""
    if not decay:
        return {}
    step_size = (1 - decay) / -jnp.expm1(count * math.log(decay))
    return {name: x + step_size * (weights[name] - x) for name, x in average.items()}
