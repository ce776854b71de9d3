"""Effective receptive fields (Luo et al., 2016): input gradients of a layer's central feature."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from vit_jax.evaluation.step import EvalStepFn
from vit_jax.layers import hooks
from vit_jax.models.description import Model

_MAX_DEPTH_COUNT = 6  # Each depth needs a backward pass.


def select_depths(model: Model) -> tuple[int, ...]:
    """Returns evenly spaced zero-based indices into the layers whose output is a spatial grid."""
    image = jax.ShapeDtypeStruct((1, *model.description.spec.input_shape), jnp.float32)
    layer_count = len(jax.eval_shape(functools.partial(_get_central_features, model), image))
    depths = np.linspace(0, layer_count - 1, min(layer_count, _MAX_DEPTH_COUNT))
    return tuple(depths.round().astype(int).tolist())


@functools.cache
def create_receptive_field_fn(depths: tuple[int, ...]) -> EvalStepFn:
    """Creates an evaluation step that computes effective receptive fields.

    Args:
      depths: Layer indices, from `select_depths`.

    Returns:
      A function that returns, for each depth, the absolute input gradient of the central feature's
      squared norm, normalized to sum to 1.
    """

    def compute_fields(
        model: Model, pixels: Array, _: Any
    ) -> Float[Array, "images depths height width"]:
        def compute_squared_norms(pixels: Array) -> Array:
            features = _get_central_features(model, pixels)
            return jnp.stack([jnp.square(features[depth]).sum() for depth in depths])

        vjp_fn = jax.vjp(compute_squared_norms, pixels)[1]
        fields = jax.lax.map(lambda x: jnp.abs(vjp_fn(x)[0]).sum(-1), jnp.eye(len(depths)))
        return (fields / jnp.maximum(fields.sum((2, 3), keepdims=True), 1e-30)).swapaxes(0, 1)

    return compute_fields


def compute_half_mass_radius(field: Float[np.ndarray, "height width"]) -> float:
    """Returns the radius in pixels, around the centroid, that encloses half of `field`'s sum."""
    coordinates, mass = np.indices(field.shape).reshape(2, -1), field.ravel() / (field.sum() or 1)
    radii = np.linalg.norm(coordinates - (coordinates @ mass)[:, None], axis=0)
    order = np.argsort(radii)
    return float(radii[order][np.argmax(mass[order].cumsum() >= 0.5)])


def _get_central_features(model: Model, pixels: Array) -> list[Float[Array, "images width"]]:
    features = []

    def record_central_feature(x: Array, grid: hooks.Grid | None) -> None:
        if grid:
            x = x[:, -grid[0] * grid[1] :].reshape(len(x), *grid, -1)
        if x.ndim == 4:
            features.append(x[:, x.shape[1] // 2, x.shape[2] // 2].astype(jnp.float32))

    with hooks.register_hooks(record_central_feature):
        model.features(pixels)
    return features
