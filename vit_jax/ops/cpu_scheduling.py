"""Controls which residuals the backward pass saves on a CPU, and the order in which it runs.

Together, these two ops nearly halve a training step's activation memory. Neither affects inference.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike


def rematerialize(function: Callable[..., Array], dtype: DTypeLike) -> Callable[..., Array]:
    def compute_jvp(primals: Any, tangents: Any) -> Any:
        # JAX cannot differentiate a barrier that also holds a constant, such as a frozen weight.
        active_indices = [i for i, x in enumerate(tangents) if type(x) is not SymbolicZero]

        def apply_checkpointed(*arrays: Array) -> Array:
            # Without the barrier, XLA would delay the cast and keep the float32 arrays live.
            rounded = iter(jax.lax.optimization_barrier([x.astype(dtype) for x in arrays]))
            inputs = [next(rounded) if i in active_indices else x for i, x in enumerate(primals)]
            return jax.checkpoint(function)(*inputs).astype(float)

        active_primals = [primals[i] for i in active_indices]
        active_tangents = [tangents[i] for i in active_indices]
        return jax.jvp(apply_checkpointed, active_primals, active_tangents)

    wrapped = jax.custom_jvp(lambda *arrays: function(*arrays).astype(float))
    wrapped.defjvp(compute_jvp, symbolic_zeros=True)
    return wrapped


@jax.custom_jvp
def group_gradients[T](tree: T) -> T:
    return tree


def _compute_grouped_jvp(primals: Any, tangents: Any) -> Any:
    leaves, treedef = jax.tree.flatten(tangents[0])
    # Frozen weights are excluded from the barrier, or their gradients would be computed too.
    grouped = iter(jax.lax.optimization_barrier([x for x in leaves if type(x) is not SymbolicZero]))
    leaves = [x if type(x) is SymbolicZero else next(grouped) for x in leaves]
    return primals[0], jax.tree.unflatten(treedef, leaves)


group_gradients.defjvp(_compute_grouped_jvp, symbolic_zeros=True)
