"""Weight maps for ViT, DeiT and hybrid models."""

from vit_jax.formats.tensors import (
    WeightMap,
    WeightMapping,
    map_torch_convolution,
    map_torch_linear,
    map_torch_norm,
)
from vit_jax.formats.weight_maps import resnet
from vit_jax.models.backbones.hybrid import HybridSpec
from vit_jax.models.vit_spec import ViTSpec


def get_huggingface_map(spec: ViTSpec) -> WeightMap:
    """Returns transformers' map, without a classifier's "vit." or "deit." encoder prefix."""
    weight_map = {
        **map_torch_convolution(
            "patches.projection",
            "embeddings.patch_embeddings.projection",
            get_patch_kernel_shape(spec),
        ),
        "class_token": WeightMapping("embeddings.cls_token", (1, 1, spec.width)),
        "positions": WeightMapping("embeddings.position_embeddings", (1, -1, spec.width)),
        **map_torch_norm("norm", "layernorm"),
        **map_torch_linear("pre_logits", "pooler.dense"),
        **map_torch_linear(
            "head", "cls_classifier" if spec.distillation == "head" else "classifier"
        ),
        "distillation_token": WeightMapping("embeddings.distillation_token", (1, 1, spec.width)),
        **map_torch_linear("distillation_head", "distillation_classifier"),
    }
    for index in range(spec.depth):
        weight_map |= map_huggingface_block(
            f"blocks.{index}", f"encoder.layer.{index}", "attention."
        )
    return weight_map


def map_huggingface_block(
    native_name: str, external_name: str, qkv_prefix: str
) -> dict[str, WeightMapping]:
    qkv = (
        f"{external_name}.attention.{qkv_prefix}{suffix}" for suffix in ("query", "key", "value")
    )
    return {
        **map_torch_norm(f"{native_name}.token_norm", f"{external_name}.layernorm_before"),
        **map_torch_linear(f"{native_name}.token_mixer.qkv", *qkv),
        **map_torch_linear(
            f"{native_name}.token_mixer.out", f"{external_name}.attention.output.dense"
        ),
        **map_torch_norm(f"{native_name}.channel_norm", f"{external_name}.layernorm_after"),
        **map_torch_linear(
            f"{native_name}.channel_mixer.up", f"{external_name}.intermediate.dense"
        ),
        **map_torch_linear(f"{native_name}.channel_mixer.down", f"{external_name}.output.dense"),
    }


def get_timm_map(spec: ViTSpec) -> WeightMap:
    """Returns timm's weight map for `spec`."""
    weight_map = {
        **map_torch_convolution(
            _get_projection_name(spec), "patch_embed.proj", get_patch_kernel_shape(spec)
        ),
        "class_token": WeightMapping("cls_token", (1, 1, spec.width)),
        "positions": WeightMapping("pos_embed", (1, -1, spec.width)),
        "registers": WeightMapping("reg_token", (1, -1, spec.width)),
        **map_torch_norm("patch_norm", "patch_embed.norm"),
        **map_torch_norm("input_norm", "norm_pre"),
        **map_torch_norm("norm", "fc_norm" if spec.final_norm == "pooled" else "norm"),
        "attention_pool.query": WeightMapping("attn_pool.latent", (1, 1, spec.width)),
        **map_torch_linear("attention_pool.attention.qkv", "attn_pool.qkv"),
        **map_torch_linear("attention_pool.attention.out", "attn_pool.proj"),
        **map_torch_norm("attention_pool.norm", "attn_pool.norm"),
        **map_torch_mlp("attention_pool.mlp", "attn_pool.mlp"),
        **map_torch_linear("head", "head"),
        "distillation_token": WeightMapping("dist_token", (1, 1, spec.width)),
        **map_torch_linear("distillation_head", "head_dist"),
    }
    if isinstance(spec, HybridSpec):
        weight_map |= resnet.map_timm_trunk(spec, "patches.trunk", "patch_embed.backbone.")
    for block in (f"blocks.{index}" for index in range(spec.depth)):
        weight_map |= map_timm_block(block, block)
    return weight_map


