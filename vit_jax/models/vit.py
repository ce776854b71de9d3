"""The Vision Transformer of "An Image is Worth 16x16 Words" (Dosovitskiy et al., 2021)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import zeros
from jaxtyping import Float, Int

from vit_jax.errors import UserError
from vit_jax.layers import hooks
from vit_jax.layers.dense import Dense
from vit_jax.layers.dropout import dropout, patch_dropout, split_key
from vit_jax.layers.parameters import (
    LECUN_NORMAL,
    SMALL_NORMAL,
    create_parameter,
    reinitialize_kernels,
)
from vit_jax.layers.patches import PatchEmbedding
from vit_jax.layers.positions import (
    compute_sincos_1d_embeddings,
    compute_sincos_2d_embeddings,
    concatenate_axis_embeddings,
    pad_prefix_embeddings,
)
from vit_jax.models.backbone import Backbone, BackboneFeatures, Features, Logits, Tokens
from vit_jax.models.position_resizing import resize_axis_embedding, resize_grid_embedding
from vit_jax.models.spec import Pixels
from vit_jax.models.vit_execution import cast_residual_stream, run_blocks, select_patches
from vit_jax.models.vit_layers import (
    create_attention_pooling,
    create_rotary_embedding,
    create_transformer_block,
    get_norm_factory,
)
from vit_jax.models.vit_spec import ViTSpec

Patches = Float[Array, "batch patches width"]
PatchIndices = Int[Array, "batch visible"]


class ViT(Backbone):
    """A Vision Transformer. Equation numbers refer to the paper.

    Args:
      spec: The sizes and options.
      rngs: The random streams for initialization.
      block: `block(spec, index, rngs)` creates the encoder block at `index`.
      patches: Maps pixels to patch embeddings. The default is a linear projection.
    """

    spec: ViTSpec

    def __init__(
        self,
        spec: ViTSpec,
        rngs: nnx.Rngs,
        block: Callable[[Any, int, nnx.Rngs], Any] = create_transformer_block,
        patches: Callable[[Pixels], Array] | None = None,
    ):
        self.spec = spec
        width = spec.width
        self.patches = patches or PatchEmbedding(
            spec.patch_size, spec.channels, width, rngs=rngs, dtype=spec.dtype, bias=spec.patch_bias
        )
        norm = get_norm_factory(spec)
        self.patch_norm = norm(width) if spec.patch_norm else None
        self.input_norm = norm(width) if spec.input_norm else None
        if spec.registers:
            self.registers = create_parameter(SMALL_NORMAL, (spec.registers, width), rngs)
        if spec.has_class_token:
            self.class_token = nnx.Param(jnp.zeros(width, jnp.float32))
        if spec.distillation != "none":
            self.distillation_token = nnx.Param(jnp.zeros(width, jnp.float32))
        depth_axis = (spec.depth,) if spec.positions_added == "each" else ()
        if spec.positions == "learned":
            self.positions = create_parameter(
                SMALL_NORMAL, (*depth_axis, spec.token_count, width), rngs
            )
        elif spec.positions == "learned-2d":
            self.row_positions, self.column_positions = (
                create_parameter(SMALL_NORMAL, (*depth_axis, length, width // 2), rngs)
                for length in spec.grid
            )
        self.blocks = nnx.List([block(spec, index, rngs) for index in range(spec.depth)])
        if spec.final_norm != "none":
            self.norm = norm(width)
        if spec.pool == "map":
            self.attention_pool = create_attention_pooling(spec, rngs)
        if spec.pre_logits:
            self.pre_logits = Dense(width, width, rngs=rngs, kernel_init=LECUN_NORMAL)
        if spec.num_classes:
            bias_init = jax.nn.initializers.constant(spec.head_bias)
            make_head = functools.partial(Dense, rngs=rngs, kernel_init=zeros, bias_init=bias_init)
            self.head = make_head(
                2 * width if spec.pool == "token+mean" else width, spec.num_classes
            )
            if spec.distillation == "head":
                self.distillation_head = make_head(width, spec.num_classes)
        if spec.initial_deviation is not None:
            reinitialize_kernels(self, spec.initial_deviation, rngs)

    def __call__(self, pixels: Pixels, key: Array | None = None) -> Logits:
        if self.spec.distillation == "head":
            return jnp.add(*self.compute_head_logits(pixels, key)) / 2
        self.spec.check_has_head()
        return self.head(self.features(pixels, key))

    def features(self, pixels: Pixels, key: Array | None = None) -> Features:
        return self.pool_tokens(self.encode_pixels(pixels, key, self.spec.pooled_token_count))

    def _run_encoder(
        self,
        patches: Patches,
        key: Array | None,
        output_token_count: int | None = None,
        layers: tuple[int, ...] = (),
        patch_indices: PatchIndices | None = None,
    ) -> tuple[Tokens, list[Tokens]]:
        """Returns the normalized output tokens, and the output of each block in `layers`."""
        spec = self.spec
        patch_key, dropout_key, *block_keys = split_key(key, 2 + spec.depth)
        input_positions, block_positions = self._split_position_tables()

        # Eq. 1: prepend the class token, and add the position embeddings.
        x = self.patch_norm(patches) if self.patch_norm else patches
        x, rope = self._add_prefix_and_positions(x, input_positions), create_rotary_embedding(spec)
        if patch_indices is not None:
            x, rope = select_patches(spec, x, rope, patch_indices)
        x = self.input_norm(x) if self.input_norm else x
        x = cast_residual_stream(x, spec, patches.dtype, is_training=key is not None)
        x = patch_dropout(x, spec.patch_dropout, spec.prefix_token_count, patch_key)
        x = dropout(x, spec.dropout, dropout_key)

        # Eq. 2 and 3: self-attention and an MLP in each block.
        x, hidden_states = run_blocks(
            spec, self.blocks, x, block_positions, block_keys, output_token_count, layers, rope
        )

        # Eq. 4: the final norm.
        return self.norm(x) if spec.final_norm == "tokens" else x, hidden_states

    def pool_tokens(self, tokens: Tokens) -> Features:
        """Pools the first `spec.pooled_token_count` output tokens into the head's input."""
        spec, all_tokens = self.spec, tokens
        if spec.pool != "token" and not spec.pools_prefix:
            tokens = tokens[:, spec.prefix_token_count :]
        if spec.pool == "map":
            pooled = self.attention_pool(tokens)
        else:
            pooled = tokens.astype(jnp.float32).mean(1)
        if spec.pool == "token+mean":
            pooled = jnp.concatenate([all_tokens[:, 0], pooled], axis=-1)
        pooled = self.norm(pooled) if spec.final_norm == "pooled" else pooled
        return jnp.tanh(self.pre_logits(pooled)) if self.spec.pre_logits else pooled

    def encode_pixels(
        self, pixels: Pixels, key: Array | None = None, output_token_count: int | None = None
    ) -> Tokens:
        """Embeds the patches of `pixels`, and passes them to `encode_patches`."""
        self.spec.check_input(pixels)
        if output_token_count and hooks.has_hooks():  # Forward hooks need every token.
            return self.encode_patches(self.patches(pixels), key)[:, :output_token_count]
        return self.encode_patches(self.patches(pixels), key, output_token_count)

    def encode_patches(
        self,
        patches: Patches,
        key: Array | None = None,
        output_token_count: int | None = None,
        patch_indices: PatchIndices | None = None,
    ) -> Tokens:
        """Runs the encoder on patch embeddings.

        Args:
          patches: The patch embeddings, without position embeddings.
          key: The PRNG key for dropout and stochastic depth, or None to disable them.
          output_token_count: If set, only this many tokens from the start of the sequence are
            returned, which skips most of the last block.
          patch_indices: If set, the encoder receives only these patches of each image, as in MAE.

        Returns:
          The tokens after the final norm.
        """
        return self._run_encoder(patches, key, output_token_count, patch_indices=patch_indices)[0]

    def compute_head_logits(
        self, pixels: Pixels, key: Array | None = None
    ) -> tuple[Logits, Logits]:
        """Runs both heads of a distilled DeiT.

        Args:
          pixels: Normalized NHWC images.
          key: The PRNG key for dropout and stochastic depth, or None to disable them.

        Returns:
          The logits of the classification head, and those of the distillation head.
        """
        self.spec.check_has_head()
        x = self.encode_pixels(pixels, key, 2)
        return self.head(x[:, 0]), self.distillation_head(x[:, 1])

    def get_position_table(self) -> Float[Array, "*depth tokens width"]:
        """Returns the position embeddings, with a depth axis if each block has its own table."""
        spec = self.spec
        if spec.positions == "learned":
            return self.positions[...]
        if spec.positions == "sincos-1d":
            return compute_sincos_1d_embeddings(spec.grid, spec.prefix_token_count, spec.width)
        if spec.positions == "learned-2d":
            table = concatenate_axis_embeddings(self.column_positions[...], self.row_positions[...])
        elif spec.positions == "sincos":
            table = jnp.asarray(compute_sincos_2d_embeddings(spec.grid, spec.width, spec.full_grid))
        else:
            return jnp.zeros((spec.token_count, spec.width), jnp.float32)
        return pad_prefix_embeddings(table, spec.prefix_token_count)

    def _split_position_tables(self) -> tuple[Array, list[Array | None]]:
        """Returns the table to add to the input, and the table, if any, to add at each block."""
        table = self.get_position_table()
        if table.ndim == 3:
            input_table, *block_tables = table
            return input_table, [None, *block_tables]
        shared_table = None if self.spec.positions_added == "once" else table
        return table, [None, *[shared_table] * (self.spec.depth - 1)]

    def _add_prefix_and_positions(self, patches: Patches, table: Array) -> Tokens:
        if not (prefix_count := self.spec.prefix_token_count):
            return patches + table
        names = [x for x in ("class_token", "distillation_token", "registers") if hasattr(self, x)]
        prefix_tokens = jnp.concatenate([jnp.atleast_2d(getattr(self, x)[...]) for x in names])
        table += jnp.pad(prefix_tokens, ((0, len(table) - prefix_count), (0, 0)))
        # Padding and adding is one pass over memory; concatenating is two.
        return pad_prefix_embeddings(patches, prefix_count) + table

    @property
    def feature_map_count(self) -> int:
        return self.spec.depth

    def _compute_features(
        self, pixels: Pixels, key: Array | None, layers: tuple[int, ...]
    ) -> BackboneFeatures:
        spec, prefix_count = self.spec, self.spec.prefix_token_count
        spec.check_input(pixels)
        if layers and spec.patch_dropout and key is not None:
            raise UserError(
                f"Feature maps need every patch, but patch_dropout={spec.patch_dropout} drops "
                "some. Set patch_dropout=0, or pass key=None."
            )
        tokens, hidden_states = self._run_encoder(self.patches(pixels), key, layers=layers)
        return BackboneFeatures(
            pooled=self.pool_tokens(tokens[:, : spec.pooled_token_count]),
            prefix_tokens=tokens[:, :prefix_count] if prefix_count else None,
            feature_maps=tuple(
                x[:, prefix_count:].reshape(x.shape[0], *spec.grid, -1) for x in hidden_states
            ),
        )

    def _resize_positions(self, original_spec: ViTSpec) -> None:
        spec, method = self.spec, self.spec.position_resize
        if spec.positions == "learned":
            self.positions = resize_grid_embedding(
                self.positions, spec.prefix_token_count, original_spec.grid, spec.grid, method
            )
        elif spec.positions == "learned-2d":
            rows, columns = spec.grid
            self.row_positions = resize_axis_embedding(self.row_positions, rows, method)
            self.column_positions = resize_axis_embedding(self.column_positions, columns, method)
