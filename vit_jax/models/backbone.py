"""The base class of all backbones: classification, and feature extraction at any input size."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, Self

import jax
from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax.errors import UserError
from vit_jax.layers.windows import FeatureMap
from vit_jax.models.spec import Pixels

Features = Float[Array, "batch width"]
Logits = Float[Array, "batch classes"]
Tokens = Float[Array, "batch tokens width"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BackboneFeatures:
    """The outputs of `Backbone.extract_features`.

    Attributes:
      pooled: The input of the head, as `features` returns it.
      prefix_tokens: The class and distillation tokens after the final norm, or None without any.
      feature_maps: The NHWC output of each requested layer. The final LayerNorm is not applied.
    """

    pooled: Features
    prefix_tokens: Tokens | None
    feature_maps: tuple[FeatureMap, ...]


class Backbone(nnx.Module):
    """Maps normalized pixels to features, and to logits if it has a head.

    It is deterministic unless it is called with a key. A submodule whose computation depends on
    the input size stores its rows and columns in `grid`, which `extract_features` rescales.
    """

    spec: Any
    head: Any

    def __call__(self, pixels: Pixels, key: Array | None = None) -> Logits:
        """Classifies a batch of images.

        Args:
          pixels: Normalized NHWC images of `spec.image_size`.
          key: The PRNG key for dropout and stochastic depth, or None to disable them.

        Returns:
          The logits.
        """
        self.spec.check_has_head()
        return self.head(self.features(pixels, key))

    def features(self, pixels: Pixels, key: Array | None = None) -> Features:
        """Returns the input of the head. The arguments are those of `__call__`."""
        raise NotImplementedError

    def extract_features(
        self, pixels: Pixels, key: Array | None = None, layers: Sequence[int] = ()
    ) -> BackboneFeatures:
        """Computes pooled features, prefix tokens and feature maps in one forward pass.

        Args:
          pixels: Normalized NHWC images. At a size other than `spec.image_size`, position
            embeddings are interpolated differentiably, by the method that `vit_jax.load` uses.
          key: The PRNG key for dropout and stochastic depth, or None to disable them.
          layers: Block indices, or stage indices for pyramids and ResNets. Negative indices count
            from the end. Under `jax.jit` they must be static.

        Returns:
          The features, with one feature map for each entry of `layers`, in that order.

        Raises:
          UserError: If an index is out of range, if the model has no feature maps, or if its
            weights do not support the size of `pixels`.
        """
        indices = tuple(self._normalize_layer_index(index) for index in layers)
        model = self._resize_model(pixels.shape[1:3]) if pixels.ndim == 4 else self
        return model._compute_features(pixels, key, indices)

    @property
    def feature_map_count(self) -> int:
        """The number of blocks or stages that `extract_features` can return."""
        raise NotImplementedError

    def _compute_features(
        self, pixels: Pixels, key: Array | None, layers: tuple[int, ...]
    ) -> BackboneFeatures:
        """Implements `extract_features` at `spec.image_size`, for non-negative `layers`."""
        raise NotImplementedError

    def _resize_positions(self, original_spec: Any) -> None:
        """Replaces parameters that have the shapes of `original_spec` by interpolated ones."""

    def _normalize_layer_index(self, index: int) -> int:
        count = self.feature_map_count
        if not count:
            raise UserError(
                f"A {type(self).__name__} has no spatial feature maps. Pass layers=() to get its "
                "pooled features."
            )
        if not isinstance(index, numbers.Integral) or not -count <= index < count:
            raise UserError(f"layers must be integers from {-count} to {count - 1}, not {index}.")
        return int(index) % count

    def _resize_model(self, image_size: tuple[int, ...]) -> Self:
        """Returns a copy for `image_size` that shares variables, so BatchNorm updates persist."""
        original_size = self.spec.image_size
        if image_size == original_size:
            return self
        if not self.spec.is_resizable or getattr(self.spec, "positions", None) == "relative":
            raise UserError(
                "This model has a fixed input size, because its weights depend on the patch "
                "count. Pass pixels of {}x{}, not {}x{}.".format(*original_size, *image_size)
            )
        spec = dataclasses.replace(self.spec, image_size=image_size)
        model = nnx.clone(self, variables=False)
        module: Any
        for _, module in list(nnx.iter_modules(model)):
            if vars(module).get("spec") == self.spec:
                module.spec = spec
            if grid := vars(module).get("grid"):
                axes = zip(grid, image_size, original_size, strict=True)
                module.grid = tuple(length * new // old for length, new, old in axes)
        model._resize_positions(self.spec)
        return model
