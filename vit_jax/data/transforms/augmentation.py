"""Host-side augmentation of training examples. Mixup, CutMix and erasing are in `tasks`.

Each geometric transform samples its parameters once, for the image and its annotations.
"""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from vit_jax.data.codecs.crop_decoding import RegionReader, resize_with_simd
from vit_jax.data.codecs.images import Pixels
from vit_jax.data.dataset import Example
from vit_jax.data.transforms.annotations import crop_annotations, flip_annotations, has_annotations
from vit_jax.data.transforms.preprocessing import Box, Filter, Preprocessing, crop
from vit_jax.data.transforms.randaugment import AugmentationConfig, RandAugment
from vit_jax.data.transforms.transform import Compose, Transform

RandomCrop = Literal["inception", "mild", "pad", "none", "auto"]

_MAX_PAD_RESOLUTION = 64  # Up to this, the smallest Inception crops would be a few pixels.


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The default training transform: decoding, random crop, flip and RandAugment."""

    reader: RegionReader
    size: tuple[int, int]
    preprocessing: Preprocessing
    random_crop: RandomCrop
    flip: bool
    policy: AugmentationConfig

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        return self._pipeline(example, rng)

    @functools.cached_property
    def _pipeline(self) -> Compose:
        method = self.random_crop
        if method == "auto":
            method = "pad" if max(self.size) <= _MAX_PAD_RESOLUTION else "inception"
        transforms: list[Transform] = [
            DecodeAndRandomCrop(self.reader, self.size, self.preprocessing.filter, method)
            if method == "inception" or method == "mild"
            else DecodeAndResize(self.reader, self.size, self.preprocessing)
        ]
        if method == "pad":
            transforms.append(PadAndCrop())
        if self.flip:
            transforms.append(RandomFlip())
        if self.policy.operations != "none":
            transforms.append(RandAugment(self.policy, self.preprocessing))
        return Compose(tuple(transforms))


@dataclasses.dataclass(frozen=True)
class DecodeAndRandomCrop:
    """Resizes a random crop to `size`, decoding only as much of a JPEG as the crop needs."""

    reader: RegionReader
    size: tuple[int, int]
    filter: Filter = "bilinear"
    method: Literal["inception", "mild"] = "inception"

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        sample_box = sample_inception_box if self.method == "inception" else sample_mild_box
        pixels, box, source_size = self.reader.read_with_geometry(
            example["image"],
            lambda height, width: sample_box(height, width, rng),
            self.size,
            reduce_large="boxes" not in example,  # Boxes are in full-resolution pixels.
        )
        result = example | {"image": resize_with_simd(pixels, self.size, self.filter)}
        if has_annotations(example):
            result |= crop_annotations(example, source_size, box, self.size)
        return result


@dataclasses.dataclass(frozen=True)
class DecodeAndResize:
    """Decodes the whole image, then resizes and center-crops it as `preprocessing` specifies."""

    reader: RegionReader
    size: tuple[int, int]
    preprocessing: Preprocessing

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        pixels, box, source_size = self.reader.read_with_geometry(
            example["image"],
            lambda height, width: (0, 0, height, width),
            self.preprocessing.get_resize_size(self.size),
            reduce_large="boxes" not in example,
        )
        result = example | {
            "image": self.preprocessing.resize_and_crop(pixels, self.size, resize_with_simd)
        }
        if has_annotations(example):
            window = self.preprocessing.get_source_window(box[2:], self.size)
            result |= crop_annotations(example, source_size, window, self.size)
        return result


@dataclasses.dataclass(frozen=True)
class PadAndCrop:
    """Translates by up to 1/8 of the height and width (4 px for CIFAR), and pads with black."""

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        pixels = example["image"]
        height, width, channels = pixels.shape
        row_padding, column_padding = height // 8, width // 8
        padded_size = height + 2 * row_padding, width + 2 * column_padding
        padded = np.zeros((*padded_size, channels), pixels.dtype)
        crop(padded, (row_padding, column_padding, height, width))[...] = pixels
        box = _sample_position(height, width, *padded_size, rng)
        result = example | {"image": crop(padded, box)}
        if has_annotations(example):
            window = box[0] - row_padding, box[1] - column_padding, height, width
            result |= crop_annotations(example, (height, width), window, (height, width))
        return result


@dataclasses.dataclass(frozen=True)
class RandomFlip:
    """Flips horizontally with probability 0.5."""

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        if rng.random() >= 0.5:
            return example
        result = example | {"image": _flip_horizontally(example["image"])}
        if has_annotations(example):
            result |= flip_annotations(example, example["image"].shape[1])
        return result


def sample_inception_box(height: int, width: int, rng: np.random.Generator) -> Box:
    """Samples a crop of 5% to 100% of the area, with an aspect ratio from 0.75 to 1.33.

    As in the paper's training, the aspect ratio and the height are uniform. That yields more
    small crops than torchvision, which samples the area uniformly.
    """
    for _ in range(100):
        aspect_ratio = rng.uniform(0.75, 1.33)
        min_height = math.ceil(math.sqrt(0.05 * height * width / aspect_ratio))
        max_height = min(height, int(width / aspect_ratio))
        if min_height <= max_height:
            box_height = int(rng.integers(min_height, max_height, endpoint=True))
            box_width = round(box_height * aspect_ratio)
            return _sample_position(box_height, box_width, height, width, rng)
    return 0, 0, height, width


def sample_mild_box(height: int, width: int, rng: np.random.Generator) -> Box:
    """Samples a crop of 80% to 100% of the height and width, which keeps the subject visible."""
    box_height, box_width = (round(length * rng.uniform(0.8, 1)) for length in (height, width))
    return _sample_position(box_height, box_width, height, width, rng)


def _sample_position(
    box_height: int, box_width: int, height: int, width: int, rng: np.random.Generator
) -> Box:
    top = int(rng.random() * (height - box_height + 1))
    left = int(rng.random() * (width - box_width + 1))
    return top, left, box_height, box_width


def _flip_horizontally(pixels: Pixels) -> Pixels:
    # Copying one element per pixel takes half the time of copying one per channel.
    packed = np.ascontiguousarray(pixels).view(f"V{pixels.shape[-1] * pixels.itemsize}")
    return np.ascontiguousarray(packed[:, ::-1]).view(pixels.dtype)
