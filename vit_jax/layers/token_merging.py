"""Token merging (Bolya et al., 2023), which averages similar tokens to shorten the sequence."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from vit_jax import ops

TokenSizes = Float[Array, "batch tokens"]


def merge_tokens(
    x: Float[Array, "batch tokens width"],
    sizes: TokenSizes,
    fraction: float,
    prefix_token_count: int,
    dtype: DTypeLike,
) -> tuple[Float[Array, "batch kept width"], TokenSizes, Int[Array, "batch tokens"]]:
    """Merges tokens by bipartite soft matching.

    Patch tokens alternate between targets and sources. The sources with the highest cosine
    similarity to a target are merged into it.

    Args:
        x: The input tokens.
        sizes: The number of original tokens in each token.
        fraction: The fraction of patch tokens to remove. At most half are removed.
        prefix_token_count: The number of prefix tokens, which are never merged.
        dtype: The compute dtype.

    Returns:
        The output tokens, their sizes, and the output index of each input token.
    """
    batch, token_count, _ = x.shape
    targets, sources = x[:, prefix_token_count::2], x[:, prefix_token_count + 1 :: 2]
    targets_end = prefix_token_count + targets.shape[1]
    merge_count = min(round(fraction * (token_count - prefix_token_count)), sources.shape[1])
    if not merge_count:
        return x, sizes, jnp.broadcast_to(jnp.arange(token_count), (batch, token_count))
    similarity = ops.einsum("bcw,bsw->bcs", _normalize_l2(sources), _normalize_l2(targets), dtype)
    ranks = jnp.argsort(jnp.argsort(-similarity.max(-1)))
    source_output_indices = jnp.where(
        ranks < merge_count,
        prefix_token_count + similarity.argmax(-1),
        targets_end + ranks - merge_count,
    )
    output_indices = (
        jnp.broadcast_to(jnp.arange(token_count), (batch, token_count))
        .at[:, prefix_token_count::2]
        .set(jnp.arange(prefix_token_count, targets_end))
        .at[:, prefix_token_count + 1 :: 2]
        .set(source_output_indices)
    )
    weights = jax.nn.one_hot(output_indices, token_count - merge_count, axis=1) * sizes[:, None]
    sizes = weights.sum(-1)
    sums = ops.einsum("bft,btw->bfw", weights, x, dtype)
    return (sums / sizes[..., None]).astype(x.dtype), sizes, output_indices


def _normalize_l2(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)
