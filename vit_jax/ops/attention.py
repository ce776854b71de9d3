"""Unfused dot-product attention, composed from the dispatched ops."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax.ops.dispatch import einsum, prevent_fusion, rematerialize
from vit_jax.ops.reference import softmax

Queries = Float[Array, "batch queries heads dim"]
Keys = Float[Array, "batch keys heads dim"]


def dot_product_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    dtype: DTypeLike,
    *,
    scale: float | None = None,
    relative_embeddings: Float[Array, "queries keys dim"] | None = None,
    bias: Float[Array, "period heads_or_1 queries_or_1 keys"] | None = None,
    transform_weights: Callable[[Array], Array] | None = None,
) -> Queries:
    """Computes multi-head softmax attention.

    Args:
        q: Queries.
        k: Keys.
        v: Values.
        dtype: The compute dtype of the matmuls. The softmax is float32.
        scale: The multiplier of the logits. Defaults to `head_dim**-0.5`.
        relative_embeddings: A vector for each query-key pair, which is added to the key.
        bias: Added to the logits, and tiled along the batch axis.
        transform_weights: Maps the attention weights, of shape (batch, heads, queries, keys), to
            those that are applied to `v`. It runs in the caller's trace.

    Returns:
        The weighted sum of `v` for each query.
    """
    batch, query_count, heads, head_dim = q.shape
    q *= scale or head_dim**-0.5
    # With separate batch and head axes, XLA's CPU backend runs the matmuls in float32.
    batch_shape: tuple[int, ...] = (batch * heads,)
    if bias is not None:
        # The bias broadcasts along an extra axis, because a reshape would prevent the softmax
        # from fusing with its matmuls.
        period = bias.shape[0]
        batch_shape = batch // period, period * heads
        bias = jnp.broadcast_to(bias, (period, heads, *bias.shape[2:]))
        bias = prevent_fusion(bias.reshape(-1, *bias.shape[2:]))
        q, k, v = (_cast_before_transpose(x, dtype) for x in (q, k, v))
    q, k, v = (x.swapaxes(1, 2).reshape(*batch_shape, x.shape[1], -1) for x in (q, k, v))
    optional_inputs = [x for x in (relative_embeddings, bias) if x is not None]

    def apply_attention(q: Array, k: Array, v: Array, *optional_inputs: Array) -> Array:
        logits = einsum("...qd,...kd->...qk", q, k, dtype)
        if relative_embeddings is not None:
            logits += einsum("...qd,qkd->...qk", q, optional_inputs[0], dtype)
        if bias is not None:
            logits += optional_inputs[-1]
        weights = softmax(logits)
        if transform_weights:
            per_head = weights.reshape(batch, heads, query_count, -1)
            weights = transform_weights(per_head).reshape(weights.shape)
        return einsum("...qk,...kd->...qd", weights, v, dtype)

    # The attention weights of a small window take little memory to save.
    is_small_window = bias is not None and k.shape[-2] <= 2 * head_dim
    saves_weights = transform_weights is not None or is_small_window
    attention_fn = apply_attention if saves_weights else rematerialize(apply_attention, dtype)
    output = attention_fn(q, k, v, *optional_inputs)
    return output.reshape(batch, heads, query_count, -1).swapaxes(1, 2)


def _cast_before_transpose(x: Queries, dtype: DTypeLike) -> Queries:
    """Transposes are slow on a CPU. This one then moves fewer bytes and fuses no arithmetic."""
    return prevent_fusion(x.astype(dtype).reshape(-1, x.shape[2] * x.shape[3])).reshape(x.shape)
