"""The models, resolutions and batch sizes that `benchmarks.step` measures."""

from typing import NamedTuple

TIMM_NAMES = {
    "ViT-Ti/16": "vit_tiny_patch16_224",
    "ViT-S/16": "vit_small_patch16_224",
    "ViT-B/32": "vit_base_patch32_224",
    "ViT-B/16": "vit_base_patch16_224",
    "ViT-L/16": "vit_large_patch16_224",
    "R26+ViT-S/32": "vit_small_r26_s32_224",
    "BiT-R50x1": "resnetv2_50x1_bit",
    "Mixer-B/16": "mixer_b16_224",
    "gMLP-S/16": "gmlp_s16_224",
    "Swin-T": "swin_tiny_patch4_window7_224",
}


class Case(NamedTuple):
    """One benchmark configuration. `size` is the image height and width in pixels."""

    model: str
    size: int
    batch: int
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.model}, {self.size} px, batch {self.batch}"


# Larger batches would take a CPU longer than an hour to measure.
CASES = [
    Case("ViT-B/16", 224, 16),
    Case("ViT-B/16", 224, 1),
    Case("ViT-Ti/16", 224, 32),
    Case("ViT-S/16", 384, 4),
    Case("ViT-B/32", 224, 16),
    Case("ViT-L/16", 224, 4),
    Case("R26+ViT-S/32", 224, 8),
    Case("BiT-R50x1", 224, 8),
]
FAMILY_CASES = [Case("Mixer-B/16", 224, 16), Case("gMLP-S/16", 224, 16), Case("Swin-T", 224, 16)]

GPU_VIT_CASES = [
    Case("ViT-S/16", 224, 256),
    Case("ViT-B/16", 224, 256),
    Case("ViT-B/16", 384, 64),
    Case("ViT-L/16", 224, 64),
]
GPU_FAMILY_CASES = [
    Case(name, 224, 128)
    for name in ("Swin-T", "BiT-R50x1", "R26+ViT-S/32", "Mixer-B/16", "gMLP-S/16")
]
