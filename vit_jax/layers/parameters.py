"""Parameter initialization."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import Initializer

LECUN_NORMAL = jax.nn.initializers.lecun_normal()
SMALL_NORMAL = jax.nn.initializers.normal(0.02)
XAVIER_UNIFORM = jax.nn.initializers.xavier_uniform()
_UNIT_NORMAL = jax.nn.initializers.normal(1)


def create_parameter(initializer: Initializer, shape: tuple[int, ...], rngs: nnx.Rngs) -> nnx.Param:
    """Returns a float32 parameter of `shape`, sampled from `initializer`."""
    return nnx.Param(_sample_values(initializer, shape, rngs.params()))


def reinitialize_kernels(
    model: nnx.Module, stddev: float, rngs: nnx.Rngs, layer_type: type = nnx.Module
) -> None:
    """Reinitializes kernels in place from one zero-mean normal distribution.

    Args:
        model: The module to search for layers that have a `kernel`.
        stddev: The standard deviation.
        rngs: The random streams for initialization.
        layer_type: Only layers of this type are reinitialized.
    """
    for _, layer in nnx.iter_graph(model):
        if isinstance(layer, layer_type) and hasattr(layer, "kernel"):
            layer.kernel[...] = stddev * _sample_values(
                _UNIT_NORMAL, layer.kernel.shape, rngs.params()
            )


# Layers that share an initializer and a shape are traced once, so a deep model loads faster.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _sample_values(initializer: Initializer, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    return initializer(key, shape, jnp.float32)
