"""The crops and photometric transforms of self-supervised training.

Pixels are uint8, or float32 from 0 to 255, and keep their dtype. Annotations are not supported.
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from vit_jax.data.codecs.crop_decoding import RegionReader, resize_with_simd
from vit_jax.data.codecs.images import LUMA_WEIGHTS, Pixels
from vit_jax.data.dataset import Example
from vit_jax.data.transforms.preprocessing import Box, Filter, crop
from vit_jax.data.transforms.transform import Transform
from vit_jax.errors import UserError

_MAX_ASPECT_RATIO = 4 / 3
_MAX_CROP_ATTEMPTS = 10


@dataclasses.dataclass(frozen=True)
class RandomAreaCrop:
    """Resizes a crop of a decoded image to `size`.

    The crop's fraction of the image area is uniform in `area_range`, and its aspect ratio is
    log-uniform from 3/4 to 4/3.
    """

    size: tuple[int, int]
    area_range: tuple[float, ...]
    filter: Filter = "bicubic"

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        pixels = example["image"]
        box = self.sample_box(pixels.shape[0], pixels.shape[1], rng)
        return example | {"image": resize_with_simd(crop(pixels, box), self.size, self.filter)}

    def sample_box(self, height: int, width: int, rng: np.random.Generator) -> Box:
        """Falls back to the largest central crop with a valid aspect ratio."""
        for _ in range(_MAX_CROP_ATTEMPTS):
            area = height * width * rng.uniform(self.area_range[0], self.area_range[1])
            ratio = _MAX_ASPECT_RATIO ** rng.uniform(-1, 1)
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = rng.integers([height - rows, width - columns], endpoint=True).tolist()
                return top, left, rows, columns
        max_length = round(min(height, width) * _MAX_ASPECT_RATIO)
        rows, columns = min(height, max_length), min(width, max_length)
        return (height - rows) // 2, (width - columns) // 2, rows, columns

    @property
    def source_length(self) -> int:
        """The image height and width from which even the smallest crop needs no upsampling."""
        return math.ceil(max(self.size) * math.sqrt(_MAX_ASPECT_RATIO / self.area_range[0]))


@dataclasses.dataclass(frozen=True)
class DecodeImage:
    """Decodes the whole image. The JPEG decoder may downscale it, but not below `min_length`."""

    reader: RegionReader
    min_length: int

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        target = self.min_length, self.min_length
        pixels = self.reader.read(example["image"], lambda *size: (0, 0, *size), target)
        return example | {"image": pixels}


@dataclasses.dataclass(frozen=True)
class MultiCrop:
    """Stacks views of a decoded image in `image` and, if there are any, in `local_images`."""

    global_views: tuple[Transform, ...]
    local_views: tuple[Transform, ...]

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        def stack_views(views: Iterable[Transform]) -> np.ndarray:
            return np.stack([view(example, rng)["image"] for view in views])

        groups = {"image": self.global_views, "local_images": self.local_views}
        return example | {name: stack_views(views) for name, views in groups.items() if views}


@dataclasses.dataclass(frozen=True)
class ColorJitter:
    """With `probability`, applies four adjustments in random order.

    Brightness, contrast and saturation are scaled by a factor within their value of 1. The hue
    shifts by up to `hue` times 360 degrees. Saturation and hue apply only to RGB images.
    """

    probability: float = 0.8
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.2
    hue: float = 0.1

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        if rng.random() >= self.probability:
            return example
        pixels = example["image"].astype(np.float32)
        names = ["brightness", "contrast"] + ["saturation", "hue"] * (pixels.shape[-1] == 3)
        for name in rng.permutation(names):
            amount = getattr(self, name) * rng.uniform(-1, 1)
            if name == "hue":
                pixels = shift_hue(pixels, amount)
            elif name == "brightness":
                pixels = pixels * (1 + amount)
            else:
                luma = _compute_luma(pixels)
                pixels = pixels + amount * (pixels - (luma.mean() if name == "contrast" else luma))
            pixels = pixels.clip(0, 255)
        return _replace_image(example, pixels)


@dataclasses.dataclass(frozen=True)
class RandomGrayscale:
    """With `probability`, replaces each channel of an RGB image by the luma."""

    probability: float = 0.2

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        if rng.random() >= self.probability or example["image"].shape[-1] != 3:
            return example
        return _replace_image(example, _compute_luma(example["image"]).repeat(3, axis=-1))


@dataclasses.dataclass(frozen=True)
class RandomBlur:
    """With `probability`, applies a Gaussian filter with a sigma in `sigma_range`, in pixels."""

    probability: float = 0.5
    sigma_range: tuple[float, float] = (0.1, 2.0)

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        from scipy import ndimage  # SciPy is slow to import.

        if rng.random() >= self.probability:
            return example
        pixels, sigma = example["image"].astype(np.float32), rng.uniform(*self.sigma_range)
        return _replace_image(example, ndimage.gaussian_filter(pixels, (sigma, sigma, 0)))


@dataclasses.dataclass(frozen=True)
class RandomSolarize:
    """With `probability`, inverts the values from `threshold` upwards."""

    probability: float = 0.2
    threshold: int = 128

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        if rng.random() >= self.probability:
            return example
        pixels = example["image"]
        return example | {"image": np.where(pixels < self.threshold, pixels, 255 - pixels)}


def shift_hue(pixels: Pixels, shift: float) -> Pixels:
    """Adds `shift` times 360 degrees to the HSV hue of float RGB pixels."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    scaled_hue = np.select(
        [value == red, value == green],
        [green - blue, blue - red + 2 * chroma],
        red - green + 4 * chroma,
    )
    hue = scaled_hue / np.maximum(chroma, 1e-6) + 6 * shift  # In units of 60 degrees.
    # A channel is at its maximum within 1 unit of its primary's hue, and its minimum beyond 2.
    distances = (np.abs((hue - primary + 3) % 6 - 3) for primary in (0, 2, 4))
    return np.dstack([value - chroma * (distance - 1).clip(0, 1) for distance in distances])


def validate_area_range(name: str, area_range: tuple[float, ...]) -> None:
    """Raises UserError unless `area_range`, the config field `name`, suits `RandomAreaCrop`."""
    if len(area_range) != 2 or not 0 < area_range[0] <= area_range[1] <= 1:
        raise UserError(f"{name} must be MIN,MAX with 0 < MIN <= MAX <= 1, not {area_range}.")


def _compute_luma(pixels: Pixels) -> Pixels:
    return (pixels @ LUMA_WEIGHTS)[..., None] if pixels.shape[-1] == 3 else pixels


def _replace_image(example: Example, pixels: Pixels) -> Example:
    dtype = example["image"].dtype
    return example | {"image": (np.rint(pixels) if dtype == np.uint8 else pixels).astype(dtype)}
