"""The Hugging Face transformers format. ViTs and ResNets can be written."""

import re
from pathlib import Path
from typing import Any

from PIL import Image

from vit_jax import fields
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.checkpoints.resizing import materialize_positions, resize_to_input_size
from vit_jax.console import log_info
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.filesystem import read_json, write_json
from vit_jax.formats import hub
from vit_jax.formats.huggingface import backbones, pyramid_configs
from vit_jax.formats.huggingface.backbones import GELU_FORMS, POSITION_RESIZE_KEY
from vit_jax.formats.tensors import LazyTensors, WeightMap, export_tensors, import_tensors
from vit_jax.formats.weight_maps import vit
from vit_jax.models.description import Description
from vit_jax.models.spec import Spec
from vit_jax.models.vit_spec import ViTSpec

# The spec field, the config key, and transformers' default.
_CONFIG_FIELDS = [
    ("depth", "num_hidden_layers", 12),
    ("width", "hidden_size", 768),
    ("mlp_width", "intermediate_size", 3072),
    ("heads", "num_attention_heads", 12),
    ("patch_size", "patch_size", 16),
    ("image_size", "image_size", 224),
    ("channels", "num_channels", 3),
    ("norm_epsilon", "layer_norm_eps", 1e-12),
    ("qkv_bias", "qkv_bias", True),
]
_DEIT_DEFAULTS = {"size": 256, "crop_size": 224, "do_center_crop": True, "resample": 3}
_BIT_AND_CLIP_DEFAULTS = _DEIT_DEFAULTS | {
    "size": 224,
    "default_to_square": False,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# From transformers 5's `state_dict` names to those that `save_pretrained` writes by default.
_SHARED_RENAMES = {
    r"\.attention\.o_proj\.": ".attention.output.dense.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}
_QKV_NAMES = ("query", "key", "value")
_VIT_RENAMES = _SHARED_RENAMES | {
    r"^layers\.": "encoder.layer.",
    **{rf"\.{name[0]}_proj\.": f".attention.{name}." for name in _QKV_NAMES},
}
_SWIN_RENAMES = _SHARED_RENAMES | {
    r"\.relative_position_bias\.": ".self.",
    **{rf"\.{name[0]}_proj\.": f".self.{name}." for name in _QKV_NAMES},
}
_RENAMES = {
    "vit": _VIT_RENAMES,
    "deit": _VIT_RENAMES,
    "swin": _SWIN_RENAMES,
    "resnet": {r"^classifier\.1\.": "classifier."},
}


def validate_config(config: dict[str, Any], origin: object) -> None:
    """Raises `UserError` if config.json alone shows that the model is unsupported."""
    model_type, supported_types = (
        config["model_type"],
        ("vit", "deit", "vit_mae", *backbones.MODEL_TYPES, *pyramid_configs.MODEL_TYPES),
    )
    if model_type not in supported_types:
        raise UserError(
            f"{origin} has model_type '{model_type}'. Supported: {', '.join(supported_types)}."
        )
    if model_type in backbones.MODEL_TYPES:
        try:
            backbones.parse_backbone_config(config)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from error
        return
    activation, pooler = config.get("hidden_act", "gelu"), config.get("pooler_act", "tanh")
    if (activation not in GELU_FORMS and model_type != "resnet") or pooler != "tanh":
        raise UserError(f"{origin} uses {activation} and {pooler}; a ViT uses GELU and tanh.")


def read_checkpoint(
    directory: Path, config: dict[str, Any], with_weights: bool = True
) -> Checkpoint:
    """Reads a transformers model.

    Args:
      directory: The model directory.
      config: The contents of its config.json.
      with_weights: If false, the weights are placeholders and no array is read.

    Returns:
      The checkpoint.
    """
    validate_config(config, directory)
    family, spec, weight_map, tensors = _parse_model(config, hub.open_tensors(directory))
    id2label = config.get("id2label") if spec.num_classes else None
    class_names = hub.parse_class_names(id2label, spec.num_classes) if id2label else ()
    if class_names == _get_placeholder_names(len(class_names)):
        class_names = ()
    preprocessing, input_size = _read_preprocessing(directory, config["model_type"])
    description = Description(
        family, spec, preprocessing, class_names, **hub.parse_task_fields(config)
    )
    checkpoint = import_tensors(tensors, description, weight_map, with_weights)
    return resize_to_input_size(checkpoint, input_size, directory / "preprocessor_config.json")


def _parse_model(
    config: dict[str, Any], tensors: LazyTensors
) -> tuple[str, Spec, WeightMap, LazyTensors]:
    """Returns the family, the spec, the weight map, and the tensors under the names in it."""
    if (model_type := config["model_type"]) in backbones.MODEL_TYPES:
        vit_spec, weight_map = backbones.parse_backbone_config(config)
        return "ViT", vit_spec, weight_map, backbones.normalize_backbone_tensors(tensors, vit_spec)
    if model_type == "vit_mae":  # Its encoder is a plain ViT.
        model_type, config = "vit", config | {"model_type": "vit"}
        tensors = tensors.drop_tensors(lambda name: name.startswith("decoder."))
    tensors = tensors.rename_tensors(lambda name: _normalize_tensor_name(name, model_type))
    head_name = next(
        (x for x in ("cls_classifier.weight", "classifier.weight") if x in tensors.shapes), ""
    )
    common_values: dict[str, Any] = {
        "image_size": config.get("image_size", 224),
        "channels": config.get("num_channels", 3),
        "num_classes": tensors.get_shape(head_name, 2)[0] if head_name else 0,
    }
    if model_type != "resnet":
        common_values["gelu"] = GELU_FORMS[config.get("hidden_act", "gelu")]
    if model_type in pyramid_configs.MODEL_TYPES:
        family, spec, weight_map = pyramid_configs.parse_config(config, common_values)
    else:
        family, spec, weight_map = _parse_vit_config(config, common_values, tensors)
    return family, spec, weight_map, tensors


def _normalize_tensor_name(name: str, model_type: str) -> str:
    name = name.removeprefix(f"{model_type}.")
    for pattern, replacement in _RENAMES.get(model_type, {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def _parse_vit_config(
    config: dict[str, Any], common_values: dict[str, Any], tensors: LazyTensors
) -> tuple[str, Spec, WeightMap]:
    distillation = "head" if "cls_classifier.weight" in tensors.shapes else "token"
    settings = {
        spec_field: config.get(config_key, default)
        for spec_field, config_key, default in _CONFIG_FIELDS
    } | {
        "distillation": "none" if config["model_type"] == "vit" else distillation,
        "pre_logits": not common_values["num_classes"] and "pooler.dense.weight" in tensors.shapes,
        "position_resize": config.get(POSITION_RESIZE_KEY, "bicubic"),
    }
    spec = fields.parse_dataclass(ViTSpec, settings | common_values)
    return "ViT", spec, vit.get_huggingface_map(spec)


def write_checkpoint(checkpoint: Checkpoint, directory: Path) -> list[str]:
    """Writes a transformers model.

    Args:
      checkpoint: The checkpoint to write.
      directory: The directory to create.

    Returns:
      Notes for users of transformers.
    """
    checkpoint, notes = materialize_positions(checkpoint)
    description, spec = checkpoint.description, checkpoint.description.spec
    if description.family == "ResNet":
        config, tensors = pyramid_configs.export_resnet(checkpoint)
    elif description.family != "ViT" or not isinstance(spec, ViTSpec):
        raise UserError(f"transformers' ViT cannot store a {description.family}. Try npz or onnx.")
    elif spec.extended_options:
        config, tensors = backbones.export_backbone(checkpoint)
    else:
        config, tensors = _export_vit(checkpoint, spec)
        if not (spec.num_classes or spec.pre_logits):
            [name] = config["architectures"]
            notes.append(f"It has no pooler: load it as {name} with add_pooling_layer=False.")
    if spec.num_classes:
        class_names = description.class_names or _get_placeholder_names(spec.num_classes)
        config["id2label"] = dict(enumerate(class_names))
        config["label2id"] = {name: index for index, name in enumerate(class_names)}
    config |= hub.format_task_fields(description)
    preprocessor = _create_preprocessor_config(description.preprocessing, spec)
    nonportable, preprocessing_notes = hub.get_nonportable_preprocessing(description.preprocessing)
    notes += preprocessing_notes
    if description.preprocessing.resize == "short-side" and "height" in preprocessor["size"]:
        nonportable["resize"] = "short-side"
        height, width = description.preprocessing.get_resize_size(spec.image_size)
        notes.append(
            "transformers cannot resize by the short side for a rectangular model: it squashes "
            f"images to {height}x{width} px, where vit-jax keeps their aspect ratio and crops."
        )
    if nonportable:
        preprocessor[hub.PREPROCESSING_KEY] = nonportable
    if preprocessor["do_center_crop"]:
        notes.append(
            "transformers rounds an uneven margin down, so its crop can be offset by 1 px."
        )
    directory.mkdir()
    write_json(directory / "config.json", config)
    write_json(directory / "preprocessor_config.json", preprocessor)
    hub.write_tensors(directory, tensors)
    return notes


def _export_vit(checkpoint: Checkpoint, spec: ViTSpec) -> tuple[dict[str, Any], dict[str, Any]]:
    if spec.distillation == "head" and not spec.num_classes:
        raise UserError("transformers' DeiT with no head pools one token, not two. Try timm.")
    if spec.pool != "token":
        raise UserError("transformers' ViT does not support mean pooling. Try timm, npz or onnx.")
    if spec.pre_logits and spec.num_classes:
        raise UserError(
            "transformers' ViT classifier does not support pre_logits, the tanh layer. "
            "Try npz or onnx, or remove the head with --num-classes=0."
        )
    family = "ViT" if spec.distillation == "none" else "DeiT"
    class_suffix = "ForImageClassification" + "WithTeacher" * (spec.distillation == "head")
    config = {
        config_key: getattr(spec, spec_field) for spec_field, config_key, _ in _CONFIG_FIELDS
    } | {
        "model_type": family.lower(),
        "architectures": [family + (class_suffix if spec.num_classes else "Model")],
        "hidden_act": next(name for name, variant in GELU_FORMS.items() if variant == spec.gelu),
        POSITION_RESIZE_KEY: spec.position_resize,
    }
    if spec.image_size[0] == spec.image_size[1]:
        config["image_size"] = spec.image_size[0]
    tensors = export_tensors(checkpoint, vit.get_huggingface_map(spec))
    if spec.num_classes:
        prefix = f"{family.lower()}."
        tensors = {("" if "classifier" in x else prefix) + x: tensors[x] for x in tensors}
    return config, tensors


def _get_placeholder_names(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _create_preprocessor_config(preprocessing: Preprocessing, spec: Spec) -> dict[str, Any]:
    height, width = preprocessing.get_resize_size(spec.image_size)
    ignores_aspect_ratio = preprocessing.resize == "squash" or height != width
    do_center_crop = not ignores_aspect_ratio or preprocessing.crop_fraction < 1
    mean, std = preprocessing.get_channel_statistics(spec.channels)
    config = {
        # ViT's own processor does not crop in every release, and BiT's does.
        "image_processor_type": "BitImageProcessor" if do_center_crop else "ViTImageProcessor",
        "do_convert_rgb": spec.channels == 3,
        "size": {"height": height, "width": width}
        if ignores_aspect_ratio
        else {"shortest_edge": height},
        "resample": int(Image.Resampling[preprocessing.filter.upper()]),
        "do_center_crop": do_center_crop,
        "image_mean": mean,
        "image_std": std,
    }
    crop_size = dict(zip(("height", "width"), spec.image_size, strict=True))
    return config | {"crop_size": crop_size} if do_center_crop else config


def _read_preprocessing(
    directory: Path, model_type: str
) -> tuple[Preprocessing, tuple[int, int] | None]:
    """Returns the preprocessing, and the processor's output size if its config sets one."""
    file = directory / "preprocessor_config.json"
    if not file.exists():
        log_info(f"{directory} has no {file.name}, so images are squashed and scaled to [-1, 1].")
        return Preprocessing(), None
    config = read_json(file)
    has_size = "size" in config or "crop_size" in config
    processor = config.get(
        "image_processor_type", config.get("feature_extractor_type", model_type)
    ).lower()
    if processor.startswith("deit"):
        config = _DEIT_DEFAULTS | config
    elif processor.startswith(("bit", "clip")):
        config = _BIT_AND_CLIP_DEFAULTS | config
    elif processor.startswith("siglip"):
        config = {"resample": 3} | config
    elif processor.startswith("dinov3"):
        config = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)} | config
    elif processor.startswith("convnext"):  # CvT and ResNet. It does not crop from 384 px.
        resolution = _parse_height(config.get("size", 384))
        resized = {"shortest_edge": int(resolution / config.get("crop_pct", 0.875))}
        cropping = {"size": resized, "crop_size": resolution, "do_center_crop": True}
        config = {"resample": 3} | config | (cropping if resolution < 384 else {"size": resolution})
    do_normalize = config.get("do_normalize", True)
    mean, std = config.get("image_mean", 0.5), config.get("image_std", 0.5)
    rescale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if abs(255 * rescale - 1) > 1e-6:
        raise UserError(f"{file} scales pixels by {rescale}. Only 1/255 is supported.")

    size = config.get("size", 224)
    if isinstance(size, int) and not config.get("default_to_square", True):
        size = {"shortest_edge": size}
    has_shortest_edge = isinstance(size, dict) and "shortest_edge" in size
    do_center_crop = config.get("do_center_crop", False)
    settings = {
        "mean": mean if do_normalize else 0,
        "std": std if do_normalize else 1,
        "resize": "short-side" if has_shortest_edge else "squash",
        "crop_fraction": _parse_height(config["crop_size"]) / _parse_height(size)
        if do_center_crop
        else 1,
        "filter": Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name,
    }
    preprocessing = fields.parse_dataclass(
        Preprocessing, settings | config.get(hub.PREPROCESSING_KEY, {})
    )
    if not has_size or not (do_center_crop or config.get("do_resize", True)):
        return preprocessing, None
    return preprocessing, _parse_size(config["crop_size"] if do_center_crop else size)


def _parse_size(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = (
            (size["height"], size.get("width")) if "height" in size else size.get("shortest_edge")
        )
    return fields.parse_size(size, "The preprocessor's size")


def _parse_height(size: Any) -> int:
    return _parse_size(size)[0]
