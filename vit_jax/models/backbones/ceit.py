"""CeiT (Yuan et al., 2021): a ViT with convolutions in its stem and in its MLPs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array

from vit_jax import ops
from vit_jax.layers import hooks
from vit_jax.layers.block import Block
from vit_jax.layers.convolution import Conv, NormedDepthwiseConv
from vit_jax.layers.dense import Dense
from vit_jax.layers.norms import BatchNorm
from vit_jax.layers.patches import PatchEmbedding
from vit_jax.models import vit, vit_layers
from vit_jax.models.backbone import BackboneFeatures, Features, Tokens
from vit_jax.models.spec import Pixels
from vit_jax.models.vit_spec import StemmedSpec
from vit_jax.ops import gelu


@dataclasses.dataclass(frozen=True, kw_only=True)
class CeiTSpec(StemmedSpec):
    pool: Literal["token"] = "token"
    distillation: Literal["none"] = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_full_grid("A CeiT")

    @property
    def requires_float32_residuals(self) -> bool:
        return True


VARIANTS = {
    f"CeiT-{size}": CeiTSpec(depth=12, width=width, mlp_width=4 * width, heads=width // 64)
    for size, width in {"T": 192, "S": 384}.items()
}


class ImageToTokens(nnx.Module):
    def __init__(self, spec: CeiTSpec, rngs: nnx.Rngs):
        self.stem = Conv(spec.channels, spec.stem_width, 7, 2, rngs=rngs, dtype=spec.dtype)
        self.norm = BatchNorm(spec.stem_width)
        self.patches = PatchEmbedding(
            spec.patch_size // 4, spec.stem_width, spec.width, rngs=rngs, dtype=spec.dtype
        )

    def __call__(self, pixels: Pixels) -> Tokens:
        return self.patches(ops.max_pool(self.norm(self.stem(pixels)), 3, 2, ((1, 1), (1, 1))))


class LocalMlp(nnx.Module):
    """An MLP with a depthwise convolution in its hidden layer. The class token bypasses it."""

    def __init__(self, spec: CeiTSpec, rngs: nnx.Rngs):
        self.grid, self.gelu = spec.grid, spec.gelu
        self.up = Dense(spec.width, spec.mlp_width, rngs=rngs, dtype=spec.dtype, bias_init=None)
        self.up_norm = BatchNorm(spec.mlp_width)
        self.conv = NormedDepthwiseConv(spec.mlp_width, 1, rngs)
        self.down = Dense(spec.mlp_width, spec.width, rngs=rngs, dtype=spec.dtype, bias_init=None)
        self.down_norm = BatchNorm(spec.width)

    def __call__(self, x: Tokens, key: Array | None = None) -> Tokens:
        y = self.up_norm(self.up(x[:, 1:].reshape(x.shape[0], *self.grid, -1)))
        y = gelu(self.conv(gelu(y, self.gelu, self.up.dtype)), self.gelu, self.up.dtype)
        y = self.down_norm(self.down(y)).reshape(x.shape[0], -1, x.shape[-1])
        return jnp.concatenate([x[:, :1], y], axis=1)


def _create_block(spec: CeiTSpec, index: int, rngs: nnx.Rngs) -> Block:
    block = vit_layers.create_transformer_block(spec, index, rngs)
    block.channel_mixer = LocalMlp(spec, rngs)
    return block


class CeiT(vit.ViT):
    """A ViT that pools by attending from the last class token to those of all blocks."""

    def __init__(self, spec: CeiTSpec, rngs: nnx.Rngs):
        super().__init__(spec, rngs, _create_block, ImageToTokens(spec, rngs))
        self.layer_places = nnx.Param(jnp.zeros((spec.depth, spec.width), jnp.float32))
        self.layer_attention = vit_layers.create_transformer_block(spec, spec.depth, rngs)

    def features(self, pixels: Pixels, key: Array | None = None) -> Features:
        with _capture_class_tokens() as class_tokens:
            self.encode_pixels(pixels, key)
        return self._pool_class_tokens(class_tokens)

    def _compute_features(
        self, pixels: Pixels, key: Array | None, layers: tuple[int, ...]
    ) -> BackboneFeatures:
        with _capture_class_tokens() as class_tokens:
            features = super()._compute_features(pixels, key, layers)
        return dataclasses.replace(features, pooled=self._pool_class_tokens(class_tokens))

    def _pool_class_tokens(self, class_tokens: list[Array]) -> Features:
        x = jnp.concatenate(class_tokens, axis=1) + self.layer_places[...]
        return self.pool_tokens(self.norm(self.layer_attention(x, None, 1)))


@contextlib.contextmanager
def _capture_class_tokens() -> Iterator[list[Array]]:
    """Collects the class token of each block, in reverse order."""
    class_tokens: list[Array] = []
    with hooks.register_hooks(lambda x, _: class_tokens.insert(0, x[:, :1])):
        yield class_tokens
