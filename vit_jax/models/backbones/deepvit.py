"""DeepViT (Zhou et al., 2021): Re-attention mixes heads to prevent attention collapse."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from vit_jax.fields import require_at_least
from vit_jax.layers.attention import SelfAttention
from vit_jax.layers.block import Block
from vit_jax.layers.convolution import Conv
from vit_jax.layers.hooks import AttentionWeights
from vit_jax.layers.norms import BatchNorm
from vit_jax.layers.patches import PatchEmbedding
from vit_jax.models import vit, vit_layers
from vit_jax.models.backbone import Tokens
from vit_jax.models.spec import Pixels
from vit_jax.models.vit_spec import StemmedSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepViTSpec(StemmedSpec):
    reattending: int  # The number of final blocks that use Re-attention.
    positions: Literal["learned", "learned-2d", "sincos", "none"] = "learned"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, reattending=self.reattending)


VARIANTS = {
    f"DeepViT-{size}": DeepViTSpec(
        depth=depth, width=width, mlp_width=3 * width, heads=12, reattending=reattending
    )
    for size, (depth, width, reattending) in {"S": (16, 396, 5), "L": (32, 420, 12)}.items()
}


class ReAttention(SelfAttention):
    def __init__(self, spec: DeepViTSpec, rngs: nnx.Rngs):
        width, heads = spec.width, spec.heads
        super().__init__(width, heads, rngs=rngs, dtype=spec.dtype, qkv_bias=spec.qkv_bias)
        self.mixing = nnx.Param(jnp.eye(heads, dtype=jnp.float32))
        # Normalized attention weights no longer sum to 1, so the initial scale is small.
        self.norm = BatchNorm(heads, scale=(width // heads) ** -0.5, axis=1)

    def __call__(self, x: Tokens, first: int | None = None) -> Tokens:  # type: ignore[override]
        # The BatchNorm statistics need every query.
        return self.apply_self_attention(x, transform_weights=self._mix_heads)[:, :first]

    def _mix_heads(self, attention_weights: AttentionWeights) -> AttentionWeights:
        return self.norm(
            jnp.einsum("bhqk,hg->bgqk", attention_weights, self.mixing[...], precision="highest")
        )


class ConvolutionalStem(nnx.Module):
    def __init__(self, spec: DeepViTSpec, rngs: nnx.Rngs):
        width, dtype = spec.stem_width, spec.dtype
        self.stem = Conv(spec.channels, width, 7, 2, rngs=rngs, dtype=dtype)
        self.conv = Conv(width, width, 3, rngs=rngs, dtype=dtype)
        self.norm1, self.norm2 = BatchNorm(width), BatchNorm(width)
        self.patches = PatchEmbedding(
            spec.patch_size // 2, width, spec.width, rngs=rngs, dtype=dtype
        )

    def __call__(self, pixels: Pixels) -> Tokens:
        x = jax.nn.relu(self.norm1(self.stem(pixels)))
        return self.patches(jax.nn.relu(self.norm2(self.conv(x))))


def _create_block(spec: DeepViTSpec, index: int, rngs: nnx.Rngs) -> Block:
    if index < spec.depth - spec.reattending:
        return vit_layers.create_transformer_block(spec, index, rngs)
    return vit_layers.create_block(ReAttention(spec, rngs), spec, rngs)


def build_model(spec: DeepViTSpec, rngs: nnx.Rngs) -> vit.ViT:
    return vit.ViT(spec, rngs, _create_block, ConvolutionalStem(spec, rngs))
