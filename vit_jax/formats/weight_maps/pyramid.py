"""Weight maps for Swin, PVT and CvT."""

from collections.abc import Iterator

from vit_jax.formats.tensors import (
    WeightMap,
    WeightMapping,
    map_torch_convolution,
    map_torch_linear,
    map_torch_norm,
)
from vit_jax.formats.weight_maps.vit import map_huggingface_block, map_timm_block
from vit_jax.layers.patches import get_overlapping_patch_size
from vit_jax.models.backbones.pvt import PvtSpec
from vit_jax.models.pyramid import PyramidSpec

_QKV_NAMES = ("query", "key", "value")


def get_timm_swin_map(spec: PyramidSpec) -> WeightMap:
    weight_map = _map_patch_embedding(spec, 0, "patch_embed.proj", "patch_embed.norm")
    for stage in range(1, len(spec.depths)):
        weight_map |= _map_patch_merging(stage, f"layers.{stage}.downsample")
    for native_name, stage, block_index in _iterate_blocks(spec):
        external_name = f"layers.{stage}.blocks.{block_index}"
        weight_map |= map_timm_block(native_name, external_name) | _map_relative_position_bias(
            spec, stage, native_name, f"{external_name}.attn"
        )
    return weight_map | map_torch_norm("norm", "norm") | map_torch_linear("head", "head.fc")


def get_huggingface_swin_map(spec: PyramidSpec) -> WeightMap:
    weight_map = _map_patch_embedding(
        spec, 0, "embeddings.patch_embeddings.projection", "embeddings.norm"
    )
    for stage in range(1, len(spec.depths)):
        weight_map |= _map_patch_merging(stage, f"encoder.layers.{stage - 1}.downsample")
    for native_name, stage, block_index in _iterate_blocks(spec):
        external_name = f"encoder.layers.{stage}.blocks.{block_index}"
        weight_map |= map_huggingface_block(native_name, external_name, "self.")
        weight_map |= _map_relative_position_bias(
            spec, stage, native_name, f"{external_name}.attention.self"
        )
    return weight_map | map_torch_norm("norm", "layernorm") | map_torch_linear("head", "classifier")


def get_huggingface_pvt_map(spec: PvtSpec) -> WeightMap:
    weight_map = map_torch_norm("norm", "encoder.layer_norm") | map_torch_linear(
        "head", "classifier"
    )
    for stage, width in enumerate(spec.widths):
        external_name = f"encoder.patch_embeddings.{stage}"
        weight_map |= _map_patch_embedding(
            spec, stage, f"{external_name}.projection", f"{external_name}.layer_norm"
        )
        weight_map[f"stages.{stage}.positions"] = WeightMapping(
            f"{external_name}.position_embeddings", (1, -1, width)
        )
        weight_map[f"stages.{stage}.class_token"] = WeightMapping(
            f"{external_name}.cls_token", (1, 1, width)
        )
    for native_name, stage, block_index in _iterate_blocks(spec):
        external_name, kernel_size = f"encoder.block.{stage}.{block_index}", spec.reductions[stage]
        weight_map |= map_huggingface_block(native_name, external_name, "self.")
        weight_map |= map_torch_norm(f"{native_name}.token_norm", f"{external_name}.layer_norm_1")
        weight_map |= map_torch_norm(f"{native_name}.channel_norm", f"{external_name}.layer_norm_2")
        weight_map |= map_torch_linear(
            f"{native_name}.channel_mixer.up", f"{external_name}.mlp.dense1"
        )
        weight_map |= map_torch_linear(
            f"{native_name}.channel_mixer.down", f"{external_name}.mlp.dense2"
        )
        native_name, external_name = f"{native_name}.token_mixer", f"{external_name}.attention.self"
        kernel_shape = kernel_size, kernel_size, -1, spec.widths[stage]
        weight_map |= map_torch_convolution(
            f"{native_name}.reduction.projection",
            f"{external_name}.sequence_reduction",
            kernel_shape,
        )
        weight_map |= map_torch_norm(f"{native_name}.norm", f"{external_name}.layer_norm")
    return weight_map


def get_huggingface_cvt_map(spec: PyramidSpec) -> WeightMap:
    weight_map = map_torch_norm("norm", "layernorm") | map_torch_linear("head", "classifier")
    for stage, width in enumerate(spec.widths):
        external_name = f"encoder.stages.{stage}"
        patches = f"{external_name}.embedding.convolution_embeddings"
        weight_map |= _map_patch_embedding(
            spec, stage, f"{patches}.projection", f"{patches}.normalization", True
        )
        weight_map[f"stages.{stage}.class_token"] = WeightMapping(
            f"{external_name}.cls_token", (1, 1, width)
        )
    for native_name, stage, block_index in _iterate_blocks(spec):
        external_name = f"encoder.stages.{stage}.layers.{block_index}"
        weight_map |= map_huggingface_block(native_name, external_name, "attention.projection_")
        for index, name in enumerate(_QKV_NAMES):
            conv = f"{external_name}.attention.attention.convolution_projection_{name}"
            conv += ".convolution_projection"
            weight_map |= map_torch_convolution(
                f"{native_name}.token_mixer.convs.{index}", f"{conv}.convolution"
            )
            weight_map |= map_torch_norm(
                f"{native_name}.token_mixer.convs.{index}.norm", f"{conv}.normalization"
            )
    return weight_map


def _iterate_blocks(spec: PyramidSpec) -> Iterator[tuple[str, int, int]]:
    for stage, depth in enumerate(spec.depths):
        yield from ((f"stages.{stage}.blocks.{index}", stage, index) for index in range(depth))


def _map_patch_embedding(
    spec: PyramidSpec, stage: int, projection: str, norm: str, overlapping: bool = False
) -> dict[str, WeightMapping]:
    stride, native_name = 2 if stage else spec.patch_size, f"stages.{stage}.embedding"
    kernel_size = get_overlapping_patch_size(stride) if overlapping else stride
    weight_map = map_torch_convolution(
        f"{native_name}.projection", projection, (kernel_size, kernel_size, -1, spec.widths[stage])
    )
    return weight_map | map_torch_norm(f"{native_name}.norm", norm)


def _map_patch_merging(stage: int, external_name: str) -> dict[str, WeightMapping]:
    weight_map = map_torch_linear(
        f"stages.{stage}.embedding.projection", f"{external_name}.reduction"
    )
    return weight_map | map_torch_norm(f"stages.{stage}.embedding.norm", f"{external_name}.norm")


def _map_relative_position_bias(
    spec: PyramidSpec, stage: int, native_name: str, external_name: str
) -> dict[str, WeightMapping]:
    mapping = WeightMapping(
        f"{external_name}.relative_position_bias_table", (-1, spec.heads[stage])
    )
    return {f"{native_name}.token_mixer.offsets": mapping}
