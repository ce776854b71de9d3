"""Matmul, convolution and pooling for the CPU.

XLA's CPU backend has no bfloat16 convolution, and its convolution and pooling gradients are slow:
inside a loop, the convolution gradient is 30 times slower. These use matmuls and slices instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from vit_jax.ops import cpu_scheduling, reference
from vit_jax.ops.windows import Padding, shifted_copies


def einsum(subscripts: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    if jnp.dtype(dtype) == jnp.float32:
        return reference.einsum(subscripts, left, right, dtype)
    return _mixed_precision_einsum(subscripts, dtype, left.astype(float), right.astype(float))


# XLA's fast CPU kernel takes bfloat16 operands and returns float32. Automatic differentiation
# would multiply by a float32 cotangent, at half the speed.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixed_precision_einsum(subscripts: str, dtype: DTypeLike, left: Array, right: Array) -> Array:
    return _compute_einsum_forward(subscripts, dtype, left, right)[0]


def _compute_einsum_forward(
    subscripts: str, dtype: DTypeLike, left: Array, right: Array
) -> tuple[Array, tuple[Array, Array]]:
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(subscripts, *operands, preferred_element_type=jnp.float32), operands


def _compute_einsum_backward(
    subscripts: str, dtype: DTypeLike, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    left, right = operands
    left_axes, right_axes, out_axes = subscripts.replace("->", ",").split(",")
    return (
        _mixed_precision_einsum(f"{out_axes},{right_axes}->{left_axes}", dtype, cotangent, right),
        _mixed_precision_einsum(f"{left_axes},{out_axes}->{right_axes}", dtype, left, cotangent),
    )


_mixed_precision_einsum.defvjp(_compute_einsum_forward, _compute_einsum_backward)


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, dtype: DTypeLike) -> Array:
    if len(kernel) > (1 if jnp.dtype(dtype) == jnp.float32 else 3):
        return _convolve_large_kernel(x, kernel, stride, padding, dtype)
    return _convolve_with_matmul(x, kernel, stride, padding, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _convolve_large_kernel(
    x: Array, kernel: Array, stride: int, padding: Padding, dtype: DTypeLike
) -> Array:
    """Uses XLA's convolution for inference. im2col is faster only if the gradient reuses it."""
    kernel = kernel.astype(jnp.float32)
    if (dtype_info := jnp.finfo(dtype)).bits < 32:
        kernel = jax.lax.reduce_precision(kernel, dtype_info.nexp, dtype_info.nmant)
    return reference.convolve(x, kernel, stride, padding, jnp.float32)


@_convolve_large_kernel.defjvp
def _compute_convolution_jvp(
    stride: int, padding: Padding, dtype: DTypeLike, primals: Any, tangents: Any
) -> Any:
    return jax.jvp(
        lambda x, kernel: _convolve_with_matmul(x, kernel, stride, padding, dtype),
        primals,
        tangents,
    )


def _convolve_with_matmul(
    x: Array, kernel: Array, stride: int, padding: Padding, dtype: DTypeLike
) -> Array:
    size, _, in_channels, out_channels = kernel.shape
    if stride > 1 or size == 1 or out_channels > in_channels:
        windows = jnp.concatenate(shifted_copies(x, size, stride, padding), axis=-1)
        return _project_channels(windows, kernel.reshape(-1, out_channels), dtype)
    # With the shift after the matmul, the backward pass saves one copy of `x` instead of nine.
    projected = _project_channels(x, kernel.transpose(2, 0, 1, 3).reshape(in_channels, -1), dtype)
    terms = jnp.split(projected, size**2, axis=-1)
    shifted = (shifted_copies(term, size, 1, padding)[index] for index, term in enumerate(terms))
    return functools.reduce(jnp.add, shifted)


def _project_channels(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    y = einsum("ni,io->no", x.reshape(-1, x.shape[-1]), matrix, dtype)
    return y.reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def max_pool(x: Array, size: int, stride: int, padding: Padding) -> Array:
    return reference.max_pool(x, size, stride, padding)


@max_pool.defjvp
def _compute_max_pool_jvp(
    size: int, stride: int, padding: Padding, primals: Any, tangents: Any
) -> Any:
    def select_first_maximum(left: Array, right: Array) -> Array:
        return jnp.where(left >= right, left, right)

    def pool_slices(x: Array) -> Array:
        slices = shifted_copies(x, size, stride, padding, -jnp.inf)
        return functools.reduce(select_first_maximum, slices)

    return jax.jvp(pool_slices, primals, tangents)


OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    reference.einsum: einsum,
    reference.convolve: convolve,
    reference.max_pool: max_pool,
    reference.prevent_fusion: jax.lax.optimization_barrier,
    reference.rematerialize: cpu_scheduling.rematerialize,
    reference.group_gradients: cpu_scheduling.group_gradients,
}
