"""Creates the layers that a `ViTSpec` describes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from vit_jax.layers.attention import RelativeAttention, SelfAttention
from vit_jax.layers.block import Block
from vit_jax.layers.mlp import Mlp
from vit_jax.layers.norms import LayerNorm, NormFactory, RMSNorm
from vit_jax.layers.pooling import AttentionPooling
from vit_jax.layers.rope import RotaryEmbedding, compute_axial_angles
from vit_jax.models.vit_spec import ViTSpec


def get_norm_factory(spec: ViTSpec) -> NormFactory:
    return functools.partial(RMSNorm if spec.rms_norm else LayerNorm, epsilon=spec.norm_epsilon)


def create_transformer_block(spec: ViTSpec, index: int, rngs: nnx.Rngs) -> Block:
    """Creates a self-attention block, the default for the `block` argument of `ViT`."""
    attention: Any = SelfAttention
    if spec.positions == "relative":
        attention = functools.partial(RelativeAttention, tokens=spec.token_count)
    norm = get_norm_factory(spec)
    mixer = attention(
        spec.width,
        spec.heads,
        rngs=rngs,
        dtype=spec.dtype,
        qkv_bias=spec.qkv_bias,
        out_bias=spec.projection_bias,
        qk_norm=norm if spec.qk_norm else None,
        inner_norm=norm if spec.attention_norm else None,
    )
    return create_block(mixer, spec, rngs)


def create_block(
    token_mixer: Callable[..., Array], spec: ViTSpec, rngs: nnx.Rngs, post_norm: bool = False
) -> Block:
    """Creates a block from `token_mixer` and the MLP and norms that `spec` defines."""
    norm = get_norm_factory(spec)
    mlp = Mlp(
        spec.width,
        spec.mlp_width,
        rngs=rngs,
        dtype=spec.dtype,
        gelu=spec.gelu,
        dropout=spec.dropout,
        gated=spec.mlp == "swiglu",
        bias=spec.projection_bias,
        inner_norm=norm if spec.mlp_norm else None,
    )
    return Block(
        spec.width,
        token_mixer,
        mlp,
        norm=norm,
        dropout=spec.dropout,
        post_norm=post_norm,
        layer_scale=spec.layer_scale,
    )


def create_attention_pooling(spec: ViTSpec, rngs: nnx.Rngs) -> AttentionPooling:
    width, mlp_width = spec.width, spec.pool_mlp_width or spec.mlp_width
    attention = SelfAttention(width, spec.pool_heads or spec.heads, rngs=rngs, dtype=spec.dtype)
    mlp = Mlp(width, mlp_width, rngs=rngs, dtype=spec.dtype, gelu=spec.gelu)
    return AttentionPooling(width, attention, get_norm_factory(spec)(width), mlp, rngs)


def create_rotary_embedding(spec: ViTSpec) -> RotaryEmbedding | None:
    if spec.rope == "none":
        return None
    if spec.rope == "dinov3":  # The patch centers span [-2 pi, 2 pi] at any resolution.
        rows, columns = (2 * np.pi * ((2 * np.arange(n) + 1) / n - 1) for n in spec.grid)
    else:
        extents = zip(spec.grid, spec.rope_grid or spec.full_grid or spec.grid, strict=True)
        rows, columns = ((np.arange(n) + spec.rope_offset) * extent / n for n, extent in extents)
    head_dim, columns_first = spec.width // spec.heads, spec.rope == "axial-xy"
    angles = compute_axial_angles(rows, columns, head_dim, spec.rope_base, columns_first)
    padded: Any = np.pad(angles, ((spec.prefix_token_count, 0), (0, 0)))[None]
    return RotaryEmbedding(padded, is_interleaved=spec.rope != "dinov3")
