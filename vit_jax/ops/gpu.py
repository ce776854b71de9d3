"""Implementations for accelerators. TPUs use `OVERRIDES` too."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from vit_jax.ops import reference


def quantized_matmul(x: Array, kernel: Array, scales: Array) -> Array:
    return reference.quantized_matmul(x, kernel, scales).astype(jnp.bfloat16)


def supports_fused_attention(dtype: DTypeLike, head_dim: int) -> bool:
    return jnp.dtype(dtype) == jnp.bfloat16 and head_dim % 8 == 0 and head_dim <= 128


def fused_attention(q: Array, k: Array, v: Array, dtype: DTypeLike, key_count: int | None) -> Array:
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    lengths = None if key_count is None else jnp.full(len(k), key_count, jnp.int32)
    return jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=lengths, implementation="cudnn"
    )


OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    reference.quantized_matmul: quantized_matmul,
}
CUDNN_OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {
    reference.supports_fused_attention: supports_fused_attention,
    reference.fused_attention: fused_attention,
}
