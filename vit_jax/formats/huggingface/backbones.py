"""transformers' DINOv2, DINOv3, and the image towers of SigLIP and CLIP."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from vit_jax import fields
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.console import log_info
from vit_jax.errors import UserError
from vit_jax.formats.tensors import LazyTensors, WeightMap, export_tensors, map_torch_linear
from vit_jax.formats.timm.adapters import compute_mlp_ratio
from vit_jax.formats.weight_maps import vit_backbones
from vit_jax.models.vit_spec import ViTSpec

type Config = dict[str, Any]

GELU_FORMS = {  # The first name of each form is written.
    **dict.fromkeys(("gelu", "gelu_python"), "exact"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"), "tanh"),
    **dict.fromkeys(("gelu_fast", "gelu_accurate"), "tanh"),
    "quick_gelu": "quick",
}
POSITION_RESIZE_KEY = "vit_jax_position_resize"  # transformers preserves unknown keys.
_CONFIG_KEYS = {
    "depth": "num_hidden_layers",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "patch_size": "patch_size",
    "image_size": "image_size",
    "channels": "num_channels",
    "norm_epsilon": "layer_norm_eps",
}
_DEFAULTS = dict(zip(_CONFIG_KEYS.values(), (12, 768, 3072, 12, 16, 224, 3, 1e-6), strict=True))
_OTHER_TOWERS = re.compile(r"text_model\.|text_projection|visual_projection|logit_(scale|bias)")
_ENCODER_PREFIX = re.compile(r"^(model|vision_model|dinov2|dinov2_with_registers)\.")
_UNUSED = re.compile(r"embeddings\.(mask_token|position_ids)")


@dataclasses.dataclass(frozen=True)
class BackboneFormat:
    """One `model_type`.

    Attributes:
      model_class: The class that reads what is written.
      defaults: transformers' values for the keys that a config omits.
      parse_options: Returns the spec's values, other than `_CONFIG_KEYS`, from a complete config.
      format_options: The inverse. It need not reject a spec that the format cannot represent.
      get_weight_map: Returns the weight map of a spec.
    """

    model_class: str
    defaults: Config
    parse_options: Callable[[Config], dict[str, Any]]
    format_options: Callable[[ViTSpec], Config]
    get_weight_map: Callable[[ViTSpec], WeightMap]


def _parse_dinov2(config: Config) -> dict[str, Any]:
    mlp_width, is_gated = int(config["hidden_size"] * config["mlp_ratio"]), config["use_swiglu_ffn"]
    has_registers = "num_register_tokens" in config
    return {
        "mlp": "swiglu" if is_gated else "gelu",
        "mlp_width": (int(mlp_width * 2 / 3) + 7) // 8 * 8 if is_gated else mlp_width,
        "qkv_bias": config["qkv_bias"],
        "layer_scale": config["layerscale_value"],
        "registers": config.get("num_register_tokens", 0),
        "position_resize": "bicubic-antialias" if has_registers else "bicubic",
    }


def _format_dinov2(spec: ViTSpec) -> Config:
    is_gated = spec.mlp == "swiglu"
    ratio = compute_mlp_ratio(spec.mlp_width * (3 if is_gated else 2) // 2, spec.width)
    registers = {"num_register_tokens": spec.registers} if spec.registers else {}
    return registers | {
        "mlp_ratio": max(1, round(ratio)),  # transformers requires an integer.
        "use_swiglu_ffn": is_gated,
        "qkv_bias": spec.qkv_bias,
        "layerscale_value": spec.layer_scale or 1.0,
    }


def _parse_dinov3(config: Config) -> dict[str, Any]:
    if config["proj_bias"] != config["mlp_bias"]:
        raise UserError("A DINOv3 whose proj_bias and mlp_bias differ is not supported.")
    if config["use_gated_mlp"] != (config["hidden_act"] == "silu"):
        raise UserError(f"hidden_act={config['hidden_act']} is not supported with this MLP.")
    return {
        "mlp": "swiglu" if config["use_gated_mlp"] else "gelu",
        "qkv_bias": any(config[f"{name}_bias"] for name in ("query", "key", "value")),
        "projection_bias": config["proj_bias"],
        "layer_scale": config["layerscale_value"],
        "registers": config["num_register_tokens"],
        "positions": "none",
        "rope": "dinov3",
        "rope_base": config["rope_theta"],
    }


def _format_dinov3(spec: ViTSpec) -> Config:
    return {
        **({"hidden_act": "silu"} if spec.mlp == "swiglu" else {}),
        **dict.fromkeys(("query_bias", "key_bias", "value_bias"), spec.qkv_bias),
        **dict.fromkeys(("proj_bias", "mlp_bias"), spec.projection_bias),
        "use_gated_mlp": spec.mlp == "swiglu",
        "layerscale_value": spec.layer_scale or 1.0,
        "num_register_tokens": spec.registers,
        "rope_theta": spec.rope_base,
    }


_DINOV2_DEFAULTS = {
    "hidden_act": "gelu",
    "mlp_ratio": 4,
    "use_swiglu_ffn": False,
    "qkv_bias": True,
    "layerscale_value": 1.0,
}
_DINOV3_DEFAULTS = {
    **dict.fromkeys(("query_bias", "value_bias", "proj_bias", "mlp_bias"), True),
    **dict.fromkeys(("key_bias", "use_gated_mlp"), False),
    **{"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6},
    **{"hidden_act": "gelu", "layer_norm_eps": 1e-5, "layerscale_value": 1.0},
    **{"num_register_tokens": 0, "rope_theta": 100.0},
}
_FORMATS = {
    "dinov2": BackboneFormat(
        "Dinov2Model",
        _DINOV2_DEFAULTS | {"patch_size": 14},
        _parse_dinov2,
        _format_dinov2,
        vit_backbones.get_dinov2_map,
    ),
    "dinov2_with_registers": BackboneFormat(
        "Dinov2WithRegistersModel",
        _DINOV2_DEFAULTS | {"num_register_tokens": 4},
        _parse_dinov2,
        _format_dinov2,
        vit_backbones.get_dinov2_map,
    ),
    "dinov3_vit": BackboneFormat(
        "DINOv3ViTModel",
        _DINOV3_DEFAULTS,
        _parse_dinov3,
        _format_dinov3,
        vit_backbones.get_dinov3_map,
    ),
    "siglip_vision_model": BackboneFormat(
        "SiglipVisionModel",
        {"hidden_act": "gelu_pytorch_tanh", "vision_use_head": True},
        lambda config: {"pool": "map" if config["vision_use_head"] else "mean"},
        lambda spec: {"vision_use_head": spec.pool == "map"},
        vit_backbones.get_siglip_map,
    ),
    "clip_vision_model": BackboneFormat(
        "CLIPVisionModel",
        {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32},
        lambda config: {"input_norm": True, "patch_bias": False},
        lambda spec: {},
        vit_backbones.get_clip_map,
    ),
}
_CLASSIFIER_POOLING: dict[str, Config] = {
    "Dinov2ForImageClassification": {"pool": "token+mean"},
    "Dinov2WithRegistersForImageClassification": {"pool": "token+mean"},
    "SiglipForImageClassification": {"pool": "mean"},
    "CLIPForImageClassification": {"pool": "mean", "class_token": True, "final_norm": "none"},
}
_DEFAULT_CLASS_COUNT = 2
MODEL_TYPES = (*_FORMATS, "siglip", "clip")


def parse_backbone_config(config: Config) -> tuple[ViTSpec, WeightMap]:
    """Returns the spec and the weight map, or raises `UserError` for an unsupported config."""
    model_type, head_values = config["model_type"], {"num_classes": 0}
    if classifiers := [x for x in config.get("architectures") or () if "Classification" in x]:
        if classifiers[0] not in _CLASSIFIER_POOLING:
            raise UserError(f"{classifiers[0]} is not supported. Save its backbone alone.")
        class_count = len(config["id2label"]) if config.get("id2label") else _DEFAULT_CLASS_COUNT
        head_values = {"num_classes": class_count, **_CLASSIFIER_POOLING[classifiers[0]]}
    if model_type not in _FORMATS:
        model_type, config = f"{model_type}_vision_model", config.get("vision_config") or {}
    backbone = _FORMATS[model_type]
    config = _DEFAULTS | backbone.defaults | config
    values = {field: config[key] for field, key in _CONFIG_KEYS.items()}
    values |= {"position_resize": "bicubic"} | backbone.parse_options(config) | head_values
    if (activation := config["hidden_act"]) not in GELU_FORMS and values.get("mlp") != "swiglu":
        raise UserError(f"hidden_act={activation} is not supported. A ViT uses GELU or SwiGLU.")
    values["gelu"] = GELU_FORMS.get(activation, "exact")
    values["position_resize"] = config.get(POSITION_RESIZE_KEY, values["position_resize"])
    spec = fields.parse_dataclass(ViTSpec, values)
    return spec, {**backbone.get_weight_map(spec), **map_torch_linear("head", "classifier")}


def normalize_backbone_tensors(tensors: LazyTensors, spec: ViTSpec) -> LazyTensors:
    """Selects the image encoder's tensors, and adds zeros for those that transformers omits."""
    if any(map(_OTHER_TOWERS.match, tensors.shapes)):
        log_info("Loading only the image tower, without its projection or the text tower.")
    tensors = tensors.rename_tensors(lambda name: _ENCODER_PREFIX.sub("", name))
    if spec.num_classes:  # These classifiers store the pooling layers that they bypass.
        bypassed = ("head.", "post_layernorm.") if spec.final_norm == "none" else ("head.",)
        tensors = tensors.drop_tensors(lambda name: name.startswith(bypassed))
    tensors = tensors.drop_tensors(lambda x: bool(_OTHER_TOWERS.match(x) or _UNUSED.match(x)))
    if not spec.registers:  # DINOv3 then stores an empty tensor.
        tensors = tensors.drop_tensors(lambda x: tensors.shapes[x] == (1, 0, spec.width))
    if spec.rope != "none" and spec.qkv_bias:
        names = (f"layer.{i}.attention.{x}_proj.bias" for i in range(spec.depth) for x in "qkv")
        return tensors.add_missing_zeros(names, (spec.width,))
    if spec.registers and spec.positions == "learned":
        return tensors.insert_zero_tokens("embeddings.position_embeddings", 1, spec.registers)
    return tensors


