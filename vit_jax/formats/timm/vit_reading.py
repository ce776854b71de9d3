"""Derives a `ViTSpec` from the arguments and tensors of a timm `VisionTransformer` or `Eva`."""

import math
import re
from typing import Any

from vit_jax.errors import UserError, format_truncated_list
from vit_jax.formats.tensors import LazyTensors
from vit_jax.models.vit_spec import ViTSpec

GELU_FORMS = {"gelu": "exact", "gelu_tanh": "tanh", "quick_gelu": "quick"}
POOLS = {"token": "token", "avg": "mean", "map": "map"}
# Arguments whose effect the tensors reveal, or that `infer_vit_fields` reads.
VIT_ARGUMENTS = (
    "patch_size|embed_dim|depth|num_heads|mlp_ratio|qkv_bias|class_token|fc_norm|act_layer|"
    "dynamic_img_size|qk_norm|scale_attn_norm|scale_mlp_norm|proj_bias|init_values|pos_embed|"
    "no_embed_class|reg_tokens|pre_norm|final_norm|pool_include_prefix|qkv_fused|swiglu_mlp|"
    "swiglu_align_to|scale_mlp|scale_attn_inner|attn_type|num_reg_tokens|use_abs_pos_emb|"
    "use_rot_pos_emb|rope_type|rope_grid_offset|rope_grid_indexing|rope_temperature|"
    "rope_rotate_half|ref_feat_shape|use_pre_transformer_norm|use_post_transformer_norm|"
    "use_fc_norm|attn_pool_num_heads|attn_pool_mlp_ratio"
)
_LAYER_SCALE = 1e-5  # Only an initial value, which the stored scales replace.


def validate_vit_arguments(arguments: dict[str, Any]) -> None:
    """Raises `UserError` for a pooling or rotary embedding that no spec represents."""
    if (pool := arguments["global_pool"]) not in POOLS:
        raise UserError(f"timm's global_pool='{pool}' is not supported for this model.")
    _infer_rope_fields(arguments)


def normalize_vit_tensors(tensors: LazyTensors) -> LazyTensors:
    """Converts `Eva`'s and the split layouts to `VisionTransformer`'s packed one."""
    tensors = tensors.rename_tensors(lambda name: re.sub(r"gamma_(\d)$", r"ls\1.gamma", name))
    for index in range(tensors.count_matches(r"^blocks\.(\d+)\.")):
        attention, mlp = f"blocks.{index}.attn", f"blocks.{index}.mlp"
        tensors = tensors.concatenate(f"{attention}.qkv.bias", f"{attention}.{{}}_bias", "qkv")
        for part in ("weight", "bias"):
            tensors = tensors.concatenate(
                f"{attention}.qkv.{part}", f"{attention}.{{}}_proj.{part}", "qkv"
            ).concatenate(f"{mlp}.fc1.{part}", f"{mlp}.fc1_{{}}.{part}", "gx")
    for part in ("weight", "bias"):
        name = f"attn_pool.{{}}.{part}"
        tensors = tensors.concatenate(name.format("qkv"), name, ("q", "kv"))
    return tensors


