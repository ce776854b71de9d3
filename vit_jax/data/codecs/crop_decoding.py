"""Fused image decoding and cropping."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from vit_jax.data.codecs import images, jpeg
from vit_jax.data.codecs.images import EncodedImage, ImageLike, Pixels, ValueRange
from vit_jax.data.transforms.preprocessing import Box, Filter, crop, resize

try:
    import cykooz_resizer as simd
except ModuleNotFoundError:  # It has no build for Arm Linux.
    simd = None

# Takes the downscaling factor, and the number of rows to decode or None for all.
DecodeFn = Callable[[int, int | None], Pixels]

_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_BYTES_PER_ENTRY = 500  # Python object overhead, which exceeds a small image's size.


class RegionReader:
    """Decodes crops, and caches up to `cache_bytes` of images. Caching does not affect results."""

    def __init__(
        self,
        channels: int,
        upright: bool,
        cache_bytes: int = 0,
        value_range: ValueRange | None = None,
    ):
        self._value_range = value_range
        self._channels, self._upright, self._free_cache_bytes = channels, upright, cache_bytes
        self._sizes: dict[str, tuple[int, int, bool]] = {}  # Oriented size, and can_downscale.
        self._cache: dict[tuple[str, int], Pixels] = {}

    def read(
        self, image: ImageLike, choose_box: Callable[[int, int], Box], target: tuple[int, int]
    ) -> Pixels:
        """Decodes a crop of `image`.

        Args:
            image: A path, an encoded image or pixels.
            choose_box: Returns the crop, given the image's height and width.
            target: The size that the caller resizes to, which limits downscaling in the decoder.

        Returns:
            The HWC pixels of the crop.
        """
        return self.read_with_geometry(image, choose_box, target)[0]

    def read_with_geometry(
        self,
        image: ImageLike,
        choose_box: Callable[[int, int], Box],
        target: tuple[int, int],
        reduce_large: bool = True,
    ) -> tuple[Pixels, Box, tuple[int, int]]:
        """Returns the result of `read`, the exact box that it covers, and the image's size."""
        if not isinstance(image, str | os.PathLike | EncodedImage) or _is_array(image):
            full_image = self._read_full_image(image, reduce_large)
            height, width = full_image.shape[:2]
            box = choose_box(height, width)
            return crop(full_image, box), box, (height, width)
        name = str(images.get_image_name(image))
        opened = None if name in self._sizes else self._open(image, reduce_large)
        height, width, can_downscale = opened[0] if opened else self._sizes[name]
        top, left, row_count, column_count = choose_box(height, width)
        reduction = (
            jpeg.get_downscale_factor((row_count, column_count), target) if can_downscale else 1
        )
        if (pixels := self._cache.get((name, reduction))) is None:
            decode = (opened or self._open(image, reduce_large))[1]
            should_cache = self._free_cache_bytes > 0
            pixels = decode(reduction, None if should_cache else top + row_count)
            if should_cache:
                self._free_cache_bytes -= pixels.nbytes + _BYTES_PER_ENTRY
                self._cache[name, reduction] = pixels
                self._sizes[name] = height, width, can_downscale
        top, left, row_count, column_count = (
            x // reduction for x in (top, left, row_count, column_count)
        )
        box = top * reduction, left * reduction, row_count * reduction, column_count * reduction
        return crop(pixels, (top, left, row_count, column_count)), box, (height, width)
        return crop(pixels, (top, left, row_count, column_count))

    def _open(
        self, image: str | os.PathLike | EncodedImage, reduce_large: bool
    ) -> tuple[tuple[int, int, bool], DecodeFn]:
        encoded = images.read_encoded_image(image)
        content = encoded.content
        if not (
            self._channels == 3
            and not self._value_range
            and isinstance(content, bytes)
            and (size := jpeg.get_supported_size(content))
        ):
            return self._open_with_pillow(encoded, reduce_large)
        orientation = 1
        if self._upright and jpeg.may_have_orientation(content):
            with images.translate_decoder_errors(encoded.name):
                orientation = images.get_orientation(images.open_header(encoded))

        def decode(reduction: int, row_count: int | None) -> Pixels:
            with images.translate_decoder_errors(encoded.name):
                pixels = jpeg.decode(
                    content, size, reduction, row_count if orientation == 1 else None
                )
            return images.apply_orientation(pixels, orientation)

        height, width = size[::-1] if orientation >= 5 else size  # 5 to 8 swap the axes.
        return (height, width, True), decode

    def _read_full_image(self, image: ImageLike, reduce_large: bool) -> Pixels:
        return images.read_image(
            image,
            self._channels,
            upright=self._upright,
            value_range=self._value_range,
            reduce_large=reduce_large,
        )

    def _open_with_pillow(
        self, encoded: EncodedImage, reduce_large: bool
    ) -> tuple[tuple[int, int, bool], DecodeFn]:
        pixels = self._read_full_image(encoded, reduce_large)
        return (pixels.shape[0], pixels.shape[1], False), lambda *_: pixels


def resize_with_simd(pixels: Pixels, size: tuple[int, int], filter: Filter) -> Pixels:
    """Matches `resize` within a few gray levels, in a quarter of the time."""
    height, width, channels = pixels.shape
    is_rgb8 = channels == 3 and pixels.dtype == np.uint8
    if not simd or not is_rgb8 or filter not in _SIMD_FILTERS or (height, width) == size:
        return resize(pixels, size, filter)
    source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels.tobytes())
    resized = simd.ImageData(size[1], size[0], simd.PixelType.U8x3)
    simd.Resizer().resize(source, resized, _get_simd_options(filter))
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(*size, 3)


def _get_simd_options(filter: Filter) -> Any:
    return simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType[_SIMD_FILTERS[filter]]))


def _is_array(image: ImageLike) -> bool:
    return isinstance(image, EncodedImage) and isinstance(image.content, np.ndarray)
