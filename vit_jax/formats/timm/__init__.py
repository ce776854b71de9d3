"""The format of timm models on the Hugging Face hub."""

from pathlib import Path
from typing import Any

from vit_jax import fields
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.checkpoints.resizing import (
    INPUT_KERNEL_NAMES,
    materialize_positions,
    resize_to_input_size,
)
from vit_jax.data.labels import load_imagenet_ids
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.filesystem import write_json
from vit_jax.formats import hub
from vit_jax.formats.tensors import WeightMap, WeightMapping, export_tensors, import_tensors
from vit_jax.formats.timm import vit_reading, vit_writing
from vit_jax.formats.timm.adapters import ADAPTERS
from vit_jax.formats.timm.architectures import (
    get_architecture,
    get_fixed_values,
    get_vit_arguments,
    infer_spec,
)
from vit_jax.formats.weight_maps import resnet, vit
from vit_jax.models import registry
from vit_jax.models.description import Description
from vit_jax.models.vit_spec import ViTSpec

_RESIZE_BY_CROP_MODE = {"center": "short-side", "squash": "squash"}
# Holds the spec values that differ from `get_fixed_values`. timm drops it when saving again.
_SPEC_OVERRIDES_KEY = "vit_jax"
_MULTI_LABEL_KEY = "vit_jax_multi_label"
_MODULE_BY_EPSILON_FIELD = {
    "norm_epsilon": "LayerNorm",
    "standardisation_epsilon": "StdConv2d",
    "group_norm_epsilon": "GroupNorm",
}


def read_checkpoint(
    directory: Path, config: dict[str, Any], with_weights: bool = True
) -> Checkpoint:
    """Reads a timm model.

    Args:
      directory: The model directory.
      config: The contents of its config.json.
      with_weights: If false, the weights are placeholders and no array is read.

    Returns:
      The checkpoint.
    """
    pretrained_config = config.get("pretrained_cfg", config)  # Older files have no nested section.
    # transformers' TimmWrapper adds this prefix.
    tensors = hub.open_tensors(directory).rename_tensors(
        lambda name: name.removeprefix("timm_model.")
    )
    if is_vit := bool(get_vit_arguments(config)):
        tensors = vit_reading.normalize_vit_tensors(tensors)
    family, values = infer_spec(config, tensors)
    spec_type = registry.get_family(family).spec_type
    arguments = config.get("model_args") or {}
    input_size = fields.parse_size(
        pretrained_config.get("input_size", (3, 224, 224))[1:], "input_size"
    )
    is_dynamic = arguments.get("dynamic_img_size", False)
    # timm builds the position table for input_size only if that is fixed.
    is_default_size = is_dynamic and not pretrained_config.get("fixed_input_size", True)
    values["image_size"] = arguments.get("img_size", 224 if is_default_size else input_size)
    spec = fields.parse_dataclass(spec_type, values | config.get(_SPEC_OVERRIDES_KEY, {}))
    if family in ADAPTERS:
        ADAPTERS[family].validate_spec(spec)
    if is_vit and isinstance(spec, ViTSpec):
        tensors = vit_reading.pad_position_table(tensors, spec)
    class_names = _parse_class_names(pretrained_config | config, spec.num_classes)
    task_values = hub.parse_task_fields(config)
    task_values["multi_label"] |= config.get(_MULTI_LABEL_KEY, False)
    preprocessing = fields.replace_fields(
        _parse_preprocessing(pretrained_config), config.get(hub.PREPROCESSING_KEY, {})
    )
    description = Description(family, spec, preprocessing, class_names, **task_values)
    checkpoint = import_tensors(tensors, description, _get_weight_map(description), with_weights)
    has_input_size = is_dynamic and "input_size" in pretrained_config
    return resize_to_input_size(
        checkpoint, input_size if has_input_size else None, directory / "config.json"
    )


