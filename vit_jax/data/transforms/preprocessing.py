"""A model's input resizing and normalization."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from PIL import Image

from vit_jax.data.codecs.images import Pixels, ValueRange
from vit_jax.errors import UserError

Filter = Literal["bilinear", "bicubic", "lanczos", "nearest", "box", "hamming"]
Resize = Literal["squash", "short-side"]
Box = tuple[int, int, int, int]  # Top, left, height, width.
Resizer = Callable[[Pixels, tuple[int, int], Filter], Pixels]


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resizing and normalization. The paper's defaults ignore aspect ratio and scale to [-1, 1]."""

    mean: tuple[float, ...] = (0.5,)  # On the scale 0 to 1: one value, or one per channel.
    std: tuple[float, ...] = (0.5,)
    resize: Resize = "squash"
    crop_fraction: float = 1.0  # The center crop's fraction of the resized height and width.
    filter: Filter = "bilinear"
    value_range: ValueRange | None = None  # Of 16-bit images. If set, pixels are float32.

    def __post_init__(self) -> None:
        validate_value_range(self.value_range)
        for name in ("mean", "std"):  # So that (0.5, 0.5, 0.5) equals (0.5,).
            if len(set(values := getattr(self, name))) == 1:
                object.__setattr__(self, name, values[:1])
        if not 0 < self.crop_fraction <= 1:
            raise UserError(f"crop_fraction must be above 0 and at most 1: {self.crop_fraction}.")
        if not all(value > 0 for value in self.std):
            raise UserError(f"The pixel deviation must be above 0, not {self.std}.")

    def __str__(self) -> str:
        resize = "squashed" if self.resize == "squash" else "resized by the short side"
        crop = (
            f", cropped to the central {self.crop_fraction:.4g}" if self.crop_fraction < 1 else ""
        )
        mean, std = (", ".join(f"{x:.4g}" for x in values) for values in (self.mean, self.std))
        scaled = "x / 255"
        if self.value_range:
            low, high = self.value_range
            scaled = f"(x - {low:g}) / {high - low:g}" if low else f"x / {high:g}"
        return f"{resize} ({self.filter}){crop}, and scaled as ({scaled} - [{mean}]) / [{std}]"

    @property
    def pixel_dtype(self) -> type:
        """The dtype of image batches, whose scale is 0 to 255 in both cases."""
        return np.float32 if self.value_range else np.uint8

    def get_resize_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Returns the height and width to resize to before center-cropping to `size`."""
        return int(size[0] / self.crop_fraction + 1e-9), int(size[1] / self.crop_fraction + 1e-9)

    def get_channel_statistics(self, channels: int) -> tuple[list[float], list[float]]:
        """Returns the mean and the standard deviation of each of `channels` channels."""
        mean, std = (np.broadcast_to(values, channels).tolist() for values in (self.mean, self.std))
        return mean, std

    def resize_and_crop(
        self, pixels: Pixels, size: tuple[int, int], resizer: Resizer | None = None
    ) -> Pixels:
        """Resizes and center-crops for evaluation.

        Args:
            pixels: An HWC image.
            size: The output height and width.
            resizer: Replaces `resize`.

        Returns:
            An HWC image of `size`.
        """
        top, left, height, width = self._get_resize_geometry(pixels.shape[:2], size)
        return crop((resizer or resize)(pixels, (height, width), self.filter), (top, left, *size))

    def get_source_window(
        self, source_size: tuple[int, int], size: tuple[int, int]
    ) -> tuple[float, float, float, float]:
        """Returns the top, left, height and width of what `resize_and_crop` keeps of a source."""
        top, left, height, width = self._get_resize_geometry(source_size, size)
        y_scale, x_scale = source_size[0] / height, source_size[1] / width
        return top * y_scale, left * x_scale, size[0] * y_scale, size[1] * x_scale

    def _get_resize_geometry(self, source_size: tuple[int, ...], size: tuple[int, int]) -> Box:
        """Returns the crop offset and the resized size, rounded as in torchvision."""
        height, width = self.get_resize_size(size)
        if self.resize == "short-side":
            source_height, source_width = source_size
            if height * source_width >= width * source_height:
                width = height * source_width // source_height
            else:
                height = width * source_height // source_width
        return round((height - size[0]) / 2), round((width - size[1]) / 2), height, width

    def normalize(self, images: Any) -> Any:
        """Maps NumPy or JAX `images` from the scale 0 to 255 to model inputs."""
        mean, std = (255 * np.array(values, np.float32) for values in (self.mean, self.std))
        return (images.astype(np.float32) - mean) / std

    def denormalize(self, pixels: Any) -> Any:
        """Maps model inputs to floats from 0 to 255."""
        return 255 * (pixels * np.array(self.std, np.float32) + np.array(self.mean, np.float32))

    def to_image(self, pixels: np.ndarray) -> np.ndarray:
        return np.rint(self.denormalize(pixels)).clip(0, 255).astype(np.uint8)


def validate_value_range(value_range: ValueRange | None) -> None:
    if value_range is not None and (len(value_range) != 2 or value_range[0] >= value_range[1]):
        raise UserError(
            f"pp.value_range must be LOW,HIGH with LOW < HIGH, such as 0,4095, not {value_range}."
        )


def crop(pixels: Pixels, box: Box) -> Pixels:
    top, left, height, width = box
    return pixels[top : top + height, left : left + width]


def resize(pixels: Pixels, size: tuple[int, int], filter: Filter) -> Pixels:
    """Resizes with antialiasing."""
    if pixels.shape[:2] == size:
        return pixels
    resample = Image.Resampling[filter.upper()]
    # Pillow treats a second or fourth channel as alpha, and supports at most four.
    is_rgb8 = pixels.shape[-1] == 3 and pixels.dtype == np.uint8
    planes = [pixels] if is_rgb8 else list(np.moveaxis(pixels, -1, 0))
    return np.dstack([np.asarray(Image.fromarray(x).resize(size[::-1], resample)) for x in planes])
