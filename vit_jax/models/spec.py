"""The spec fields and input checks that are common to all architectures."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from vit_jax.errors import UserError
from vit_jax.fields import Size, require_at_least

DType = Literal["float32", "bfloat16"]
Pixels = Float[Array, "batch height width channels"]

# These fields only affect execution, so checkpoints do not store them.
RUN_TIME_FIELDS = ("dtype", "scan", "remat", "patch_dropout", "merging", "full_grid")

MAX_IMAGE_SIZE = 8192
MAX_CHANNELS = 4096
MAX_DEPTH = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The base class of architecture hyperparameters. It is frozen and hashable."""

    image_size: Size = Size((224, 224))
    channels: int = 3
    num_classes: int = 1000  # With 0 there is no head.
    dtype: DType = "float32"  # The matmul dtype; weights are always float32.
    scan: bool = False  # If true, blocks with the same structure compile once, with `lax.scan`.
    remat: bool = False  # If true, the backward pass recomputes each block's activations.

    def __post_init__(self) -> None:
        require_at_least(1, channels=self.channels)
        require_at_least(0, num_classes=self.num_classes)
        if self.channels > MAX_CHANNELS:
            raise UserError(f"Channels are limited to {MAX_CHANNELS}, not {self.channels}.")
        if max(self.image_size) > MAX_IMAGE_SIZE:
            raise UserError(f"image_size is limited to {MAX_IMAGE_SIZE}, not {self.image_size}.")

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return (*self.image_size, self.channels)

    def get_input_spec(self, batch_size: int) -> jax.ShapeDtypeStruct:
        """Describes the model input, for tracing without allocation.

        Args:
          batch_size: The number of examples.

        Returns:
          The shape and dtype of a batch of normalized pixels.
        """
        return jax.ShapeDtypeStruct((batch_size, *self.input_shape), jnp.float32)

    @property
    def stride(self) -> int:
        """The distance between adjacent tokens, in pixels."""
        return 1

    @property
    def is_resizable(self) -> bool:
        """Whether the weights can be resized to another image size."""
        return True

    def require_divisible_image_size(self, stride_name: str) -> None:
        """Raises a `UserError` unless `stride` divides the image height and width."""
        for length in (length for length in self.image_size if length % self.stride):
            nearest_multiple = max(1, round(length / self.stride)) * self.stride
            raise UserError(
                f"{stride_name} {self.stride} does not divide image size {length}. "
                f"Use a multiple of it, such as {nearest_multiple}."
            )

    def check_input(self, pixels: Array) -> None:
        """Raises a `UserError` unless `pixels` is a floating-point batch of `input_shape`."""
        if pixels.shape[1:] != self.input_shape:
            raise UserError(
                f"The model takes pixels of shape {('batch', *self.input_shape)}, not "
                f"{pixels.shape}. For another size, create or load it with image_size."
            )
        if not jnp.issubdtype(pixels.dtype, jnp.floating):
            raise UserError(
                f"The model takes normalized floats, not {pixels.dtype}. "
                "Use vit_jax.predict or vit_jax.preprocess for raw images."
            )

    def check_has_head(self) -> None:
        """Raises a `UserError` if `num_classes` is 0."""
        if not self.num_classes:
            raise UserError("This model has no head. Call model.features(pixels), or fine-tune it.")
