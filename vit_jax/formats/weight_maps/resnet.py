"""Weight maps for ResNets."""

from collections.abc import Iterator

from vit_jax.formats.tensors import (
    WeightMap,
    WeightMapping,
    map_torch_convolution,
    map_torch_linear,
    map_torch_norm,
)
from vit_jax.models.resnet import ResNetSpec


def map_google_trunk(spec: ResNetSpec, trunk_name: str) -> WeightMap:
    """Maps the ResNet trunk of a hybrid, or either of big_vision's two ResNets."""
    is_v2 = spec.preactivation
    convs = {f"{trunk_name}.stem": "root_block/conv_root" if is_v2 else "conv_root"}
    norms = {f"{trunk_name}.norm": "norm-pre-head" if is_v2 else "gn_root"}
    for unit, stage, index in _iterate_units(spec, trunk_name):
        external_name = f"block{stage + 1}/unit{index + 1:0{2 if is_v2 else 1}}"
        convs |= {f"{unit}.conv{i}": f"{external_name}/conv{i}" for i in "123"}
        norms |= {f"{unit}.norm{i}": f"{external_name}/gn{i}" for i in "123"}
        convs[f"{unit}.projection"] = f"{external_name}/conv_proj"
        norms[f"{unit}.projection_norm"] = f"{external_name}/gn_proj"
    weight_map = {
        f"{name}.kernel": WeightMapping(f"{external_name}/kernel")
        for name, external_name in convs.items()
    }
    for name, external_name in norms.items():
        weight_map |= {
            f"{name}.{suffix}": WeightMapping(f"{external_name}/{suffix}")
            for suffix in ("scale", "bias")
        }
    return weight_map


def get_big_transfer_map(spec: ResNetSpec) -> WeightMap:
    """Returns the weight map of the published BiT files."""
    convs, norms = {"trunk.stem": "resnet/root_block"}, {"trunk.norm": "resnet"}
    for unit, stage, index in _iterate_units(spec, "trunk"):
        external_name = f"resnet/block{stage + 1}/unit{index + 1:02}"
        for number, letter in enumerate("abc", start=1):
            convs[f"{unit}.conv{number}"] = norms[f"{unit}.norm{number}"] = (
                f"{external_name}/{letter}"
            )
        convs[f"{unit}.projection"] = f"{external_name}/a/proj"
    weight_map = {
        f"{name}.kernel": WeightMapping(f"{convs[name]}/standardized_conv2d/kernel")
        for name in convs
    }
    for name, external_name in norms.items():
        weight_map[f"{name}.scale"] = WeightMapping(f"{external_name}/group_norm/gamma")
        weight_map[f"{name}.bias"] = WeightMapping(f"{external_name}/group_norm/beta")
    weight_map["head.kernel"] = WeightMapping(
        "resnet/head/conv2d/kernel", (1, 1, -1, spec.num_classes)
    )
    return weight_map | {"head.bias": WeightMapping("resnet/head/conv2d/bias")}


def map_timm_trunk(spec: ResNetSpec, trunk_name: str, prefix: str) -> WeightMap:
    stem = f"{prefix}stem." if spec.units else prefix
    weight_map = map_torch_convolution(f"{trunk_name}.stem", f"{stem}conv")
    weight_map |= map_torch_norm(
        f"{trunk_name}.norm", f"{prefix if spec.preactivation else stem}norm"
    )
    for unit, stage, index in _iterate_units(spec, trunk_name):
        external_name = f"{prefix}stages.{stage}.blocks.{index}"
        for i in "123":
            weight_map |= map_torch_convolution(f"{unit}.conv{i}", f"{external_name}.conv{i}")
            weight_map |= map_torch_norm(f"{unit}.norm{i}", f"{external_name}.norm{i}")
        weight_map |= map_torch_convolution(
            f"{unit}.projection", f"{external_name}.downsample.conv"
        )
        weight_map |= map_torch_norm(f"{unit}.projection_norm", f"{external_name}.downsample.norm")
    return weight_map


def get_timm_bit_map(spec: ResNetSpec) -> WeightMap:
    head = map_torch_convolution("head", "head.fc", (1, 1, -1, spec.num_classes))
    return {**map_timm_trunk(spec, "trunk", ""), **head}


def get_timm_resnet_map(spec: ResNetSpec) -> WeightMap:
    weight_map = map_torch_convolution("trunk.stem", "conv1") | map_torch_norm("trunk.norm", "bn1")
    for unit, stage, index in _iterate_units(spec, "trunk"):
        external_name = f"layer{stage + 1}.{index}"
        for i in "123":
            weight_map |= map_torch_convolution(f"{unit}.conv{i}", f"{external_name}.conv{i}")
            weight_map |= map_torch_norm(f"{unit}.norm{i}", f"{external_name}.bn{i}")
        weight_map |= map_torch_convolution(f"{unit}.projection", f"{external_name}.downsample.0")
        weight_map |= map_torch_norm(f"{unit}.projection_norm", f"{external_name}.downsample.1")
    return weight_map | map_torch_linear("head", "fc")


def get_huggingface_resnet_map(spec: ResNetSpec) -> WeightMap:
    layers = {("trunk.stem", "trunk.norm"): "embedder.embedder"}
    for unit, stage, index in _iterate_units(spec, "trunk"):
        parent = f"encoder.stages.{stage}.layers.{index}"
        layers[f"{unit}.projection", f"{unit}.projection_norm"] = f"{parent}.shortcut"
        for i in range(3):
            layers[f"{unit}.conv{i + 1}", f"{unit}.norm{i + 1}"] = f"{parent}.layer.{i}"
    weight_map = map_torch_linear("head", "classifier")
    for (convolution, norm), external_name in layers.items():
        weight_map |= map_torch_convolution(convolution, f"{external_name}.convolution")
        weight_map |= map_torch_norm(norm, f"{external_name}.normalization")
    return weight_map


def _iterate_units(spec: ResNetSpec, trunk_name: str) -> Iterator[tuple[str, int, int]]:
    for stage, count in enumerate(spec.units):
        yield from (
            (f"{trunk_name}.stages.{stage}.{index}", stage, index) for index in range(count)
        )
