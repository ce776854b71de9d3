"""Muon (Jordan et al., 2024): momentum, orthogonalized per matrix.

Optax's version processes matrices one at a time in float32, which on a CPU can cost as much as
the rest of the step. This one batches matrices of equal shape.
"""

import collections
import math

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from vit_jax import ops
from vit_jax.models.weights import Weights

_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
_MOMENTUM = 0.95
_ADAM_UPDATE_RMS = 0.2  # Matching it lets one learning rate serve both (Liu et al., 2025).


def scale_by_muon(dtype: DTypeLike, momentum_dtype: DTypeLike) -> optax.GradientTransformation:
    def orthogonalize_updates(updates: Weights, _: object) -> Weights:
        names_by_shape = collections.defaultdict(list)
        for name, update in updates.items():
            if not isinstance(update, optax.MaskedNode):
                names_by_shape[update.shape].append(name)
        results = dict(updates)
        for shape, names in names_by_shape.items():
            stack = jnp.stack([updates[name].reshape(-1, shape[-1]) for name in names])
            stack = orthogonalize(stack, dtype) * _ADAM_UPDATE_RMS * math.sqrt(max(stack.shape[1:]))
            results.update(zip(names, stack.reshape(-1, *shape), strict=True))
        return results

    momentum = optax.trace(_MOMENTUM, nesterov=True, accumulator_dtype=momentum_dtype)
    return optax.chain(momentum, optax.stateless(orthogonalize_updates))


def orthogonalize(x: Float[Array, "matrices rows columns"], dtype: DTypeLike) -> Array:
    """Moves each singular value close to 1, by Newton-Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS

    def iterate(_: int, x: Array) -> Array:
        gram = ops.einsum("nik,njk->nij", x, x, dtype)
        polynomial = b * gram + c * ops.einsum("nij,njk->nik", gram, gram, dtype)
        return a * x + ops.einsum("nij,njk->nik", polynomial, x, dtype)

    x = x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8)
    return jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, iterate, x)
