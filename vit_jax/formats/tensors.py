"""Converts tensors between an external library's names and layouts and the native ones."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax.numpy as jnp
import numpy as np

from vit_jax.checkpoints.checkpoint import (
    Checkpoint,
    Shapes,
    check_host_memory,
    check_shapes,
    create_placeholder_weights,
    get_shapes,
)
from vit_jax.errors import UserError, format_truncated_list
from vit_jax.models.description import Description

Shape = tuple[int, ...]

_READER_THREAD_COUNT = 4  # Transposing dominates reading, and NumPy releases the GIL for it.


@dataclasses.dataclass(frozen=True)
class LazyTensors:
    """A file's tensors, with known shapes and values that are read on demand."""

    shapes: Shapes
    read_tensor: Callable[[str], np.ndarray]

    def get_shape(self, name: str, rank: int) -> Shape:
        """Returns the shape of tensor `name`, which must exist and have `rank` axes."""
        if name not in self.shapes:
            raise UserError(f"The weights lack {name}, which the model needs.")
        if len(self.shapes[name]) != rank:
            raise UserError(f"{name} has shape {self.shapes[name]}, but needs {rank} axes.")
        return self.shapes[name]

    def count_matches(self, pattern: str) -> int:
        """Counts the distinct values, such as block indices, that `pattern` captures in names."""
        return len({match[1] for name in self.shapes if (match := re.search(pattern, name))})

    def transform_tensor(
        self, name: str, shape: Shape, transform: Callable[[np.ndarray], Any]
    ) -> "LazyTensors":
        """Returns a view in which tensor `name` is passed through `transform` and has `shape`."""

        def read_tensor(requested_name: str) -> np.ndarray:
            return (
                transform(self.read_tensor(name))
                if requested_name == name
                else self.read_tensor(requested_name)
            )

        return LazyTensors({**self.shapes, name: shape}, read_tensor)

    def insert_zero_tokens(self, name: str, index: int, count: int) -> "LazyTensors":
        """Returns a view with `count` rows of zeros at `index` of a (1, tokens, width) table."""
        _, token_count, width = self.get_shape(name, 3)
        shape = 1, token_count + count, width
        return self.transform_tensor(name, shape, lambda x: np.insert(x, [index] * count, 0, 1))

    def drop_tensors(self, should_drop: Callable[[str], bool]) -> "LazyTensors":
        """Returns a view without the tensors whose names satisfy `should_drop`."""
        shapes = {name: shape for name, shape in self.shapes.items() if not should_drop(name)}
        return LazyTensors(shapes, self.read_tensor)

    def add_missing_zeros(self, names: Iterable[str], shape: Shape) -> "LazyTensors":
        """Returns a view in which those of `names` that do not exist are zeros of `shape`."""
        zeros = np.zeros(shape, np.float32)
        return LazyTensors(
            dict.fromkeys(names, shape) | dict(self.shapes),
            lambda name: self.read_tensor(name) if name in self.shapes else zeros,
        )

    def concatenate(self, name: str, template: str, parts: Iterable[str]) -> "LazyTensors":
        """Returns a view in which tensor `name` replaces several, joined on their first axis.

        Args:
          name: The name of the result.
          template: Formats each of `parts` into a tensor's name.
          parts: If the first does not exist, nothing changes. A missing bias becomes zeros.
        """
        first, *others = names = [template.format(part) for part in parts]
        if not (shape := self.shapes.get(first)) or name in self.shapes:
            return self
        source = self.add_missing_zeros(others, shape) if len(shape) == 1 else self
        shapes = [source.get_shape(part, len(shape)) for part in names]
        if any(other[1:] != shape[1:] for other in shapes):
            raise UserError(f"{', '.join(names)} have the incompatible shapes {shapes}.")

        def read_tensor(requested_name: str) -> np.ndarray:
            if requested_name != name:
                return self.read_tensor(requested_name)
            return np.concatenate([source.read_tensor(part) for part in names])

        joined_shape = (sum(other[0] for other in shapes), *shape[1:])
        return LazyTensors(
            {**self.drop_tensors(names.__contains__).shapes, name: joined_shape}, read_tensor
        )

    def rename_tensors(self, rename: Callable[[str], str]) -> "LazyTensors":
        """Returns a view in which every name is passed through `rename`."""
        original_names = {rename(name): name for name in self.shapes}
        if len(original_names) < len(self.shapes):
            raise UserError("The weights contain one tensor under two names.")
        shapes = {
            name: self.shapes[original_name] for name, original_name in original_names.items()
        }
        return LazyTensors(shapes, lambda name: self.read_tensor(original_names[name]))


