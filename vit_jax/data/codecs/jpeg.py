"""Partial and downscaled JPEG decoding with libjpeg-turbo."""

from collections.abc import Iterator

import simplejpeg

from vit_jax.data.codecs.images import Pixels

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE_FRAME, _METADATA, _SCAN = 0xC0, 0xE1, 0xDA
_MAX_PIXELS = 80_000_000


def get_supported_size(content: bytes) -> tuple[int, int] | None:
    """Returns the encoded height and width, or None for a file that Pillow must decode.

    That is another format, CMYK, an oversized image, or a truncated one, which libjpeg-turbo
    would pad silently.
    """
    if not (content.startswith(_START) and content.endswith(_END)):
        return None
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        return None
    is_supported = color_space in ("YCbCr", "RGB", "Gray") and height * width < _MAX_PIXELS
    return (height, width) if is_supported else None


def may_have_orientation(content: bytes) -> bool:
    """Returns whether there is EXIF or XMP metadata, in a tenth of the time of parsing it."""
    markers = [marker for marker, _ in _iterate_segments(content)]
    return _METADATA in markers or markers[-1:] != [_SCAN]  # Or the header is irregular.


def get_downscale_factor(region: tuple[int, int], target: tuple[int, int]) -> int:
    """Returns the largest downscaling factor that keeps `region` at least twice `target`."""
    max_factor = min(region[0] / target[0], region[1] / target[1]) / 2
    return next(factor for factor in (8, 4, 2, 1) if factor <= max(max_factor, 1))


def decode(content: bytes, size: tuple[int, int], reduction: int, rows: int | None) -> Pixels:
    """Returns the image at 1/`reduction` scale. Rows after the first `rows` may be omitted."""
    height, width = size
    required_rows = (rows or height) + 4 * reduction  # Color is interpolated from the rows below.
    if required_rows < height and (offset := _find_height_offset(content)):
        height = required_rows  # The decoder stops at the height that the header states.
        content = b"".join([content[:offset], height.to_bytes(2, "big"), content[offset + 2 :]])
    min_size = {"min_height": -(-height // reduction), "min_width": -(-width // reduction)}
    return simplejpeg.decode_jpeg(content, strict=False, **min_size if reduction > 1 else {})


def _find_height_offset(content: bytes) -> int | None:
    """Returns the offset of a baseline JPEG's height. A progressive JPEG cannot skip rows."""
    return next(
        (offset + 5 for marker, offset in _iterate_segments(content) if marker == _BASELINE_FRAME),
        None,
    )


def _iterate_segments(content: bytes) -> Iterator[tuple[int, int]]:
    """Yields the marker and offset of each header segment."""
    offset = len(_START)
    while offset + 4 < len(content) and content[offset] == 0xFF:
        yield content[offset + 1], offset
        if content[offset + 1] == _SCAN:
            return
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4], "big")
