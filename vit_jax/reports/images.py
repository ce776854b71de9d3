"""Encodes pixel arrays for embedding in HTML."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

_THUMBNAIL_SIZE = 128


def to_rgb(image: np.ndarray) -> np.ndarray:
    """Returns the first three channels of `image`, repeating them if it has fewer."""
    return image[..., np.arange(3) % image.shape[-1]]


def encode_base64(image: Image.Image, image_format: str, **options: Any) -> str:
    """Encodes `image` with Pillow's save `options`, and returns the file as base64."""
    image.save(buffer := io.BytesIO(), image_format, **options)
    return base64.b64encode(buffer.getvalue()).decode()


def encode_thumbnail(pixels: np.ndarray) -> str:
    """Returns a base64 JPEG thumbnail of HWC `pixels` in the range 0 to 255."""
    image = Image.fromarray(to_rgb(pixels).clip(0, 255).astype(np.uint8))
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    return encode_base64(image, "JPEG", quality=90)
