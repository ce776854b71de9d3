"""The token-mixing linear layer of MLP-Mixer and gMLP."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer, zeros
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax import ops
from vit_jax.layers.parameters import LECUN_NORMAL, create_parameter


class TokenDense(nnx.Module):
    """A linear layer along the token axis, shared by all channels.

    Args:
        in_tokens: The input sequence length.
        out_tokens: The output sequence length.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
        kernel_init: The kernel's initializer.
        bias_init: The bias's initializer.
    """

    def __init__(
        self,
        in_tokens: int,
        out_tokens: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = "float32",
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = zeros,
    ):
        self.dtype = dtype
        self.kernel = create_parameter(kernel_init, (in_tokens, out_tokens), rngs)
        self.bias = create_parameter(bias_init, (out_tokens,), rngs)

    def __call__(
        self, x: Float[Array, "batch inputs width"]
    ) -> Float[Array, "batch outputs width"]:
        # Broadcasting the small kernel along the batch axis avoids transposing `x`.
        kernels = jnp.broadcast_to(self.kernel[...].T, (x.shape[0], *self.kernel.shape[::-1]))
        y = ops.einsum("boi,biw->bow", kernels, x, self.dtype)
        return y + self.bias[:, None].astype(y.dtype)
