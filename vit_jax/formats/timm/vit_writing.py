"""Expresses a `ViTSpec` as a timm architecture, its `model_args` and its tensor layout."""

from typing import Any

import numpy as np

from vit_jax.errors import UserError
from vit_jax.formats.timm.adapters import compute_mlp_ratio
from vit_jax.formats.timm.vit_reading import GELU_FORMS, POOLS
from vit_jax.models.vit_spec import ViTSpec

_AIMV2, _DINOV2_GIANT = "aimv2_large_patch14_224", "vit_giant_patch14_dinov2"


def get_vit_arguments(spec: ViTSpec) -> dict[str, Any]:
    """Returns the `model_args` of the paper's ViT."""
    if spec.pool not in POOLS.values():
        raise UserError(f"timm's ViT cannot have pool={spec.pool}. Try hf or onnx.")
    return {
        "img_size": spec.image_size,
        "patch_size": spec.patch_size,
        "embed_dim": spec.width,
        "depth": spec.depth,
        "num_heads": spec.heads,
        "mlp_ratio": compute_mlp_ratio(spec.mlp_width, spec.width),
        "qkv_bias": spec.qkv_bias,
        "act_layer": next(name for name, form in GELU_FORMS.items() if form == spec.gelu),
        "global_pool": next(name for name, pool in POOLS.items() if pool == spec.pool),
        "class_token": spec.has_class_token,
        "fc_norm": spec.final_norm == "pooled",
    }


def get_extended_architecture(spec: ViTSpec) -> tuple[str, dict[str, Any]]:
    """Returns the name and `model_args` for a spec with `extended_options`.

    JSON cannot hold a norm or an MLP class, so the name is that of a model which has them.
    """
    arguments = get_vit_arguments(spec) | {"qk_norm": spec.qk_norm, "no_embed_class": False}
    arguments["init_values"] = None if spec.layer_scale is None else spec.layer_scale or 1.0
    name, supported = (_get_eva if _needs_eva(spec) else _get_vision_transformer)(spec, arguments)
    supported |= {"patch_bias": not spec.input_norm, "distillation": "none"}
    for field, value in supported.items():
        if getattr(spec, field) != value:
            raise UserError(
                f"timm's closest model, {name}, cannot have {field}={getattr(spec, field)}. "
                "Try onnx."
            )
    return name, arguments


def convert_vit_tensors(tensors: dict[str, np.ndarray], spec: ViTSpec) -> dict[str, np.ndarray]:
    """Inverts `normalize_vit_tensors`, for the architecture that is written."""
    is_eva = _needs_eva(spec)
    splits_gate = spec.mlp == "swiglu" and (spec.mlp_norm if is_eva else spec.rms_norm)
    converted: dict[str, np.ndarray] = {}
    for name, array in tensors.items():
        if name.startswith("attn_pool.qkv."):
            query, key_value = np.split(array, [spec.width])
            converted |= {name.replace("qkv", "q"): query, name.replace("qkv", "kv"): key_value}
        elif splits_gate and name.startswith("blocks.") and ".fc1." in name:
            gate, value = np.split(array, 2)
            converted |= {name.replace("fc1", "fc1_g"): gate, name.replace("fc1", "fc1_x"): value}
        elif is_eva:
            converted[name.replace("ls1.gamma", "gamma_1").replace("ls2.gamma", "gamma_2")] = array
        else:
            converted[name] = array
    return converted


def _needs_eva(spec: ViTSpec) -> bool:
    return spec.rope != "none" or spec.pool_heads is not None or spec.pool_mlp_width is not None


def _get_vision_transformer(spec: ViTSpec, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Updates `arguments`. Returns the name, and the spec values that it fixes."""
    arguments |= {
        "reg_tokens": spec.registers,
        "pre_norm": spec.input_norm,
        "scale_attn_norm": spec.attention_norm,
        "scale_mlp_norm": spec.mlp_norm,
        "proj_bias": spec.projection_bias,
        "final_norm": spec.final_norm != "none",
        "pool_include_prefix": spec.pools_prefix,
    }
    if spec.mlp == "gelu":
        name = "vit_base_patch16_clip_224" if spec.norm_epsilon == 1e-5 else "vit_base_patch16_224"
        return name, {"rms_norm": False, "patch_norm": False}
    arguments["act_layer"] = "silu"
    pool = "mean" if spec.pool == "map" else spec.pool  # Its MLP would use SiLU too.
    if spec.rms_norm:
        return _AIMV2, {"patch_norm": True, "pool": pool}
    arguments["mlp_ratio"] = compute_mlp_ratio(2 * spec.mlp_width, spec.width)
    return _DINOV2_GIANT, {"patch_norm": False, "pool": pool}


def _get_eva(spec: ViTSpec, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Updates `arguments`. Returns the name, and the spec values that it fixes."""
    del arguments["act_layer"]
    arguments["use_fc_norm"] = arguments.pop("fc_norm")
    arguments |= {
        "attn_type": "rope",  # The default has no key bias.
        "num_reg_tokens": spec.registers,
        "swiglu_mlp": spec.mlp == "swiglu",
        "scale_mlp": spec.mlp_norm,
        "scale_attn_inner": spec.attention_norm,
        "use_abs_pos_emb": spec.positions != "none",
        "use_pre_transformer_norm": spec.input_norm,
        "use_post_transformer_norm": spec.final_norm == "tokens",
        "use_rot_pos_emb": spec.rope != "none",
        "rope_type": "dinov3" if spec.rope == "dinov3" else "cat",
        "rope_rotate_half": spec.rope == "dinov3",
        "rope_temperature": spec.rope_base,
        "rope_grid_indexing": "xy" if spec.rope == "axial-xy" else "ij",
        "rope_grid_offset": spec.rope_offset,
        "ref_feat_shape": spec.rope_grid,
        "attn_pool_num_heads": spec.pool_heads,
        "attn_pool_mlp_ratio": compute_mlp_ratio(spec.pool_mlp_width or spec.mlp_width, spec.width),
    }
    supported: dict[str, Any] = {"rms_norm": False, "patch_norm": False, "projection_bias": True}
    if spec.mlp == "gelu" or spec.pool == "map":
        supported["gelu"] = "exact"
    if spec.prefix_token_count:
        supported["pools_prefix"] = spec.pool == "map"
    is_dinov3_epsilon = spec.norm_epsilon == 1e-5
    return "vit_small_patch16_dinov3" if is_dinov3_epsilon else "eva_giant_patch14_224", supported
