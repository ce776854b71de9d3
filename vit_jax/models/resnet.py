"""ResNets: BiT (Kolesnikov et al., 2020), and the original ResNets of He et al. (2016).

BiT has GroupNorm and weight standardization, and the ViT authors' code has two versions of it. The
public weights are v2, with the norm before each convolution; the hybrids' stems are v1, with
the norm after it. The original ResNets are v1 with BatchNorm.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import zeros

from vit_jax import ops
from vit_jax.errors import UserError
from vit_jax.layers.convolution import Conv, Standardization
from vit_jax.layers.dense import Dense
from vit_jax.layers.norms import GROUP_NORM_GROUP_COUNT, BatchNorm, GroupNorm
from vit_jax.layers.stack import run_layers
from vit_jax.layers.windows import FeatureMap
from vit_jax.models.backbone import Backbone, BackboneFeatures, Features
from vit_jax.models.spec import MAX_DEPTH, Pixels, Spec

UNIT_COUNTS = {
    "26": (2, 2, 2, 2),
    "50": (3, 4, 6, 3),
    "101": (3, 4, 23, 3),
    "152": (3, 8, 36, 3),
    "200": (3, 24, 36, 3),
}
VARIANT_NAMES = [f"BiT-R{x}" for x in "50x1 50x2 50x3 101x1 101x3 152x1 152x2 152x4 200x3".split()]

# Overrides for BiT v2 and the original ResNets. The defaults of `ResNetSpec` are those of BiT v1.
BIT_V2_OPTIONS: dict[str, Any] = dict(
    preactivation=True,
    standardisation="variance",
    standardisation_epsilon=1e-10,
    group_norm_epsilon=1e-5,
    pool_padding="zeros",
)
BATCH_NORM_OPTIONS: dict[str, Any] = dict(stem_width=64, norm="batch", standardisation="none")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetSpec(Spec):
    """The hyperparameters of a ResNet."""

    units: tuple[int, ...]  # The number of residual units in each stage.
    stem_width: int
    unit: Literal["bottleneck", "basic"] = "bottleneck"
    widening: float = 1.0  # The multiplier of a bottleneck's inner width.
    norm: Literal["group", "batch"] = "group"
    preactivation: bool = False
    # Implementations differ in these fields, so checkpoints store them.
    standardisation: Standardization = "deviation"
    standardisation_epsilon: float = 1e-5
    group_norm_epsilon: float = 1e-6
    pool_padding: Literal["ignored", "zeros"] = "ignored"

    def __post_init__(self) -> None:
        super().__post_init__()
        divisor = GROUP_NORM_GROUP_COUNT if self.norm == "group" else 1
        widths = {"stem_width": self.stem_width, "widening x stem_width": self.get_inner_width(0)}
        for name, width in widths.items():
            if width < 1 or width % divisor:
                raise UserError(f"{name} must be a positive multiple of {divisor}, not {width}.")
        if len(self.units) > 5 or sum(self.units) > MAX_DEPTH or min(self.units, default=1) < 1:
            raise UserError(f"A ResNet has up to 5 stages and {MAX_DEPTH} units, not {self.units}.")
        if self.unit == "basic" and (self.preactivation or self.widening != 1):
            raise UserError("preactivation and widening need unit=bottleneck.")

    @property
    def trunk_stride(self) -> int:
        return 4 * 2 ** max(len(self.units) - 1, 0)

    @property
    def is_bit(self) -> bool:
        is_standardized = self.standardisation != "none" and self.norm == "group"
        return is_standardized and (self.unit, self.widening) == ("bottleneck", 1)

    @property
    def has_symmetric_padding(self) -> bool:
        """False for Google's v1, which uses TensorFlow's asymmetric "SAME" padding."""
        return self.preactivation or self.norm == "batch"

    def get_inner_width(self, stage: int) -> int:
        """Returns the channel count of the 3x3 convolutions at index `stage`."""
        return round(self.widening * self.stem_width) * 2**stage


VARIANTS = {
    "ResNet-18": ResNetSpec(units=UNIT_COUNTS["26"], unit="basic", **BATCH_NORM_OPTIONS),
    "ResNet-34": ResNetSpec(units=UNIT_COUNTS["50"], unit="basic", **BATCH_NORM_OPTIONS),
    **{
        f"ResNet-{x}": ResNetSpec(units=UNIT_COUNTS[x], **BATCH_NORM_OPTIONS)
        for x in ("26", "50", "101", "152")
    },
}


def parse_model_name(name: str) -> ResNetSpec | None:
    """Returns the spec for a name such as "BiT-R50x1", or None."""
    match = re.fullmatch(r"(?i)BiT-R(\d+)x(\d+)", name)
    if not (match and match[1] in UNIT_COUNTS):
        return None
    return ResNetSpec(units=UNIT_COUNTS[match[1]], stem_width=64 * int(match[2]), **BIT_V2_OPTIONS)


class UnitPosition(NamedTuple):
    """A residual unit's position in the network, and its input channel count."""

    stage: int
    unit_index: int
    input_width: int

    @property
    def stride(self) -> int:
        return 2 if self.stage and not self.unit_index else 1


