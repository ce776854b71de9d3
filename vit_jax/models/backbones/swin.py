"""Swin (Liu et al., 2021): attention within windows, which every other block shifts."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax.fields import require_at_least
from vit_jax.layers.attention import SelfAttention
from vit_jax.layers.dense import Dense
from vit_jax.layers.norms import LayerNorm
from vit_jax.layers.parameters import SMALL_NORMAL, create_parameter
from vit_jax.layers.patches import patchify, unpatchify
from vit_jax.layers.positions import gather_relative_embeddings
from vit_jax.layers.windows import FeatureMap
from vit_jax.models.backbone import Tokens
from vit_jax.models.pyramid import NormalizedPatchEmbedding, Pyramid, PyramidSpec

_MASK_BIAS = -100.0  # The value that the published weights were trained with.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwinSpec(PyramidSpec):
    window: int = 7
    pool: Literal["mean"] = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, window=self.window)


VARIANTS = {
    f"Swin-{size}": SwinSpec(
        depths=(2, 2, stage3_depth, 2),
        widths=tuple(width * 2**stage for stage in range(4)),
        heads=tuple(width * 2**stage // 32 for stage in range(4)),
        mlp_ratios=(4.0,) * 4,
    )
    for size, width, stage3_depth in [("T", 96, 6), ("S", 96, 18), ("B", 128, 18), ("L", 192, 18)]
}


class WindowAttention(SelfAttention):
    """Pads the grid to a multiple of the window size, and shrinks the window to a smaller grid."""

    def __init__(self, spec: SwinSpec, stage: int, block_index: int, rngs: nnx.Rngs):
        width, heads, self.grid = spec.widths[stage], spec.heads[stage], spec.grid_of(stage)
        super().__init__(width, heads, rngs=rngs, dtype=spec.dtype, qkv_bias=spec.qkv_bias)
        self.max_window, self.is_shifted = spec.window, bool(block_index % 2)
        self.offsets = create_parameter(SMALL_NORMAL, (*[2 * spec.window - 1] * 2, heads), rngs)

    @property
    def window(self) -> int:
        return min(self.max_window, *self.grid)

    @property
    def shift(self) -> int:
        return self.max_window // 2 if self.is_shifted and min(self.grid) > self.max_window else 0

    def __call__(self, x: Tokens, first: int | None = None) -> Tokens:  # type: ignore[override]
        (batch, _, width), (rows, columns), window = x.shape, self.grid, self.window
        padding = (0, 0), (0, -rows % window), (0, -columns % window), (0, 0)
        feature_map = jnp.pad(x.reshape(batch, rows, columns, width), padding)
        windows = patchify(jnp.roll(feature_map, -self.shift, (1, 2)), window)
        # Three matmuls are faster than one fused matmul and a split.
        inputs = [windows.reshape(-1, window**2, width)] * 3
        mixed = self.apply_cross_attention(*inputs, bias=self._compute_bias(feature_map.shape[1:3]))
        feature_map = unpatchify(mixed.reshape(windows.shape), window, feature_map.shape[1:3])
        feature_map = jnp.roll(feature_map, self.shift, (1, 2))[:, :rows, :columns]
        return feature_map.reshape(x.shape)[:, :first]

    def _compute_bias(self, grid: tuple[int, ...]) -> Float[Array, "windows heads queries keys"]:
        window = self.window
        bias = gather_relative_embeddings(
            jnp.moveaxis(gather_relative_embeddings(self.offsets[...], window), 2, 0), window
        )
        bias = bias.transpose(4, 2, 0, 3, 1).reshape(1, self.heads, window**2, window**2)
        # The shift brings opposite edges into one window, so they are masked. Without a
        # shift the mask is empty, but a per-window bias is still faster on a CPU.
        rows, columns = (np.arange(length) >= length - self.shift for length in grid)
        regions = patchify((2.0 * rows[:, None] + columns)[None, :, :, None], window)[0]
        distances = jnp.abs(jnp.subtract(regions[:, None, :, None], regions[:, None, None]))
        return bias + _MASK_BIAS * jnp.minimum(distances, 1)


class PatchMerging(nnx.Module):
    def __init__(self, spec: SwinSpec, stage: int, rngs: nnx.Rngs):
        merged_width = 4 * spec.widths[stage - 1]
        self.norm = LayerNorm(merged_width, spec.norm_epsilon)
        self.projection = Dense(
            merged_width, spec.widths[stage], rngs=rngs, dtype=spec.dtype, bias_init=None
        )

    def __call__(self, x: FeatureMap) -> Tokens:
        batch, rows, columns, width = x.shape
        # The published weights expect each 2x2 patch in column-major order.
        patches = x.reshape(batch, rows // 2, 2, columns // 2, 2, width).transpose(0, 1, 3, 4, 2, 5)
        return self.projection(self.norm(patches.reshape(batch, -1, 4 * width)))


def _create_embedding(spec: SwinSpec, stage: int, rngs: nnx.Rngs) -> Any:
    return (PatchMerging if stage else NormalizedPatchEmbedding)(spec, stage, rngs)


def build_model(spec: SwinSpec, rngs: nnx.Rngs) -> Pyramid:
    return Pyramid(spec, rngs, WindowAttention, _create_embedding)
