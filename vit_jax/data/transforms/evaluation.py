"""The deterministic transform for evaluation and prediction."""

import dataclasses

import numpy as np

from vit_jax.data.codecs.images import read_image
from vit_jax.data.dataset import Example
from vit_jax.data.transforms.annotations import crop_annotations, has_annotations
from vit_jax.data.transforms.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class EvalTransform:
    """Decodes, resizes and center-crops to `size`. `upright` applies the EXIF orientation."""

    preprocessing: Preprocessing
    size: tuple[int, int]
    channels: int
    upright: bool = True

    def __call__(self, example: Example, rng: np.random.Generator | None = None) -> Example:
        pixels = read_image(
            example["image"],
            self.channels,
            upright=self.upright,
            value_range=self.preprocessing.value_range,
            reduce_large="boxes" not in example,  # Boxes are in full-resolution pixels.
        )
        result = example | {"image": self.preprocessing.resize_and_crop(pixels, self.size)}
        if has_annotations(example):
            source_size = pixels.shape[0], pixels.shape[1]
            window = self.preprocessing.get_source_window(source_size, self.size)
            result |= crop_annotations(example, source_size, window, self.size)
        return result
