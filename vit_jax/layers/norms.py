"""Normalization layers. They compute in float32 for any input dtype."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax import ops

type NormFactory = Callable[[int], Any]  # Creates a norm of the given width.

GROUP_NORM_GROUP_COUNT = 32
# PyTorch's defaults, with which the published weights were trained.
_BATCH_NORM_EPSILON, _BATCH_NORM_MOMENTUM = 1e-5, 0.1


class LayerNorm(nnx.Module):
    """Layer normalization over the last axis, which has `width` features."""

    def __init__(self, width: int, epsilon: float = 1e-6):
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return ops.layer_norm(x, self.scale[...], self.bias[...], self.epsilon)


class RMSNorm(nnx.Module):
    """Divides by the root mean square of the last axis, and scales (Zhang and Sennrich, 2019)."""

    def __init__(self, width: int, epsilon: float = 1e-6):
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        x = x.astype(jnp.float32)
        mean_square = jnp.square(x).mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.epsilon) * self.scale[...]


class GroupNorm(nnx.Module):
    """Group normalization of NHWC features in 32 groups. `scale` is the initial gain."""

    def __init__(self, width: int, epsilon: float, scale: float = 1):
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.full(width, scale, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(
        self, x: Float[Array, "batch rows columns width"]
    ) -> Float[Array, "batch rows columns width"]:
        return _apply_group_norm(x, self.scale[...], self.bias[...], self.epsilon)


@jax.jit
def _apply_group_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    batch, _, _, width = x.shape

    def compute_group_mean(values: Array) -> Array:
        # Reduce the spatial axes first, so that the large array's channel axis stays intact.
        means = values.mean((1, 2)).reshape(batch, GROUP_NORM_GROUP_COUNT, -1).mean(-1)
        return jnp.repeat(means, width // GROUP_NORM_GROUP_COUNT, axis=1).reshape(
            batch, 1, 1, width
        )

    x = x.astype(jnp.float32)
    mean = compute_group_mean(x)
    variance = jnp.maximum(compute_group_mean(jnp.square(x)) - jnp.square(mean), 0)
    gain = jax.lax.rsqrt(variance + epsilon) * scale
    return x * gain + (bias - mean * gain)


class RunningStatistic(nnx.BatchStat):
    """A running statistic, which is saved with the weights but not updated by the optimizer."""


class BatchNorm(nnx.Module):
    """Batch normalization.

    It uses its running statistics, unless `train()` or a training step enables their updates.

    Args:
        width: The number of channels.
        scale: The initial gain.
        axis: The channel axis.
    """

    def __init__(self, width: int, scale: float = 1, axis: int = -1):
        self.axis = axis
        self.use_running_average = True  # Set by NNX's `train()` and `eval()`.
        self.scale = nnx.Param(jnp.full(width, scale, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.running_mean = RunningStatistic(jnp.zeros(width, jnp.float32))
        self.running_variance = RunningStatistic(jnp.ones(width, jnp.float32))

    def __call__(self, x: Array) -> Array:
        x = x.astype(jnp.float32)
        reduction_axes = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)
        if self.use_running_average:
            mean, variance = self.running_mean[...], self.running_variance[...]
        else:
            mean = x.mean(reduction_axes)
            variance = jnp.maximum(jnp.square(x).mean(reduction_axes) - jnp.square(mean), 0)
            sample_count = x.size // mean.size
            _update_running_average(self.running_mean, mean)
            _update_running_average(
                self.running_variance, variance * (sample_count / max(sample_count - 1, 1))
            )
        gain = jax.lax.rsqrt(variance + _BATCH_NORM_EPSILON) * self.scale[...]
        shift = self.bias[...] - mean * gain
        return x * jnp.expand_dims(gain, reduction_axes) + jnp.expand_dims(shift, reduction_axes)


def get_mutable_statistics(tree: Any) -> list[RunningStatistic]:
    """Returns the running statistics of each BatchNorm in `tree` that is in training mode."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, BatchNorm))
    training_norms = (x for x in nodes if isinstance(x, BatchNorm) and not x.use_running_average)
    return [x for norm in training_norms for x in (norm.running_mean, norm.running_variance)]


def _update_running_average(statistic: RunningStatistic, value: Array) -> None:
    statistic[...] += _BATCH_NORM_MOMENTUM * (jax.lax.stop_gradient(value) - statistic[...])
