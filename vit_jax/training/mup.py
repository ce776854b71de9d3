"""Maximal update parametrization (Yang et al., 2022), as per-parameter factors of the update.

Kernels are already initialized with a variance of 1 / fan-in, and the head with zeros. With a
constant head width, muP therefore changes neither the forward pass nor the checkpoints.
"""

import dataclasses
import math

from vit_jax.errors import UserError, create_conflict_error
from vit_jax.models.vit_spec import ViTSpec
from vit_jax.tasks.task import Task
from vit_jax.training import parameter_groups
from vit_jax.training.config import OptimizerConfig


def compute_update_factors(config: OptimizerConfig, task: Task) -> dict[str, float]:
    """Returns the factor of each kernel's update, relative to the model of `mup_base_width`."""
    if not config.mup_base_width:
        return {}
    base_shapes = _create_base_task(task, config.mup_base_width).abstract_weights
    factors = {}
    for name, array in task.abstract_weights.items():
        if not name.endswith(".kernel"):
            continue
        base, actual = ((math.prod(x.shape[:-1]), x.shape[-1]) for x in (base_shapes[name], array))
        if config.optimizer == "muon" and parameter_groups.is_hidden_matrix(name):
            # muP keeps the spectral norm proportional to sqrt(fan-out / fan-in).
            factors[name] = math.sqrt(
                max(base) / max(actual) * (actual[1] / actual[0]) / (base[1] / base[0])
            )
        else:
            factors[name] = base[0] / actual[0]
    return factors


def _create_base_task(task: Task, base_width: int) -> Task:
    description, option = task.description, f"mup_base_width={base_width}"
    if not isinstance(spec := description.spec, ViTSpec):
        raise create_conflict_error(option, f"a {description.family}", "it has no single width")
    if spec.initial_deviation is not None:
        reason = "the initial variance must decrease with the width"
        raise create_conflict_error(option, "model.initial_deviation", reason)
    head_width = spec.width // spec.heads
    if base_width % head_width:
        raise UserError(
            f"{option} must be a multiple of the head width, which is {head_width}. Increase "
            "model.heads in proportion to model.width, so that the head width is constant."
        )
    sizes = {
        name: max(1, round(value * base_width / spec.width))
        for name in ("width", "mlp_width", "heads", "pool_heads", "pool_mlp_width")
        if (value := getattr(spec, name))
    }
    return dataclasses.replace(task, description=description.with_spec(**sizes))