def create_conv(spec: ResNetSpec, rngs: nnx.Rngs, *sizes: int) -> Conv:
    return Conv(
        *sizes,
        rngs=rngs,
        standardisation=spec.standardisation,
        epsilon=spec.standardisation_epsilon,
        symmetric=spec.has_symmetric_padding,
        dtype=spec.dtype,
    )


def create_norm(spec: ResNetSpec, width: int, scale: float = 1) -> GroupNorm | BatchNorm:
    if spec.norm == "batch":
        return BatchNorm(width, scale)
    return GroupNorm(width, spec.group_norm_epsilon, scale)


class ResidualUnit(nnx.Module):
    """A shortcut plus 1x1, 3x3 and 1x1 convolutions, or two 3x3 convolutions in a basic unit.

    `spatial(input_width, output_width, stride)` creates a layer that replaces the first 3x3 one.
    """

    def __init__(
        self,
        spec: ResNetSpec,
        position: UnitPosition,
        rngs: nnx.Rngs,
        spatial: Callable[[int, int, int], Any] | None = None,
    ):
        conv_layer, norm_layer = (
            functools.partial(create_conv, spec, rngs),
            functools.partial(create_norm, spec),
        )
        spatial = spatial or (
            lambda input_width, output_width, stride: conv_layer(
                input_width, output_width, 3, stride
            )
        )
        input_width, inner_size, stride = (
            position.input_width,
            spec.get_inner_width(position.stage),
            position.stride,
        )
        self.preactivation, self.is_basic = spec.preactivation, spec.unit == "basic"
        self.width = inner_size if self.is_basic else 4 * spec.stem_width * 2**position.stage
        self.has_projection = input_width != self.width or stride != 1
        self.conv1 = (
            spatial(input_width, inner_size, stride)
            if self.is_basic
            else conv_layer(input_width, inner_size, 1)
        )
        self.conv2 = (
            conv_layer(inner_size, inner_size, 3)
            if self.is_basic
            else spatial(inner_size, inner_size, stride)
        )
        self.norm1 = norm_layer(input_width if spec.preactivation else inner_size)
        self.norm2 = norm_layer(inner_size, scale=0 if self.is_basic else 1)
        if not self.is_basic:
            self.conv3 = conv_layer(inner_size, self.width, 1)
            self.norm3 = (
                norm_layer(inner_size) if spec.preactivation else norm_layer(self.width, scale=0)
            )
        if self.has_projection:
            self.projection = conv_layer(input_width, self.width, 1, stride)
        if self.has_projection and not spec.preactivation:
            self.projection_norm = norm_layer(self.width)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        relu = jax.nn.relu
        if self.preactivation:
            y = relu(self.norm1(x))
            shortcut = self.projection(y).astype(jnp.float32) if self.has_projection else x
            y = self.conv2(relu(self.norm2(self.conv1(y))))
            return shortcut + self.conv3(relu(self.norm3(y)))
        shortcut = self.projection_norm(self.projection(x)) if self.has_projection else x
        y = self.norm2(self.conv2(relu(self.norm1(self.conv1(x)))))
        return relu(shortcut + (y if self.is_basic else self.norm3(self.conv3(relu(y)))))


