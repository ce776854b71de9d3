"""Encodes attention maps for the interactive viewer, up to a page size limit."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from vit_jax.analysis.attention import QUANTIZATION_LEVELS
from vit_jax.models.vit_spec import ViTSpec
from vit_jax.reports.content import AttentionExplorer, CaptionedImage, Section
from vit_jax.reports.images import encode_base64, to_rgb

_MAX_IMAGES, _MAX_BYTES = 8, 15 * 10**6
_MAX_WEIGHTS_PER_IMAGE = 2**26  # A B/16 at 384 px has 52 million attention weights.
_MAX_WEBP_HEIGHT = 2**14 - 1
_MAX_OPACITY = 0.9  # Of the overlay on a patch with zero attention weight.


class ExplorerBuilder:
    """Accumulates images and their attention maps while `has_capacity` is true."""

    def __init__(self, spec: ViTSpec):
        self._spec = spec
        self._images: list[CaptionedImage] = []
        self._atlases: list[list[str]] = []
        self._byte_count = 0
        weight_count = spec.depth * (spec.heads + 1) * spec.token_count**2
        self.has_capacity = (
            weight_count <= _MAX_WEIGHTS_PER_IMAGE
            and spec.token_count * spec.grid[0] <= _MAX_WEBP_HEIGHT
        )

    def add_image(
        self,
        name: str,
        image: np.ndarray,
        layers: Sequence[UInt8[np.ndarray, "heads tokens rows columns"]],
    ) -> None:
        """Adds an image, unless it would exceed the page size limit.

        Args:
          name: The caption.
          image: HWC uint8 pixels.
          layers: The quantized attention maps of each layer.
        """
        jpeg = encode_base64(Image.fromarray(to_rgb(image)), "JPEG", quality=90)
        atlases = [_encode_atlas(maps) for maps in layers]
        self._byte_count += len(jpeg) + sum(map(len, atlases))
        if self._byte_count <= _MAX_BYTES:
            self._images.append(CaptionedImage(jpeg, name, name))
            self._atlases.append(atlases)
        self.has_capacity = self._byte_count <= _MAX_BYTES and len(self._images) < _MAX_IMAGES

    def build_section(self, image_count: int) -> Section:
        """Returns the viewer's section. `image_count` includes the images that were omitted."""
        spec, title = self._spec, "Attention maps"
        if not self._images:
            note = "The maps exceed the page size limit. vit_jax.attention returns them as arrays."
            return Section(title, notes=[note])
        notes = ["Hover over a patch to use it as the query. Brightness shows attention weight."]
        if len(self._images) < image_count:
            notes.append(f"Showing the first {len(self._images)} of {image_count:,} images.")
        explorer = AttentionExplorer(
            spec.grid, spec.prefix_token_count, spec.heads, self._images, self._atlases
        )
        return Section(title, notes=notes, explorer=explorer)


def _encode_atlas(maps: UInt8[np.ndarray, "heads tokens rows columns"]) -> str:
    """Encodes a black overlay whose opacity decreases with the attention weight."""
    heads, tokens, rows, columns = maps.shape
    atlas = Image.fromarray(maps.transpose(1, 2, 0, 3).reshape(tokens * rows, heads * columns))
    opacities = np.linspace(255 * _MAX_OPACITY, 0, QUANTIZATION_LEVELS).round().astype(int).tolist()
    atlas.putpalette([x for opacity in opacities for x in (0, 0, 0, opacity)], "RGBA")
    return encode_base64(atlas.convert("RGBA"), "WEBP", lossless=True)
