"""Weight maps for transformers' DINOv2, DINOv3, and the image towers of SigLIP and CLIP."""

from vit_jax.formats.tensors import (
    WeightMap,
    WeightMapping,
    map_torch_convolution,
    map_torch_linear,
    map_torch_norm,
)
from vit_jax.formats.weight_maps import vit
from vit_jax.models.vit_spec import ViTSpec


def get_dinov2_map(spec: ViTSpec) -> WeightMap:
    weight_map = {**vit.get_huggingface_map(spec), **_map_registers(spec)}
    up, down = ("weights_in", "weights_out") if spec.mlp == "swiglu" else ("fc1", "fc2")
    for index in range(spec.depth):
        block, layer = f"blocks.{index}", f"encoder.layer.{index}"
        weight_map |= _map_dino_norms(block, layer)
        weight_map |= map_torch_linear(f"{block}.channel_mixer.up", f"{layer}.mlp.{up}")
        weight_map |= map_torch_linear(f"{block}.channel_mixer.down", f"{layer}.mlp.{down}")
    return weight_map


def get_dinov3_map(spec: ViTSpec) -> WeightMap:
    weight_map = {
        **_map_patches(spec, "embeddings.patch_embeddings"),
        **_map_registers(spec),
        **map_torch_norm("norm", "norm"),
        "class_token": WeightMapping("embeddings.cls_token", (1, 1, spec.width)),
    }
    up_names = ("gate", "up") if spec.mlp == "swiglu" else ("up",)
    for index in range(spec.depth):
        block, layer = f"blocks.{index}", f"layer.{index}"
        up = (f"{layer}.mlp.{name}_proj" for name in up_names)
        weight_map |= _map_dino_norms(block, layer)
        weight_map |= _map_attention(block, f"{layer}.attention", "o_proj")
        weight_map |= map_torch_linear(f"{block}.channel_mixer.up", *up)
        weight_map |= map_torch_linear(f"{block}.channel_mixer.down", f"{layer}.mlp.down_proj")
    return weight_map


def get_clip_map(spec: ViTSpec) -> WeightMap:
    weight_map = {
        **_map_patches(spec, "embeddings.patch_embedding"),
        **map_torch_norm("input_norm", "pre_layrnorm"),  # As transformers spells it.
        **map_torch_norm("norm", "post_layernorm"),
        "class_token": WeightMapping("embeddings.class_embedding"),
        "positions": WeightMapping("embeddings.position_embedding.weight"),
    }
    for index in range(spec.depth):
        block, layer = f"blocks.{index}", f"encoder.layers.{index}"
        weight_map |= map_torch_norm(f"{block}.token_norm", f"{layer}.layer_norm1")
        weight_map |= _map_attention(block, f"{layer}.self_attn", "out_proj")
        weight_map |= map_torch_norm(f"{block}.channel_norm", f"{layer}.layer_norm2")
        weight_map |= vit.map_torch_mlp(f"{block}.channel_mixer", f"{layer}.mlp")
    return weight_map


def get_siglip_map(spec: ViTSpec) -> WeightMap:
    attention = "attention_pool.attention"
    return {
        **get_clip_map(spec),
        "attention_pool.query": WeightMapping("head.probe", (1, 1, spec.width)),
        f"{attention}.qkv.kernel": WeightMapping("head.attention.in_proj_weight", axes=(1, 0)),
        f"{attention}.qkv.bias": WeightMapping("head.attention.in_proj_bias"),
        **map_torch_linear(f"{attention}.out", "head.attention.out_proj"),
        **map_torch_norm("attention_pool.norm", "head.layernorm"),
        **vit.map_torch_mlp("attention_pool.mlp", "head.mlp"),
    }


def _map_patches(spec: ViTSpec, external_name: str) -> dict[str, WeightMapping]:
    shape = vit.get_patch_kernel_shape(spec)
    return map_torch_convolution("patches.projection", external_name, shape)


def _map_registers(spec: ViTSpec) -> dict[str, WeightMapping]:
    return {"registers": WeightMapping("embeddings.register_tokens", (1, -1, spec.width))}


def _map_attention(block: str, attention: str, output_name: str) -> dict[str, WeightMapping]:
    return {
        **map_torch_linear(f"{block}.token_mixer.qkv", *(f"{attention}.{x}_proj" for x in "qkv")),
        **map_torch_linear(f"{block}.token_mixer.out", f"{attention}.{output_name}"),
    }


def _map_dino_norms(block: str, layer: str) -> dict[str, WeightMapping]:
    return {
        **map_torch_norm(f"{block}.token_norm", f"{layer}.norm1"),
        **map_torch_norm(f"{block}.channel_norm", f"{layer}.norm2"),
        f"{block}.token_scale": WeightMapping(f"{layer}.layer_scale1.lambda1"),
        f"{block}.channel_scale": WeightMapping(f"{layer}.layer_scale2.lambda1"),
    }
