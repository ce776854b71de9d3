"""Normalizes Google's .npz layouts to one, and infers the architecture from it."""

import functools
import math
import re
from typing import Any

import numpy as np

from vit_jax.console import log_info
from vit_jax.errors import UserError, format_truncated_list
from vit_jax.formats.tensors import LazyTensors
from vit_jax.models import resnet
from vit_jax.models.spec import MAX_DEPTH

POSITION_TABLE_NAME = "Transformer/posembed_input/pos_embedding"
BIG_TRANSFER_STEM = "resnet/root_block/standardized_conv2d/kernel"
_PREFIXES = ("", "opt/target/", "params/", "params/img/", "img/", "opt/target/img/")
_V2_STEMS = ("root_block/conv_root/kernel", BIG_TRANSFER_STEM)
_STEMS = ("embedding/kernel", "conv_root/kernel", "stem/kernel", *_V2_STEMS)
_SCANNED_PREFIX = "Transformer/encoderblock/"
# Linen numbers a module's children by class; the published files use one counter for all.
_RENAMES = [
    (r"Attention_0/", "Attention_1/"),
    (r"/MlpBlock_0/", "/MlpBlock_3/"),
    (r"(encoderblock_\d+)/LayerNorm_1/", r"\1/LayerNorm_2/"),
    (r"^(Transformer/)?pos_embedding$", POSITION_TABLE_NAME),
    (r"/standardized_conv2d_\d+/", "/standardized_conv2d/"),
]
_LINEN_NAMES = {
    POSITION_TABLE_NAME: "pos_embedding",
    "Attention_1/": "Attention_0/",
    "/MlpBlock_3/": "/MlpBlock_0/",
    "/LayerNorm_2/": "/LayerNorm_1/",
}


def normalize_layout(tensors: LazyTensors) -> tuple[LazyTensors, bool]:
    """Returns the tensors under their published names, and whether positions may be sin-cos."""
    matching_prefixes = [x for x in _PREFIXES if any(x + stem in tensors.shapes for stem in _STEMS)]
    if not matching_prefixes:
        raise UserError(
            f"This is not a ViT, hybrid, BiT or Mixer file: it has no {_STEMS[0]} or "
            f"{_STEMS[1]}, but {format_truncated_list(tensors.shapes, 3) or 'nothing'}."
        )
    prefix = matching_prefixes[0]  # Other tensors are optimizer state or a text tower.
    model_shapes = {
        name: shape for name, shape in tensors.shapes.items() if name.startswith(prefix)
    }
    has_linen_names = any("Attention_0/" in name for name in model_shapes)
    tensors = LazyTensors(model_shapes, tensors.read_tensor).rename_tensors(
        lambda name: name.removeprefix(prefix)
    )
    tensors = _unstack_blocks(tensors).rename_tensors(_get_published_name)
    for name, shape in dict(tensors.shapes).items():
        if name.endswith(("scale", "bias")) and shape[:-1] == (1, 1, 1):
            tensors = tensors.transform_tensor(name, shape[-1:], np.ravel)
    if "cls" in tensors.shapes and POSITION_TABLE_NAME in tensors.shapes:
        _, row_count, width = tensors.get_shape(POSITION_TABLE_NAME, 3)
        # big_vision has no position embedding for the class token.
        if _get_exact_square_root(row_count) and has_linen_names:
            pad = functools.partial(np.pad, pad_width=((0, 0), (1, 0), (0, 0)))
            tensors = tensors.transform_tensor(POSITION_TABLE_NAME, (1, row_count + 1, width), pad)
    # A missing table means either fixed positions in a big_vision file or a corrupt file.
    return tensors, has_linen_names and (bool(prefix) or "cls" not in tensors.shapes)


def get_big_vision_name(name: str) -> str:
    """Returns the name that big_vision's SigLIP files have for a tensor's published `name`."""
    for published_name, linen_name in _LINEN_NAMES.items():
        name = name.replace(published_name, linen_name)
    return f"params/img/{name}"


