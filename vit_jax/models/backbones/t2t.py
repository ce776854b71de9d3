"""T2T-ViT (Yuan et al., 2021): two small attention layers build a deep, narrow ViT's tokens."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax.fields import require_at_least
from vit_jax.layers.attention import apply_single_head_attention
from vit_jax.layers.dense import Dense
from vit_jax.layers.mlp import Mlp
from vit_jax.layers.norms import LayerNorm
from vit_jax.layers.patches import (
    PatchEmbedding,
    extract_overlapping_patches,
    get_overlapping_patch_size,
)
from vit_jax.layers.windows import FeatureMap
from vit_jax.models import vit
from vit_jax.models.backbone import Tokens
from vit_jax.models.spec import Pixels
from vit_jax.models.vit_spec import Positions, StemmedSpec
from vit_jax.ops import softmax


@dataclasses.dataclass(frozen=True, kw_only=True)
class T2TSpec(StemmedSpec):
    tokeniser: Literal["performer", "transformer"] = "performer"
    positions: Positions = "sincos-1d"
    norm_epsilon: float = 1e-5
    qkv_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(2, stem_width=self.stem_width)


def _create_spec(depth: int, width: int, mlp_ratio: int) -> T2TSpec:
    return T2TSpec(depth=depth, width=width, mlp_width=mlp_ratio * width, heads=width // 64)


_WIDTH_BY_DEPTH = {14: 384, 19: 448, 24: 512}
VARIANTS = {
    **{f"T2T-ViT-{depth}": _create_spec(depth, 256, 2) for depth in (7, 10, 12)},
    **{
        f"T2T-ViT-{depth}": _create_spec(depth, width, 3)
        for depth, width in _WIDTH_BY_DEPTH.items()
    },
    **{
        f"T2T-ViT_t-{depth}": dataclasses.replace(
            _create_spec(depth, width, 3), tokeniser="transformer"
        )
        for depth, width in _WIDTH_BY_DEPTH.items()
    },
}


@functools.cache
def get_random_projection(width: int) -> Float[np.ndarray, "width half"]:
    """Returns a fixed orthogonal projection. `RandomState` is stable, so it is not stored."""
    q, r = np.linalg.qr(np.random.RandomState(0).normal(size=(width, width // 2)))
    return (q * np.sign(np.diag(r)) * (width // 2) ** 0.5).astype(np.float32)


def apply_performer_attention(q: Array, k: Array, v: Array) -> Array:
    """Linear-time attention with positive random features (Choromanski et al., 2021).

    The ratio of sums is written as two softmaxes, which cannot underflow.
    """
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    matmul = functools.partial(jnp.matmul, precision="highest")
    projection = get_random_projection(q.shape[-1])
    key_logits = matmul(k, projection) - jnp.square(k).sum(-1, keepdims=True) / 2
    max_logits = jax.lax.stop_gradient(key_logits.max(1, keepdims=True))
    log_normalizers = max_logits + jnp.log(jnp.exp(key_logits - max_logits).sum(1, keepdims=True))
    context = matmul(jnp.exp(key_logits - log_normalizers).mT, v)
    return matmul(softmax(matmul(q, projection) + log_normalizers), context)


class TokenLayer(nnx.Module):
    """Applies single-head attention to overlapping patches, with the values as the shortcut."""

    def __init__(self, spec: T2TSpec, channels: int, stride: int, rngs: nnx.Rngs):
        input_width, width, dtype = (
            channels * get_overlapping_patch_size(stride) ** 2,
            spec.stem_width,
            spec.dtype,
        )
        self.stride, self.is_performer = stride, spec.tokeniser == "performer"
        self.token_norm = LayerNorm(input_width, spec.norm_epsilon)
        bias = jax.nn.initializers.zeros if self.is_performer else None
        self.qkv = Dense(input_width, 3 * width, rngs=rngs, dtype=dtype, bias_init=bias)
        self.out = Dense(width, width, rngs=rngs, dtype=dtype)
        self.channel_norm = LayerNorm(width, spec.norm_epsilon)
        self.mlp = Mlp(width, width, rngs=rngs, dtype=dtype, gelu=spec.gelu)

    def __call__(self, feature_map: FeatureMap) -> FeatureMap:
        x = self.token_norm(extract_overlapping_patches(feature_map, self.stride))
        q, k, v = jnp.split(self.qkv(x), 3, axis=-1)
        if self.is_performer:
            mixed = apply_performer_attention(q, k, v)
        else:
            mixed = apply_single_head_attention(q, k, v, self.out.dtype, scale=x.shape[-1] ** -0.5)
        x = v + self.out(mixed)
        x += self.mlp(self.channel_norm(x))
        return x.reshape(x.shape[0], feature_map.shape[1] // self.stride, -1, x.shape[-1])


class TokensToTokens(nnx.Module):
    def __init__(self, spec: T2TSpec, rngs: nnx.Rngs):
        self.first = TokenLayer(spec, spec.channels, spec.patch_size // 4, rngs)
        self.second = TokenLayer(spec, spec.stem_width, 2, rngs)
        self.patches = PatchEmbedding(
            2, spec.stem_width, spec.width, rngs=rngs, dtype=spec.dtype, overlapping=True
        )

    def __call__(self, pixels: Pixels) -> Tokens:
        return self.patches(self.second(self.first(pixels)))


def build_model(spec: T2TSpec, rngs: nnx.Rngs) -> vit.ViT:
    return vit.ViT(spec, rngs, patches=TokensToTokens(spec, rngs))
