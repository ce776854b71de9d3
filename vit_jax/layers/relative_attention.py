"""Attention over a feature map, with learned embeddings of row and column offsets."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import normal
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax import ops
from vit_jax.layers.attention import apply_attention
from vit_jax.layers.convolution import Conv
from vit_jax.layers.dense import Dense
from vit_jax.layers.norms import BatchNorm
from vit_jax.layers.parameters import SMALL_NORMAL, create_parameter
from vit_jax.layers.positions import gather_relative_embeddings
from vit_jax.layers.windows import FeatureMap

Sequences = Float[Array, "batch length width"]

_UNIT_NORMAL = normal(1)
_MIN_KEY_FRACTION = 0.2  # Of the output channels.
_MIN_KEY_HEAD_DIM = 20


class AugmentedConv(nnx.Module):
    """An attention-augmented convolution (Bello et al., 2019).

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stride: The convolution's stride.
        grid: The resolution to which the input is average-pooled for attention. The result is
            resized to the convolution's output resolution.
        heads: The number of heads.
        attention_fraction: The fraction of output channels that attention computes.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int,
        *,
        grid: tuple[int, int],
        heads: int,
        attention_fraction: float,
        rngs: nnx.Rngs,
        dtype: DTypeLike,
    ):
        key_head_dim = max(
            _MIN_KEY_HEAD_DIM,
            int(max(attention_fraction, _MIN_KEY_FRACTION) * out_channels) // heads,
        )
        attention_channels = heads * max(1, int(attention_fraction * out_channels) // heads)
        self.grid, self.heads, self.dtype = grid, heads, dtype
        self.conv = Conv(
            in_channels, out_channels - attention_channels, 3, stride, rngs=rngs, dtype=dtype
        )
        dense = functools.partial(Dense, rngs=rngs, dtype=dtype, bias_init=None)
        self.qk, self.values = (
            dense(in_channels, 2 * heads * key_head_dim),
            dense(in_channels, attention_channels),
        )
        self.out = dense(attention_channels, attention_channels)
        self.row_offsets, self.column_offsets = (
            create_parameter(SMALL_NORMAL, (2 * size - 1, key_head_dim), rngs) for size in grid
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        (rows, columns), batch, conv_output = self.grid, x.shape[0], self.conv(x)
        x = ops.average_pool(x, x.shape[1] // rows)
        qkv = *jnp.split(self.qk(x), 2, axis=-1), self.values(x)
        q, k, v = (y.reshape(batch, rows * columns, self.heads, -1) for y in qkv)
        grid_queries = q.reshape(batch, rows, columns, self.heads, -1) * q.shape[-1] ** -0.5
        row_logits, column_logits = (
            ops.einsum(
                subscripts, grid_queries, gather_relative_embeddings(table[...], size), self.dtype
            )
            for subscripts, table, size in (
                ("brchd,ryd->bhrcy", self.row_offsets, rows),
                ("brchd,cxd->bhrcx", self.column_offsets, columns),
            )
        )
        bias = row_logits[..., None] + column_logits[..., None, :]
        bias = bias.reshape(batch, self.heads, rows * columns, -1)
        output = self.out(apply_attention(q, k, v, self.dtype, bias=bias).reshape(*x.shape[:3], -1))
        output = jax.image.resize(output, (*conv_output.shape[:3], output.shape[-1]), "bilinear")
        return jnp.concatenate([conv_output, output], axis=-1)


class PositionSensitiveAttention(nnx.Module):
    """1-D attention with relative embeddings for queries, keys and values (Wang et al., 2020)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        length: int,
        heads: int,
        rngs: nnx.Rngs,
        dtype: DTypeLike,
    ):
        self.heads, self.dtype = heads, dtype
        self.qkv = Dense(in_channels, 2 * out_channels, rngs=rngs, dtype=dtype, bias_init=None)
        self.norm = BatchNorm(2 * out_channels)
        self.offsets = create_parameter(
            _UNIT_NORMAL, (2 * length - 1, 2 * out_channels // heads), rngs
        )
        self.logit_norms = nnx.List([BatchNorm(heads, axis=1) for _ in range(3)])
        self.output_norms = nnx.List([BatchNorm(out_channels) for _ in range(2)])

    def __call__(self, x: Sequences) -> Sequences:
        batch, length, _ = x.shape
        qkv = self.norm(self.qkv(x)).reshape(batch, length, self.heads, -1).swapaxes(1, 2)
        split_indices = [qkv.shape[-1] // 4, qkv.shape[-1] // 2]
        q, k, v = jnp.split(qkv.reshape(-1, *qkv.shape[2:]), split_indices, axis=-1)
        q_embeddings, k_embeddings, v_embeddings = jnp.split(
            gather_relative_embeddings(self.offsets[...], length), split_indices, axis=-1
        )
        einsum = functools.partial(ops.einsum, dtype=self.dtype)
        terms = (
            einsum("nqd,nkd->nqk", q, k),
            einsum("nqd,qkd->nqk", q, q_embeddings),
            einsum("nkd,qkd->nqk", k, k_embeddings),
        )
        per_head = (term.reshape(batch, self.heads, length, length) for term in terms)
        logits = sum(norm(term) for norm, term in zip(self.logit_norms, per_head, strict=True))
        weights = ops.softmax(logits).reshape(-1, length, length)
        parts = einsum("nqk,nkd->nqd", weights, v), einsum("nqk,qkd->nqd", weights, v_embeddings)
        content, positional = (
            norm(
                part.reshape(batch, self.heads, length, -1)
                .swapaxes(1, 2)
                .reshape(batch, length, -1)
            )
            for norm, part in zip(self.output_norms, parts, strict=True)
        )
        return content + positional


class AxialAttention(nnx.Module):
    """Position-sensitive attention along each column, and then along each row.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        stride: The size of the average pooling that follows attention.
        grid: The input's height and width.
        heads: The number of heads.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int,
        *,
        grid: tuple[int, int],
        heads: int,
        rngs: nnx.Rngs,
        dtype: DTypeLike,
    ):
        self.stride = stride
        self.columns = PositionSensitiveAttention(
            in_channels, out_channels, grid[0], heads, rngs, dtype
        )
        self.rows = PositionSensitiveAttention(
            out_channels, out_channels, grid[1], heads, rngs, dtype
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        for attention in (self.columns, self.rows):
            x = x.swapaxes(1, 2)
            x = attention(x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:3], -1)
        return ops.average_pool(x, self.stride)
