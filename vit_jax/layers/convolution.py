"""Convolution layers, with optional weight standardization (Qiao et al., 2019)."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax import ops
from vit_jax.layers.dense import LoraAdapter
from vit_jax.layers.norms import BatchNorm
from vit_jax.layers.parameters import LECUN_NORMAL, create_parameter
from vit_jax.layers.windows import FeatureMap, shifted_copies
from vit_jax.runtime import sharding

# The divisor of the centered kernel: std + epsilon ("deviation") or sqrt(variance + epsilon).
Standardization = Literal["deviation", "variance", "none"]


class Conv(nnx.Module):
    """A 2-D convolution without a bias.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The kernel's height and width.
        stride: The stride along both spatial axes.
        rngs: The random streams for initialization.
        standardisation: The weight standardization mode. The kernel is stored unstandardized,
            and standardized on each forward pass.
        epsilon: The epsilon of weight standardization.
        symmetric: If false, padding is TensorFlow's SAME, which is asymmetric at stride 2.
        dtype: The compute dtype.
    """

    lora_adapter: LoraAdapter | None = None  # As in `Dense`.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        rngs: nnx.Rngs,
        standardisation: Standardization = "none",
        epsilon: float = 0,
        symmetric: bool = True,
        dtype: DTypeLike = "float32",
    ):
        self.stride = stride
        self.padding = ((kernel_size // 2, kernel_size // 2),) * 2 if symmetric else "SAME"
        self.standardisation = standardisation
        self.epsilon = epsilon
        self.dtype = dtype
        self.kernel = create_parameter(
            LECUN_NORMAL, (kernel_size, kernel_size, in_channels, out_channels), rngs
        )

    def __call__(
        self, x: Float[Array, "batch height width inputs"]
    ) -> Float[Array, "batch rows columns outputs"]:
        x = sharding.constrain_batch_sharding(x)
        y = ops.convolve(x, self._compute_kernel(), self.stride, self.padding, self.dtype)
        return sharding.constrain_batch_sharding(y)

    def precast_weights(self) -> None:
        """Standardizes `kernel` and casts it to the compute dtype in place, for inference only."""
        self.kernel = nnx.Param(self._compute_kernel().astype(self.dtype))
        self.standardisation = "none"
        if self.lora_adapter is not None:
            self.lora_adapter = None

    def _compute_kernel(self) -> Array:
        kernel = self.kernel[...]
        if self.lora_adapter is not None:  # It precedes standardization, so that merging is exact.
            kernel += self.lora_adapter.compute_update().reshape(kernel.shape)
        if self.standardisation == "none":
            return kernel
        return _standardize_kernel(kernel, self.standardisation, self.epsilon)


class NormedDepthwiseConv(nnx.Module):
    """A 3x3 depthwise convolution followed by BatchNorm."""

    def __init__(self, width: int, stride: int, rngs: nnx.Rngs):
        self.stride = stride
        self.kernel = create_parameter(LECUN_NORMAL, (3, 3, 1, width), rngs)
        self.norm = BatchNorm(width)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        # XLA's grouped convolution is slow on a CPU, and these nine terms fuse on any backend.
        copies = shifted_copies(x, 3, self.stride, ((1, 1), (1, 1)))
        taps = jnp.split(self.kernel[...].reshape(1, 1, 9, -1), 9, axis=2)
        return self.norm(functools.reduce(jnp.add, map(ops.multiply, copies, taps)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _standardize_kernel(kernel: Array, mode: Standardization, epsilon: float) -> Array:
    kernel -= kernel.mean((0, 1, 2))
    variance = jnp.square(kernel).mean((0, 1, 2))
    if mode == "variance":
        return kernel * jax.lax.rsqrt(variance + epsilon)
    # The lower bound keeps the gradient of a constant filter finite.
    return kernel * (1 / (jnp.sqrt(jnp.maximum(variance, 1e-30)) + epsilon))
