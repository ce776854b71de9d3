"""Applies a sequence of layers, unrolled or scanned, with optional rematerialization."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax import ops
from vit_jax.layers import hooks
from vit_jax.layers.norms import get_mutable_statistics

ApplyFn = Callable[[Array, Any], Array]


def run_layers(
    apply_fn: ApplyFn,
    x: Array,
    layers: Sequence[Any],
    *,
    scan: bool,
    remat: bool,
    grid: hooks.Grid | None = None,
) -> Array:
    """Folds `apply_fn` over `layers`. `scan` and `remat` change no result or parameter name.

    Args:
        apply_fn: Called as `apply_fn(x, layer)`.
        x: The input of the first layer.
        layers: One pytree per layer, such as a block and its PRNG key.
        scan: If true, consecutive layers with the same structure and shapes compile once.
        remat: If true, the backward pass saves only each layer's input.
        grid: The patch grid, which is passed to forward hooks.

    Returns:
        The output of the last layer.
    """
    step: Any = functools.partial(_apply_with_statistics, apply_fn)
    if not hooks.has_attention_hooks():  # Attention weights cannot escape an inner trace.
        if remat:
            step = jax.checkpoint(step)
        # Layers with the same signature are traced once. Eager calls stay eager.
        if isinstance(x, jax.core.Tracer):
            step = jax.jit(functools.partial(_apply_with_grouped_gradients, step))
    for _, grouped_layers in itertools.groupby(layers, _get_signature):
        group = list(grouped_layers)
        if scan and len(group) > 1 and not hooks.has_hooks():
            x, stacks = jax.lax.scan(step, x, jax.tree.map(lambda *xs: jnp.stack(xs), *group))
            for index, layer in enumerate(group):
                _set_statistics(layer, [stack[index] for stack in stacks])
            continue
        for layer in group:
            x, statistics = step(x, layer)
            _set_statistics(layer, statistics)
            hooks.run_layer_hooks(x, grid)
    return x


def _apply_with_statistics(apply_fn: ApplyFn, x: Array, layer: Any) -> tuple[Array, list[Array]]:
    """An inner trace updates a copy of `layer`, so its BatchNorm statistics must be returned."""
    return apply_fn(x, layer), [statistic[...] for statistic in get_mutable_statistics(layer)]


def _set_statistics(layer: Any, values: list[Array]) -> None:
    for statistic, value in zip(get_mutable_statistics(layer), values, strict=True):
        statistic[...] = value


def _apply_with_grouped_gradients(step: Callable[[Array, Any], Any], x: Array, layer: Any) -> Any:
    return step(*ops.group_gradients((x, layer)))


def _get_signature(layer: Any) -> tuple[Any, ...]:
    leaves, treedef = jax.tree.flatten(layer)
    return treedef, *(getattr(leaf, "shape", ()) for leaf in leaves)