class Parts(NamedTuple):
    """The replaceable components of a ResNet."""

    unit: Callable[[Any, UnitPosition, nnx.Rngs], Any] = (
        ResidualUnit  # Units have an output `width`.
    )
    stem: Callable[[Pixels], FeatureMap] | None = None
    pool: int | None = None  # The window and stride of the stem's max pooling, instead of 3 and 2.


class Trunk(nnx.Module):
    """The stem and the stages: from pixels to a feature map with `width` channels."""

    def __init__(self, spec: ResNetSpec, rngs: nnx.Rngs, parts: Parts | None = None):
        unit, stem, self.pool = parts or Parts()
        self.spec = spec
        self.width = spec.stem_width
        self.stem = stem or create_conv(spec, rngs, spec.channels, spec.stem_width, 7, 2)
        stages = range(len(spec.units))
        self.stages = nnx.List([nnx.List(self._create_units(unit, i, rngs)) for i in stages])
        # It follows the stem in v1, and the last stage in v2.
        self.norm = create_norm(spec, self.width if spec.preactivation else spec.stem_width)

    def _create_units(
        self, create_unit: Callable[..., Any], stage: int, rngs: nnx.Rngs
    ) -> Iterator[Any]:
        for unit_index in range(self.spec.units[stage]):
            yield (
                unit := create_unit(self.spec, UnitPosition(stage, unit_index, self.width), rngs)
            )
            self.width = unit.width

    def __call__(self, pixels: Pixels) -> FeatureMap:
        return self.compute_feature_maps(pixels)[-1]

    def compute_feature_maps(self, pixels: Pixels) -> list[FeatureMap]:
        """Returns the output of each stage, or that of the stem if there are no stages."""
        spec, x, maps = self.spec, self.stem(pixels), []
        x = self._apply_max_pool(x if spec.preactivation else jax.nn.relu(self.norm(x)))
        for units in self.stages:
            x = run_layers(lambda x, unit: unit(x), x, units, scan=spec.scan, remat=spec.remat)
            maps.append(x)
        return [*maps[:-1], jax.nn.relu(self.norm(x)) if spec.preactivation else x]

    def _apply_max_pool(self, x: FeatureMap) -> FeatureMap:
        if self.pool:
            return x if self.pool == 1 else ops.max_pool(x, self.pool, self.pool, "SAME")
        if not self.spec.has_symmetric_padding:
            return ops.max_pool(x, 3, 2, "SAME")
        if self.spec.pool_padding == "ignored":
            return ops.max_pool(x, 3, 2, ((1, 1), (1, 1)))
        return ops.max_pool(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), 3, 2, "VALID")


class ResNet(Backbone):
    """A ResNet with global average pooling.

    Args:
      spec: The sizes and options.
      rngs: The random streams for initialization.
      parts: Replacements for the residual unit, the stem or the stem's pooling.
    """

    def __init__(self, spec: ResNetSpec, rngs: nnx.Rngs, parts: Parts | None = None):
        self.spec = spec
        self.trunk = Trunk(spec, rngs, parts)
        if spec.num_classes:
            self.head = Dense(self.trunk.width, spec.num_classes, rngs=rngs, kernel_init=zeros)

    def features(self, pixels: Pixels, key: Array | None = None) -> Features:
        return self.feature_maps(pixels)[-1].mean((1, 2))

    def feature_maps(self, pixels: Pixels, key: Array | None = None) -> list[FeatureMap]:
        """Computes the output of every stage.

        Args:
          pixels: Normalized NHWC images of `spec.image_size`.
          key: Unused, because a ResNet is deterministic.

        Returns:
          NHWC feature maps, from the highest resolution to the lowest.
        """
        self.spec.check_input(pixels)
        return self.trunk.compute_feature_maps(pixels)

    @property
    def feature_map_count(self) -> int:
        return max(len(self.spec.units), 1)

    def _compute_features(
        self, pixels: Pixels, key: Array | None, layers: tuple[int, ...]
    ) -> BackboneFeatures:
        maps = self.feature_maps(pixels)
        return BackboneFeatures(maps[-1].mean((1, 2)), None, tuple(maps[i] for i in layers))
