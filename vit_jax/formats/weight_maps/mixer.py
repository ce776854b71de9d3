"""Weight maps for MLP-Mixer and gMLP."""

from vit_jax.formats.tensors import (
    WeightMap,
    WeightMapping,
    map_torch_convolution,
    map_torch_linear,
    map_torch_norm,
)
from vit_jax.formats.weight_maps.vit import get_patch_kernel_shape
from vit_jax.models.vit_spec import ViTSpec


def get_google_map(spec: ViTSpec) -> WeightMap:
    layers = {"patches.projection": "stem", "norm": "pre_head_layer_norm", "head": "head"}
    for index in range(spec.depth):
        for norm_index, axis in enumerate(("token", "channel")):
            native_name, external_name = f"blocks.{index}.{axis}", f"MixerBlock_{index}"
            layers[f"{native_name}_norm"] = f"{external_name}/LayerNorm_{norm_index}"
            layers[f"{native_name}_mixer.up"] = f"{external_name}/{axis}_mixing/Dense_0"
            layers[f"{native_name}_mixer.down"] = f"{external_name}/{axis}_mixing/Dense_1"
    suffixes = ("kernel", "scale", "bias")
    weight_map = {
        f"{x}.{suffix}": WeightMapping(f"{layers[x]}/{suffix}")
        for x in layers
        for suffix in suffixes
    }
    return weight_map | {
        "patches.projection.kernel": WeightMapping("stem/kernel", get_patch_kernel_shape(spec))
    }


def get_timm_mixer_map(spec: ViTSpec) -> WeightMap:
    weight_map = _map_timm_stem_and_head(spec)
    for block in (f"blocks.{index}" for index in range(spec.depth)):
        for norm_index, axis in enumerate(("token", "channel"), start=1):
            weight_map |= map_torch_norm(f"{block}.{axis}_norm", f"{block}.norm{norm_index}")
            weight_map |= map_torch_linear(f"{block}.{axis}_mixer.up", f"{block}.mlp_{axis}s.fc1")
            weight_map |= map_torch_linear(f"{block}.{axis}_mixer.down", f"{block}.mlp_{axis}s.fc2")
    return weight_map


def get_timm_gmlp_map(spec: ViTSpec) -> WeightMap:
    weight_map = _map_timm_stem_and_head(spec)
    for block in (f"blocks.{index}" for index in range(spec.depth)):
        native_name, external_name = f"{block}.token_mixer", f"{block}.mlp_channels"
        weight_map |= map_torch_norm(f"{block}.token_norm", f"{block}.norm")
        weight_map |= map_torch_linear(f"{native_name}.up", f"{external_name}.fc1")
        weight_map |= map_torch_norm(f"{native_name}.norm", f"{external_name}.gate.norm")
        weight_map |= map_torch_linear(f"{native_name}.gate", f"{external_name}.gate.proj")
        weight_map |= map_torch_linear(f"{native_name}.down", f"{external_name}.fc2")
    return weight_map


def _map_timm_stem_and_head(spec: ViTSpec) -> dict[str, WeightMapping]:
    stem = map_torch_convolution("patches.projection", "stem.proj", get_patch_kernel_shape(spec))
    return stem | map_torch_norm("norm", "norm") | map_torch_linear("head", "head")
