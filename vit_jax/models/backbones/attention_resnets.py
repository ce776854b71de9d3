"""ResNets with attention: after some units, instead of the 3x3 convolutions, or in every layer."""

import dataclasses
import functools
from typing import Any, Literal

import jax
from flax import nnx

from vit_jax import ops
from vit_jax.errors import UserError
from vit_jax.fields import require_at_least
from vit_jax.layers.dense import Dense
from vit_jax.layers.local_attention import LocalRelation, StandAloneAttention, StandAloneStem
from vit_jax.layers.non_local import Affinity, CrissCross, NonLocal
from vit_jax.layers.relative_attention import AugmentedConv, AxialAttention
from vit_jax.layers.vector_attention import VectorAttention
from vit_jax.layers.windows import FeatureMap
from vit_jax.models.position_resizing import resize_axis_embedding
from vit_jax.models.resnet import (
    BATCH_NORM_OPTIONS,
    UNIT_COUNTS,
    Parts,
    ResidualUnit,
    ResNet,
    ResNetSpec,
    UnitPosition,
    create_conv,
    create_norm,
)

AttentionType = Literal[
    "non-local",
    "criss-cross",
    "stand-alone",
    "local-relation",
    "augmented",
    "axial",
    "pairwise",
    "patchwise",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionResNetSpec(ResNetSpec):
    attention: AttentionType
    heads: int = 8
    window: int = 7
    affinity: Affinity = "embedded"  # The pairwise function of a non-local block.
    attended_share: float = 0.1  # The fraction of an augmented convolution's channels that attend.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, heads=self.heads, window=self.window, stages=len(self.units))
        if not self.window % 2:
            raise UserError(f"window must be odd to have a center, not {self.window}.")
        if not 0 < self.attended_share <= 0.5:
            raise UserError("attended_share must be above 0, and at most 0.5.")
        if self.is_san and (self.stem_width % 32 or not self.preactivation):
            raise UserError("A SAN needs preactivation, and a stem_width that 32 divides.")
        has_heads = self.attention in ("stand-alone", "axial", "augmented")
        if has_heads and (self.get_inner_width(0) % (2 * self.heads) or self.stem_width % 4):
            raise UserError(
                f"With {self.heads} heads, the inner width ({self.get_inner_width(0)}) must be a "
                f"multiple of {2 * self.heads}, and stem_width a multiple of 4."
            )
        if self.attention in ("non-local", "augmented"):
            require_at_least(2, stages=len(self.units))  # The first stage has no attention.
        self.require_divisible_image_size("The model's stride of")

    @property
    def is_san(self) -> bool:
        return self.attention in ("pairwise", "patchwise")

    @property
    def stride(self) -> int:
        return 2 ** len(self.units) if self.is_san else self.trunk_stride

    def get_grid_size(self, stride: int) -> tuple[int, int]:
        return self.image_size[0] // stride, self.image_size[1] // stride


def _create_spec(
    attention: AttentionType, units: tuple[int, ...], **fields: Any
) -> AttentionResNetSpec:
    return AttentionResNetSpec(attention=attention, units=units, **BATCH_NORM_OPTIONS | fields)


_SAN_UNIT_COUNTS = {10: (2, 1, 2, 4, 1), 15: (3, 2, 3, 5, 2), 19: (3, 3, 4, 6, 3)}
_SASA_UNIT_COUNTS = {26: (1, 2, 4, 1), 38: (2, 3, 5, 2), 50: UNIT_COUNTS["50"]}
_SAN_ATTENTION_TYPES: tuple[AttentionType, ...] = ("pairwise", "patchwise")
VARIANTS = {
    **{f"NL-ResNet-{x}": _create_spec("non-local", UNIT_COUNTS[x]) for x in ("50", "101")},
    **{f"CC-ResNet-{x}": _create_spec("criss-cross", UNIT_COUNTS[x]) for x in ("50", "101")},
    **{
        f"SASA-ResNet-{x}": _create_spec("stand-alone", units)
        for x, units in _SASA_UNIT_COUNTS.items()
    },
    **{
        f"LR-Net-{x}": _create_spec("local-relation", UNIT_COUNTS[x], widening=100 / 64)
        for x in ("26", "50", "101")
    },
    "AA-ResNet-34": _create_spec("augmented", UNIT_COUNTS["50"], unit="basic", attended_share=0.25),
    **{f"AA-ResNet-{x}": _create_spec("augmented", UNIT_COUNTS[x]) for x in ("50", "101")},
    **{
        f"SAN{x}-{attention}": _create_spec(attention, units, preactivation=True)
        for attention in _SAN_ATTENTION_TYPES
        for x, units in _SAN_UNIT_COUNTS.items()
    },
    **{
        f"AxialResNet-{size}": _create_spec(
            "axial", UNIT_COUNTS["50"], stem_width=width, widening=2.0
        )
        for size, width in {"S": 32, "M": 48, "L": 64, "XL": 128}.items()
    },
}


class UnitWithContext(nnx.Module):
    def __init__(self, unit: ResidualUnit, context: NonLocal | CrissCross):
        self.unit, self.context, self.width = unit, context, unit.width

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return self.context(self.unit(x))


class SanUnit(nnx.Module):
    """A SAN unit. The first of each stage also halves the resolution and changes the width."""

    def __init__(self, spec: AttentionResNetSpec, position: UnitPosition, rngs: nnx.Rngs):
        self.width = spec.stem_width * (2 ** (position.stage + 1) if position.stage else 1)
        self.is_first = not position.unit_index
        if self.is_first:
            self.transition_norm = create_norm(spec, position.input_width)
            self.transition = create_conv(spec, rngs, position.input_width, self.width, 1)
        self.norm1, self.norm2 = create_norm(spec, self.width), create_norm(spec, self.width // 4)
        self.attention = VectorAttention(
            self.width,
            spec.window if position.stage else 3,
            is_pairwise=spec.attention == "pairwise",
            rngs=rngs,
            dtype=spec.dtype,
        )
        self.out = Dense(self.width // 4, self.width, rngs=rngs, dtype=spec.dtype)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        relu = jax.nn.relu
        if self.is_first:
            x = ops.max_pool(relu(self.transition_norm(x)), 2, 2, "VALID")
            x = self.transition(x).astype("float32")
        return x + self.out(relu(self.norm2(self.attention(relu(self.norm1(x))))))


class RelationStem(nnx.Module):
    def __init__(self, spec: AttentionResNetSpec, rngs: nnx.Rngs):
        width = spec.stem_width
        self.conv = create_conv(spec, rngs, spec.channels, width, 1)
        self.norm = create_norm(spec, width)
        self.relation = LocalRelation(
            width, width, 2, window=spec.window, rngs=rngs, dtype=spec.dtype
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        return self.relation(jax.nn.relu(self.norm(self.conv(x))))


def _get_attention_factory(
    spec: AttentionResNetSpec, position: UnitPosition, rngs: nnx.Rngs
) -> Any:
    """Returns the constructor of a unit's attention layer, or None to keep its convolution."""
    bind = functools.partial(functools.partial, rngs=rngs, dtype=spec.dtype)
    stride = 4 << position.stage
    match spec.attention:
        case "stand-alone":
            return bind(StandAloneAttention, heads=spec.heads, window=spec.window)
        case "local-relation":
            return bind(LocalRelation, window=spec.window)
        case "axial":
            return bind(
                AxialAttention, heads=spec.heads, grid=spec.get_grid_size(stride // position.stride)
            )
        case "augmented" if position.stage:  # The largest grid is halved, to save memory.
            grid = spec.get_grid_size(min(max(stride, 16), spec.stride))
            return bind(
                AugmentedConv, heads=spec.heads, grid=grid, attention_fraction=spec.attended_share
            )
    return None


def _create_unit(spec: AttentionResNetSpec, position: UnitPosition, rngs: nnx.Rngs) -> Any:
    unit = ResidualUnit(spec, position, rngs, _get_attention_factory(spec, position, rngs))
    unit_count = spec.units[position.stage]
    options: dict[str, Any] = {"rngs": rngs, "dtype": spec.dtype}
    if spec.attention == "non-local" and position.stage in (1, 2):
        # The second stage has two evenly spaced non-local blocks, and the third has three.
        block_count, index = position.stage + 1, position.unit_index
        interval = max(1, unit_count // block_count)
        if (index + 1) % interval == 0 and index < interval * block_count:
            return UnitWithContext(unit, NonLocal(unit.width, spec.affinity, **options))
    penultimate_unit = min(2, len(spec.units) - 1), max(unit_count - 2, 0)  # In the third stage.
    if spec.attention == "criss-cross" and position[:2] == penultimate_unit:
        return UnitWithContext(unit, CrissCross(unit.width, **options))
    return unit


class AttentionResNet(ResNet):
    """A ResNet whose relative position embeddings can depend on the input size."""

    def _resize_positions(self, original_spec: AttentionResNetSpec) -> None:
        tables: Any
        for _, module in list(nnx.iter_modules(self)):
            if isinstance(module, AugmentedConv):
                tables = (module, "row_offsets"), (module, "column_offsets")
            elif isinstance(module, AxialAttention):
                tables = (module.columns, "offsets"), (module.rows, "offsets")
            else:
                continue
            sizes = zip(tables, self.spec.image_size, original_spec.image_size, strict=True)
            for (owner, name), new_size, old_size in sizes:
                table = getattr(owner, name)
                length = (len(table) + 1) // 2 * new_size // old_size
                table = resize_axis_embedding(table, 2 * length - 1, "bilinear-corners")
                setattr(owner, name, table)


def build_model(spec: AttentionResNetSpec, rngs: nnx.Rngs) -> ResNet:
    parts = Parts(_create_unit)
    if spec.is_san:
        parts = Parts(SanUnit, create_conv(spec, rngs, spec.channels, spec.stem_width, 1), pool=1)
    elif spec.attention == "stand-alone":
        stem = StandAloneStem(spec.channels, spec.stem_width, rngs=rngs, dtype=spec.dtype)
        parts = Parts(_create_unit, stem, pool=stem.BLOCK_SIZE)
    elif spec.attention == "local-relation":
        parts = Parts(_create_unit, RelationStem(spec, rngs))
    return AttentionResNet(spec, rngs, parts)
