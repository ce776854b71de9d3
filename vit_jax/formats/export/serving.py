"""Shared by the serving formats: a pure function with a symbolic batch size, and its metadata."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from vit_jax.checkpoints.checkpoint import serialize_description
from vit_jax.models import weights
from vit_jax.models.description import Description


def create_forward_fn(
    description: Description,
) -> Callable[[weights.Weights, jax.Array], jax.Array]:
    """Returns a function from weights and normalized pixels to head outputs, or else features."""
    structure, _ = weights.get_abstract_model(description)

    def forward_fn(arrays: weights.Weights, pixels: jax.Array) -> jax.Array:
        model = structure(arrays)
        return model(pixels) if description.spec.num_classes else model.features(pixels)

    return forward_fn


def get_abstract_inputs(description: Description) -> tuple[weights.Weights, jax.ShapeDtypeStruct]:
    """Returns the forward function's abstract arguments, with a symbolic batch size."""
    shape = (*jax.export.symbolic_shape("batch"), *description.spec.input_shape)
    return weights.get_abstract_model(description)[1], jax.ShapeDtypeStruct(shape, jnp.float32)


def get_output_name(description: Description) -> str:
    return "logits" if description.spec.num_classes else "features"


def get_metadata(description: Description) -> dict[str, Any]:
    """Returns the JSON values that are stored with an exported model."""
    return serialize_description(description) | {
        "class_names": description.labels,
        "image_size": description.spec.image_size,
        "preprocessing": dataclasses.asdict(description.preprocessing),
    }


def format_usage(description: Description) -> str:
    """Returns a note on the exported model's input and output."""
    shape = ("batch", *description.spec.input_shape)
    outputs = get_output_name(description)
    if description.regression:
        outputs = f"the values of {', '.join(description.labels)}, in an output named {outputs}"
    return (
        f"It takes float32 pixels of shape ({', '.join(map(str, shape))}) and returns "
        f"{outputs}. Images must be {description.preprocessing}."
    )
