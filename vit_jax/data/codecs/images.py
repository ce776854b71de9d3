"""Decodes files and in-memory images to pixels from 0 to 255."""

import contextlib
import dataclasses
import io
import math
import os
import struct
import threading
from collections.abc import Iterator

import numpy as np
from jaxtyping import Shaped
from PIL import ExifTags, Image, PngImagePlugin

from vit_jax.data.codecs import extended_formats
from vit_jax.errors import UserError, summarize_error

# uint8, or float32 on the same scale if a value range is set.
Pixels = Shaped[np.ndarray, "height width channels"]
ValueRange = tuple[float, ...]  # The 16-bit sample values of black and of white.

# Pillow can also open formats that it hands to another program, such as EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
SUFFIXES = (
    *".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .ppm .pgm .pbm".split(),
    *".avif .heic .heif .npy".split(),
)
BACKGROUND = "white"
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
LARGE_IMAGE_PIXELS = 64_000_000
_MIN_REDUCED_RESOLUTION = 2048
_STRIP_ROWS = 64
_LARGE_IMAGE_LOCK = threading.Lock()  # One full-resolution buffer per process.
_TIFF_BITS_PER_SAMPLE = 258
# For each EXIF orientation: whether to swap the axes, then the row and column strides.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
# Decoders raise all of these on malformed input.
_DECODER_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    LookupError,
    ArithmeticError,
    RuntimeError,
    MemoryError,
    struct.error,
    Image.DecompressionBombError,
)

# Pillow's default of 1 MB per chunk rejects valid ICC profiles. Its 64 MB total still applies.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


@dataclasses.dataclass(frozen=True)
class EncodedImage:
    """An encoded file or an array from a container, with a name for error messages."""

    name: str
    content: bytes | np.ndarray


ImageLike = str | os.PathLike | EncodedImage | Image.Image | np.ndarray


def read_image(
    image: ImageLike,
    channels: int = 3,
    *,
    upright: bool = True,
    value_range: ValueRange | None = None,
    reduce_large: bool = False,
) -> Pixels:
    """Returns HWC pixels from 0 to 255: RGB by default, with the EXIF orientation applied.

    Transparent pixels are composited on white. Arrays and `.npy` files may be uint8, uint16, or
    floats from 0 to 1, with any number of channels.

    Args:
        image: A path, an encoded image, a Pillow image or an array.
        channels: The number of output channels.
        upright: If true, applies the EXIF orientation.
        value_range: The 16-bit values that map to 0 and 255. If set, the result is float32 and is
            neither rounded nor clipped. Otherwise it is uint8, scaled from the file's bit depth.
        reduce_large: Downscales an 8-bit image above 64 megapixels by an integer factor, to a
            short side of at least 2048 px, which bounds memory.

    Returns:
        An array of shape (height, width, `channels`).
    """
    if isinstance(image, str | os.PathLike):
        image = read_encoded_image(image)
    with (
        translate_decoder_errors(image.name)
        if isinstance(image, EncodedImage)
        else contextlib.nullcontext()
    ):
        if (
            value_range
            and (samples := _decode_16_bit_samples(image, upright, channels)) is not None
        ):
            low, high = value_range
            scaled = (samples.astype(np.float32) - low) * np.float32(255 / (high - low))
            return _convert_float_channels(scaled, channels, samples[..., -1:])
        decoded = _decode(image, upright, channels)
        if isinstance(decoded, np.ndarray):
            pixels = _convert_array(decoded, channels)
            if value_range and decoded.dtype.kind == "f" and decoded.shape == pixels.shape:
                return decoded.astype(np.float32) * 255
        else:
            is_large = decoded.width * decoded.height > LARGE_IMAGE_PIXELS
            with _LARGE_IMAGE_LOCK if is_large else contextlib.nullcontext():
                decoded.load()  # Pillow applies a TIFF's orientation here, and deletes the tag.
                orientation = get_orientation(decoded) if upright else 1
                if is_large:
                    pixels = _convert_in_strips(decoded, channels, reduce_large)
                else:
                    pixels = _convert_pillow_image(decoded, channels)
                del decoded
            pixels = apply_orientation(pixels, orientation)
    return pixels.astype(np.float32) if value_range else pixels


