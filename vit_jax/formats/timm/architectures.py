"""Converts between timm's architecture names and `model_args`, and specs."""

import dataclasses
import re
from typing import Any

from vit_jax.errors import UserError, format_truncated_list
from vit_jax.formats.tensors import LazyTensors
from vit_jax.formats.timm import vit_reading, vit_writing
from vit_jax.formats.timm.adapters import ADAPTERS, find_adapter_family
from vit_jax.formats.timm.vit_names import find_implied_arguments
from vit_jax.models import registry, resnet
from vit_jax.models.backbones.hybrid import HybridSpec
from vit_jax.models.description import Description
from vit_jax.models.vit_spec import ViTSpec

_HYBRID_PATTERN = re.compile(r"_r(\d*)_s\d+")
_HYBRID_ARCHITECTURES = {
    (): "vit_tiny_r_s16_p8_224",
    (2, 2, 2, 2): "vit_small_r26_s32_224",
    (3, 4, 9): "vit_base_r50_s16_224",
    (3, 4, 6, 3): "vit_large_r50_s32_224",
}
_BIT_SIZES = {f"resnetv2_{size}_bit": size for size in "50x1 50x3 101x1 101x3 152x2 152x4".split()}
# Any other argument may change the outputs without changing a tensor shape.
_COMMON_ARGUMENTS = r"img_size|in_chans|num_classes|global_pool|weight_init|\w*drop\w*_rate"
# The values that timm uses for a ViT or a BiT, which its config cannot change.
_FIXED_TRUNK_VALUES: dict[str, Any] = {
    "standardisation": "variance",
    "standardisation_epsilon": 1e-8,
    "group_norm_epsilon": 1e-5,
}
_FIXED_SPEC_VALUES = {
    "norm_epsilon": 1e-6,
    "position_resize": "bicubic-antialias",
    **_FIXED_TRUNK_VALUES,
}


def validate_config(config: dict[str, Any]) -> None:
    """Raises `UserError` if config.json alone shows that the model is unsupported."""
    name, arguments = str(config["architecture"]), config.get("model_args") or {}
    family, vit_arguments = find_adapter_family(name), get_vit_arguments(config)
    if not (family or vit_arguments or (name in _BIT_SIZES and "act_layer" not in arguments)):
        families = ", ".join(["ViT", "DeiT", "EVA", "hybrid", "BiT", *ADAPTERS])
        raise UserError(
            f"timm's '{name}' is not supported. Supported, in their standard variants: {families}."
        )
    family_pattern = ADAPTERS[family].argument_pattern if family else vit_reading.VIT_ARGUMENTS
    supported_pattern = f"{_COMMON_ARGUMENTS}|{family_pattern}"
    if unknown := [
        argument for argument in arguments if not re.fullmatch(supported_pattern, argument)
    ]:
        raise UserError(
            f"The model sets {format_truncated_list(unknown)}, which vit-jax does not support."
        )
    activations = [*vit_reading.GELU_FORMS, *["silu"] * bool(vit_arguments)]
    if (activation := arguments.get("act_layer") or "gelu") not in activations:
        raise UserError(f"The model's act_layer is {activation}, but only GELU is supported.")
    if vit_arguments:
        vit_reading.validate_vit_arguments(vit_arguments)


