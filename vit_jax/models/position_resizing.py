"""Differentiable interpolation of learned position embeddings inside a forward pass."""

import jax.numpy as jnp
from flax import nnx

from vit_jax.layers.interpolation import resize_grid


def resize_grid_embedding(
    embedding: nnx.Param,
    prefix_count: int,
    old_grid: tuple[int, int],
    new_grid: tuple[int, int],
    method: str,
) -> nnx.Param:
    """Interpolates the patch rows of a (..., tokens, width) table, and keeps its prefix rows."""
    *layer_axes, _, width = embedding.shape
    prefix, patches = jnp.split(embedding[...], [prefix_count], axis=-2)
    patches = resize_grid(patches.reshape(*layer_axes, *old_grid, width), new_grid, method)
    return nnx.Param(jnp.concatenate([prefix, patches.reshape(*layer_axes, -1, width)], axis=-2))


def resize_axis_embedding(embedding: nnx.Param, length: int, method: str) -> nnx.Param:
    """Interpolates a (..., positions, width) table to `length` positions."""
    return nnx.Param(resize_grid(embedding[...][..., None, :], (length, 1), method)[..., 0, :])
