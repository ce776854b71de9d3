"""NHWC feature maps, and sliding windows over them."""

from jax import Array
from jaxtyping import Float

from vit_jax.ops.windows import shifted_copies

__all__ = ["FeatureMap", "shifted_copies"]

FeatureMap = Float[Array, "batch rows columns channels"]
