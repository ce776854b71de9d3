"""The ops whose implementation depends on the backend, and the function that selects it."""

from collections.abc import Callable
from typing import Any, Literal, cast

import jax
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax.ops import cpu, gpu, reference
from vit_jax.ops.windows import Padding
from vit_jax.runtime import hardware

GeluForm = Literal["tanh", "exact", "quick"]


def select_implementation[F: Callable[..., Any]](op: F) -> F:
    """Returns the default backend's override of the reference function `op`, or `op` itself."""
    if jax.default_backend() == "cpu":
        overrides = cpu.OVERRIDES
    elif hardware.has_ampere_gpu():
        overrides = gpu.OVERRIDES | gpu.CUDNN_OVERRIDES
    else:
        overrides = gpu.OVERRIDES
    return cast(F, overrides.get(op, op))


def einsum(subscripts: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    """Contracts two operands with float32 accumulation.

    Args:
        subscripts: An einsum expression with an explicit output, such as "ni,io->no".
        left: The first operand.
        right: The second operand.
        dtype: The compute dtype, to which both operands are rounded.

    Returns:
        The result in `dtype` or float32, whichever is faster on the backend.
    """
    return select_implementation(reference.einsum)(subscripts, left, right, dtype)


def quantized_matmul(
    x: Float[Array, "rows inputs"], kernel: Array, scales: Float[Array, "1 outputs"]
) -> Float[Array, "rows outputs"]:
    """Multiplies `x` by `kernel` in 8 bits.

    Args:
        x: Activations. Each row is quantized with its own scale, so no calibration is needed.
        kernel: int8 or FP8 values from `quantize`.
        scales: The kernel's scales from `quantize`.

    Returns:
        The result in float32 on a CPU, and in bfloat16 on an accelerator.
    """
    return select_implementation(reference.quantized_matmul)(x, kernel, scales)


def convolve(x: Array, kernel: Array, stride: int, padding: Padding, dtype: DTypeLike) -> Array:
    """Computes a 2-D convolution.

    Args:
        x: NHWC features.
        kernel: A square HWIO kernel.
        stride: The stride along both spatial axes.
        padding: "SAME", "VALID", or a (before, after) pair for each spatial axis.
        dtype: The compute dtype.

    Returns:
        NHWC features in `dtype` or float32, whichever is faster on the backend.
    """
    return select_implementation(reference.convolve)(x, kernel, stride, padding, dtype)


def max_pool(x: Array, size: int, stride: int, padding: Padding) -> Array:
    """Computes 2-D max pooling. Among tied values, the first receives the gradient.

    Args:
        x: NHWC features.
        size: The window's height and width.
        stride: The stride along both spatial axes.
        padding: "SAME", "VALID", or a (before, after) pair for each spatial axis.

    Returns:
        NHWC features.
    """
    return select_implementation(reference.max_pool)(x, size, stride, padding)


def gelu(x: Array, form: GeluForm, dtype: DTypeLike) -> Array:
    """Applies the GELU activation.

    Args:
        x: Pre-activations.
        form: "exact" for the error function, or the approximation "tanh" or "quick".
        dtype: The dtype in which the backward pass may save `x`.

    Returns:
        An array with the shape of `x`.
    """
    forms: dict[str, Callable[[Array], Array]] = {
        "tanh": reference.tanh_gelu,
        "exact": reference.exact_gelu,
        "quick": reference.quick_gelu,
    }
    return rematerialize(forms[form], dtype)(x)


def supports_fused_attention(dtype: DTypeLike, head_dim: int) -> bool:
    """Returns whether the backend has a `fused_attention` kernel for `dtype` and `head_dim`."""
    return select_implementation(reference.supports_fused_attention)(dtype, head_dim)


def fused_attention(
    q: Array, k: Array, v: Array, dtype: DTypeLike, key_count: int | None = None
) -> Array:
    """Computes attention with cuDNN's kernel, which never materializes the attention matrix.

    Check `supports_fused_attention` first. JAX differentiates the kernel only at even lengths.

    Args:
        q: Queries of shape (batch, queries, heads, head_dim).
        k: Keys of shape (batch, keys, heads, head_dim).
        v: Values with the shape of `k`.
        dtype: The compute dtype.
        key_count: If set, keys from this index on are masked as padding.

    Returns:
        An array with the shape of `q`, in `dtype`.
    """
    return select_implementation(reference.fused_attention)(q, k, v, dtype, key_count)


def prevent_fusion(x: Array) -> Array:
    """On a CPU, adds an optimization barrier so that XLA does not fuse `x` into its consumers."""
    return select_implementation(reference.prevent_fusion)(x)


def rematerialize(function: Callable[..., Array], dtype: DTypeLike) -> Callable[..., Array]:
    """On a CPU, makes the backward pass recompute `function` and save only its arguments.

    Args:
        function: A function from arrays to one array.
        dtype: The dtype in which the arguments are saved.

    Returns:
        A function with the same signature.
    """
    return select_implementation(reference.rematerialize)(function, dtype)


def group_gradients[T](tree: T) -> T:
    """On a CPU, makes the backward pass finish all gradients of `tree` before it continues.

    Otherwise, XLA defers the weight gradients and keeps their residuals live.

    Args:
        tree: A layer and its input.

    Returns:
        `tree`, with the same values.
    """
    return select_implementation(reference.group_gradients)(tree)