def map_timm_block(native_name: str, external_name: str) -> dict[str, WeightMapping]:
    return {
        **map_torch_norm(f"{native_name}.token_norm", f"{external_name}.norm1"),
        **map_torch_linear(f"{native_name}.token_mixer.qkv", f"{external_name}.attn.qkv"),
        **map_torch_linear(f"{native_name}.token_mixer.out", f"{external_name}.attn.proj"),
        **map_torch_norm(f"{native_name}.channel_norm", f"{external_name}.norm2"),
        **map_torch_mlp(f"{native_name}.channel_mixer", f"{external_name}.mlp"),
        **map_torch_norm(f"{native_name}.token_mixer.query_norm", f"{external_name}.attn.q_norm"),
        **map_torch_norm(f"{native_name}.token_mixer.key_norm", f"{external_name}.attn.k_norm"),
        **map_torch_norm(f"{native_name}.token_mixer.inner_norm", f"{external_name}.attn.norm"),
        **map_torch_norm(f"{native_name}.channel_mixer.inner_norm", f"{external_name}.mlp.norm"),
        f"{native_name}.token_scale": WeightMapping(f"{external_name}.ls1.gamma"),
        f"{native_name}.channel_scale": WeightMapping(f"{external_name}.ls2.gamma"),
    }


def map_torch_mlp(native_name: str, external_name: str) -> dict[str, WeightMapping]:
    return {
        **map_torch_linear(f"{native_name}.up", f"{external_name}.fc1"),
        **map_torch_linear(f"{native_name}.down", f"{external_name}.fc2"),
    }


def get_google_map(spec: ViTSpec) -> WeightMap:
    """Returns the weight map of the published .npz files, whose names predate Linen."""
    width = spec.width
    layers = {"norm": "Transformer/encoder_norm", "pre_logits": "pre_logits", "head": "head"}
    weight_map = {
        f"{_get_projection_name(spec)}.kernel": WeightMapping(
            "embedding/kernel", get_patch_kernel_shape(spec)
        ),
        f"{_get_projection_name(spec)}.bias": WeightMapping("embedding/bias"),
        "class_token": WeightMapping("cls", (1, 1, width)),
        "positions": WeightMapping("Transformer/posembed_input/pos_embedding", (1, -1, width)),
    }
    if isinstance(spec, HybridSpec):
        weight_map |= resnet.map_google_trunk(spec, "patches.trunk")
    for index in range(spec.depth):
        native_name, external_name = f"blocks.{index}", f"Transformer/encoderblock_{index}"
        weight_map |= _map_google_attention(spec, f"{native_name}.token_mixer", external_name)
        layers[f"{native_name}.token_norm"] = f"{external_name}/LayerNorm_0"
        layers[f"{native_name}.channel_norm"] = f"{external_name}/LayerNorm_2"
        layers[f"{native_name}.channel_mixer.up"] = f"{external_name}/MlpBlock_3/Dense_0"
        layers[f"{native_name}.channel_mixer.down"] = f"{external_name}/MlpBlock_3/Dense_1"
    weight_map["attention_pool.query"] = WeightMapping("MAPHead_0/probe", (1, 1, width))
    weight_map |= _map_google_attention(spec, "attention_pool.attention", "MAPHead_0")
    layers["attention_pool.norm"] = "MAPHead_0/LayerNorm_0"
    layers["attention_pool.mlp.up"] = "MAPHead_0/MlpBlock_3/Dense_0"
    layers["attention_pool.mlp.down"] = "MAPHead_0/MlpBlock_3/Dense_1"
    for native_name, external_name in layers.items():
        weight_map |= {
            f"{native_name}.{suffix}": WeightMapping(f"{external_name}/{suffix}")
            for suffix in ("kernel", "scale", "bias")
        }
    return weight_map


def _map_google_attention(spec: ViTSpec, native_name: str, parent: str) -> dict[str, WeightMapping]:
    attention = f"{parent}/MultiHeadDotProductAttention_1"
    width, head_shape = spec.width, (spec.heads, spec.width // spec.heads)
    weight_map = {
        f"{native_name}.out.kernel": WeightMapping(f"{attention}/out/kernel", (*head_shape, width)),
        f"{native_name}.out.bias": WeightMapping(f"{attention}/out/bias"),
    }
    for suffix, shape in (("kernel", (width, *head_shape)), ("bias", head_shape)):
        qkv = tuple(f"{attention}/{name}/{suffix}" for name in ("query", "key", "value"))
        weight_map[f"{native_name}.qkv.{suffix}"] = WeightMapping(qkv, shape)
    return weight_map


def _get_projection_name(spec: ViTSpec) -> str:
    return "patches.patches.projection" if isinstance(spec, HybridSpec) else "patches.projection"


def get_patch_kernel_shape(spec: ViTSpec) -> tuple[int, ...]:
    return spec.patch_size, spec.patch_size, -1, spec.width
