"""Operations on each position's neighborhood. They loop over offsets to avoid an im2col copy."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from vit_jax import ops

PaddingMode = Literal["constant", "reflect"]
NeighborWeights = Float[Array, "neighbors batch rows columns groups"]


def get_window_offsets(size: int) -> Int[np.ndarray, "neighbors 2"]:
    """Returns (row, column) offsets from a window's top-left corner, in raster order."""
    return np.indices((size, size), np.int32).reshape(2, -1).T


def map_neighbors(
    function: Callable[[Array, Array], Array],
    x: Float[Array, "batch rows columns ..."],
    size: int,
    stride: int = 1,
    padding_mode: PaddingMode = "constant",
) -> Float[Array, "neighbors batch rows columns ..."]:
    """Stacks `function(neighbor, offset)` over the offsets of a `size` x `size` window."""
    read_neighbor = _create_neighbor_reader(x, size, stride, padding_mode)
    apply_at_offset = jax.checkpoint(lambda offset: function(read_neighbor(offset), offset))
    return jax.lax.map(apply_at_offset, get_window_offsets(size))


def compute_window_softmax(
    logits: NeighborWeights, grid: tuple[int, ...], size: int, stride: int = 1
) -> NeighborWeights:
    """Computes the softmax over neighbors, masking those outside `grid`."""
    is_inside = map_neighbors(lambda x, _: x, jnp.ones((1, *grid, 1), bool), size, stride)
    return jax.nn.softmax(jnp.where(is_inside, logits.astype(jnp.float32), -jnp.inf), axis=0)


def aggregate_neighbors(
    weights: NeighborWeights,
    values: Float[Array, "batch rows columns channels"],
    size: int,
    stride: int = 1,
    padding_mode: PaddingMode = "constant",
) -> Float[Array, "batch rows columns channels"]:
    """Returns the weighted sum of neighbors. Channel c uses weight group `c % group_count`."""
    channel_count, group_count = values.shape[-1], weights.shape[-1]
    values = jnp.pad(values, ((0, 0), (0, 0), (0, 0), (0, -channel_count % group_count)))
    read_neighbor = _create_neighbor_reader(
        values.reshape(*values.shape[:3], -1, group_count), size, stride, padding_mode
    )

    @jax.checkpoint
    def accumulate_term(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        weight, offset = term
        return total + ops.multiply(weight[..., None, :], read_neighbor(offset)), None

    initial_total = jnp.zeros(
        (*weights.shape[1:4], values.shape[-1] // group_count, group_count), jnp.float32
    )
    total = jax.lax.scan(accumulate_term, initial_total, (weights, get_window_offsets(size)))[0]
    return total.reshape(*total.shape[:3], -1)[..., :channel_count]


def _create_neighbor_reader(
    x: Array, size: int, stride: int, padding_mode: PaddingMode
) -> Callable[[Array], Array]:
    pad_widths = [(size // 2,) * 2 if axis in (1, 2) else (0, 0) for axis in range(x.ndim)]
    padded = jnp.pad(x, pad_widths, padding_mode)

    def read_neighbor(offset: Array) -> Array:
        start: list[Array | int] = [0, offset[0], offset[1], *[0] * (x.ndim - 3)]
        shifted = jax.lax.dynamic_slice(padded, start, x.shape)
        return jax.lax.slice_in_dim(
            jax.lax.slice_in_dim(shifted, 0, None, stride, 1), 0, None, stride, 2
        )

    return read_neighbor
