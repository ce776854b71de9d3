"""CvT (Wu et al., 2021): convolutional token embeddings and query, key and value projections."""

import functools

import jax.numpy as jnp
from flax import nnx

from vit_jax.layers.attention import SelfAttention
from vit_jax.layers.convolution import NormedDepthwiseConv
from vit_jax.models.backbone import Tokens
from vit_jax.models.pyramid import NormalizedPatchEmbedding, Pyramid, PyramidSpec

_SIZES = {
    "13": ((1, 2, 10), (64, 192, 384), (1, 3, 6)),
    "21": ((1, 4, 16), (64, 192, 384), (1, 3, 6)),
    "W24": ((2, 2, 20), (192, 768, 1024), (3, 12, 16)),
}
VARIANTS = {
    f"CvT-{size}": PyramidSpec(depths=depths, widths=widths, heads=heads, mlp_ratios=(4.0,) * 3)
    for size, (depths, widths, heads) in _SIZES.items()
}


class ConvolutionalAttention(SelfAttention):
    def __init__(self, spec: PyramidSpec, stage: int, block_index: int, rngs: nnx.Rngs):
        width, heads = spec.widths[stage], spec.heads[stage]
        super().__init__(width, heads, rngs=rngs, dtype=spec.dtype, qkv_bias=spec.qkv_bias)
        self.grid, self.prefix_count = spec.grid_of(stage), spec.get_prefix_token_count(stage)
        self.convs = nnx.List([NormedDepthwiseConv(width, stride, rngs) for stride in (1, 2, 2)])

    def __call__(self, x: Tokens, first: int | None = None) -> Tokens:  # type: ignore[override]
        batch, _, width = x.shape
        feature_map = x[:, self.prefix_count :].reshape(batch, *self.grid, width)
        q, k, v = (
            jnp.concatenate(
                [x[:, : self.prefix_count], conv(feature_map).reshape(batch, -1, width)], axis=1
            )
            for conv in self.convs
        )
        # The authors' code scales by the model width instead of the head width.
        return self.apply_cross_attention(q[:, :first], k, v, scale=width**-0.5)


def build_model(spec: PyramidSpec, rngs: nnx.Rngs) -> Pyramid:
    embedding = functools.partial(NormalizedPatchEmbedding, overlapping=True)
    return Pyramid(spec, rngs, ConvolutionalAttention, embedding)
