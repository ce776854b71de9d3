"""Attention rollout (Abnar and Zuidema, 2020) and mean attention distance (ViT paper, D.7-8)."""

import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from vit_jax.analysis.activations import LayerActivations, capture_activations
from vit_jax.evaluation.step import EvalStepFn
from vit_jax.layers.hooks import Grid
from vit_jax.models.description import Model
from vit_jax.models.vit_spec import ViTSpec

AttentionMaps = Float[Array, "images heads tokens tokens"]

QUANTIZATION_LEVELS = 16  # For maps that are only displayed.


def compute_rollout(
    layers: Iterable[AttentionMaps], grid: Grid, pooling_weights: Float[Array, "#images tokens"]
) -> Float[Array, "images rows columns"]:
    """Returns each patch's contribution to the sum of the output tokens times `pooling_weights`.

    Heads are averaged, and each layer's weights are averaged with the identity
    to account for the residual connection.
    """
    rollout = None
    for maps in layers:
        transition = (maps.mean(1) + jnp.eye(maps.shape[-1])) / 2
        rollout = (
            transition if rollout is None else jnp.matmul(transition, rollout, precision="highest")
        )
    assert rollout is not None
    patch_columns = rollout[..., -grid[0] * grid[1] :]
    return (pooling_weights[..., None] * patch_columns).sum(1).reshape(-1, *grid)


def get_pooling_weights(
    activations: LayerActivations, spec: ViTSpec
) -> Float[Array, "#images tokens"]:
    """Returns the weight of each output token in the pooled features."""
    skipped_count = 0 if spec.pool == "token" or spec.pools_prefix else spec.prefix_token_count
    if spec.pool == "map":
        weights = activations.attention[-1].mean((1, 2))
    else:
        count = spec.pooled_token_count or spec.token_count - skipped_count
        weights = jnp.full((1, count), 1 / count)
    trailing_count = spec.token_count - skipped_count - weights.shape[1]
    weights = jnp.pad(weights, ((0, 0), (skipped_count, trailing_count)))
    return weights.at[:, 0].set(1) / 2 if spec.pool == "token+mean" else weights


def compute_mean_distance(
    maps: AttentionMaps, grid: Grid, stride: int
) -> Float[Array, "images heads"]:
    """Returns the attention-weighted pixel distance between patch centers, ignoring the prefix."""
    centers = stride * jnp.indices(grid, jnp.float32).reshape(2, -1)
    distances = jnp.linalg.norm(centers[:, :, None] - centers[:, None], axis=0)
    attention_weights = maps[..., -len(distances) :, -len(distances) :]
    totals = jnp.maximum(attention_weights.sum(-1), np.finfo(np.float32).tiny)
    return ((attention_weights * distances).sum(-1) / totals).mean(-1)


def _quantize_maps(
    maps: AttentionMaps, grid: Grid
) -> UInt8[Array, "images heads+1 tokens rows columns"]:
    """Prepends the mean over heads, and quantizes relative to each query's largest patch weight."""
    maps = jnp.concatenate([maps.mean(1, keepdims=True), maps], 1)[..., -grid[0] * grid[1] :]
    maximum = jnp.maximum(maps.max(-1, keepdims=True), np.finfo(np.float32).tiny)
    quantized = jnp.round((QUANTIZATION_LEVELS - 1) * maps / maximum).astype(jnp.uint8)
    return quantized.reshape(*quantized.shape[:-1], *grid)


def get_global_attention(activations: LayerActivations, spec: Any) -> list[AttentionMaps]:
    """Selects a ViT's global self-attention maps.

    Args:
      activations: The model's activations, concrete or abstract.
      spec: The model's spec.

    Returns:
      One array per block, or an empty list unless every block attends over all tokens.
    """
    if not isinstance(spec, ViTSpec):
        return []
    shape = spec.heads, spec.token_count, spec.token_count
    maps = [x for x in activations.attention if x.shape[1:] == shape]
    return maps[-spec.depth :] if len(maps) >= spec.depth else []


@functools.cache
def create_attention_summary_fn(include_maps: bool) -> EvalStepFn:
    """Creates an evaluation step that reduces each layer's maps, so they need not be stored.

    Args:
      include_maps: If true, the outputs include quantized maps.

    Returns:
      A function that returns `rollout`, `distance` and `quantized_maps`.
    """

    def summarize_attention(model: Model, pixels: Array, _: Any) -> dict[str, Any]:
        spec = model.description.spec
        activations = capture_activations(model, pixels)
        layers = get_global_attention(activations, spec)
        distances = [compute_mean_distance(maps, spec.grid, spec.stride) for maps in layers]
        return {
            "rollout": compute_rollout(layers, spec.grid, get_pooling_weights(activations, spec)),
            "distance": jnp.stack(distances, axis=1),
            "quantized_maps": [_quantize_maps(maps, spec.grid) for maps in layers if include_maps],
        }

    return summarize_attention
