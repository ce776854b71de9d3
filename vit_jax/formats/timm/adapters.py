"""Adapters between timm and the model families other than ViT and BiT."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vit_jax.errors import UserError
from vit_jax.formats.tensors import LazyTensors, WeightMap
from vit_jax.formats.weight_maps.mixer import get_timm_gmlp_map, get_timm_mixer_map
from vit_jax.formats.weight_maps.pyramid import get_timm_swin_map
from vit_jax.formats.weight_maps.resnet import get_timm_resnet_map
from vit_jax.models import resnet
from vit_jax.models.backbones import gmlp, mixer, swin

FieldValues = dict[str, Any]


class TimmAdapter(NamedTuple):
    """Converts one model family to and from timm."""

    architecture_pattern: str  # A regex for the family's architecture names.
    argument_pattern: str  # A regex for the `model_args` that can be inferred from the tensors.
    fixed_values: FieldValues  # The spec values that timm uses regardless of its config.
    infer_fields: Callable[[LazyTensors], FieldValues]
    get_architecture: Callable[[Any], tuple[str, FieldValues]]  # The name and `model_args`.
    get_weight_map: Callable[[Any], WeightMap]
    validate_spec: Callable[[Any], None] = lambda _: None  # Raises if timm's outputs would differ.


def find_adapter_family(architecture: str) -> str | None:
    return next(
        (x for x in ADAPTERS if re.fullmatch(ADAPTERS[x].architecture_pattern, architecture)), None
    )


def compute_mlp_ratio(hidden_width: int, width: int) -> float:
    """Returns a ratio that reproduces `hidden_width` after timm truncates `ratio * width`."""
    return (hidden_width + 0.5 * bool(hidden_width % width)) / width


def _infer_resnet_fields(tensors: LazyTensors) -> FieldValues:
    stages = range(1, 1 + tensors.count_matches(r"^layer(\d+)\."))
    return {
        "channels": tensors.get_shape("conv1.weight", 4)[1],
        "units": [tensors.count_matches(rf"^layer{stage}\.(\d+)\.") for stage in stages],
        "unit": "bottleneck" if "layer1.0.conv3.weight" in tensors.shapes else "basic",
        "widening": tensors.get_shape("layer1.0.conv1.weight", 4)[0] / 64,
    }


def _get_resnet_architecture(spec: resnet.ResNetSpec) -> tuple[str, FieldValues]:
    arguments = {"layers": spec.units, "base_width": spec.get_inner_width(0)}
    channels = {"channels": [64 * 2**stage for stage in range(len(spec.units))]}
    return "resnet18" if spec.unit == "basic" else "resnet50", arguments | channels


def _infer_mlp_fields(tensors: LazyTensors) -> FieldValues:
    width, channels, _, patch_size = tensors.get_shape("stem.proj.weight", 4)
    values = dict(
        depth=tensors.count_matches(r"^blocks\.(\d+)\."), width=width, patch_size=patch_size
    )
    hidden_width = tensors.get_shape("blocks.0.mlp_channels.fc1.weight", 2)[0]
    return values | dict(channels=channels, mlp_width=hidden_width)


def _infer_mixer_fields(tensors: LazyTensors) -> FieldValues:
    hidden_width = tensors.get_shape("blocks.0.mlp_tokens.fc1.weight", 2)[0]
    return _infer_mlp_fields(tensors) | {"token_mlp_width": hidden_width}


def _get_mlp_architecture(variants: Mapping[str, Any], spec: Any) -> tuple[str, FieldValues]:
    """Finds the published variant, because timm's arguments cannot change these models' sizes."""
    sizes = ("depth", "width", "mlp_width", "token_mlp_width", "patch_size")
    for name in (name for name in variants if "-H" not in name):
        if all(getattr(spec, x, None) == getattr(variants[name], x, None) for x in sizes):
            architecture = name.lower().replace("-", "_").replace("/", "")
            return f"{architecture}_224", {"img_size": spec.image_size}
    raise UserError("timm has this family only in its published sizes, up to L. Try onnx.")


def _infer_swin_fields(tensors: LazyTensors) -> FieldValues:
    _, channels, _, patch_size = tensors.get_shape("patch_embed.proj.weight", 4)
    stages = [f"layers.{x}.blocks" for x in range(tensors.count_matches(r"^layers\.(\d+)\.blocks"))]
    bias_table_shapes = [
        tensors.get_shape(f"{x}.0.attn.relative_position_bias_table", 2) for x in stages
    ]
    mlp_shapes = [tensors.get_shape(f"{x}.0.mlp.fc1.weight", 2) for x in stages]
    return {
        "channels": channels,
        "patch_size": patch_size,
        "depths": [tensors.count_matches(rf"^{x}\.(\d+)\.") for x in stages],
        "widths": [width for _, width in mlp_shapes],
        "heads": [heads for _, heads in bias_table_shapes],
        "mlp_ratios": [compute_mlp_ratio(*shape) for shape in mlp_shapes],
        "window": max(
            ((math.isqrt(offsets) + 1) // 2 for offsets, _ in bias_table_shapes), default=1
        ),
        "qkv_bias": "layers.0.blocks.0.attn.qkv.bias" in tensors.shapes,
    }


def _get_swin_architecture(spec: swin.SwinSpec) -> tuple[str, FieldValues]:
    expected_widths = tuple(spec.widths[0] * 2**stage for stage in range(len(spec.depths)))
    if spec.widths != expected_widths:
        raise UserError(f"timm's Swin doubles its width, as in {expected_widths}. Try stablehlo.")
    sizes = dict(img_size=spec.image_size, patch_size=spec.patch_size, window_size=spec.window)
    stages = dict(depths=spec.depths, num_heads=spec.heads, mlp_ratio=spec.mlp_ratios)
    arguments = {**sizes, **stages, "embed_dim": spec.widths[0], "qkv_bias": spec.qkv_bias}
    return "swin_tiny_patch4_window7_224", arguments


def _validate_swin_spec(spec: swin.SwinSpec) -> None:
    rows, columns = spec.grid_of(len(spec.depths) - 1)
    if (
        rows % spec.window
        or columns % spec.window
        or min(rows, columns) == spec.window < max(rows, columns)
    ):
        raise UserError(
            f"timm pads and shifts windows of {spec.window} on a last grid of {rows}x{columns} in "
            "a different way from the original Swin. Use another image size or window."
        )


_MLP_ARGUMENTS = "mlp_ratio"
_MLP_FIXED_VALUES = {"norm_epsilon": 1e-6, "gelu": "exact", "pre_logits": False}
ADAPTERS = {
    "ResNet": TimmAdapter(
        r"resnet\d+|wide_resnet\d+_2",
        "layers|base_width|channels|zero_init_last",
        resnet.BATCH_NORM_OPTIONS | {"preactivation": False, "pool_padding": "ignored"},
        _infer_resnet_fields,
        _get_resnet_architecture,
        get_timm_resnet_map,
    ),
    "Mixer": TimmAdapter(
        r"mixer_[sbl]\d+_224",
        _MLP_ARGUMENTS,
        _MLP_FIXED_VALUES,
        _infer_mixer_fields,
        functools.partial(_get_mlp_architecture, mixer.VARIANTS),
        get_timm_mixer_map,
    ),
    "gMLP": TimmAdapter(
        r"gmlp_(ti|s|b)16_224",
        _MLP_ARGUMENTS,
        _MLP_FIXED_VALUES,
        _infer_mlp_fields,
        functools.partial(_get_mlp_architecture, gmlp.VARIANTS),
        get_timm_gmlp_map,
    ),
    "Swin": TimmAdapter(
        r"swin_[a-z]+_patch4_window\d+_\d+",
        "patch_size|window_size|embed_dim|depths|num_heads|mlp_ratio|qkv_bias",
        {"norm_epsilon": 1e-5, "gelu": "exact"},
        _infer_swin_fields,
        _get_swin_architecture,
        get_timm_swin_map,
        _validate_swin_spec,
    ),
}
