"""Inference-only copies of a model, with precast or quantized weights and token merging."""

from flax import nnx

from vit_jax import ops
from vit_jax.errors import UserError
from vit_jax.layers.attention import SelfAttention
from vit_jax.layers.block import Block
from vit_jax.layers.convolution import Conv
from vit_jax.layers.dense import Dense
from vit_jax.models import weights
from vit_jax.models.description import Model
from vit_jax.models.vit import ViT

DEFAULT_LEVEL = 0.7


def accelerate(model: Model, level: float = DEFAULT_LEVEL) -> Model:
    """Creates a faster copy of `model` for `predict`, `evaluate` and `embed`.

    Args:
      model: The model to copy. It is not modified.
      level: From 0 to 1. At 0 the outputs are unchanged. Above 0 the blocks use 8-bit matmuls, and
        a ViT merges similar tokens: at 1, half of them after each quarter of its depth.

    Returns:
      A copy that cannot be trained or converted.
    """
    if not 0 <= level <= 1:
        raise UserError(f"The level must be from 0 (exact) to 1 (fastest), not {level}.")
    require_unaccelerated(model, "accelerated again")
    accelerated = precast_model_weights(_approximate_model(model, level) if level else model)
    accelerated.source = getattr(model, "source", None)  # A workdir records its test split.
    return accelerated


def _approximate_model(model: Model, level: float) -> Model:
    overrides = {"merging": level / 2} if _supports_token_merging(model) else {}
    description = model.description.with_spec(dtype=ops.get_fastest_dtype(), **overrides)
    approximated = weights.get_abstract_model(description)[0](weights.split_model(model)[1])
    for path, layer in list(nnx.iter_graph(approximated)):
        if isinstance(layer, Dense) and "blocks" in path:  # The stem and the head have few FLOPs.
            layer.quantize(ops.get_quantized_dtype())
    return approximated


def precast_model_weights(model: Model) -> Model:
    """Standardizes and casts the kernels once, instead of in every forward pass.

    Args:
      model: The model to copy. It is not modified.

    Returns:
      An inference-only copy with the same outputs.
    """
    structure, arrays = weights.split_model(model)
    copy = structure(arrays)
    for _, layer in list(nnx.iter_graph(copy)):
        if isinstance(layer, Dense | Conv):
            layer.precast_weights()
    copy.is_accelerated = True
    return copy


def _supports_token_merging(model: object) -> bool:
    """Only `SelfAttention` weights a merged token by the number of patches in it."""
    return (
        type(model) is ViT
        and model.spec.positions_added == "once"
        and model.spec.rope == "none"
        and all(type(x) is Block and type(x.token_mixer) is SelfAttention for x in model.blocks)
    )


def require_unaccelerated(model: Model, operation: str) -> None:
    """Raises a `UserError` if `model` is an accelerated copy.

    Args:
      model: The model to check.
      operation: A past participle for the error message, such as "saved".
    """
    if getattr(model, "is_accelerated", False):
        raise UserError(f"An accelerated model cannot be {operation}. Pass the original model.")