def read_16_bit_samples(image: ImageLike) -> np.ndarray | None:
    """Returns the unscaled HWC samples of a 16-bit image, and None for any other."""
    if isinstance(image, str | os.PathLike):
        image = read_encoded_image(image)
    with translate_decoder_errors(get_image_name(image) or "an image"):
        return _decode_16_bit_samples(image, upright=True)


def read_samples(image: EncodedImage) -> np.ndarray | None:
    """Returns the HWC samples of an image that 8-bit RGB cannot hold, and None for any other."""
    if (samples := read_16_bit_samples(image)) is not None or not isinstance(image.content, bytes):
        return samples
    with translate_decoder_errors(image.name):
        tiff = extended_formats.decode_scientific_tiff(image.content, None)
    return apply_orientation(np.atleast_3d(tiff[0]), tiff[1]) if tiff else None


def verify_image(image: str | os.PathLike | EncodedImage) -> None:
    """Raises UserError unless the image decodes, with any number of channels."""
    image = read_encoded_image(image)
    with translate_decoder_errors(image.name):
        if isinstance(decoded := _decode(image, upright=False), Image.Image):
            decoded.draft(None, (1, 1))
            decoded.load()


def get_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, or 1 if it is missing or malformed."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except _DECODER_ERRORS:
        return 1
    return int(orientation) if orientation in _ORIENTATIONS else 1


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation not in _ORIENTATIONS:
        return pixels
    swaps_axes, row_stride, column_stride = _ORIENTATIONS[orientation]
    return (pixels.swapaxes(0, 1) if swaps_axes else pixels)[::row_stride, ::column_stride]


def get_formats(header: bytes) -> tuple[str, ...]:
    """Returns the Pillow formats that may open a file that starts with `header`."""
    if not extended_formats.is_heif(header):
        return FORMATS
    extended_formats.register_heif_decoder()
    return ("HEIF",)


def get_image_name(image: ImageLike) -> str | None:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    return image.name if isinstance(image, EncodedImage) else None


def read_encoded_image(image: str | os.PathLike | EncodedImage) -> EncodedImage:
    if isinstance(image, EncodedImage):
        return image
    with translate_decoder_errors(os.fspath(image)), open(image, "rb") as file:
        return EncodedImage(os.fspath(image), file.read())


def get_raw_array(image: EncodedImage) -> np.ndarray | None:
    """Returns the content if it is an array or a `.npy` file, and otherwise None."""
    if isinstance(image.content, np.ndarray):
        return image.content
    is_array = image.content.startswith(np.lib.format.MAGIC_PREFIX)
    return np.load(io.BytesIO(image.content), allow_pickle=False) if is_array else None


def open_header(image: EncodedImage) -> Image.Image:
    """Opens `image` lazily. Pillow rejects an image of more than 179 megapixels here."""
    assert isinstance(image.content, bytes)
    return Image.open(io.BytesIO(image.content), formats=get_formats(image.content))


@contextlib.contextmanager
def translate_decoder_errors(name: str) -> Iterator[None]:
    """Converts a decoder exception to a one-line UserError that includes `name`."""
    try:
        yield
    except Image.UnidentifiedImageError as error:
        raise UserError(f"Cannot read {name}: it is damaged, or not an image.") from error
    except _DECODER_ERRORS as error:
        cause = getattr(error, "strerror", None) or summarize_error(error)
        raise UserError(f"Cannot read {name}: {cause.rstrip('.')}.") from error


def _decode(
    image: ImageLike, upright: bool, channels: int | None = None
) -> np.ndarray | Image.Image:
    """Returns an oriented array, or a Pillow image that may not be loaded yet."""
    if not isinstance(image, EncodedImage):
        return image if isinstance(image, Image.Image) else np.asarray(image)
    if (array := get_raw_array(image)) is not None:
        return array
    assert isinstance(image.content, bytes)
    if tiff := extended_formats.decode_scientific_tiff(image.content, channels):
        return apply_orientation(tiff[0], tiff[1] if upright else 1)
    return open_header(image)