def infer_spec(tensors: LazyTensors, may_be_sincos: bool) -> tuple[str, dict[str, Any]]:
    """Returns the model family and the values of its spec fields."""
    if "stem/kernel" in tensors.shapes:
        return "Mixer", _infer_mixer_fields(tensors) | _infer_head_fields(tensors)
    if "embedding/kernel" not in tensors.shapes:
        return "BiT", _infer_resnet_fields(tensors) | _infer_head_fields(tensors)
    pool = "map" if "MAPHead_0/probe" in tensors.shapes else "mean"
    patch_size, _, channels, width = tensors.get_shape("embedding/kernel", 4)
    block = "Transformer/encoderblock_0"
    values = _infer_head_fields(tensors) | {
        "channels": channels,
        "patch_size": patch_size,
        "width": width,
        "depth": tensors.count_matches(r"Transformer/encoderblock_(\d+)/"),
        "mlp_width": tensors.get_shape(f"{block}/MlpBlock_3/Dense_0/kernel", 2)[1],
        "heads": tensors.get_shape(f"{block}/MultiHeadDotProductAttention_1/query/kernel", 3)[1],
        "pool": "token" if "cls" in tensors.shapes else pool,
        "pre_logits": any(name.startswith("pre_logits/") for name in tensors.shapes),
    }
    family, stride = "ViT", patch_size
    if any(name.startswith(("conv_root/", "gn_root/")) for name in tensors.shapes):
        trunk = _infer_resnet_fields(tensors)
        family, stride = "Hybrid", patch_size * resnet.ResNetSpec(**trunk).trunk_stride
        values |= trunk
    if POSITION_TABLE_NAME not in tensors.shapes and may_be_sincos:
        log_info(
            "The file has no position table, so it is read as big_vision's sin-cos ViT at 224 px."
        )
        return family, values | {"positions": "sincos", "image_size": -(-224 // stride) * stride}
    row_count = tensors.get_shape(POSITION_TABLE_NAME, 3)[1]
    if not (grid_size := _get_exact_square_root(row_count - ("cls" in tensors.shapes))):
        article = "a" if "cls" in tensors.shapes else "no"
        raise UserError(
            f"{POSITION_TABLE_NAME} has {row_count} rows: not a square grid, "
            f"with {article} cls token."
        )
    return family, values | {"image_size": grid_size * stride}


def _infer_mixer_fields(tensors: LazyTensors) -> dict[str, Any]:
    patch_size, _, channels, width = tensors.get_shape("stem/kernel", 4)
    token_count, token_mlp_width = tensors.get_shape("MixerBlock_0/token_mixing/Dense_0/kernel", 2)
    if not (grid_size := _get_exact_square_root(token_count)):
        raise UserError(f"This Mixer has {token_count} tokens, which are not a square grid.")
    return {
        "image_size": grid_size * patch_size,
        "channels": channels,
        "patch_size": patch_size,
        "width": width,
        "depth": tensors.count_matches(r"MixerBlock_(\d+)/"),
        "mlp_width": tensors.get_shape("MixerBlock_0/channel_mixing/Dense_0/kernel", 2)[1],
        "token_mlp_width": token_mlp_width,
    }


def _infer_resnet_fields(tensors: LazyTensors) -> dict[str, Any]:
    stem = next((name for name in _V2_STEMS if name in tensors.shapes), "conv_root/kernel")
    _, _, channels, width = tensors.get_shape(stem, 4)
    stages = range(1, 1 + tensors.count_matches(r"\bblock(\d+)/unit"))
    units = tuple(tensors.count_matches(rf"\bblock{stage}/unit(\d+)/") for stage in stages)
    values = {"channels": channels, "stem_width": width, "units": units}
    if stem == "conv_root/kernel":
        return values
    # big_vision's max-pool ignores the padding, whereas the BiT code pads with zeros.
    return (
        values
        | resnet.BIT_V2_OPTIONS
        | ({} if stem == BIG_TRANSFER_STEM else {"pool_padding": "ignored"})
    )


def _infer_head_fields(tensors: LazyTensors) -> dict[str, Any]:
    head_pattern = re.compile(r"(resnet/)?head/")
    sizes = (x[-1] for name, x in tensors.shapes.items() if head_pattern.match(name) and x)
    return {"num_classes": next(sizes, 0)}


def _get_published_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _unstack_blocks(tensors: LazyTensors) -> LazyTensors:
    """Splits the arrays of a scanned model, which stack all blocks on a leading axis."""
    shapes, sources = {}, {}
    for name, shape in tensors.shapes.items():
        if not (name.startswith(_SCANNED_PREFIX) and shape):
            shapes[name] = shape
            continue
        for index in range(min(shape[0], MAX_DEPTH + 1)):
            block = name.replace(_SCANNED_PREFIX, f"Transformer/encoderblock_{index}/")
            shapes[block], sources[block] = shape[1:], (name, index)
    read_stack = functools.cache(tensors.read_tensor)

    def read_tensor(name: str) -> np.ndarray:
        stack, index = sources.get(name, (None, 0))
        return read_stack(stack)[index] if stack else tensors.read_tensor(name)

    return LazyTensors(shapes, read_tensor)


def _get_exact_square_root(area: int) -> int | None:
    return math.isqrt(area) if area > 0 and math.isqrt(area) ** 2 == area else None
