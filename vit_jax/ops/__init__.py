"""Array operations with backend-specific implementations.

`reference` defines each op, `cpu` and `gpu` override some of them, and
`dispatch.select_implementation` selects one at trace time. Layers and models call this package and
never query the backend.
"""

from vit_jax.ops.attention import dot_product_attention
from vit_jax.ops.dispatch import (
    GeluForm,
    convolve,
    einsum,
    fused_attention,
    gelu,
    group_gradients,
    max_pool,
    prevent_fusion,
    quantized_matmul,
    rematerialize,
    supports_fused_attention,
)
from vit_jax.ops.reference import average_pool, layer_norm, multiply, quantize, softmax
from vit_jax.runtime.hardware import get_fastest_dtype, get_quantized_dtype

__all__ = [
    "GeluForm",
    "average_pool",
    "convolve",
    "dot_product_attention",
    "einsum",
    "fused_attention",
    "gelu",
    "get_fastest_dtype",
    "get_quantized_dtype",
    "group_gradients",
    "layer_norm",
    "max_pool",
    "multiply",
    "prevent_fusion",
    "quantize",
    "quantized_matmul",
    "rematerialize",
    "softmax",
    "supports_fused_attention",
]
