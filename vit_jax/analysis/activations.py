"""Captures hidden states and attention weights with forward hooks."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.evaluation.step import EvalStepFn
from vit_jax.layers import hooks
from vit_jax.models.description import Model


class LayerActivations(NamedTuple):
    """Activations in execution order. Under `jax.jit`, unused ones are optimized away."""

    tokens: list[Array]  # The output of each block or residual unit.
    attention: list[Array]  # (images, heads, queries, keys), with any window axis after the first.


def capture_activations(model: Model, pixels: Array) -> LayerActivations:
    """Runs a forward pass with hooks.

    Args:
      model: The model to trace.
      pixels: A normalized NHWC batch.

    Returns:
      The hidden states and attention weights of every layer.
    """
    activations = LayerActivations([], [])

    def record_tokens(tokens: Array, _: Any) -> None:
        activations.tokens.append(tokens.astype(jnp.float32))

    def record_attention(maps: hooks.AttentionWeights) -> None:
        by_image = maps.reshape(len(pixels), -1, *maps.shape[1:])
        activations.attention.append(maps if by_image.shape[1] == 1 else by_image)

    with hooks.register_hooks(record_tokens, record_attention):
        model.features(pixels)
    return activations


def get_activation_shapes(model: Model) -> LayerActivations:
    """Returns the abstract activations of `model` for a batch of one image."""
    image = jax.ShapeDtypeStruct((1, *model.description.spec.input_shape), jnp.float32)
    return jax.eval_shape(functools.partial(capture_activations, model), image)


@functools.cache
def create_activation_fn(kind: str, layers: tuple[int, ...]) -> EvalStepFn:
    """Creates an evaluation step that returns activations.

    Args:
      kind: "tokens" or "attention".
      layers: Layer indices.

    Returns:
      A function that returns one array per layer. It is cached, so that it compiles once.
    """

    def select_activations(model: Model, pixels: Array, _: Any) -> list[Array]:
        arrays = getattr(capture_activations(model, pixels), kind)
        return [arrays[layer] for layer in layers]

    return select_activations
