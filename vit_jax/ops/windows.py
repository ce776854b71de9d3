"""Padding and slicing for sliding windows over NHWC arrays."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

# "SAME", "VALID", or a (before, after) pair for each spatial axis.
type Padding = str | Sequence[tuple[int, int]]


def resolve_padding(
    x: Array, size: int, stride: int, padding: Padding
) -> tuple[tuple[int, int], ...]:
    """Returns a (before, after) pair for each of the four axes of `x`."""
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), padding)
    return (0, 0), *padding, (0, 0)


def shifted_copies(
    x: Array, size: int, stride: int, padding: Padding, fill: float = 0
) -> list[Array]:
    """Slices `x` once for each offset in a sliding window.

    Args:
        x: NHWC features.
        size: The window's height and width.
        stride: The step between windows.
        padding: "SAME", "VALID", or a (before, after) pair for each spatial axis.
        fill: The padding value.

    Returns:
        `size**2` NHWC arrays in raster order. Each holds every window's value at one offset.
    """
    if size > 1:
        x = jnp.pad(x, resolve_padding(x, size, stride, padding), constant_values=fill)
    batch, height, width, channels = x.shape
    return [
        jax.lax.slice(
            x,
            (0, row, column, 0),
            (batch, height - size + row + 1, width - size + column + 1, channels),
            (1, stride, stride, 1),
        )
        for row, column in itertools.product(range(size), repeat=2)
    ]
