"""Multi-head self-attention."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import variance_scaling, zeros
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax import ops
from vit_jax.layers import hooks
from vit_jax.layers.dense import Dense
from vit_jax.layers.norms import NormFactory
from vit_jax.layers.parameters import SMALL_NORMAL, create_parameter
from vit_jax.layers.positions import gather_relative_embeddings
from vit_jax.layers.rope import RotaryEmbedding

# Xavier-uniform for each of the square q, k and v matrices, not for their concatenation.
_QKV_INITIALIZER = variance_scaling(1, "fan_in", "uniform")


def apply_attention(
    q: Array,
    k: Array,
    v: Array,
    dtype: DTypeLike,
    *,
    transform_weights: Callable[[hooks.AttentionWeights], hooks.AttentionWeights] | None = None,
    **options: Any,
) -> Array:
    """Calls `ops.dot_product_attention`, and passes the attention weights to any hooks."""

    def run_hooks_and_transform(weights: hooks.AttentionWeights) -> hooks.AttentionWeights:
        hooks.run_attention_hooks(weights)
        return transform_weights(weights) if transform_weights else weights

    callback = run_hooks_and_transform if hooks.has_attention_hooks() else transform_weights
    return ops.dot_product_attention(q, k, v, dtype, transform_weights=callback, **options)


def apply_single_head_attention(
    q: Array, k: Array, v: Array, dtype: DTypeLike, **options: Any
) -> Array:
    """Applies attention to inputs that have no head axis.

    Args:
        q: Queries of shape (batch, queries, dim).
        k: Keys of shape (batch, keys, dim).
        v: Values of shape (batch, keys, value_dim).
        dtype: The compute dtype.
        **options: Keyword arguments of `ops.dot_product_attention`.

    Returns:
        An array of shape (batch, queries, value_dim).
    """
    q, k, v = (jnp.expand_dims(x, 2) for x in (q, k, v))
    return apply_attention(q, k, v, dtype, **options).squeeze(2)


class SelfAttention(nnx.Module):
    """Multi-head self-attention with a packed QKV projection.

    Args:
        width: The number of input and output features.
        heads: The number of heads, which must divide `width`.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
        qkv_bias: If true, the QKV projection has a bias.
        out_bias: If true, the output projection has a bias.
        qk_norm: Creates the norms of each head's queries and keys.
        inner_norm: Creates a norm that precedes the output projection.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = "float32",
        qkv_bias: bool = True,
        out_bias: bool = True,
        qk_norm: NormFactory | None = None,
        inner_norm: NormFactory | None = None,
    ):
        self.heads = heads
        self.dtype = dtype
        self.qkv = Dense(
            width,
            3 * width,
            rngs=rngs,
            dtype=dtype,
            kernel_init=_QKV_INITIALIZER,
            bias_init=zeros if qkv_bias else None,
        )
        self.query_norm = qk_norm(width // heads) if qk_norm else None
        self.key_norm = qk_norm(width // heads) if qk_norm else None
        self.inner_norm = inner_norm(width) if inner_norm else None
        self.out = Dense(
            width, width, rngs=rngs, dtype=dtype, bias_init=zeros if out_bias else None
        )

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        first: int | None = None,
        sizes: Float[Array, "batch tokens"] | None = None,
        rope: RotaryEmbedding | None = None,
    ) -> Float[Array, "batch first width"]:
        """Applies self-attention, with a fused kernel where the backend has one.

        Args:
            x: The input tokens.
            first: If set, only the outputs of `x[:, :first]` are computed.
            sizes: After token merging, the number of original tokens in each token.
            rope: The rotation of the queries and keys.

        Returns:
            The output tokens.
        """
        if first is None and sizes is None and self._can_fuse(x.shape[-1] // self.heads):
            return _apply_fused_attention(self, x, rope)
        bias = None if sizes is None else jnp.log(sizes)[:, None, None]
        return self.apply_self_attention(x, first, rope=rope, bias=bias)

    def apply_self_attention(self, x: Array, first: int | None = None, **options: Any) -> Array:
        """Applies unfused self-attention with the `options` of `ops.dot_product_attention`."""
        if first is not None:
            return self.apply_cross_attention(x[:, :first], x, x, **options)
        return self._apply_heads(apply_attention, *jnp.split(self.qkv(x), 3, axis=-1), **options)

    def apply_cross_attention(self, *inputs: Array, **options: Any) -> Array:
        """Applies attention to separate query, key and value inputs.

        Args:
            *inputs: The three token sequences to project to queries, keys and values.
            **options: Keyword arguments of `ops.dot_product_attention`.

        Returns:
            An array with the shape of the first input.
        """
        return self._apply_heads(apply_attention, *self._project_separately(*inputs), **options)

    def _can_fuse(self, head_dim: int) -> bool:
        is_supported = ops.supports_fused_attention(self.dtype, head_dim)
        return is_supported and not hooks.has_attention_hooks()

    def _project_separately(self, *inputs: Array) -> list[Array]:
        width = inputs[0].shape[-1]
        slices = [slice(index * width, (index + 1) * width) for index in range(len(inputs))]
        if isinstance(self.qkv, Dense):
            return list(map(self.qkv, inputs, slices))
        # A wrapper such as `nnx.LoRA` computes all of its outputs.
        return [self.qkv(x)[..., part] for x, part in zip(inputs, slices, strict=True)]

    def _apply_heads(
        self,
        attention_fn: Callable[..., Array],
        *qkv: Array,
        rope: RotaryEmbedding | None = None,
        **options: Any,
    ) -> Array:
        q, k, v = (x.reshape(*x.shape[:2], self.heads, -1) for x in qkv)
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if rope:
            q, k = rope.rotate(q), rope.rotate(k)
        x = attention_fn(q, k, v, self.dtype, **options).reshape(qkv[0].shape)
        return self.out(self.inner_norm(x) if self.inner_norm else x)


class RelativeAttention(SelfAttention):
    """Self-attention with 1-D relative position embeddings (ViT paper, Appendix D.4).

    The heads share one embedding for each offset in a sequence of length `tokens`.
    """

    def __init__(self, width: int, heads: int, *, tokens: int, rngs: nnx.Rngs, **options: Any):
        super().__init__(width, heads, rngs=rngs, **options)
        self.offsets = create_parameter(SMALL_NORMAL, (2 * tokens - 1, width // heads), rngs)

    def __call__(  # type: ignore[override]  # Merged tokens have no relative positions.
        self, x: Float[Array, "batch tokens width"], first: int | None = None
    ) -> Float[Array, "batch first width"]:
        embeddings = gather_relative_embeddings(self.offsets[...], x.shape[1])[:first]
        return self.apply_self_attention(x, first, relative_embeddings=embeddings)


@jax.custom_vjp
def _apply_fused_attention(layer: SelfAttention, x: Array, rope: RotaryEmbedding | None) -> Array:
    # cuDNN takes three arrays, and three matmuls are faster than splitting the output of one.
    return layer._apply_heads(ops.fused_attention, *layer._project_separately(x, x, x), rope=rope)


def _apply_padded_fused_attention(
    layer: SelfAttention, x: Array, rope: RotaryEmbedding | None
) -> Array:
    """Pads to an even length: JAX rejects cuDNN's gradient at odd lengths, such as 197."""
    token_count = x.shape[1]
    pad = functools.partial(jnp.pad, pad_width=((0, 0), (0, token_count % 2), (0, 0)))
    x, rope = pad(x), rope and rope.map_angles(pad)
    key_count = token_count if token_count % 2 else None
    qkv = layer._project_separately(x, x, x)
    outputs = layer._apply_heads(ops.fused_attention, *qkv, rope=rope, key_count=key_count)
    return outputs[:, :token_count]


# Padding takes time, so it is applied only under differentiation.
_apply_fused_attention.defvjp(
    functools.partial(jax.vjp, _apply_padded_fused_attention),
    lambda vjp_fn, cotangent: vjp_fn(cotangent),
)
