"""Saves a captioned grid of augmented training images."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont

_COLUMN_COUNT = 6
_TILE_SIZE, _CAPTION_HEIGHT, _PADDING = 160, 34, 6  # In pixels.


def save_batch_preview(
    images: UInt8[np.ndarray, "batch height width channels"], captions: Sequence[str], path: Path
) -> None:
    """Writes a batch as one PNG grid.

    Args:
      images: The batch. Only the first three channels are drawn.
      captions: One caption per image.
      path: The output file.
    """
    _, height, width, channels = images.shape
    scale = _TILE_SIZE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    cell_width, cell_height = _TILE_SIZE + _PADDING, size[1] + _CAPTION_HEIGHT + _PADDING
    row_count = math.ceil(len(images) / _COLUMN_COUNT)
    canvas_size = _COLUMN_COUNT * cell_width + _PADDING, row_count * cell_height + _PADDING
    canvas = Image.new("RGB", canvas_size, "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(12)
    resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    for index, (pixels, caption) in enumerate(zip(images, captions, strict=True)):
        row, column = divmod(index, _COLUMN_COUNT)
        left, top = _PADDING + column * cell_width, _PADDING + row * cell_height
        tile = Image.fromarray(pixels[..., np.arange(3) % channels])
        canvas.paste(tile.resize(size, resample), (left, top))
        text = "\n".join(textwrap.wrap(caption, 26, max_lines=2, placeholder="..."))
        draw.text((left, top + size[1] + 2), text, "black", font, spacing=2)
    with path.open("wb") as file:
        canvas.save(file, "PNG")
