"""The channel mixer of a Transformer block."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import normal
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax import ops
from vit_jax.layers.dense import Dense
from vit_jax.layers.dropout import dropout
from vit_jax.layers.norms import NormFactory

_BIAS_INITIALIZER = normal(1e-6)


class Mlp(nnx.Module):
    """Two linear layers with a GELU or a SwiGLU between them.

    Args:
        width: The number of input and output features.
        hidden_width: The number of hidden features.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
        gelu: The form of the GELU.
        dropout: The dropout rate on the hidden activations.
        gated: If true, the activation is SwiGLU: `up` also computes a gate, in its first half.
        bias: If false, the linear layers have no bias.
        inner_norm: Creates a norm for the hidden activations.
    """

    def __init__(
        self,
        width: int,
        hidden_width: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = "float32",
        gelu: ops.GeluForm = "tanh",
        dropout: float = 0.0,
        gated: bool = False,
        bias: bool = True,
        inner_norm: NormFactory | None = None,
    ):
        self.gelu = gelu
        self.dropout = dropout
        self.gated = gated
        bias_init, up_width = _BIAS_INITIALIZER if bias else None, hidden_width * (1 + gated)
        self.dtype = dtype
        self.up = Dense(width, up_width, rngs=rngs, dtype=dtype, bias_init=bias_init)
        self.inner_norm = inner_norm(hidden_width) if inner_norm else None
        self.down = Dense(hidden_width, width, rngs=rngs, dtype=dtype, bias_init=bias_init)

    def __call__(
        self, x: Float[Array, "... width"], key: Array | None = None
    ) -> Float[Array, "... width"]:
        hidden = self.up(x.reshape(-1, x.shape[-1]))
        if self.gated:
            hidden = ops.rematerialize(_apply_swiglu, self.dtype)(hidden)
        else:
            hidden = ops.gelu(hidden, self.gelu, self.dtype)
        hidden = dropout(hidden, self.dropout, key)
        return self.down(self.inner_norm(hidden) if self.inner_norm else hidden).reshape(x.shape)


def _apply_swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * value
