"""Reads transformers' configs of Swin, PVT, CvT and ResNet, and writes its ResNet."""

from typing import Any

import numpy as np

from vit_jax import fields
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.errors import UserError
from vit_jax.formats.tensors import WeightMap, export_tensors
from vit_jax.formats.weight_maps import pyramid, resnet
from vit_jax.layers.patches import get_overlapping_patch_padding, get_overlapping_patch_size
from vit_jax.models import registry
from vit_jax.models.resnet import BATCH_NORM_OPTIONS, ResNetSpec
from vit_jax.models.spec import Spec

FieldValues = dict[str, Any]


def _parse_swin_config(config: FieldValues) -> tuple[FieldValues, FieldValues]:
    """Returns the spec's field values, and the config fields that support only one value."""
    stages = range(len(config["depths"]))
    spec_values = {
        "depths": config["depths"],
        "widths": [config["embed_dim"] * 2**stage for stage in stages],
        "heads": config["num_heads"],
        "mlp_ratios": [config["mlp_ratio"] for _ in stages],
        "patch_size": config["patch_size"],
        "window": config["window_size"],
        "qkv_bias": config["qkv_bias"],
    }
    return spec_values, {"use_absolute_embeddings": False, "layer_norm_eps": 1e-5}


def _parse_pvt_config(config: FieldValues) -> tuple[FieldValues, FieldValues]:
    strides = [config["strides"][0], *[2] * (len(config["depths"]) - 1)]
    spec_values = {
        "depths": config["depths"],
        "widths": config["hidden_sizes"],
        "heads": config["num_attention_heads"],
        "mlp_ratios": config["mlp_ratios"],
        "patch_size": strides[0],
        "reductions": config["sequence_reduction_ratios"],
        "norm_epsilon": config["layer_norm_eps"],
        "qkv_bias": config["qkv_bias"],
    }
    return spec_values, {"strides": strides, "patch_sizes": strides}


def _parse_cvt_config(config: FieldValues) -> tuple[FieldValues, FieldValues]:
    stage_count, has_class_token = len(config["depth"]), config["cls_token"][-1]
    strides = [config["patch_stride"][0], *[2] * (stage_count - 1)]
    spec_values = {
        "depths": config["depth"],
        "widths": config["embed_dim"],
        "heads": config["num_heads"],
        "mlp_ratios": config["mlp_ratio"],
        "patch_size": strides[0],
        "pool": "token" if has_class_token else "mean",
        "qkv_bias": config["qkv_bias"][0],
    }
    per_stage_values: dict[str, Any] = dict(
        kernel_qkv=3, padding_q=1, padding_kv=1, stride_q=1, stride_kv=2
    )
    per_stage_values |= dict(qkv_bias=spec_values["qkv_bias"], qkv_projection_method="dw_bn")
    return spec_values, {
        name: [value] * stage_count for name, value in per_stage_values.items()
    } | {
        "patch_stride": strides,
        "patch_sizes": list(map(get_overlapping_patch_size, strides)),
        "patch_padding": list(map(get_overlapping_patch_padding, strides)),
        "cls_token": [False] * (stage_count - 1) + [has_class_token],
    }


def _parse_resnet_config(config: FieldValues) -> tuple[FieldValues, FieldValues]:
    unit, stem_width = config["layer_type"], config["embedding_size"]
    first_width = stem_width * (1 if unit == "basic" else 4)
    spec_values = {"units": config["depths"], "unit": unit, "stem_width": stem_width}
    return BATCH_NORM_OPTIONS | spec_values, {
        "hidden_sizes": [first_width * 2**stage for stage in range(len(config["depths"]))],
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }


MODEL_TYPES: dict[str, Any] = {
    "swin": ("Swin", _parse_swin_config, pyramid.get_huggingface_swin_map),
    "pvt": ("PVT", _parse_pvt_config, pyramid.get_huggingface_pvt_map),
    "cvt": ("CvT", _parse_cvt_config, pyramid.get_huggingface_cvt_map),
    "resnet": ("ResNet", _parse_resnet_config, resnet.get_huggingface_resnet_map),
}


def parse_config(config: FieldValues, common_values: FieldValues) -> tuple[str, Spec, WeightMap]:
    """Returns the family, spec and weight map. `common_values` apply to every model type."""
    family, parse_fields, get_weight_map = MODEL_TYPES[config["model_type"]]
    try:
        spec_values, required_values = parse_fields(config)
    except KeyError as error:
        raise UserError(f"The {family}'s config.json lacks {error}.") from error
    for name, value in required_values.items():
        if config.get(name, value) != value:
            raise UserError(f"The model has {name}={config[name]}, but {family} requires {value}.")
    spec = fields.parse_dataclass(
        registry.get_family(family).spec_type, common_values | spec_values
    )
    return family, spec, get_weight_map(spec)


def export_resnet(checkpoint: Checkpoint) -> tuple[FieldValues, dict[str, Any]]:
    """Returns the config and the tensors of transformers' ResNet."""
    spec = checkpoint.description.spec
    assert isinstance(spec, ResNetSpec)
    supported = dict(norm="batch", standardisation="none", pool_padding="ignored")
    for name, value in (supported | dict(widening=1, preactivation=False)).items():
        if (actual := getattr(spec, name)) != value:
            raise UserError(f"transformers' ResNet cannot have {name}={actual}. Try timm or onnx.")
    config: FieldValues = {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification" if spec.num_classes else "ResNetModel"],
        "depths": spec.units,
        "layer_type": spec.unit,
        "embedding_size": spec.stem_width,
        "num_channels": spec.channels,
        "image_size": spec.image_size,
    }
    config |= _parse_resnet_config(config)[1]
    tensors = export_tensors(checkpoint, resnet.get_huggingface_resnet_map(spec))
    for name in [x for x in tensors if x.endswith("running_mean")]:
        tensors[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    if not spec.num_classes:
        return config, tensors
    return config, {
        f"resnet.{name}".replace("resnet.classifier", "classifier.1"): array
        for name, array in tensors.items()
    }
