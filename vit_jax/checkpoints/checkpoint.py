"""The format-independent, in-memory representation of a checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import psutil

from vit_jax.errors import UserError, format_truncated_list
from vit_jax.models.acceleration import require_unaccelerated
from vit_jax.models.description import Description, Model
from vit_jax.models.weights import Weights, get_abstract_model, split_model

Shapes = Mapping[str, tuple[int, ...]]

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model's description and its flat dictionary of weights."""

    description: Description
    weights: Weights
    # The stored checkpoint, if reading resized it. Another resize starts from that one.
    unresized: "Checkpoint | None" = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def from_model(cls, model: Model) -> "Checkpoint":
        """Creates a checkpoint that shares the arrays of `model`.

        Args:
          model: A model that has not been transformed for faster inference.

        Returns:
          The checkpoint.
        """
        require_unaccelerated(model, "saved")
        weights = split_model(model)[1]
        check_shapes(get_shapes(weights), get_shapes(get_abstract_model(model.description)[1]))
        return cls(model.description, weights)

    def to_model(self) -> Model:
        """Returns the model, with its weights on the default device."""
        structure, expected = get_abstract_model(self.description)
        check_shapes(get_shapes(self.weights), get_shapes(expected))
        return structure(self.move_to_device())

    def move_to_device(self) -> Weights:
        """Replaces the weights with device arrays one at a time, to save memory. Returns them."""
        for name, array in self.weights.items():
            self.weights[name] = jax.device_put(array).block_until_ready()
        return self.weights

    @property
    def has_zero_pretraining_head(self) -> bool:
        """True for Google's ImageNet-21k files, which keep `pre_logits` but zero the head."""
        head = (array for name, array in self.weights.items() if name.startswith("head."))
        return "pre_logits.kernel" in self.weights and not any(np.any(x) for x in head)


def serialize_description(description: Description) -> dict[str, Any]:
    """Serializes the metadata that is stored with the weights, in every format that allows it.

    Args:
      description: The model's description.

    Returns:
      The format version and the description, as JSON values.
    """
    return {"vit_jax_format": FORMAT_VERSION, "model": description.to_json()}


def deserialize_description(metadata: Mapping[str, Any], origin: object) -> Description:
    """Inverts `serialize_description`.

    Args:
      metadata: The stored metadata.
      origin: The source of `metadata`, for error messages.

    Returns:
      The model's description.
    """
    if metadata["vit_jax_format"] > FORMAT_VERSION:
        raise UserError(f"{origin} was written by a newer vit-jax. Upgrade to read it.")
    return Description.from_json(metadata["model"])


def check_host_memory(arrays: Weights) -> None:
    """Raises `UserError` if the weights, in float32, exceed the host's total memory.

    Args:
      arrays: Concrete or abstract weights.
    """
    required_bytes, total_bytes = (
        4 * sum(x.size for x in arrays.values()),
        psutil.virtual_memory().total,
    )
    if required_bytes > total_bytes:
        raise UserError(
            f"This model's weights would take {required_bytes / 2**30:,.0f} GiB, and the machine "
            f"has {total_bytes / 2**30:,.0f} GiB of memory."
        )


def create_placeholder_weights(description: Description) -> Weights:
    """Creates read-only zero weights, as broadcast views that allocate no memory.

    Args:
      description: The model whose weight shapes are used.

    Returns:
      A float32 array for each weight name.
    """
    shapes = get_abstract_model(description)[1]
    return {name: np.broadcast_to(np.float32(0), x.shape) for name, x in shapes.items()}


def get_shapes(arrays: Weights) -> Shapes:
    """Returns the shape of each of `arrays`, by name."""
    return {name: array.shape for name, array in arrays.items()}


def check_shapes(actual: Shapes, expected: Shapes) -> None:
    """Raises `UserError` for a missing weight, an unexpected weight or a shape mismatch.

    Args:
      actual: The shapes of the available weights, by name.
      expected: The shapes that the model requires, by name.
    """
    if missing := expected.keys() - actual.keys():
        raise UserError(
            f"The weights lack {format_truncated_list(sorted(missing))}, which the model needs."
        )
    if unexpected := actual.keys() - expected.keys():
        raise UserError(
            f"The model has no parameter for the weights "
            f"{format_truncated_list(sorted(unexpected))}."
        )
    for name, shape in expected.items():
        if actual[name] != shape:
            raise UserError(f"{name} has shape {actual[name]}, but the model needs {shape}.")
