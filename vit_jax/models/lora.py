"""LoRA adapters (Hu et al., 2021) as entries of a model's flat dictionary of weights.

The adapter of `LAYER.kernel` is `LAYER.lora_adapter.a`, `.b` and the constant `.scale`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from vit_jax.layers.convolution import Conv
from vit_jax.layers.dense import Dense, LoraAdapter

_INFIX = ".lora_adapter."


def get_adapter_names(kernel_name: str) -> tuple[str, str, str]:
    """Returns the names of the matrices A and B, and of the scale, that adapt `kernel_name`."""
    prefix = kernel_name.removesuffix(".kernel") + _INFIX
    return prefix + "a", prefix + "b", prefix + "scale"


def is_adapter(name: str) -> bool:
    """Returns whether `name` is any array of an adapter."""
    return _INFIX in name


def is_adapter_matrix(name: str) -> bool:
    """Returns whether `name` is an adapter's A or B, which are its trainable arrays."""
    return name.endswith((_INFIX + "a", _INFIX + "b"))


def get_base_name(name: str) -> str:
    """Returns the kernel's name for an adapter's array, and `name` for any other."""
    return name.partition(_INFIX)[0] + ".kernel" if is_adapter(name) else name


def find_adaptable_layers(model: Any) -> dict[str, Dense | Conv]:
    """Returns the `Dense` and `Conv` layers of `model`, by the name of their kernel."""
    return {
        ".".join(map(str, (*path, "kernel"))): layer
        for path, layer in nnx.iter_graph(model)
        if isinstance(layer, Dense | Conv)
    }


def attach_adapters(model: Any, adapters: Mapping[str, Any]) -> None:
    """Adds the arrays `adapters` to the `Dense` and `Conv` layers of `model`, in place."""
    layers = find_adaptable_layers(model)
    for kernel_name in dict.fromkeys(map(get_base_name, adapters)):
        arrays = (adapters[name] for name in get_adapter_names(kernel_name))
        layers[kernel_name].lora_adapter = LoraAdapter(*arrays)


def merge_adapters(weights: dict[str, Any]) -> None:
    """Replaces each adapted kernel W by W + scale * A @ B, and removes the adapters, in place."""
    for kernel_name in {get_base_name(name) for name in weights if is_adapter(name)}:
        a, b, scale = (np.asarray(weights.pop(name)) for name in get_adapter_names(kernel_name))
        kernel = np.asarray(weights[kernel_name])
        weights[kernel_name] = kernel + ((scale * a) @ b).reshape(kernel.shape)
