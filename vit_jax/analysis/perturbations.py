"""Tile shuffling and occlusion (Naseer et al., 2021)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from vit_jax.analysis.attacks import ImageBatch, MultiHotLabels, is_correct, sample_per_image
from vit_jax.models.description import Model

Image = Float[Array, "height width channels"]

_GRID_SIZES = (2, 4, 7, 14)  # At 224 px, the last is the patch grid of ViT-B/16.
OCCLUSION_FRACTIONS = (0.25, 0.5, 0.75)


def get_grid_sizes(image_size: tuple[int, ...]) -> list[int]:
    """Returns the numbers of tiles per side to test at `image_size`."""
    return [size for size in _GRID_SIZES if size <= min(image_size)]


def shuffle_tiles(image: Image, grid_size: int, key: Array) -> Image:
    """Permutes `grid_size` x `grid_size` tiles. Remainder rows and columns are unchanged."""
    tile_height, tile_width = (size // grid_size for size in image.shape[:2])
    height, width = grid_size * tile_height, grid_size * tile_width
    region = image[:height, :width]
    tiles = region.reshape(grid_size, tile_height, grid_size, -1).swapaxes(1, 2)
    tiles = jax.random.permutation(key, tiles.reshape(grid_size**2, tile_height, -1))
    shuffled = tiles.reshape(grid_size, grid_size, tile_height, -1).swapaxes(1, 2)
    return image.at[:height, :width].set(shuffled.reshape(region.shape))


def occlude_tiles(image: Image, fraction: float, key: Array) -> Image:
    """Sets a random `fraction` of the tiles to 0, the mean color of normalized pixels."""
    grid_size = min(_GRID_SIZES[-1], *image.shape[:2])
    is_occluded = jax.random.permutation(key, grid_size**2) < round(fraction * grid_size**2)
    rows, columns = (np.arange(size) * grid_size // size for size in image.shape[:2])
    return jnp.where(is_occluded[rows[:, None] * grid_size + columns, None], 0, image)


def evaluate_perturbations(
    model: Model, pixels: ImageBatch, labels: MultiHotLabels
) -> dict[str, Array]:
    """Returns whether each clean, shuffled and occluded image is classified correctly."""
    keys = sample_per_image(lambda key: key, model, pixels)
    grid_sizes = get_grid_sizes(pixels.shape[1:3])
    transforms = [functools.partial(shuffle_tiles, grid_size=size) for size in grid_sizes]
    transforms += [functools.partial(occlude_tiles, fraction=x) for x in OCCLUSION_FRACTIONS]
    perturbed = [jax.vmap(transform)(pixels, key=keys) for transform in transforms]
    correct = jax.lax.map(lambda x: is_correct(model(x), labels), jnp.stack([pixels, *perturbed])).T
    shuffled, occluded = jnp.split(correct[:, 1:], [len(grid_sizes)], axis=1)
    return {
        "has_label": labels.any(1),
        "clean": correct[:, 0],
        "shuffled": shuffled,
        "occluded": occluded,
    }
