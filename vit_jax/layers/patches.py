"""Patch extraction and embedding."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import zeros
from jax.typing import DTypeLike
from jaxtyping import Float, Shaped

from vit_jax.layers.dense import Dense
from vit_jax.layers.parameters import LECUN_NORMAL
from vit_jax.layers.windows import FeatureMap, shifted_copies


class PatchEmbedding(nnx.Module):
    """Projects each patch to a token, in raster order: a strided convolution as one matmul.

    Args:
        patch_size: The stride between patches, and their size unless they overlap.
        channels: The number of input channels.
        width: The number of features per token.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
        overlapping: If true, each patch is about twice as wide as the stride.
        bias: If false, the projection has no bias.
    """

    def __init__(
        self,
        patch_size: int,
        channels: int,
        width: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = "float32",
        overlapping: bool = False,
        bias: bool = True,
    ):
        self.patch_size, self.overlapping = patch_size, overlapping
        kernel_size = get_overlapping_patch_size(patch_size) if overlapping else patch_size
        self.projection = Dense(
            kernel_size**2 * channels,
            width,
            rngs=rngs,
            dtype=dtype,
            kernel_init=LECUN_NORMAL,
            bias_init=zeros if bias else None,
        )

    def __call__(
        self, pixels: Float[Array, "batch height width channels"]
    ) -> Float[Array, "batch patches dim"]:
        extract_patches = extract_overlapping_patches if self.overlapping else patchify
        return self.projection(extract_patches(pixels, self.patch_size))


def patchify(
    pixels: Shaped[Any, "batch height width channels"], patch_size: int
) -> Shaped[Any, "batch patches values"]:
    """Splits images into non-overlapping patches.

    Args:
        pixels: NHWC images, as a JAX or NumPy array.
        patch_size: A patch's height and width, which must divide those of the images.

    Returns:
        The flattened patches, in raster order.
    """
    batch, height, width, channels = pixels.shape
    rows, columns = height // patch_size, width // patch_size
    patches = pixels.reshape(batch, rows, patch_size, columns, patch_size * channels).swapaxes(2, 3)
    return patches.reshape(batch, rows * columns, -1)


def unpatchify(
    patches: Float[Array, "batch patches values"], patch_size: int, image_size: tuple[int, ...]
) -> FeatureMap:
    """Inverts `patchify` for images whose height and width are `image_size`."""
    batch, rows, columns = (
        patches.shape[0],
        image_size[0] // patch_size,
        image_size[1] // patch_size,
    )
    return (
        patches.reshape(batch, rows, columns, patch_size, -1)
        .swapaxes(2, 3)
        .reshape(batch, *image_size, -1)
    )


def extract_overlapping_patches(x: FeatureMap, stride: int) -> Float[Array, "batch patches values"]:
    """Returns the flattened overlapping patches of `x`, `stride` apart, in raster order."""
    padding = ((get_overlapping_patch_padding(stride),) * 2,) * 2
    windows = jnp.concatenate(
        shifted_copies(x, get_overlapping_patch_size(stride), stride, padding), axis=-1
    )
    return windows.reshape(x.shape[0], -1, windows.shape[-1])


def get_overlapping_patch_size(stride: int) -> int:
    """Returns the height and width of overlapping patches that are `stride` apart."""
    return max(2 * stride - 1, 3)


def get_overlapping_patch_padding(stride: int) -> int:
    """Returns the padding on each edge for overlapping patches that are `stride` apart."""
    return (get_overlapping_patch_size(stride) - stride + 1) // 2
