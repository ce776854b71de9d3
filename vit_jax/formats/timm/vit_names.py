"""The constructor arguments that the name of a timm `VisionTransformer` or `Eva` implies.

timm's config.json stores only the name. These are the arguments that tensor names and shapes do
not reveal. A name that no rule matches is unsupported, because a guess could change the outputs.
"""

import re
from typing import Any

# By the size in the name. The first match applies.
_HEAD_COUNTS = {
    r"aimv2_large": 8,
    r"aimv2_huge": 12,
    r"aimv2_1b": 16,
    r"aimv2_3b|vit_giant_.*(dinov2|tipsv2|lingbot|radio)": 24,
    r"vit_huge_plus": 20,
    r"vit_base_patch16_plus|vit_so150m_": 14,
    r"test_vit2?$": 2,
    r"test_vit3|.*_tiny": 3,
    r"vit_(wee|xsmall)": 4,
    r"vit_little": 5,
    r".*_small": 6,
    r".*_medium": 8,
    r"vit_betwixt": 10,
    r".*_base": 12,
    r"vit_so150m2": 13,
    r".*_(large|huge|giant|gigantic|so400m|intern300m)": 16,
    r"vit_7b": 32,
}
_STEM = r"vit_[a-z0-9]+(_plus)?_patch\d+"
_EVA = {"model_class": "Eva", "global_pool": "avg"}
_ROPE = _EVA | {"use_rot_pos_emb": True}
_EVA02 = _ROPE | {"ref_feat_shape": (16, 16)}
_DINOV3 = _ROPE | {
    "rope_type": "dinov3",
    "rope_rotate_half": True,
    "rope_temperature": 100,
    "norm_epsilon": 1e-5,
}
_PE = _ROPE | {"rope_grid_indexing": "xy", "rope_grid_offset": 1, "norm_epsilon": 1e-5}
_PE_CORE = _PE | {"global_pool": "map", "attn_pool_num_heads": 8}
_PE_DENSE = _PE | {"ref_feat_shape": (32, 32)}
_AVERAGE = {"global_pool": "avg"}
# Every rule that matches the whole name applies, in order.
_RULES: dict[str, dict[str, Any]] = {
    r"(vit|deit)_[a-z]+(_distilled)?_(patch\d+|r\d*_s\d+(_p8)?)_\d+(_miil)?": {},
    r"deit3_[a-z]+_patch\d+_\d+|flexivit_[a-z]+|test_vit|vit_intern300m_patch14_448": {},
    rf"{_STEM}(_reg\d+)?_(dinov2|tipsv2|radio_v[34])": {},
    rf"{_STEM}(_reg\d+)?_gap_\d+|eva_large_patch14_\d+|test_vit2": _AVERAGE,
    r"test_vit3": {"global_pool": "map", "pool_include_prefix": True},
    rf"{_STEM}(_plus)?_clip(_quickgelu)?_\d+": {"norm_epsilon": 1e-5},
    rf"{_STEM}_clip_quickgelu_\d+": {"act_layer": "quick_gelu"},
    rf"{_STEM}_siglip_\d+": {"global_pool": "map"},
    rf"{_STEM}_siglip_gap_\d+": _AVERAGE,
    r"vit_(base_patch32|giantopt_patch16|so400m_patch16)_siglip(_gap)?_\d+": {
        "act_layer": "gelu_tanh"
    },
    r"vit_large_patch16_siglip(_gap)?_512": {"act_layer": "gelu_tanh"},
    r"(aimv2|beit3)_[a-z0-9]+_patch\d+_\d+": _AVERAGE | {"norm_epsilon": 1e-5},
    r"eva_giant_patch14(_clip)?_\d+": _EVA,
    r"eva02_(tiny|small|base|large)_patch\d+(_clip)?_\d+": _EVA02,
    r"eva(_giant|02_base|02_large)_patch\d+_clip_\d+": {"global_pool": "token"},
    rf"{_STEM}_rope_reg\d_gap_256": _EVA02,
    rf"{_STEM}_rope(_ape)?_224": _ROPE
    | {"global_pool": "token", "rope_grid_indexing": "xy", "rope_temperature": 100},
    rf"{_STEM}_dinov3(_qkvb)?": _DINOV3,
    rf"{_STEM}_lingbot": _DINOV3 | {"global_pool": "token"},
    r"vit_pe_core_base_patch16_224": _PE_CORE | {"ref_feat_shape": (14, 14)},
    r"vit_pe_core_(large_patch14_336|(tiny|small)_patch16_384)": _PE_CORE
    | {"ref_feat_shape": (24, 24)},
    r"vit_pe_core_gigantic_patch14_448": _PE_CORE | {"ref_feat_shape": (32, 32)},
    r"vit_pe_(lang|spatial)_[a-z]+_patch(14_448|16_512)": _PE_DENSE,
    r"vit_pe_(core|lang|spatial)_gigantic_patch14_448": {"rope_grid_offset": 0},
}
_DEFAULTS = {
    "model_class": "VisionTransformer",
    "global_pool": "token",
    "norm_epsilon": 1e-6,
    "rope_temperature": 10_000,
}


def find_implied_arguments(name: str) -> dict[str, Any] | None:
    """Returns the arguments, with `model_class` and `norm_epsilon`, or None if it is unknown."""
    matches = [values for pattern, values in _RULES.items() if re.fullmatch(pattern, name)]
    heads = next((x for pattern, x in _HEAD_COUNTS.items() if re.match(pattern, name)), None)
    if not (matches and heads):
        return None
    implied = {argument: x for values in matches for argument, x in values.items()}
    return _DEFAULTS | {"num_heads": heads} | implied
