"""Selects the kernels that a LoRA run adapts, and initializes their adapters."""

import math

import jax
import numpy as np

from vit_jax.errors import UserError
from vit_jax.models import lora
from vit_jax.models.description import Description
from vit_jax.models.weights import Weights, get_abstract_model
from vit_jax.training import parameter_groups
from vit_jax.training.config import TrainConfig


def get_abstract_adapters(config: TrainConfig, description: Description) -> Weights:
    """Returns a `jax.ShapeDtypeStruct` for each adapter array. It is empty without LoRA."""
    adapters, rank = {}, config.lora_rank
    for kernel_name, (in_features, out_features) in _select_kernels(config, description).items():
        shapes = (in_features, rank), (rank, out_features), ()
        for name, shape in zip(lora.get_adapter_names(kernel_name), shapes, strict=True):
            adapters[name] = jax.ShapeDtypeStruct(shape, np.float32)
    return adapters


def init_adapters(config: TrainConfig, description: Description) -> Weights:
    """Returns host arrays. B is zero, so the adapted model starts as the pretrained one."""
    adapters, rank, rng = {}, config.lora_rank, np.random.default_rng(config.seed)
    for kernel_name, (in_features, out_features) in _select_kernels(config, description).items():
        a = rng.uniform(-1, 1, (in_features, rank)) / np.sqrt(in_features)
        arrays = a, np.zeros((rank, out_features)), (config.lora_alpha or rank) / rank
        for name, array in zip(lora.get_adapter_names(kernel_name), arrays, strict=True):
            adapters[name] = np.asarray(array, np.float32)
    return adapters


def _select_kernels(config: TrainConfig, description: Description) -> dict[str, tuple[int, int]]:
    """Returns the fan-in and fan-out of each kernel to adapt, in sorted order."""
    if not config.lora_rank:
        return {}
    structure, shapes = get_abstract_model(description)
    layers = lora.find_adaptable_layers(structure(shapes))
    candidates = [x for x in layers if x in shapes and not parameter_groups.is_in_head(x)]
    if not candidates:
        raise UserError(
            f"This {description.family} has no Dense or Conv layer for lora_rank to adapt outside "
            "its head. Set lora_rank=0, and use frozen or linear_probe instead."
        )
    if config.lora_targets:
        names = parameter_groups.match_patterns(config.lora_targets, candidates, "lora_targets")
    elif not (names := set(filter(parameter_groups.is_hidden_matrix, candidates))):
        raise UserError(
            f"This {description.family} has no Dense or Conv layer inside a block. Set "
            f"lora_targets to the layers to adapt, such as {candidates[0].removesuffix('.kernel')}."
        )
    sizes = {x: (math.prod(shapes[x].shape[:-1]), shapes[x].shape[-1]) for x in sorted(names)}
    if config.lora_rank > (max_rank := max(map(min, sizes.values()))):
        raise UserError(
            f"lora_rank={config.lora_rank} exceeds the full rank of every adapted kernel. "
            f"Set it to at most {max_rank}."
        )
    return sizes