def get_vit_arguments(config: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the constructor's arguments that matter, or None if the model is not a ViT."""
    if not (implied := find_implied_arguments(str(config["architecture"]))):
        return None
    stored_pool = (
        {} if config.get("global_pool") is None else {"global_pool": config["global_pool"]}
    )
    return implied | stored_pool | (config.get("model_args") or {})


def get_fixed_values(name: str) -> dict[str, Any]:
    """Returns the spec values of the ViT or BiT `name` that its config cannot change."""
    implied = find_implied_arguments(name) or _FIXED_SPEC_VALUES
    return _FIXED_SPEC_VALUES | {"norm_epsilon": implied["norm_epsilon"]}


def infer_spec(config: dict[str, Any], tensors: LazyTensors) -> tuple[str, dict[str, Any]]:
    """Returns the family, and the spec values that the architecture name and tensors determine."""
    validate_config(config)
    name, arguments = config["architecture"], config.get("model_args") or {}
    family, activation = find_adapter_family(name), arguments.get("act_layer") or "gelu"
    pool = arguments.get("global_pool", config.get("global_pool"))
    vit_arguments = get_vit_arguments(config)
    if not vit_arguments and pool not in (None, "avg"):
        raise UserError(f"timm's global_pool='{pool}' is not supported for this model.")
    head_shapes = (x for key, x in tensors.shapes.items() if re.match(r"(head\.|fc\.)+weight", key))
    values: dict[str, Any] = {"num_classes": next(head_shapes, (0,))[0]}
    if family:
        family_values = ADAPTERS[family].fixed_values | ADAPTERS[family].infer_fields(tensors)
    else:
        family, family_values = _infer_vit_or_bit_fields(name, vit_arguments, tensors)
    field_names = {
        field.name for field in dataclasses.fields(registry.get_family(family).spec_type)
    }
    defaults = ({} if family in ADAPTERS else _FIXED_SPEC_VALUES) | {
        "gelu": vit_reading.GELU_FORMS.get(activation)
    }
    return family, {x: defaults[x] for x in defaults.keys() & field_names} | values | family_values


def _infer_vit_or_bit_fields(
    name: str, arguments: dict[str, Any] | None, tensors: LazyTensors
) -> tuple[str, dict[str, Any]]:
    if not arguments:
        return "BiT", resnet.BIT_V2_OPTIONS | _FIXED_TRUNK_VALUES | _infer_trunk_fields(
            tensors, "stem.conv.weight"
        )
    values = vit_reading.infer_vit_fields(arguments, tensors)
    if not (match := _HYBRID_PATTERN.search(name)):
        return "ViT", values
    stem = "stem.conv.weight" if match[1] else "conv.weight"
    return "Hybrid", values | _infer_trunk_fields(tensors, f"patch_embed.backbone.{stem}")


def get_architecture(description: Description) -> tuple[str, dict[str, Any]]:
    """Returns the timm architecture name and `model_args` that reproduce `description`."""
    spec, family = description.spec, description.family
    # transformers passes num_classes itself, so it belongs only at the top level of config.json.
    arguments: dict[str, Any] = {"in_chans": spec.channels}
    if family in ADAPTERS:
        for name, value in ADAPTERS[family].fixed_values.items():
            if getattr(spec, name) != value:
                raise UserError(f"timm's {family} has {name}={value}, but this does not. Try onnx.")
        ADAPTERS[family].validate_spec(spec)
        architecture, family_arguments = ADAPTERS[family].get_architecture(spec)
        return architecture, arguments | family_arguments
    if getattr(spec, "standardisation", "variance") == "deviation":
        raise UserError(
            "timm divides kernels by sqrt(variance + epsilon), but these weights need "
            "deviation + epsilon. Try npz or onnx."
        )
    if isinstance(spec, resnet.ResNetSpec) and not spec.is_bit:
        raise UserError(f"timm's {family} has only BiT's bottlenecks. Try onnx.")
    if family == "BiT" and isinstance(spec, resnet.ResNetSpec):
        for name, size in _BIT_SIZES.items():
            published_spec = resnet.parse_model_name(f"BiT-R{size}")
            layout_fields = ("units", "stem_width", "preactivation", "pool_padding")
            if all(
                getattr(spec, field) == getattr(published_spec, field) for field in layout_fields
            ):
                return name, arguments | {"global_pool": "avg"}
        raise UserError(
            f"timm has only the public BiTs, R{', R'.join(_BIT_SIZES.values())}. Try onnx."
        )
    if family not in ("ViT", "Hybrid") or not isinstance(spec, ViTSpec):
        raise UserError(f"timm does not support a {family}. Try onnx.")
    if spec.pre_logits:
        raise UserError(
            "timm's ViT does not support pre_logits, the tanh layer. Try npz or onnx, or replace "
            "the whole head with --num-classes=N."
        )
    if spec.extended_options and family == "ViT":
        name, vit_arguments = vit_writing.get_extended_architecture(spec)
        return name, arguments | vit_arguments
    spec.reject_extended_options("Writing a hybrid for timm")
    arguments |= vit_writing.get_vit_arguments(spec)
    is_hybrid = isinstance(spec, HybridSpec)
    if spec.distillation == "token" or (spec.distillation == "head" and is_hybrid):
        raise UserError("timm's distillation token needs its own head, and no ResNet. Try onnx.")
    if not isinstance(spec, HybridSpec):
        prefix = "vit_base" if spec.distillation == "none" else "deit_base_distilled"
        return f"{prefix}_patch16_224", arguments
    if spec.units not in _HYBRID_ARCHITECTURES or spec.stem_width != 64 or spec.preactivation:
        raise UserError("timm has only the published hybrids' ResNets. Try npz or onnx.")
    return _HYBRID_ARCHITECTURES[spec.units], arguments


def _infer_trunk_fields(tensors: LazyTensors, stem: str) -> dict[str, Any]:
    width, channels, _, _ = tensors.get_shape(stem, 4)
    stages = range(tensors.count_matches(r"stages\.(\d+)\."))
    units = tuple(tensors.count_matches(rf"stages\.{stage}\.blocks\.(\d+)\.") for stage in stages)
    return {"stem_width": width, "channels": channels, "units": units}
