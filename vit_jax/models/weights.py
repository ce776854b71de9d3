"""A model as a structure and a flat dictionary of arrays, the form passed to `jax.jit`.

Arrays are matched by name, such as "blocks.10.token_norm.scale", and never by order.
They are the parameters and the BatchNorm running statistics.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

from flax import nnx

from vit_jax.errors import UserError, format_truncated_list
from vit_jax.layers.norms import BatchNorm, RunningStatistic
from vit_jax.models import lora, registry
from vit_jax.models.description import Description, Model

Weights = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ModelStructure:
    """A model without its weights. It is hashable, so it can be a static argument."""

    graph: nnx.GraphDef
    paths: tuple[tuple[Any, ...], ...]

    def __call__(self, weights: Weights) -> Model:
        """Returns the model with the arrays in `weights`, including any LoRA adapters."""
        arrays_by_path = {path: weights[_join_path(path)] for path in self.paths}
        model = nnx.merge(self.graph, nnx.traversals.unflatten_mapping(arrays_by_path))
        adapter_names = set(filter(lora.is_adapter, weights))
        if adapter_names and adapter_names.isdisjoint(map(_join_path, self.paths)):
            lora.attach_adapters(model, {name: weights[name] for name in sorted(adapter_names)})
        return model


def split_model(model: Model | nnx.Module) -> tuple[ModelStructure, Weights]:
    """Splits a model into its static structure and its arrays.

    Args:
      model: A model whose only state is parameters and BatchNorm statistics.

    Returns:
      The structure, and the arrays by name.
    """
    graph = nnx.graphdef(model)
    parameters, other_state = nnx.state(model, (nnx.Param, RunningStatistic), ...)
    if unsupported_names := [_join_path(path) for path, _ in nnx.to_flat_state(other_state)]:
        raise UserError(
            f"A model's only state must be its parameters, but this has "
            f"{format_truncated_list(unsupported_names)}. "
            "Draw randomness from the key that the model is called with, and take BatchNorm from "
            "vit_jax.layers.norms."
        )
    arrays_by_path = nnx.traversals.flatten_mapping(nnx.to_pure_dict(parameters))
    return ModelStructure(graph, tuple(arrays_by_path)), {
        _join_path(path): arrays_by_path[path] for path in arrays_by_path
    }


def is_statistic(name: str) -> bool:
    """Returns whether `name` is a BatchNorm running statistic instead of a parameter."""
    return name.endswith((".running_mean", ".running_variance"))


def enable_batch_norm_updates(
    model: Model, trainable_names: Collection[str]
) -> dict[str, RunningStatistic]:
    """Switches each trainable BatchNorm to batch statistics, in place.

    Args:
      model: The model to modify.
      trainable_names: The names of the parameters that are not frozen.

    Returns:
      The running statistics that a forward pass now updates, by name.
    """
    statistics = {}
    for path, layer in nnx.iter_graph(model):
        if isinstance(layer, BatchNorm) and _join_path((*path, "scale")) in trainable_names:
            layer.use_running_average = False
            for attribute in ("running_mean", "running_variance"):
                statistics[_join_path((*path, attribute))] = getattr(layer, attribute)
    return statistics


def get_abstract_model(description: Description) -> tuple[ModelStructure, Weights]:
    """Builds a model without allocating its arrays.

    Args:
      description: The model to build.

    Returns:
      The structure, and a `jax.ShapeDtypeStruct` for each array name.
    """
    return _get_abstract_model_cached(description, registry.get_family(description.family).build)


@functools.lru_cache(maxsize=16)
def _get_abstract_model_cached(
    description: Description, _build: registry.BuildFn
) -> tuple[ModelStructure, Weights]:
    # `_build` is part of the cache key, since a notebook may register a name again.
    return split_model(nnx.eval_shape(description.build))


def _join_path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
