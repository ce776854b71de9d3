"""Re-encodes 16-bit and multi-band images for `pack`, without reducing them to 8-bit RGB."""

import io

import numpy as np

from vit_jax.data.codecs.images import EncodedImage, read_samples
from vit_jax.data.transforms.preprocessing import resize


def encode_samples(image: EncodedImage, size: int | None) -> EncodedImage | None:
    """Returns `image` as a file whose short side is at most `size`; None for an ordinary image."""
    if (samples := read_samples(image)) is None:
        return None
    height, width, _ = samples.shape
    scale = size / min(height, width) if size else 1
    if scale >= 1 and isinstance(image.content, bytes):
        return image
    minimum, maximum, dtype = samples.min(), samples.max(), samples.dtype
    if dtype == np.int32 and 0 <= minimum <= maximum < 2**16:  # Pillow's mode I, as for PGM.
        dtype = np.dtype(np.uint16)
    if scale < 1:
        target = round(height * scale), round(width * scale)
        samples = resize(samples.astype(np.float32), target, "bicubic").clip(minimum, maximum)
        samples = samples if dtype.kind == "f" else np.rint(samples)
    np.save(file := io.BytesIO(), samples.astype(dtype))
    return EncodedImage(image.name, file.getvalue())
