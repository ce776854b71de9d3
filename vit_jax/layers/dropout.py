"""Stochastic regularization. Each regularizer is the identity when `key` is None."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def split_key(key: Array | None, count: int) -> Sequence[Array | None]:
    """Splits `key` into `count` keys, or returns `count` Nones if `key` is None."""
    return [None] * count if key is None else list(jax.random.split(key, count))


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    """Zeroes each element of `x` with probability `rate`, and rescales the others."""
    return _apply_random_mask(x, rate or None, key, x.shape)


def stochastic_depth(branch: Array, rate: float | Array | None, key: Array | None) -> Array:
    """Zeroes each example's residual `branch` with probability `rate`, and rescales the others."""
    return _apply_random_mask(branch, rate, key, (branch.shape[0],) + (1,) * (branch.ndim - 1))


def get_drop_path_rates(final_rate: float, depth: int) -> list[float | None]:
    """Returns `depth` stochastic depth rates, linear from 0 to `final_rate`, or Nones for 0."""
    increment = final_rate / max(depth - 1, 1)
    return [increment * index if increment else None for index in range(depth)]


def patch_dropout(
    x: Float[Array, "batch tokens width"], rate: float, prefix_token_count: int, key: Array | None
) -> Float[Array, "batch kept width"]:
    """Removes a random subset of each image's patch tokens (Liu et al., 2023).

    Args:
        x: The input tokens.
        rate: The fraction of patch tokens to remove.
        prefix_token_count: The number of prefix tokens, which are always kept.
        key: The PRNG key, or None to keep all tokens.

    Returns:
        The prefix tokens, followed by the remaining patch tokens in random order.
    """
    if key is None or rate == 0:
        return x
    batch, token_count, _ = x.shape
    keep_count = prefix_token_count + max(1, round((1 - rate) * (token_count - prefix_token_count)))
    sort_keys = jax.random.uniform(key, (batch, token_count)).at[:, :prefix_token_count].set(-1)
    return jnp.take_along_axis(x, jnp.argsort(sort_keys)[:, :keep_count, None], axis=1)


def _apply_random_mask(
    x: Array, rate: float | Array | None, key: Array | None, mask_shape: tuple[int, ...]
) -> Array:
    if key is None or rate is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, mask_shape), x / (1 - rate), 0)