def write_checkpoint(checkpoint: Checkpoint, directory: Path) -> list[str]:
    """Writes a timm model.

    Args:
      checkpoint: The checkpoint to write.
      directory: The directory to create.

    Returns:
      Notes for users of timm.
    """
    checkpoint, notes = materialize_positions(checkpoint)
    description = checkpoint.description
    spec, preprocessing = description.spec, description.preprocessing
    architecture, arguments = get_architecture(description)
    fixed_values = {} if description.family in ADAPTERS else get_fixed_values(architecture)
    overrides = {
        name: getattr(spec, name) for name, x in fixed_values.items() if getattr(spec, name, x) != x
    }
    weight_map = _get_weight_map(description)
    first_convolution = next(weight_map[x] for x in INPUT_KERNEL_NAMES if x in weight_map)
    has_two_heads = getattr(spec, "distillation", "none") != "none"
    mean, std = preprocessing.get_channel_statistics(spec.channels)
    config = {
        "architecture": architecture,
        "num_classes": spec.num_classes,
        "label_names": description.labels,
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": (spec.channels, *spec.image_size),
            "fixed_input_size": "img_size" in arguments,
            "interpolation": preprocessing.filter,
            "crop_pct": preprocessing.crop_fraction,
            "crop_mode": next(
                x for x in _RESIZE_BY_CROP_MODE if _RESIZE_BY_CROP_MODE[x] == preprocessing.resize
            ),
            "mean": mean,
            "std": std,
            "first_conv": _get_module_name(first_convolution),
            "classifier": ["head", "head_dist"]
            if has_two_heads
            else _get_module_name(weight_map["head.kernel"]),
        },
        _SPEC_OVERRIDES_KEY: overrides,
        _MULTI_LABEL_KEY: description.multi_label,
        **hub.format_task_fields(description),
    }
    nonportable, preprocessing_notes = hub.get_nonportable_preprocessing(preprocessing)
    if nonportable:
        config[hub.PREPROCESSING_KEY] = nonportable
    notes += preprocessing_notes
    tensors = export_tensors(checkpoint, weight_map)
    if isinstance(spec, ViTSpec) and spec.extended_options:
        tensors = vit_writing.convert_vit_tensors(tensors, spec)
    directory.mkdir()
    write_json(directory / "config.json", config)
    hub.write_tensors(directory, tensors)
    return notes + [
        f"The timm format cannot store an epsilon: timm will use {fixed_values[name]:g} in "
        f"each {module}. For the same outputs, set their eps to {overrides[name]:g}."
        for name, module in _MODULE_BY_EPSILON_FIELD.items()
        if name in overrides
    ]


def _get_weight_map(description: Description) -> WeightMap:
    spec: Any = description.spec
    if description.family in ADAPTERS:
        return ADAPTERS[description.family].get_weight_map(spec)
    return vit.get_timm_map(spec) if isinstance(spec, ViTSpec) else resnet.get_timm_bit_map(spec)


def _get_module_name(mapping: WeightMapping) -> str:
    name = (
        mapping.external_names
        if isinstance(mapping.external_names, str)
        else mapping.external_names[0]
    )
    return name.removesuffix(".weight")


def _parse_preprocessing(pretrained_config: dict[str, Any]) -> Preprocessing:
    """Parses timm's `pretrained_cfg`, with timm's defaults."""
    if (mode := pretrained_config.get("crop_mode", "center")) not in _RESIZE_BY_CROP_MODE:
        raise UserError(f"timm's crop_mode='{mode}' is not supported. Use 'center' or 'squash'.")
    values = {
        "mean": pretrained_config.get("mean", (0.485, 0.456, 0.406)),
        "std": pretrained_config.get("std", (0.229, 0.224, 0.225)),
        "resize": _RESIZE_BY_CROP_MODE[mode],
        "crop_fraction": pretrained_config.get("crop_pct", 0.875),
        "filter": pretrained_config.get("interpolation", "bicubic"),
    }
    return fields.parse_dataclass(Preprocessing, values)


def _parse_class_names(config: dict[str, Any], class_count: int) -> tuple[str, ...]:
    stored = config.get("label_names") or config.get("labels") or config.get("id2label")
    class_names = hub.parse_class_names(stored, class_count) if stored and class_count else ()
    # timm also assumes that 1,000 unnamed classes are ImageNet's.
    if class_count == 1000 and class_names in ((), load_imagenet_ids()):
        return hub.load_imagenet_names()
    is_unnamed = all(
        name in (str(index), f"LABEL_{index}") for index, name in enumerate(class_names)
    )
    return () if is_unnamed else class_names