def export_backbone(checkpoint: Checkpoint) -> tuple[Config, dict[str, np.ndarray]]:
    """Returns the config and tensors of the `model_type` that represents the model."""
    spec = checkpoint.description.spec
    assert isinstance(spec, ViTSpec)
    if spec.num_classes:
        return _export_dinov2_classifier(checkpoint, spec)
    common = {key: getattr(spec, field) for field, key in _CONFIG_KEYS.items()}
    common["hidden_act"] = next(name for name, form in GELU_FORMS.items() if form == spec.gelu)
    common[POSITION_RESIZE_KEY] = spec.position_resize
    if spec.image_size[0] != spec.image_size[1]:
        raise UserError("transformers' backbones need a square image_size. Try timm or onnx.")
    common["image_size"] = spec.image_size[0]
    for model_type, backbone in _FORMATS.items():
        config = common | backbone.format_options(spec)
        config |= {"model_type": model_type, "architectures": [backbone.model_class]}
        is_other_dinov2 = model_type == "dinov2" and spec.registers
        if not is_other_dinov2 and _is_equivalent(parse_backbone_config(config)[0], spec):
            return config, _export_backbone_tensors(checkpoint, spec, model_type)
    raise UserError(
        f"No transformers model has exactly {', '.join(spec.extended_options)} with these sizes. "
        "Try timm or onnx."
    )


