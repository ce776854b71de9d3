"""Position embeddings: the variants in Table 8 of the ViT paper, and fixed sinusoidal ones."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float


def compute_sincos_2d_embeddings(
    grid: tuple[int, int], width: int, full_grid: tuple[int, int] | None = None
) -> Float[np.ndarray, "patches width"]:
    """Computes the 2-D sine-cosine position embeddings of Beyer et al. (2022).

    Args:
        grid: The number of patch rows and columns.
        width: The number of features.
        full_grid: If set, the coordinates are spread over the extent of this larger grid.

    Returns:
        One embedding per patch, in raster order.
    """
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4)
    axes = (
        np.linspace(0, full_size - 1, size)
        for size, full_size in zip(grid, full_grid or grid, strict=True)
    )
    y, x = np.reshape(np.meshgrid(*axes, indexing="ij"), (2, -1, 1)) * frequencies
    return np.hstack([np.sin(x), np.cos(x), np.sin(y), np.cos(y)]).astype(np.float32)


def compute_sincos_1d_embeddings(
    grid: tuple[int, int], prefix_token_count: int, width: int
) -> Float[Array, "tokens width"]:
    """Computes the 1-D sinusoidal position embeddings of Vaswani et al. (2017).

    Args:
        grid: The patch grid, to which the embeddings of a 14x14 grid are resized.
        prefix_token_count: The number of prefix tokens, which take the first positions.
        width: The number of features.

    Returns:
        One embedding per token.
    """
    frequencies = 10_000.0 ** -(np.arange(0, width, 2) / width)
    angles = np.arange(prefix_token_count + 14 * 14)[:, None] * frequencies
    table = np.dstack([np.sin(angles), np.cos(angles)]).reshape(-1, width).astype(np.float32)
    with jax.ensure_compile_time_eval():
        patches = table[prefix_token_count:].reshape(14, 14, width)
        patches = jax.image.resize(patches, (*grid, width), "bicubic", antialias=False)
    return jnp.concatenate([table[:prefix_token_count], patches.reshape(-1, width)])


def concatenate_axis_embeddings(
    columns: Float[Array, "*layers columns half"], rows: Float[Array, "*layers rows half"]
) -> Float[Array, "*layers patches width"]:
    """Returns each patch's column embedding concatenated with its row embedding."""
    halves = jnp.broadcast_arrays(columns[..., None, :, :], rows[..., :, None, :])
    return jnp.concatenate(halves, axis=-1).reshape(*rows.shape[:-2], -1, 2 * rows.shape[-1])


def pad_prefix_embeddings(
    table: Array | np.ndarray, prefix_token_count: int
) -> Float[Array, "... tokens width"]:
    """Prepends zero embeddings to `table` for the prefix tokens, which have no grid position."""
    return jnp.pad(table, (*[(0, 0)] * (table.ndim - 2), (prefix_token_count, 0), (0, 0)))


def gather_relative_embeddings(
    table: Float[Array, "offsets ..."], length: int
) -> Float[Array, "queries keys ..."]:
    """Gathers the row of `table` for each query index minus key index. The middle row is 0."""
    positions = np.arange(length)
    indices = positions[:, None] - positions + len(table) // 2
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
