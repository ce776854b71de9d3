"""Local attention layers, which replace a ResNet's spatial convolutions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from vit_jax import ops
from vit_jax.layers.attention import apply_attention
from vit_jax.layers.dense import Dense
from vit_jax.layers.neighborhood_attention import (
    aggregate_neighbors,
    compute_window_softmax,
    get_window_offsets,
    map_neighbors,
)
from vit_jax.layers.parameters import LECUN_NORMAL, SMALL_NORMAL, create_parameter
from vit_jax.layers.patches import patchify, unpatchify
from vit_jax.layers.windows import FeatureMap

CHANNELS_PER_GROUP = 8
_PRIOR_WIDTH = 32


class StandAloneAttention(nnx.Module):
    """Stand-alone self-attention (Ramachandran et al., 2019), with relative positions.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stride: The size of the average pooling that follows attention.
        heads: The number of heads.
        window: The neighborhood's height and width.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int,
        *,
        heads: int,
        window: int,
        rngs: nnx.Rngs,
        dtype: DTypeLike,
    ):
        self.stride, self.heads, self.window = stride, heads, window
        self.qkv = Dense(in_channels, 3 * out_channels, rngs=rngs, dtype=dtype, bias_init=None)
        self.row_offsets, self.column_offsets = (
            create_parameter(SMALL_NORMAL, (window, out_channels // heads // 2), rngs)
            for _ in range(2)
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        q, k, v = jnp.split(self.qkv(x), 3, axis=-1)
        q, k = (y.reshape(*y.shape[:3], -1, self.heads) for y in (q, k))
        rows, columns = self.row_offsets[...], self.column_offsets[...]

        def compute_logit(key: Array, offset: Array) -> Array:
            embedding = jnp.concatenate([rows[offset[0]], columns[offset[1]]])
            return ops.multiply(q, key + embedding[:, None]).sum(-2) * len(embedding) ** -0.5

        logits = map_neighbors(compute_logit, k, self.window)
        weights = compute_window_softmax(logits, x.shape[1:3], self.window)
        return ops.average_pool(aggregate_neighbors(weights, v, self.window), self.stride)


class StandAloneStem(nnx.Module):
    """Attention within each block of pixels, with position-dependent value projections."""

    BLOCK_SIZE, HEAD_COUNT, VALUE_MATRIX_COUNT = 4, 4, 4

    def __init__(self, in_channels: int, out_channels: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.dtype = dtype
        self.qk = Dense(in_channels, 2 * out_channels, rngs=rngs, dtype=dtype, bias_init=None)
        self.values = Dense(
            in_channels,
            self.VALUE_MATRIX_COUNT * out_channels,
            rngs=rngs,
            dtype=dtype,
            bias_init=None,
        )
        self.rows, self.columns, self.mixtures = (
            create_parameter(LECUN_NORMAL, (out_channels, count), rngs)
            for count in (self.BLOCK_SIZE, self.BLOCK_SIZE, self.VALUE_MATRIX_COUNT)
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        blocks = patchify(x, self.BLOCK_SIZE).reshape(-1, self.BLOCK_SIZE**2, x.shape[-1])
        embeddings = self.rows[...][:, :, None] + self.columns[...][:, None]
        logits = jnp.einsum("wrc,wm->rcm", embeddings, self.mixtures[...], precision="highest")
        values = self.values(blocks).reshape(*blocks.shape[:2], self.VALUE_MATRIX_COUNT, -1)
        v = (jax.nn.softmax(logits).reshape(-1, self.VALUE_MATRIX_COUNT, 1) * values).sum(2)
        q, k, v = (
            y.reshape(*y.shape[:2], self.HEAD_COUNT, -1)
            for y in (*jnp.split(self.qk(blocks), 2, -1), v)
        )
        output = apply_attention(q, k, v, self.dtype)
        return unpatchify(
            output.reshape(x.shape[0], -1, math.prod(output.shape[1:])),
            self.BLOCK_SIZE,
            x.shape[1:3],
        )


class LocalRelation(nnx.Module):
    """The local relation layer (Hu et al., 2019).

    Its logits are a learned geometric prior minus the squared query-key difference.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stride: The stride between queries.
        window: The neighborhood's height and width.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int,
        *,
        window: int,
        rngs: nnx.Rngs,
        dtype: DTypeLike,
    ):
        group_count = math.ceil(in_channels / CHANNELS_PER_GROUP)
        self.stride, self.window = stride, window
        self.qk = Dense(in_channels, 2 * group_count, rngs=rngs, dtype=dtype, bias_init=None)
        self.prior_up = Dense(2, _PRIOR_WIDTH, rngs=rngs)
        self.prior_down = Dense(_PRIOR_WIDTH, group_count, rngs=rngs)
        self.out = Dense(in_channels, out_channels, rngs=rngs, dtype=dtype, bias_init=None)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        window, stride = self.window, self.stride
        q, k = jnp.split(self.qk(x), 2, axis=-1)
        q = q[:, ::stride, ::stride]
        offsets = jnp.asarray(get_window_offsets(window) - window // 2, np.float32)
        prior = self.prior_down(jax.nn.relu(self.prior_up(offsets)))[:, None, None, None]
        squared_distances = map_neighbors(
            lambda key, _: ops.multiply(q - key, q - key), k, window, stride
        )
        weights = compute_window_softmax(prior - squared_distances, x.shape[1:3], window, stride)
        return self.out(aggregate_neighbors(weights, x, window, stride))