@dataclasses.dataclass(frozen=True)
class WeightMapping:
    """Maps one native weight to external tensors: reshape to `shape`, then transpose by `axes`.

    If there are several external names, the native weight is first split evenly on its last axis.
    """

    external_names: str | tuple[str, ...]
    shape: Shape | None = None
    axes: Shape | None = None

    def create_external_views(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """Returns views of the native `array` in the external layout, by external name."""
        names = (
            (self.external_names,) if isinstance(self.external_names, str) else self.external_names
        )
        parts = (part.reshape(self.shape or part.shape) for part in np.split(array, len(names), -1))
        return {
            name: part.transpose(self.axes) if self.axes else part
            for name, part in zip(names, parts, strict=True)
        }


WeightMap = Mapping[str, WeightMapping]  # Keyed by native name. A model may use only some entries.


def import_tensors(
    tensors: LazyTensors, description: Description, weight_map: WeightMap, with_weights: bool = True
) -> Checkpoint:
    """Reads external tensors into a checkpoint. Missing and unused tensors are errors.

    Args:
      tensors: The external tensors.
      description: The model that they belong to.
      weight_map: The mapping of each native weight.
      with_weights: If false, the weights are placeholders and no array is read.

    Returns:
      The checkpoint, with float32 weights in the native layout.
    """
    placeholder = Checkpoint(description, create_placeholder_weights(description))
    check_shapes(tensors.shapes, get_shapes(export_tensors(placeholder, weight_map)))
    if not with_weights:
        return placeholder
    check_host_memory(placeholder.weights)
    imported = {name: np.empty(x.shape, np.float32) for name, x in placeholder.weights.items()}

    def import_weight(name: str) -> None:
        array = imported[name]
        # The exported arrays are views, so assigning to them fills `array` in the native layout.
        for external_name, view in weight_map[name].create_external_views(array).items():
            assert np.may_share_memory(view, array), f"The mapping for {name} makes a copy."
            stored = tensors.read_tensor(external_name)
            if not jnp.issubdtype(stored.dtype, jnp.floating):
                raise UserError(f"{external_name} has dtype {stored.dtype}; expected a float.")
            view[...] = stored

    with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
        list(pool.map(import_weight, imported))
    return Checkpoint(description, imported)


def export_tensors(checkpoint: Checkpoint, weight_map: WeightMap) -> dict[str, np.ndarray]:
    """Converts a checkpoint's weights to an external layout without copying.

    Args:
      checkpoint: The checkpoint to export.
      weight_map: The mapping of each native weight.

    Returns:
      Views of the weights, by external name.
    """
    if unmapped := checkpoint.weights.keys() - weight_map.keys():
        raise UserError(
            f"This format cannot store the weights {format_truncated_list(sorted(unmapped))}."
        )
    return {
        external_name: view
        for name, array in checkpoint.weights.items()
        for external_name, view in weight_map[name].create_external_views(np.asarray(array)).items()
    }


def map_torch_linear(name: str, *external_names: str) -> dict[str, WeightMapping]:
    """Maps dense layer `name` to one PyTorch `Linear`, or to several that it concatenates."""
    return {
        f"{name}.kernel": WeightMapping(
            tuple(f"{external_name}.weight" for external_name in external_names), axes=(1, 0)
        ),
        f"{name}.bias": WeightMapping(
            tuple(f"{external_name}.bias" for external_name in external_names)
        ),
    }


def map_torch_norm(name: str, external_name: str) -> dict[str, WeightMapping]:
    """Maps normalization layer `name` to a PyTorch module."""
    suffixes = dict(
        scale="weight", bias="bias", running_mean="running_mean", running_variance="running_var"
    )
    return {
        f"{name}.{suffix}": WeightMapping(f"{external_name}.{external_suffix}")
        for suffix, external_suffix in suffixes.items()
    }


def map_torch_convolution(
    name: str, external_name: str, shape: Shape | None = None
) -> dict[str, WeightMapping]:
    """Maps layer `name`, whose kernel is reshaped to the HWIO `shape`, to a PyTorch `Conv2d`."""
    return {
        f"{name}.kernel": WeightMapping(f"{external_name}.weight", shape, axes=(3, 2, 0, 1)),
        f"{name}.bias": WeightMapping(f"{external_name}.bias"),
    }
