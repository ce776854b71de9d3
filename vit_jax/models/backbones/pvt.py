"""The Pyramid Vision Transformer (Wang et al., 2021): keys and values come from a coarser grid."""

import dataclasses

from flax import nnx

from vit_jax.errors import UserError
from vit_jax.layers.attention import SelfAttention
from vit_jax.layers.norms import LayerNorm
from vit_jax.layers.patches import PatchEmbedding
from vit_jax.models.backbone import Tokens
from vit_jax.models.pyramid import Pyramid, PyramidSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class PvtSpec(PyramidSpec):
    reductions: tuple[int, ...]  # The downsampling factor of keys and values in each stage.
    norm_epsilon: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        for stage, reduction in enumerate(self.reductions):
            grid = self.grid_of(stage)
            if any(length % reduction for length in grid):
                raise UserError(
                    f"reductions has {reduction} for a grid of {grid}, and must divide it."
                )
            if reduction > 1 and self.get_prefix_token_count(stage):
                raise UserError(
                    "reductions must end with 1, since the class token is not on the grid."
                )


_DEPTHS = dict(Tiny=(2, 2, 2, 2), Small=(3, 4, 6, 3), Medium=(3, 4, 18, 3), Large=(3, 8, 27, 3))
VARIANTS = {
    f"PVT-{size}": PvtSpec(
        depths=depths,
        widths=(64, 128, 320, 512),
        heads=(1, 2, 5, 8),
        mlp_ratios=(8.0, 8.0, 4.0, 4.0),
        reductions=(8, 4, 2, 1),
    )
    for size, depths in _DEPTHS.items()
}


class SpatialReductionAttention(SelfAttention):
    def __init__(self, spec: PvtSpec, stage: int, block_index: int, rngs: nnx.Rngs):
        width, heads, self.grid = spec.widths[stage], spec.heads[stage], spec.grid_of(stage)
        super().__init__(width, heads, rngs=rngs, dtype=spec.dtype, qkv_bias=spec.qkv_bias)
        self.has_reduction = (reduction := spec.reductions[stage]) > 1
        if self.has_reduction:
            self.reduction = PatchEmbedding(reduction, width, width, rngs=rngs, dtype=spec.dtype)
            self.norm = LayerNorm(width, spec.norm_epsilon)

    def __call__(self, x: Tokens, first: int | None = None) -> Tokens:  # type: ignore[override]
        if not self.has_reduction:
            return super().__call__(x, first)
        reduced = self.norm(self.reduction(x.reshape(x.shape[0], *self.grid, -1)))
        return self.apply_cross_attention(x[:, :first], reduced, reduced)


def build_model(spec: PvtSpec, rngs: nnx.Rngs) -> Pyramid:
    return Pyramid(spec, rngs, SpatialReductionAttention, has_positions=True)