def _export_dinov2_classifier(
    checkpoint: Checkpoint, spec: ViTSpec
) -> tuple[Config, dict[str, np.ndarray]]:
    error = UserError(
        f"transformers has no classifier with pool={spec.pool} and "
        f"{', '.join(spec.extended_options)}. Try timm or onnx, or remove the head with "
        "--num-classes=0."
    )
    if not spec.pool.startswith("token"):
        raise error
    arrays = dict(checkpoint.weights)
    kernel, bias = arrays.pop("head.kernel"), arrays.pop("head.bias")
    description = checkpoint.description
    description = dataclasses.replace(description, class_names=()).with_spec(
        num_classes=0, pool="token"
    )
    config, tensors = export_backbone(Checkpoint(description, arrays))
    if not (model_type := config["model_type"]).startswith("dinov2"):
        raise error
    config["architectures"] = [
        _FORMATS[model_type].model_class.replace("Model", "ForImageClassification")
    ]
    # Its classifier also reads the mean of the patches, whose weights are zero for pool=token.
    kernel = np.pad(kernel, ((0, 2 * spec.width - len(kernel)), (0, 0)))
    tensors = {f"{model_type}.{name}": array for name, array in tensors.items()}
    return config, tensors | {"classifier.weight": kernel.T, "classifier.bias": np.asarray(bias)}


def _is_equivalent(first: ViTSpec, second: ViTSpec) -> bool:
    """Ignores the fields that affect only initialization or training."""
    names = ["dropout", "stochastic_depth", "head_bias", "initial_deviation", "dtype"]
    names += ["gelu"] * (second.mlp == "swiglu")
    names += ["layer_scale"] * (None not in (first.layer_scale, second.layer_scale))
    return dataclasses.replace(first, **{x: getattr(second, x) for x in names}) == second


def _export_backbone_tensors(
    checkpoint: Checkpoint, spec: ViTSpec, model_type: str
) -> dict[str, np.ndarray]:
    arrays = dict(checkpoint.weights)
    if spec.registers and spec.positions == "learned":  # transformers' registers have no positions.
        rows = np.arange(1, 1 + spec.registers)
        arrays["registers"] = arrays["registers"] + arrays["positions"][rows]
        arrays["positions"] = np.delete(arrays["positions"], rows, axis=0)
    weight_map = _FORMATS[model_type].get_weight_map(spec)
    tensors = export_tensors(Checkpoint(checkpoint.description, arrays), weight_map)
    if model_type.startswith("dino"):
        shape = (1, 1, spec.width) if model_type == "dinov3_vit" else (1, spec.width)
        tensors["embeddings.mask_token"] = np.zeros(shape, np.float32)
    if model_type == "dinov3_vit" and not spec.registers:
        tensors["embeddings.register_tokens"] = np.zeros((1, 0, spec.width), np.float32)
    return tensors
