"""DeiT (Touvron et al., 2021): a ViT with an optional distillation token."""

import dataclasses
import re

from vit_jax.models import vit_spec

VARIANT_NAMES = [
    f"DeiT-{size}/16{suffix}" for suffix in ("", "-distilled") for size in ("Ti", "S", "B")
]


def parse_model_name(name: str) -> vit_spec.ViTSpec | None:
    match = re.fullmatch(r"(?i:DeiT)(-\w+?[/_]\d+)((?i:-distilled))?", name)
    spec = match and vit_spec.parse_model_name(f"ViT{match[1]}")
    if not (match and spec):
        return None
    return dataclasses.replace(
        spec,
        distillation="head" if match[2] else "none",
        gelu="exact",
        position_resize="bicubic",
        initial_deviation=0.02,
    )
