"""2-D rotary position embeddings (RoPE; Su et al., 2021; Heo et al., 2024)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RotaryEmbedding:
    """The rotation of each pair of features of each token.

    Attributes:
        angles: In radians. The batch axis may be 1. Prefix tokens have angles of 0.
        is_interleaved: If true, features 2i and 2i + 1 are a pair, and otherwise i and i + dim / 2.
    """

    angles: Float[Array, "batch tokens pairs"]
    is_interleaved: bool = dataclasses.field(metadata={"static": True})

    def rotate(self, x: Float[Array, "batch first heads dim"]) -> Array:
        """Rotates queries or keys, which may be only the first tokens of the sequence."""
        angles = self.angles[:, : x.shape[1], None]
        with jax.ensure_compile_time_eval():
            sin, cos = jnp.sin(angles), jnp.cos(angles)
        axis = 4 if self.is_interleaved else 3
        pairs = x.reshape(*x.shape[:3], *((-1, 2) if self.is_interleaved else (2, -1)))
        first, second = (half.squeeze(axis) for half in jnp.split(pairs, 2, axis))
        rotated = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis)
        return rotated.reshape(x.shape).astype(x.dtype)

    def map_angles(self, function: Callable[[Array], Array]) -> "RotaryEmbedding":
        return dataclasses.replace(self, angles=function(self.angles))


def compute_axial_angles(
    rows: np.ndarray, columns: np.ndarray, head_dim: int, base: float, columns_first: bool
) -> Float[np.ndarray, "patches pairs"]:
    """Rotates half of the pairs by a patch's row coordinate, and the others by its column's.

    Args:
        rows: The coordinate of each row of patches.
        columns: The coordinate of each column.
        head_dim: The number of features per head.
        base: The frequencies decrease geometrically from 1 towards `1 / base`.
        columns_first: If true, the first half of the pairs encodes the column.

    Returns:
        The angles of each patch, in raster order.
    """
    frequencies = base ** -np.linspace(0, 1, head_dim // 4, endpoint=False)
    y, x = np.reshape(np.meshgrid(rows, columns, indexing="ij"), (2, -1, 1)) * frequencies
    return np.hstack([x, y] if columns_first else [y, x]).astype(np.float32)
