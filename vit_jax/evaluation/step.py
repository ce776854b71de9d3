"""Compiles the functions that inference applies to each batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from vit_jax.evaluation.evaluator import Batch
from vit_jax.models import weights
from vit_jax.models.description import Model
from vit_jax.runtime import hardware, sharding

# Maps (model, batch, *arguments) to a pytree of arrays.
type BatchFn = Callable[..., Any]
# Maps (model, normalized pixels, labels, *arguments) to arrays with a row for each example.
type EvalStepFn = Callable[..., Any]


@functools.lru_cache(maxsize=256)
def compile_batch_fn(batch_fn: BatchFn, mesh: Mesh) -> Any:
    """Returns the jitted `forward(structure, arrays, batch, *arguments)` of `batch_fn`."""

    def forward(
        structure: weights.ModelStructure, arrays: weights.Weights, batch: Batch, *arguments: Any
    ) -> Any:
        with sharding.enable_activation_constraints(mesh):
            return batch_fn(structure(arrays), batch, *arguments)

    return jax.jit(
        forward,
        static_argnums=0,
        out_shardings=sharding.get_replicated_sharding(mesh),  # Every host receives all outputs.
        compiler_options=hardware.get_compiler_options(),
    )


@functools.lru_cache(maxsize=256)
def compile_eval_step(step_fn: EvalStepFn, mesh: Mesh) -> Any:
    """Like `compile_batch_fn`, for a function of normalized pixels and labels."""

    def apply_step(model: Model, batch: Batch, *arguments: Any) -> Any:
        return step_fn(model, normalize_images(model, batch), batch["label"], *arguments)

    return compile_batch_fn(apply_step, mesh)


def normalize_images(model: Model, batch: Batch) -> Array:
    """Returns `batch["image"]`, normalized for `model`."""
    return model.description.preprocessing.normalize(batch["image"])


def compute_features_and_labels(model: Model, pixels: Array, labels: Array) -> tuple[Array, Array]:
    return model.features(pixels).astype(jnp.float32), labels