def _decode_16_bit_samples(
    image: ImageLike, upright: bool, channels: int | None = None
) -> np.ndarray | None:
    decoded = _decode(image, upright, channels)
    if isinstance(decoded, np.ndarray):
        is_16_bit = decoded.dtype.kind in "iu" and decoded.dtype.itemsize == 2
        return np.atleast_3d(decoded) if is_16_bit and decoded.ndim in (2, 3) else None
    content = image.content if isinstance(image, EncodedImage) else None
    if decoded.mode.startswith("I"):
        samples = np.asarray(decoded)
    elif isinstance(content, bytes) and extended_formats.is_16_bit_png(content):
        samples = extended_formats.decode_png(content)
    else:
        return None
    return apply_orientation(np.atleast_3d(samples), get_orientation(decoded) if upright else 1)


def _convert_float_channels(pixels: Pixels, channels: int, alpha: np.ndarray) -> Pixels:
    """Converts as `_convert_array` does. `alpha` is the last channel's unscaled 16-bit samples."""
    source_channels = pixels.shape[-1]
    if source_channels == channels:
        return pixels
    if channels not in (1, 3) or source_channels > 4:
        raise _create_channel_error(channels, pixels.shape)
    if source_channels in (2, 4):
        # Opaque is the maximum of the bit depth in use, which may be below 16.
        opaque = 2 ** max(8, int(alpha.max()).bit_length()) - 1 if alpha.any() else 1
        opacity = alpha.astype(np.float32) / opaque
        pixels = pixels[..., :-1] * opacity + 255 * (1 - opacity)
    if pixels.shape[-1] == 1:
        return pixels.repeat(channels, -1)
    return pixels if channels == 3 else (pixels @ LUMA_WEIGHTS)[..., None]


def _convert_in_strips(image: Image.Image, channels: int, reduce: bool) -> Pixels:
    """Converts a few rows at a time, because each whole-image conversion makes several copies."""
    factor = (
        max(1, min(image.size) // _MIN_REDUCED_RESOLUTION) if reduce and channels in (1, 3) else 1
    )
    shape = math.ceil(image.height / factor), math.ceil(image.width / factor), channels
    pixels = np.empty(shape, np.uint8)
    for row in range(0, shape[0], _STRIP_ROWS):
        bottom = min(image.height, (row + _STRIP_ROWS) * factor)
        strip = _convert_pillow_image(image.crop((0, row * factor, image.width, bottom)), channels)
        if factor > 1:
            reduced = Image.fromarray(strip if channels == 3 else strip[..., 0]).reduce(factor)
            strip = np.atleast_3d(np.asarray(reduced))
        pixels[row : row + _STRIP_ROWS] = strip
    return pixels


def _convert_pillow_image(image: Image.Image, channels: int) -> Pixels:
    if image.mode.startswith("I"):  # Pillow's own conversion clips these at 255.
        bits = min(16, *getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, (16,)))
        return _convert_array(np.asarray(image) / (2**bits - 1), channels)
    if image.mode == "F":
        return _convert_array(np.asarray(image), channels)
    if channels not in (1, 3):
        return _convert_array(np.asarray(image.convert() if image.mode == "P" else image), channels)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _convert_array(array: np.ndarray, channels: int) -> Pixels:
    if array.ndim not in (2, 3) or not array.size:
        raise UserError(f"An image has shape (height, width, channels), not {array.shape}.")
    pixels = np.atleast_3d(_convert_to_uint8(array))
    source_channels = pixels.shape[-1]
    if source_channels == channels:
        return pixels
    if channels in (1, 3) and source_channels <= 4:
        return _convert_pillow_image(
            Image.fromarray(pixels[..., 0] if source_channels == 1 else pixels), channels
        )
    raise _create_channel_error(channels, array.shape)


def _create_channel_error(channels: int, shape: tuple[int, ...]) -> UserError:
    return UserError(
        f"The model takes {channels} channels, last in each image, but this has shape "
        f"{shape}. To train on other channels, set model.channels."
    )


def _convert_to_uint8(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    is_integer = array.dtype.kind in "iu"
    white = 65535 if array.dtype.type is np.uint16 else 255 if is_integer else 1
    if not 0 <= array.min() <= array.max() <= white:
        raise UserError(
            f"Pixels of type {array.dtype} must lie from 0 to {white}, but these run from "
            f"{array.min():.3g} to {array.max():.3g}. Give raw images, not normalized ones."
        )
    return np.rint(array * (255 / white)).astype(np.uint8)
