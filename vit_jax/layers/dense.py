"""The linear layer."""

from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer, zeros
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax import ops
from vit_jax.layers.parameters import XAVIER_UNIFORM, create_parameter
from vit_jax.runtime import sharding


class LoraAdapter(nnx.Module):
    """The low-rank update `scale * a @ b` of a kernel, with its input axes flattened."""

    def __init__(
        self, a: Float[Array, "inputs rank"], b: Float[Array, "rank outputs"], scale: Array
    ):
        self.a, self.b, self.scale = nnx.Param(a), nnx.Param(b), nnx.Param(scale)

    def __call__(
        self, x: Float[Array, "rows inputs"], output_slice: slice, dtype: DTypeLike
    ) -> Float[Array, "rows outputs"]:
        """Applies `a` and then `b`, so that no array has the kernel's shape."""
        hidden = ops.einsum("ni,ir->nr", x, self.a[...] * self.scale[...], dtype)
        hidden = sharding.constrain_batch_sharding(hidden)
        return ops.einsum("nr,ro->no", hidden, self.b[:, output_slice], dtype)

    def compute_update(self) -> Float[Array, "inputs outputs"]:
        return ops.einsum("ir,ro->io", self.a[...] * self.scale[...], self.b[...], "float32")


class Dense(nnx.Module):
    """A linear layer with float32 parameters.

    Args:
        in_features: The number of input features.
        out_features: The number of output features.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
        kernel_init: The kernel's initializer.
        bias_init: The bias's initializer, or None for no bias.
    """

    # Only a LoRA run sets it on an instance, so it is not part of any other model's graph.
    lora_adapter: LoraAdapter | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = "float32",
        kernel_init: Initializer = XAVIER_UNIFORM,
        bias_init: Initializer | None = zeros,
    ):
        self.dtype = dtype
        self.kernel = create_parameter(kernel_init, (in_features, out_features), rngs)
        self.bias = (
            None if bias_init is None else create_parameter(bias_init, (out_features,), rngs)
        )

    def __call__(
        self, x: Float[Array, "... inputs"], output_slice: slice = slice(None)
    ) -> Float[Array, "... outputs"]:
        """Returns the output features that `output_slice` selects, and computes no others."""
        flat = sharding.constrain_batch_sharding(x.reshape(-1, x.shape[-1]))
        if self.kernel.dtype.itemsize == 1:
            y = ops.quantized_matmul(
                flat, self.kernel[:, output_slice], self.scales[:, output_slice]
            )
        else:
            y = ops.einsum("ni,io->no", flat, self.kernel[:, output_slice], self.dtype)
        if self.lora_adapter is not None:
            y += self.lora_adapter(flat, output_slice, self.dtype)
        y = sharding.constrain_batch_sharding(y)
        if self.bias is not None:
            y += self.bias[output_slice].astype(y.dtype)
        return y.reshape(*x.shape[:-1], -1)

    def precast_weights(self) -> None:
        """Casts `kernel` to the compute dtype in place, for inference only."""
        if self.kernel.dtype.itemsize > 1:
            self.kernel = nnx.Param(self.kernel[...].astype(self.dtype))

    def quantize(self, dtype: DTypeLike) -> None:
        """Quantizes `kernel` to the 8-bit `dtype` in place, with one scale per output feature."""
        self.kernel, self.scales = map(nnx.Param, ops.quantize(self.kernel[...], 0, dtype))
