"""MLP-Mixer (Tolstikhin et al., 2021): an MLP across the tokens, instead of attention."""

import dataclasses

from flax import nnx

from vit_jax.fields import require_at_least
from vit_jax.layers.block import Block
from vit_jax.layers.token_mixing import TokenDense
from vit_jax.models import vit, vit_layers
from vit_jax.models.backbone import Tokens
from vit_jax.models.vit_spec import FixedGridSpec
from vit_jax.ops import gelu


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixerSpec(FixedGridSpec):
    token_mlp_width: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, token_mlp_width=self.token_mlp_width)


_SIZES = {"S": (8, 512), "B": (12, 768), "L": (24, 1024), "H": (32, 1280)}
VARIANTS = {
    f"Mixer-{size}/{patch_size}": MixerSpec(
        depth=depth,
        width=width,
        mlp_width=4 * width,
        token_mlp_width=width // 2,
        patch_size=patch_size,
    )
    for size, (depth, width) in _SIZES.items()
    for patch_size in ((14,) if size == "H" else (32, 16))
}


class TokenMlp(nnx.Module):
    def __init__(self, spec: MixerSpec, rngs: nnx.Rngs):
        self.gelu = spec.gelu
        self.up = TokenDense(spec.token_count, spec.token_mlp_width, rngs=rngs, dtype=spec.dtype)
        self.down = TokenDense(spec.token_mlp_width, spec.token_count, rngs=rngs, dtype=spec.dtype)

    def __call__(self, x: Tokens, first: int | None = None) -> Tokens:
        return self.down(gelu(self.up(x), self.gelu, self.up.dtype))[:, :first]


def _create_block(spec: MixerSpec, index: int, rngs: nnx.Rngs) -> Block:
    return vit_layers.create_block(TokenMlp(spec, rngs), spec, rngs)


def build_model(spec: MixerSpec, rngs: nnx.Rngs) -> vit.ViT:
    return vit.ViT(spec, rngs, _create_block)
