"""Analysis of the patch embedding filters and position embeddings (ViT paper, Figure 7)."""

import math

import numpy as np
from jaxtyping import Float

from vit_jax.checkpoints.resizing import INPUT_KERNEL_NAMES
from vit_jax.models import weights
from vit_jax.models.description import Model

_COMPONENT_COUNT = 28
_MAX_TILES_PER_SIDE = 24


def compute_filter_components(
    model: Model,
) -> Float[np.ndarray, "components size size channels"] | None:
    """Returns the top principal components of the input filters, or None if it has no 2D ones."""
    arrays, channels = weights.split_model(model)[1], model.description.spec.channels
    kernel = next((np.asarray(arrays[name]) for name in INPUT_KERNEL_NAMES if name in arrays), None)
    if kernel is None:
        return None
    filters = kernel.reshape(-1, kernel.shape[-1]).T
    components = np.linalg.svd(filters - filters.mean(0), full_matrices=False)[2][:_COMPONENT_COUNT]
    size = math.isqrt(filters.shape[1] // channels)
    return components.reshape(-1, size, size, channels) if size > 1 else None


def compute_position_similarity(
    model: Model,
) -> Float[np.ndarray, "tile_rows tile_columns rows columns"] | None:
    """Returns pairwise cosine similarities of position embeddings, or None if there is no table.

    For a large grid, the first two axes are subsampled.
    """
    spec = model.description.spec
    if not hasattr(model, "get_position_table") or spec.positions in ("none", "relative"):
        return None
    table = np.asarray(model.get_position_table()).reshape(-1, spec.token_count, spec.width)[0]
    table = table[spec.prefix_token_count :].reshape(*spec.grid, -1)
    table = table / np.maximum(np.linalg.norm(table, axis=-1, keepdims=True), 1e-20)
    stride = math.ceil(max(spec.grid) / _MAX_TILES_PER_SIDE)
    return np.einsum("yxw,rcw->yxrc", table[::stride, ::stride], table, optimize=True)
