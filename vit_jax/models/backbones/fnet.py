"""FNet (Lee-Thorp et al., 2021) on patches: a Fourier transform instead of attention."""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from vit_jax.layers.block import Block
from vit_jax.models import vit, vit_layers
from vit_jax.models.backbone import Tokens
from vit_jax.models.vit_spec import SIZES, AttentionFreeSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class FNetSpec(AttentionFreeSpec):
    norm_epsilon: float = 1e-12
    initial_deviation: float | None = 0.02

    @property
    def requires_float32_residuals(self) -> bool:
        return True


VARIANTS = {
    f"FNet-{size}/16": FNetSpec(depth=depth, width=width, mlp_width=mlp_width, patch_size=16)
    for size, (depth, width, mlp_width, _) in SIZES.items()
    if size in ("B", "L")
}


def apply_fourier_mixing(x: Tokens, first: int | None = None) -> Tokens:
    return jnp.fft.fft2(x.astype(jnp.float32)).real[:, :first]


def _create_block(spec: FNetSpec, index: int, rngs: nnx.Rngs) -> Block:
    return vit_layers.create_block(apply_fourier_mixing, spec, rngs, post_norm=True)


def build_model(spec: FNetSpec, rngs: nnx.Rngs) -> vit.ViT:
    return vit.ViT(spec, rngs, _create_block)
