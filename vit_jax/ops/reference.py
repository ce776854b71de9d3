"""Portable implementations, which define each op's result and run unless a backend overrides them.

`layer_norm`, `softmax`, `multiply` and the GELUs are jitted so that their names appear in a jaxpr.
The ONNX export and the FLOP counter match on those names.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax.ops.windows import Padding, resolve_padding


def einsum(subscripts: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    if jnp.dtype(dtype) == jnp.float32:
        # By default, accelerators round float32 operands to 8 or 11 significand bits.
        return jnp.einsum(subscripts, left, right, precision="highest")
    return jnp.einsum(subscripts, left.astype(dtype), right.astype(dtype))


@jax.jit
def multiply(left: Array, right: Array) -> Array:
    """Multiplies elementwise in float32. Unlike `*`, it is included in a model's FLOP count."""
    return left.astype(jnp.float32) * right.astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize(x: Array, axis: int, dtype: DTypeLike) -> tuple[Array, Array]:
    """Applies symmetric absmax quantization.

    Args:
        x: The array to quantize.
        axis: The axis along which values share a scale.
        dtype: int8 or an FP8 dtype.

    Returns:
        The quantized values and the float32 scales, whose product approximates `x`.
    """
    is_integer, x = jnp.issubdtype(dtype, jnp.integer), x.astype(jnp.float32)
    max_value = 127 if is_integer else float(jnp.finfo(dtype).max)
    scales = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 1e-20) / max_value
    x *= 1 / scales
    if is_integer:  # The addition leaves the rounded value in the low bits, faster than `round`.
        x = jax.lax.bitcast_convert_type(x + 1.5 * 2**23, jnp.int32)
    return x.astype(dtype), scales


def quantized_matmul(x: Array, kernel: Array, scales: Array) -> Array:
    x, row_scales = quantize(x, 1, kernel.dtype)
    accumulator_dtype = jnp.int32 if kernel.dtype == jnp.int8 else jnp.float32
    return jnp.dot(x, kernel, preferred_element_type=accumulator_dtype) * row_scales * scales


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, dtype: DTypeLike) -> Array:
    return jax.lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision="highest" if jnp.dtype(dtype) == jnp.float32 else None,
    )


def max_pool(x: Array, size: int, stride: int, padding: Padding) -> Array:
    pad_widths = resolve_padding(x, size, stride, padding)
    window, strides = (1, size, size, 1), (1, stride, stride, 1)
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, pad_widths)


def average_pool(x: Float[Array, "batch rows columns channels"], size: int) -> Array:
    """Averages NHWC features over non-overlapping `size` x `size` windows."""
    batch, rows, columns, _ = x.shape
    windows = x.reshape(batch, rows // size, size, columns // size, size, -1)
    return x if size == 1 else windows.mean((2, 4), jnp.float32)


@jax.jit
def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Normalizes the last axis of `x` in float32, then applies `scale` and `bias`."""
    x = x.astype(jnp.float32)
    mean = x.mean(-1, keepdims=True)
    # As in the released ViT code: E[x^2] - E[x]^2 needs one pass over memory instead of two.
    variance = jnp.maximum(jnp.square(x).mean(-1, keepdims=True) - jnp.square(mean), 0)
    return (x - mean) * jax.lax.rsqrt(variance + epsilon) * scale + bias


@jax.custom_jvp
@jax.jit
def softmax(logits: Array) -> Array:
    """Computes the softmax over the last axis in float32."""
    return jax.nn.softmax(logits.astype(jnp.float32))


@softmax.defjvp
def _compute_softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # In this form, the output is the only residual.
    probabilities = softmax(*primals)
    weighted = probabilities * tangents[0]
    return probabilities, weighted - probabilities * weighted.sum(-1, keepdims=True)


@jax.jit
def exact_gelu(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))  # `jax.nn.gelu` uses erfc, which is slower.


@jax.custom_jvp
@jax.jit
def tanh_gelu(x: Array) -> Array:
    """XLA fuses exactly this form into the cuBLAS epilogue of the preceding matmul."""
    return jax.nn.gelu(x, approximate=True)


@tanh_gelu.defjvp
def _compute_tanh_gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Recomputing the derivative in float32 is faster than saving the tanh.
    float32_gelu = jax.checkpoint(lambda x: jax.nn.gelu(x.astype(jnp.float32)).astype(x.dtype))
    return tanh_gelu(*primals), jax.jvp(float32_gelu, primals, tangents)[1]


def quick_gelu(x: Array) -> Array:
    """The sigmoid approximation, which OpenAI's CLIP uses."""
    return x * jax.nn.sigmoid(1.702 * x)


def supports_fused_attention(dtype: DTypeLike, head_dim: int) -> bool:
    return False


def fused_attention(q: Array, k: Array, v: Array, dtype: DTypeLike, key_count: int | None) -> Array:
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    lengths = None if key_count is None else jnp.full(len(k), key_count, jnp.int32)
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)


def prevent_fusion(x: Array) -> Array:
    return x


def rematerialize(function: Callable[..., Array], dtype: DTypeLike) -> Callable[..., Array]:
    return function


def group_gradients[T](tree: T) -> T:
    return tree