def infer_vit_fields(arguments: dict[str, Any], tensors: LazyTensors) -> dict[str, Any]:
    """Returns the spec's values, other than its image size and classes."""
    shapes, pool = tensors.shapes, POOLS[arguments["global_pool"]]
    width, channels, _, patch_size = tensors.get_shape("patch_embed.proj.weight", 4)
    up_width = tensors.get_shape("blocks.0.mlp.fc1.weight", 2)[0]
    mlp_width = tensors.get_shape("blocks.0.mlp.fc2.weight", 2)[1]
    activation, is_gated = arguments.get("act_layer") or "gelu", up_width != mlp_width
    if arguments.get("act_layer") and is_gated != (activation == "silu"):
        raise UserError(f"The model's act_layer is {activation}, but only a SwiGLU uses SiLU.")
    final_norms = {"tokens": "norm.weight", "pooled": "fc_norm.weight"}
    values = {
        "depth": tensors.count_matches(r"^blocks\.(\d+)\."),
        "width": width,
        "mlp_width": mlp_width,
        "heads": arguments["num_heads"],
        "patch_size": patch_size,
        "channels": channels,
        "pool": pool,
        "positions": "learned" if "pos_embed" in shapes else "none",
        "distillation": "head" if "dist_token" in shapes else "none",
        "gelu": GELU_FORMS.get(activation, "exact"),
        "norm_epsilon": arguments["norm_epsilon"],
        "qkv_bias": "blocks.0.attn.qkv.bias" in shapes,
        "class_token": "cls_token" in shapes and pool != "token",
        "registers": tensors.get_shape("reg_token", 3)[1] if "reg_token" in shapes else 0,
        "patch_bias": "patch_embed.proj.bias" in shapes,
        "patch_norm": "patch_embed.norm.weight" in shapes,
        "input_norm": "norm_pre.weight" in shapes,
        "rms_norm": "blocks.0.norm1.bias" not in shapes,
        "layer_scale": _LAYER_SCALE if "blocks.0.ls1.gamma" in shapes else None,
        "qk_norm": "blocks.0.attn.q_norm.weight" in shapes,
        "attention_norm": "blocks.0.attn.norm.weight" in shapes,
        "mlp": "swiglu" if is_gated else "gelu",
        "mlp_norm": "blocks.0.mlp.norm.weight" in shapes,
        "projection_bias": "blocks.0.attn.proj.bias" in shapes,
        "final_norm": next((x for x, name in final_norms.items() if name in shapes), "none"),
        "pools_prefix": pool != "token" and arguments.get("pool_include_prefix", False),
    }
    if pool == "map":
        heads = arguments.get("attn_pool_num_heads")
        pool_mlp_width = tensors.get_shape("attn_pool.mlp.fc1.weight", 2)[0]
        values["pool_heads"] = None if heads == values["heads"] else heads
        values["pool_mlp_width"] = None if pool_mlp_width == mlp_width else pool_mlp_width
        if arguments["model_class"] == "Eva":
            values["pools_prefix"] = "cls_token" in shapes or "reg_token" in shapes
    return values | _infer_rope_fields(arguments)


def pad_position_table(tensors: LazyTensors, spec: ViTSpec) -> LazyTensors:
    """With `no_embed_class`, the table lacks rows for the prefix tokens, which become zeros."""
    if "pos_embed" in tensors.shapes and tensors.shapes["pos_embed"][1:2] == (
        math.prod(spec.grid),
    ):
        return tensors.insert_zero_tokens("pos_embed", 0, spec.prefix_token_count)
    return tensors


def _infer_rope_fields(arguments: dict[str, Any]) -> dict[str, Any]:
    if not arguments.get("use_rot_pos_emb"):
        return {}
    kind, is_xy = arguments.get("rope_type", "cat"), arguments.get("rope_grid_indexing") == "xy"
    offset, is_dinov3 = arguments.get("rope_grid_offset", 0), kind == "dinov3"
    is_supported = {
        "rope_type": kind in ("cat", "dinov3"),
        "rope_rotate_half": arguments.get("rope_rotate_half", False) == is_dinov3,
        "rope_grid_indexing": not (is_dinov3 and is_xy),
        "rope_grid_offset": not (is_dinov3 and offset),
    }
    if names := [f"{x}={arguments.get(x)}" for x in is_supported if not is_supported[x]]:
        raise UserError(f"A rotary embedding with {format_truncated_list(names)} is not supported.")
    values = {"rope_base": arguments["rope_temperature"]}
    if is_dinov3:
        return values | {"rope": "dinov3"}
    rope, grid = "axial-xy" if is_xy else "axial", arguments.get("ref_feat_shape")
    return values | {"rope": rope, "rope_grid": grid, "rope_offset": offset}
