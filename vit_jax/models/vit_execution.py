"""How a ViT's blocks are executed: the residual dtype, scan and remat, and token merging."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from vit_jax.layers.dropout import get_drop_path_rates
from vit_jax.layers.rope import RotaryEmbedding
from vit_jax.layers.stack import run_layers
from vit_jax.layers.token_merging import merge_tokens
from vit_jax.models.backbone import Tokens
from vit_jax.models.vit_spec import ViTSpec


def cast_residual_stream(
    x: Tokens, spec: ViTSpec, matmul_dtype: DTypeLike, is_training: bool
) -> Tokens:
    """The residual stream is float32 in training and the matmul output dtype in inference."""
    use_float32 = is_training or spec.requires_float32_residuals
    return x.astype(jnp.float32 if use_float32 else matmul_dtype)


def select_patches(
    spec: ViTSpec, x: Tokens, rope: RotaryEmbedding | None, patch_indices: Array
) -> tuple[Tokens, RotaryEmbedding | None]:
    """Keeps the prefix tokens and the patches at `patch_indices`, with their rotations."""
    spec.require_unordered_patches()
    count = spec.prefix_token_count
    prefix_indices = jnp.broadcast_to(jnp.arange(count), (len(x), count))
    indices = jnp.concatenate([prefix_indices, count + patch_indices], axis=1)[..., None]
    gather = functools.partial(jnp.take_along_axis, indices=indices, axis=1)
    return gather(x), rope and rope.map_angles(gather)


def run_blocks(
    spec: ViTSpec,
    blocks: Iterable[Any],
    x: Tokens,
    position_tables: Sequence[Array | None],
    keys: Sequence[Array | None],
    output_token_count: int | None,
    layers: tuple[int, ...],
    rope: RotaryEmbedding | None = None,
) -> tuple[Tokens, list[Tokens]]:
    """Applies `blocks` to `x` in order.

    Args:
      spec: The source of the scan, remat, merging and stochastic depth options.
      blocks: The encoder blocks.
      x: The input of the first block.
      position_tables: For each block, the position embeddings to add to its input, or None.
      keys: For each block, a PRNG key or None.
      output_token_count: How many tokens the last block computes, or None for all.
      layers: The non-negative indices of the blocks whose outputs are also returned.
      rope: If set, it is passed to each block.

    Returns:
      The output of the last block, and the output of each block in `layers`.
    """
    if spec.merging:
        return _run_blocks_with_merging(spec, blocks, x, output_token_count, layers)
    drop_rates = get_drop_path_rates(spec.stochastic_depth, spec.depth)
    arguments = list(zip(blocks, position_tables, keys, drop_rates, strict=True))
    # A scan exposes only its final carry, so each requested block ends a segment. A last block
    # that computes fewer tokens is a segment of its own.
    boundaries = {0, spec.depth, *(index + 1 for index in layers)}
    if output_token_count is not None:
        boundaries.add(spec.depth - 1)
    rope_inputs: dict[str, Any] = {"rope": rope} if rope else {}
    outputs = {}
    for start, stop in itertools.pairwise(sorted(boundaries)):
        token_count = output_token_count if stop == spec.depth else None
        apply = functools.partial(_apply_block, output_token_count=token_count, **rope_inputs)
        segment = arguments[start:stop]
        x = run_layers(apply, x, segment, scan=spec.scan, remat=spec.remat, grid=spec.grid)
        outputs[stop - 1] = x
    return x, [outputs[index] for index in layers]


def _apply_block(
    x: Tokens, arguments: tuple[Any, ...], output_token_count: int | None, **inputs: Any
) -> Tokens:
    block, position_table, key, drop_rate = arguments
    if position_table is not None:
        x = x + position_table.astype(x.dtype)
    return block(x, key, output_token_count, drop_rate, **inputs)


def _run_blocks_with_merging(
    spec: ViTSpec,
    blocks: Iterable[Any],
    x: Tokens,
    output_token_count: int | None,
    layers: tuple[int, ...],
) -> tuple[Tokens, list[Tokens]]:
    """Merges tokens after each quarter of the blocks. Merged patches have identical outputs."""
    token_sizes = jnp.ones(x.shape[:2])
    merged_indices = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
    merge_depths = {spec.depth * quarter // 4 for quarter in (1, 2, 3)} - {0}
    outputs = {}
    for index, block in enumerate(blocks):
        if index in merge_depths:
            x, token_sizes, destinations = merge_tokens(
                x, token_sizes, spec.merging, spec.prefix_token_count, spec.dtype
            )
            merged_indices = jnp.take_along_axis(destinations, merged_indices, axis=1)
        has_merged = index >= min(merge_depths, default=1)
        token_count = output_token_count if index == spec.depth - 1 else None
        x = _apply_block_with_sizes(block, x, token_count, token_sizes if has_merged else None)
        if index in layers:
            outputs[index] = _unmerge_tokens(x, merged_indices)
    x = x if output_token_count else _unmerge_tokens(x, merged_indices)
    return x, [outputs[index] for index in layers]


@functools.partial(jax.jit, static_argnums=2)  # Blocks with the same structure are traced once.
def _apply_block_with_sizes(
    block: Any, x: Tokens, output_token_count: int | None, token_sizes: Array | None
) -> Tokens:
    return block(x, None, output_token_count, sizes=token_sizes)


def _unmerge_tokens(x: Tokens, merged_indices: Array) -> Tokens:
    return jnp.take_along_axis(x, merged_indices[..., None], axis=1)
