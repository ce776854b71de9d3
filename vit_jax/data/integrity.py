"""Finds unreadable images before a command depends on them."""

import contextlib
import io
import os
from collections.abc import Callable, Iterable
from typing import BinaryIO

import simplejpeg
from PIL import Image

from vit_jax import console
from vit_jax.data.codecs import extended_formats, images
from vit_jax.data.codecs.images import EncodedImage, ImageLike
from vit_jax.data.dataset import Split
from vit_jax.data.parallel import map_indices
from vit_jax.errors import UserError

_HEADER_BYTES = 8192
_THREAD_COUNT = 8
# A record is read whole, so checking a larger container would cost an epoch of I/O.
_MAX_CONTAINER_RECORDS = 20_000
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_END = b"IEND\xaeB`\x82"


def check_header(image: ImageLike) -> None:
    """Raises UserError for a missing file, a corrupt header, or a truncated JPEG or PNG."""
    name = images.get_image_name(image) or "an image"
    with images.translate_decoder_errors(name):
        if isinstance(image, str | os.PathLike):
            with open(image, "rb") as file:
                is_intact = _has_intact_header(file)
        elif isinstance(image, EncodedImage) and isinstance(image.content, bytes):
            is_intact = _has_intact_header(io.BytesIO(image.content))
        else:
            return
    if not is_intact:  # The decoder decides: a valid JPEG may have trailing bytes.
        images.verify_image(image)


def find_unreadable_images(
    split: Split, check: Callable[[ImageLike], object] = check_header
) -> dict[int, str]:
    """Returns the error message for each index whose image fails `check`."""

    def get_error_message(index: int) -> str | None:
        try:
            check(split[index]["image"])
        except UserError as error:
            return str(error)
        return None

    messages = map_indices(get_error_message, len(split), "Checking images", _THREAD_COUNT)
    return {index: message for index, message in enumerate(messages) if message is not None}


def require_readable_images(splits: Iterable[Split]) -> None:
    """Lists every image with a corrupt header on standard error, then raises UserError."""
    messages = dict.fromkeys(
        message
        for split in splits
        if len(split) <= _MAX_CONTAINER_RECORDS or isinstance(split[0]["image"], str | os.PathLike)
        for message in find_unreadable_images(split).values()
    )
    if len(messages) == 1:
        raise UserError(f"{next(iter(messages))} Replace or remove it.")
    for message in messages:
        console.log_info(message)
    if messages:
        raise UserError(
            f"The {len(messages):,} images listed above cannot be read. Replace or remove them. "
            f"{next(iter(messages))}"
        )


def _has_intact_header(file: BinaryIO) -> bool:
    header = file.read(_HEADER_BYTES)
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_PNG_END)))
    trailer = file.read()
    if header.startswith(_JPEG_START):
        if not trailer.endswith(_JPEG_END):
            return False
        with contextlib.suppress(ValueError, KeyError):  # Metadata may exceed `_HEADER_BYTES`.
            height, width, *_ = simplejpeg.decode_jpeg_header(header)
            return 0 < height * width <= images.LARGE_IMAGE_PIXELS
    elif header.startswith(extended_formats.PNG_SIGNATURE) and trailer != _PNG_END:
        return False
    elif header.startswith(extended_formats.TIFF_SIGNATURES):
        import tifffile

        size = file.tell()
        file.seek(0)
        with tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            return max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) <= size
    try:
        Image.open(file, formats=images.get_formats(header))
    except Image.UnidentifiedImageError:
        return False
    return True
