"""The Perceiver (Jaegle et al., 2021): a small latent array repeatedly cross-attends to pixels."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.nn.initializers import zeros
from jaxtyping import Float

from vit_jax.errors import UserError
from vit_jax.fields import require_at_least
from vit_jax.layers.attention import SelfAttention, apply_single_head_attention
from vit_jax.layers.block import Block
from vit_jax.layers.dense import Dense
from vit_jax.layers.mlp import Mlp
from vit_jax.layers.norms import LayerNorm
from vit_jax.layers.parameters import SMALL_NORMAL, create_parameter
from vit_jax.layers.stack import run_layers
from vit_jax.models.backbone import Backbone, BackboneFeatures, Features
from vit_jax.models.spec import MAX_DEPTH, Pixels, Spec

Latents = Float[Array, "batch latents width"]

_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerceiverSpec(Spec):
    latents: int
    width: int
    heads: int
    reads: int  # The number of cross-attention blocks. All but the first share their weights.
    depth: int  # Self-attention blocks after each cross-attention, shared between repetitions.
    bands: int
    resolution: int = 224  # Its Nyquist frequency is the highest band, whatever the image size.

    def __post_init__(self) -> None:
        super().__post_init__()
        size_fields = "latents width heads reads depth bands resolution".split()
        require_at_least(1, **{name: getattr(self, name) for name in size_fields})
        if self.width % self.heads:
            raise UserError(f"The model's {self.heads} heads must divide its width, {self.width}.")
        if self.reads * self.depth > MAX_DEPTH:
            raise UserError(f"reads times depth is limited to {MAX_DEPTH}.")


VARIANTS = {
    "Perceiver": PerceiverSpec(latents=512, width=1024, heads=8, reads=8, depth=6, bands=64)
}


def compute_fourier_features(spec: PerceiverSpec) -> Float[Array, "height width features"]:
    """Returns the row and then the column coordinate in [-1, 1], each with its Fourier bands."""
    frequencies = np.pi * np.linspace(1, spec.resolution / 2, spec.bands)
    coordinates = (np.linspace(-1, 1, length)[:, None] for length in spec.image_size)
    rows, columns = (
        np.hstack([x, np.sin(x * frequencies), np.cos(x * frequencies)], dtype="f")
        for x in coordinates
    )
    return jnp.concatenate(jnp.broadcast_arrays(rows[:, None], columns), axis=-1)


class CrossAttention(nnx.Module):
    """Single-head attention whose width is the minimum of the latent and input widths."""

    def __init__(self, spec: PerceiverSpec, rngs: nnx.Rngs):
        input_width = spec.channels + 2 * (2 * spec.bands + 1)
        head_width = min(input_width, spec.width)
        dense = functools.partial(Dense, rngs=rngs, dtype=spec.dtype)
        self.norm = LayerNorm(input_width, _EPSILON)
        self.queries, self.kv = dense(spec.width, head_width), dense(input_width, 2 * head_width)
        self.out = dense(head_width, spec.width)

    def __call__(self, x: Latents, first: int | None, inputs: Array) -> Latents:
        k, v = jnp.split(self.kv(self.norm(inputs)), 2, axis=-1)
        return self.out(
            apply_single_head_attention(self.queries(x[:, :first]), k, v, self.out.dtype)
        )


class Perceiver(Backbone):
    def __init__(self, spec: PerceiverSpec, rngs: nnx.Rngs):
        def create_block(mixer: Any) -> Block:
            mlp = Mlp(spec.width, spec.width, rngs=rngs, dtype=spec.dtype, gelu="exact")
            return Block(spec.width, mixer, mlp, epsilon=_EPSILON)

        self.spec = spec
        self.latents = create_parameter(SMALL_NORMAL, (spec.latents, spec.width), rngs)
        self.reads = nnx.List(
            [create_block(CrossAttention(spec, rngs)) for _ in range(min(spec.reads, 2))]
        )
        attention = functools.partial(SelfAttention, rngs=rngs, dtype=spec.dtype)
        self.blocks = nnx.List(
            [create_block(attention(spec.width, spec.heads)) for _ in range(spec.depth)]
        )
        if spec.num_classes:
            self.head = Dense(spec.width, spec.num_classes, rngs=rngs, kernel_init=zeros)

    def features(self, pixels: Pixels, key: Array | None = None) -> Features:
        return self.compute_latents(pixels).mean(1)

    @property
    def feature_map_count(self) -> int:
        return 0  # Latents have no spatial layout.

    def _compute_features(
        self, pixels: Pixels, key: Array | None, layers: tuple[int, ...]
    ) -> BackboneFeatures:
        return BackboneFeatures(self.features(pixels), None, ())

    def compute_latents(self, pixels: Pixels) -> Latents:
        spec, batch_size, encodings = (
            self.spec,
            pixels.shape[0],
            compute_fourier_features(self.spec),
        )
        spec.check_input(pixels)
        inputs = jnp.concatenate(
            [pixels, jnp.broadcast_to(encodings, (batch_size, *encodings.shape))], axis=-1
        )
        cross_inputs = {"inputs": inputs.reshape(batch_size, -1, inputs.shape[-1])}
        layers: list[Any] = []
        for index in range(spec.reads):
            layers += [(self.reads[min(index, 1)], cross_inputs), *((x, {}) for x in self.blocks)]
        x = jnp.broadcast_to(self.latents[...], (batch_size, *self.latents.shape))
        return run_layers(_apply_block, x, layers, scan=spec.scan, remat=spec.remat)


def _apply_block(x: Latents, layer: tuple[Block, dict[str, Any]]) -> Latents:
    block, inputs = layer
    return block(x, **inputs)
