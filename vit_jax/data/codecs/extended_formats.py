"""Decoders for what Pillow cannot read: multi-band TIFF, 16-bit color, and HEIC."""

import functools
import io

import numpy as np

from vit_jax.errors import UserError

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_PNG_BIT_DEPTH_OFFSET = 24
_MAX_SAMPLE_COUNT = 2**30
_MIN_IS_BLACK, _RGB = 1, 2  # TIFF photometric interpretations.
_ORIENTATION_TAG = 274


def is_heif(content: bytes) -> bool:
    return content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS and b"avif" not in content[:32]


@functools.cache
def register_heif_decoder() -> None:
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise UserError("HEIC files need a decoder: pip install 'vit-jax[heic]'.") from error
    pillow_heif.register_heif_opener()


def is_16_bit_png(content: bytes) -> bool:
    return content.startswith(PNG_SIGNATURE) and content.startswith(b"\x10", _PNG_BIT_DEPTH_OFFSET)


def decode_png(content: bytes) -> np.ndarray:
    """Returns all 16 bits of each sample. Pillow keeps 8 unless the image is grayscale."""
    import imagecodecs

    return imagecodecs.png_decode(content)


def decode_scientific_tiff(content: bytes, channels: int | None) -> tuple[np.ndarray, int] | None:
    """Returns the first page's HWC samples and EXIF orientation, or None if Pillow reads it fully.

    Pillow rejects, truncates or drops bands of multi-sample pages other than 8-bit color, and
    it has no signed 16-bit mode.
    """
    if not content.startswith(TIFF_SIGNATURES):
        return None
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        band_count = page.samplesperpixel
        has_alpha = band_count in (2, 4) and any(page.extrasamples)
        is_color = page.photometric == _RGB and band_count == 3
        is_standard = page.bitspersample <= 8 and (is_color or has_alpha)
        if page.photometric not in (_MIN_IS_BLACK, _RGB) or is_standard:
            return None
        if band_count == 1 and page.dtype != np.int16:
            return None
        if page.size > _MAX_SAMPLE_COUNT:
            raise UserError(f"it has {page.size:,} samples, and the limit is {_MAX_SAMPLE_COUNT:,}")
        samples = page.asarray(maxworkers=1)
        if "S" in page.axes:
            samples = np.moveaxis(samples, page.axes.index("S"), -1)
        if channels in (1, 3) and band_count in (2, 4) and not has_alpha:
            if page.photometric != _RGB:  # The last band must not be taken for alpha.
                raise UserError(f"it has {band_count} bands, so set model.channels={band_count}")
            samples = samples[..., :3]
        return samples, page.tags.valueof(_ORIENTATION_TAG, 1)
