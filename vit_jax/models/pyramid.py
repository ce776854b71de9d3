"""The base of Swin, PVT and CvT: stages of blocks, each at half the previous resolution."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import zeros

from vit_jax import ops
from vit_jax.errors import UserError
from vit_jax.fields import require_at_least
from vit_jax.layers.block import Block
from vit_jax.layers.dense import Dense
from vit_jax.layers.dropout import get_drop_path_rates, split_key
from vit_jax.layers.mlp import Mlp
from vit_jax.layers.norms import LayerNorm
from vit_jax.layers.parameters import SMALL_NORMAL, create_parameter, reinitialize_kernels
from vit_jax.layers.patches import PatchEmbedding
from vit_jax.layers.stack import run_layers
from vit_jax.layers.windows import FeatureMap
from vit_jax.models.backbone import Backbone, BackboneFeatures, Features, Tokens
from vit_jax.models.position_resizing import resize_grid_embedding
from vit_jax.models.spec import MAX_DEPTH, Pixels, Spec
from vit_jax.ops import GeluForm


@dataclasses.dataclass(frozen=True, kw_only=True)
class PyramidSpec(Spec):
    """The hyperparameters of a hierarchical model. Tuple fields have one entry per stage."""

    depths: tuple[int, ...]
    widths: tuple[int, ...]
    heads: tuple[int, ...]
    mlp_ratios: tuple[float, ...]
    patch_size: int = 4
    pool: Literal["token", "mean"] = "token"  # Only the last stage has a class token.
    stochastic_depth: float = 0.0
    gelu: GeluForm = "exact"
    norm_epsilon: float = 1e-5
    qkv_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, patch_size=self.patch_size, stages=len(self.depths))
        for name, values in vars(self).items():
            is_per_stage = isinstance(values, tuple) and name != "image_size"
            if is_per_stage and (len(values) != len(self.depths) or min(values) <= 0):
                raise UserError(
                    f"{name} needs a positive number for each of the {len(self.depths)} stages in "
                    f"depths, not {values}."
                )
        if any(width % heads for width, heads in zip(self.widths, self.heads, strict=True)):
            raise UserError(f"The heads, {self.heads}, must divide the widths, {self.widths}.")
        if sum(self.depths) > MAX_DEPTH:
            raise UserError(f"A model is limited to {MAX_DEPTH} blocks, not {self.depths}.")
        if not 0 <= self.stochastic_depth < 1:
            raise UserError("stochastic_depth must be at least 0 and less than 1.")
        self.require_divisible_image_size("The model's stride of")

    @property
    def stride(self) -> int:
        return self.patch_size * 2 ** (len(self.depths) - 1)

    def grid_of(self, stage: int) -> tuple[int, int]:
        """Returns the rows and columns of the token grid at index `stage`."""
        stride = self.patch_size * 2**stage
        return self.image_size[0] // stride, self.image_size[1] // stride

    def get_prefix_token_count(self, stage: int) -> int:
        """Returns the number of class tokens at index `stage`."""
        return int(self.pool == "token" and stage == len(self.depths) - 1)


class NormalizedPatchEmbedding(PatchEmbedding):
    """Embeds and normalizes patches of the pixels, or of the previous stage's feature map."""

    def __init__(self, spec: PyramidSpec, stage: int, rngs: nnx.Rngs, overlapping: bool = False):
        patch_size = 2 if stage else spec.patch_size
        channels, width = spec.widths[stage - 1] if stage else spec.channels, spec.widths[stage]
        super().__init__(
            patch_size, channels, width, rngs=rngs, dtype=spec.dtype, overlapping=overlapping
        )
        self.norm = LayerNorm(width, spec.norm_epsilon)

    def __call__(self, pixels: FeatureMap) -> Tokens:
        return self.norm(super().__call__(pixels))


EmbeddingFactory = Callable[[Any, int, nnx.Rngs], Any]
AttentionFactory = Callable[[Any, int, int, nnx.Rngs], Any]


