"""The paper's hybrids: a ViT whose patches come from a ResNet's feature map."""

import dataclasses
import re

from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax.fields import parse_dataclass
from vit_jax.layers.patches import PatchEmbedding
from vit_jax.models import resnet, vit, vit_spec
from vit_jax.models.spec import Pixels

VARIANT_NAMES = [
    "R+ViT-Ti/16",
    "R26+ViT-S/32",
    "R26+ViT-B/32",
    "R50+ViT-B/32",
    "R50+ViT-B/16",
    "R50+ViT-L/32",
    "R50+ViT-L/16",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridSpec(vit_spec.ViTSpec, resnet.ResNetSpec):
    """`patch_size` is measured in feature map positions instead of pixels."""

    @property
    def stride(self) -> int:
        return self.trunk_stride * self.patch_size


def parse_model_name(name: str) -> HybridSpec | None:
    match = re.fullmatch(r"(?i:R)(\d*)\+(.+[/_](16|32))", name)
    encoder_spec = match and vit_spec.parse_model_name(match[2])
    if not (match and encoder_spec):
        return None
    units: tuple[int, ...]
    if (match[1], match[3]) == ("", "16"):
        units, patch_size = (), 8  # Only the stem. Despite the name, its stride is 32.
    elif match[1] in resnet.UNIT_COUNTS:
        units, patch_size = resnet.UNIT_COUNTS[match[1]], 1
        if match[3] == "16":  # The last stage's units move to the previous stage.
            units = (*units[:2], sum(units[2:]))
    else:
        return None
    return parse_dataclass(
        HybridSpec, vars(encoder_spec) | dict(patch_size=patch_size, units=units, stem_width=64)
    )


class HybridEmbedding(nnx.Module):
    def __init__(self, spec: HybridSpec, rngs: nnx.Rngs):
        self.trunk = resnet.Trunk(spec, rngs)
        self.patches = PatchEmbedding(
            spec.patch_size,
            self.trunk.width,
            spec.width,
            rngs=rngs,
            dtype=spec.dtype,
            bias=spec.patch_bias,
        )

    def __call__(self, pixels: Pixels) -> Float[Array, "batch patches width"]:
        return self.patches(self.trunk(pixels))


def build_model(spec: HybridSpec, rngs: nnx.Rngs) -> vit.ViT:
    return vit.ViT(spec, rngs, patches=HybridEmbedding(spec, rngs))
