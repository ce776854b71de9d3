"""Residual blocks that add global context to a feature map. They initialize to the identity."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from vit_jax import ops
from vit_jax.layers.attention import apply_single_head_attention
from vit_jax.layers.dense import Dense
from vit_jax.layers.norms import BatchNorm
from vit_jax.layers.windows import FeatureMap

Affinity = Literal["embedded", "gaussian", "dot", "concatenation"]


class NonLocal(nnx.Module):
    """The non-local block (Wang et al., 2018): single-head global attention at half the width.

    Args:
        width: The number of input and output channels.
        affinity: The pairwise function of queries and keys.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
    """

    def __init__(self, width: int, affinity: Affinity, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.affinity, self.dtype = affinity, dtype
        if affinity != "gaussian":
            self.qk = Dense(width, 2 * (width // 2), rngs=rngs, dtype=dtype)
        if affinity == "concatenation":
            self.judge = Dense(width // 2, 2, rngs=rngs, bias_init=None)
        self.values = Dense(width, width // 2, rngs=rngs, dtype=dtype)
        self.out = Dense(width // 2, width, rngs=rngs, dtype=dtype)
        self.norm = BatchNorm(width, scale=0)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        tokens = x.reshape(x.shape[0], -1, x.shape[-1])
        q, k = (
            (tokens, tokens) if self.affinity == "gaussian" else jnp.split(self.qk(tokens), 2, -1)
        )
        v, token_count = self.values(tokens), tokens.shape[1]
        if self.affinity == "dot":  # Without a softmax, K^T V can be computed first.
            key_values = ops.einsum("bkd,bkv->bdv", k, v, self.dtype) / token_count
            output = ops.einsum("bqd,bdv->bqv", q, key_values, self.dtype)
        elif self.affinity == "concatenation":
            weights = (
                jax.nn.relu(self.judge(q)[..., :1] + self.judge(k)[:, None, :, 1]) / token_count
            )
            output = ops.einsum("bqk,bkv->bqv", weights, v, self.dtype)
        else:
            output = apply_single_head_attention(q, k, v, self.dtype, scale=x.shape[-1] ** -0.5)
        return x + self.norm(self.out(output)).reshape(x.shape)


class CrissCross(nnx.Module):
    """Criss-cross attention (Huang et al., 2019): one softmax over a position's row and column.

    It is applied twice, so that every output depends on every input position.
    """

    def __init__(self, width: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.dtype = dtype
        self.qk = Dense(width, 2 * max(width // 8, 1), rngs=rngs, dtype=dtype)
        self.values = Dense(width, width, rngs=rngs, dtype=dtype)
        self.gain = nnx.Param(jnp.zeros(1, jnp.float32))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return self._apply_attention(self._apply_attention(x))

    def _apply_attention(self, x: FeatureMap) -> FeatureMap:
        (q, k), v = jnp.split(self.qk(x), 2, axis=-1), self.values(x)
        row_logits = ops.einsum("brcd,brxd->brcx", q, k, self.dtype)
        column_logits = ops.einsum("brcd,bycd->brcy", q, k, self.dtype)
        # The query's own position is already included in its row.
        self_mask = np.diag(np.full(x.shape[1], -np.inf, np.float32))[:, None]
        weights = ops.softmax(jnp.concatenate([column_logits + self_mask, row_logits], -1))
        column_weights, row_weights = jnp.split(weights, [x.shape[1]], axis=-1)
        output = ops.einsum("brcx,brxv->brcv", row_weights, v, self.dtype)
        output += ops.einsum("brcy,bycv->brcv", column_weights, v, self.dtype)
        return x + self.gain[...] * output