class Stage(nnx.Module):
    def __init__(
        self,
        spec: PyramidSpec,
        stage: int,
        rngs: nnx.Rngs,
        embedding: EmbeddingFactory,
        attention: AttentionFactory,
        has_positions: bool,
    ):
        width = spec.widths[stage]
        self.spec, self.has_positions = spec, has_positions
        self.grid, self.prefix_count = spec.grid_of(stage), spec.get_prefix_token_count(stage)
        self.embedding = embedding(spec, stage, rngs)
        if self.prefix_count:
            self.class_token = create_parameter(SMALL_NORMAL, (1, width), rngs)
        if self.has_positions:
            token_count = self.prefix_count + math.prod(self.grid)
            self.positions = create_parameter(SMALL_NORMAL, (token_count, width), rngs)
        mlp_width = max(1, int(spec.mlp_ratios[stage] * width))
        create_mlp = functools.partial(
            Mlp, width, mlp_width, rngs=rngs, dtype=spec.dtype, gelu=spec.gelu
        )
        self.blocks = nnx.List(
            [
                Block(
                    width,
                    attention(spec, stage, index, rngs),
                    create_mlp(),
                    epsilon=spec.norm_epsilon,
                )
                for index in range(spec.depths[stage])
            ]
        )

    def __call__(
        self, feature_map: FeatureMap, key: Array | None, drop_rates: list[float | None]
    ) -> Tokens:
        x = self.embedding(feature_map).astype(jnp.float32)
        if self.prefix_count:
            token = jnp.broadcast_to(self.class_token[...], (x.shape[0], *self.class_token.shape))
            x = jnp.concatenate([token, x], axis=1)
        if self.has_positions:
            x += self.positions[...]
        layers = list(zip(self.blocks, split_key(key, len(drop_rates)), drop_rates, strict=True))
        return run_layers(
            _apply_block, x, layers, scan=self.spec.scan, remat=self.spec.remat, grid=self.grid
        )


class Pyramid(Backbone):
    """A hierarchical transformer.

    Args:
      spec: The sizes and options.
      rngs: The random streams for initialization.
      attention: `attention(spec, stage, block_index, rngs)` creates a block's token mixer.
      embedding: `embedding(spec, stage, rngs)` creates a stage's downsampling layer.
      has_positions: If true, each stage adds learned position embeddings.
    """

    def __init__(
        self,
        spec: PyramidSpec,
        rngs: nnx.Rngs,
        attention: AttentionFactory,
        embedding: EmbeddingFactory = NormalizedPatchEmbedding,
        has_positions: bool = False,
    ):
        self.spec = spec
        self.stages = nnx.List(
            [
                Stage(spec, stage, rngs, embedding, attention, has_positions)
                for stage in range(len(spec.depths))
            ]
        )
        reinitialize_kernels(self.stages, 0.02, rngs, layer_type=Dense)
        self.norm = LayerNorm(spec.widths[-1], spec.norm_epsilon)
        if spec.num_classes:
            self.head = Dense(spec.widths[-1], spec.num_classes, rngs=rngs, kernel_init=zeros)

    def features(self, pixels: Pixels, key: Array | None = None) -> Features:
        return self._pool_tokens(self._run_stages(pixels, key)[0])

    def feature_maps(self, pixels: Pixels, key: Array | None = None) -> list[FeatureMap]:
        """Computes the output of every stage.

        Args:
          pixels: Normalized NHWC images of `spec.image_size`.
          key: The PRNG key for stochastic depth, or None to disable it.

        Returns:
          NHWC feature maps, from the highest resolution to the lowest.
        """
        return self._run_stages(pixels, key)[1]

    def _run_stages(self, pixels: Pixels, key: Array | None) -> tuple[Tokens, list[FeatureMap]]:
        self.spec.check_input(pixels)
        drop_rates = iter(get_drop_path_rates(self.spec.stochastic_depth, sum(self.spec.depths)))
        maps = [pixels]
        for stage, stage_key in zip(self.stages, split_key(key, len(self.stages)), strict=True):
            x = stage(maps[-1], stage_key, [next(drop_rates) for _ in stage.blocks])
            maps.append(x[:, stage.prefix_count :].reshape(x.shape[0], *stage.grid, -1))
        return x, maps[1:]

    def _pool_tokens(self, x: Tokens) -> Features:
        x = ops.prevent_fusion(x)
        return self.norm(x[:, :1] if self.spec.pool == "token" else x).mean(1)

    @property
    def feature_map_count(self) -> int:
        return len(self.stages)

    def _compute_features(
        self, pixels: Pixels, key: Array | None, layers: tuple[int, ...]
    ) -> BackboneFeatures:
        x, maps = self._run_stages(pixels, key)
        return BackboneFeatures(
            pooled=self._pool_tokens(x),
            prefix_tokens=self.norm(x[:, :1]) if self.spec.pool == "token" else None,
            feature_maps=tuple(maps[index] for index in layers),
        )

    def _resize_positions(self, original_spec: PyramidSpec) -> None:
        for index, stage in enumerate(self.stages):
            if stage.has_positions:
                original_grid = original_spec.grid_of(index)
                stage.positions = resize_grid_embedding(
                    stage.positions, stage.prefix_count, original_grid, stage.grid, "bilinear"
                )


def _apply_block(x: Tokens, arguments: tuple[Any, ...]) -> Tokens:
    block, key, drop_rate = arguments
    return block(x, key, None, drop_rate)
