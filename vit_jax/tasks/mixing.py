"""On-device augmentation. XLA fuses it with normalization, and the host transfers only uint8."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from vit_jax.models.spec import Pixels

Targets = Float[Array, "batch classes"]


def mix_examples(
    pixels: Pixels, targets: Targets, mixup: float, cutmix: float, key: Array
) -> tuple[Pixels, Targets]:
    """Applies mixup or CutMix between each image and the previous one in the batch.

    `mixup` and `cutmix` are the alphas of their Beta distributions. If both are nonzero, each
    batch uses one of them with equal probability.
    """
    choice_key, fraction_key, box_key = jax.random.split(key, 3)
    uses_cutmix = jax.random.bernoulli(choice_key) if mixup and cutmix else bool(cutmix)
    alpha = jnp.where(uses_cutmix, cutmix, mixup)
    fraction = jax.random.beta(fraction_key, alpha, alpha)
    size = jnp.array(pixels.shape[1:3])
    center, box_size = jax.random.uniform(box_key, (2,)) * size, jnp.sqrt(fraction) * size
    box_mask = _create_box_mask(center - box_size / 2, center + box_size / 2, pixels)
    # The box may extend past the image, so the targets are weighted by its clipped area.
    other_weight = jnp.where(uses_cutmix, box_mask, jnp.minimum(fraction, 1 - fraction))

    def blend(x: Array, weight: Array) -> Array:
        return x + weight * (jnp.roll(x, 1, axis=0) - x)  # A roll is cheap on a sharded batch.

    return blend(pixels, other_weight), blend(targets, other_weight.mean())


def erase_randomly(pixels: Pixels, probability: float, key: Array) -> Pixels:
    """Fills a box of 2% to 33% of an image's area with Gaussian noise (Zhong et al., 2020)."""
    height, width = pixels.shape[-3:-1]
    box_key, noise_key = jax.random.split(key)

    def sample_mask(uniform: Array) -> Array:
        area = (0.02 + (1 / 3 - 0.02) * uniform[1]) * height * width
        aspect_ratio = 0.3 ** (2 * uniform[2] - 1)
        size = jnp.array([height, width])
        box_size = jnp.minimum(jnp.sqrt(area * jnp.array([aspect_ratio, 1 / aspect_ratio])), size)
        corner = uniform[3:] * (size - box_size)
        return _create_box_mask(corner, corner + box_size, pixels) & (uniform[0] < probability)

    masks = jax.vmap(sample_mask)(
        jax.random.uniform(box_key, (*pixels.shape[:-3], 5)).reshape(-1, 5)
    )
    masks = masks.reshape(*pixels.shape[:-1], 1)
    # The batch shares one noise image, of which each box selects a different region.
    return jnp.where(masks, jax.random.normal(noise_key, pixels.shape[-3:]), pixels)


def _create_box_mask(start: Array, stop: Array, pixels: Pixels) -> Bool[Array, "height width 1"]:
    rows, columns = (jnp.arange(length) + 0.5 for length in pixels.shape[-3:-1])
    in_rows = (start[0] <= rows) & (rows < stop[0])
    in_columns = (start[1] <= columns) & (columns < stop[1])
    return in_rows[:, None, None] & in_columns[:, None]
