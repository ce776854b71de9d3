"""Multi-head attention pooling (MAP; Zhai et al., 2022)."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax.layers.attention import SelfAttention
from vit_jax.layers.parameters import SMALL_NORMAL, create_parameter


class AttentionPooling(nnx.Module):
    """A learned query attends to all tokens, and a residual MLP follows."""

    def __init__(
        self,
        width: int,
        attention: SelfAttention,
        norm: Callable[[Array], Array],
        mlp: Callable[[Array], Array],
        rngs: nnx.Rngs,
    ):
        self.query = create_parameter(SMALL_NORMAL, (width,), rngs)
        self.attention = attention
        self.norm = norm
        self.mlp = mlp

    def __call__(self, tokens: Float[Array, "batch tokens width"]) -> Float[Array, "batch width"]:
        queries = jnp.broadcast_to(self.query[...], (tokens.shape[0], 1, tokens.shape[2]))
        x = self.attention.apply_cross_attention(queries, tokens, tokens)[:, 0].astype(jnp.float32)
        return x + self.mlp(self.norm(x))
