"""The paper's Axial-ViT (Appendix D.6): each block attends along rows, and then along columns."""

import dataclasses
import re
from collections.abc import Callable
from typing import Literal

from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax.fields import parse_dataclass
from vit_jax.layers.dropout import split_key
from vit_jax.models import vit, vit_layers, vit_spec

VARIANT_NAMES = ["AxialViT-B/32", "AxialViT-B/16"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AxialSpec(vit_spec.ViTSpec):
    pool: Literal["mean"] = "mean"  # A class token has no row or column.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_full_grid("An Axial-ViT")
        self.reject_extended_options("An Axial-ViT")


def parse_model_name(name: str) -> AxialSpec | None:
    match = re.fullmatch(r"(?i:Axial-?)(.+)", name)
    spec = match and vit_spec.parse_model_name(match[1])
    return parse_dataclass(AxialSpec, vars(spec) | {"pool": "mean"}) if spec else None


class AxisMixer(nnx.Module):
    """Applies a token mixer to each row, or each column, as a separate sequence."""

    def __init__(
        self, mixer: Callable[..., Array], grid: tuple[int, int], axis: Literal["row", "column"]
    ):
        self.mixer = mixer
        self.grid = grid
        self.axis = axis

    def __call__(
        self, x: Float[Array, "batch tokens width"], first: int | None = None
    ) -> Float[Array, "batch first width"]:
        mixed_axis = 2 if self.axis == "row" else 1
        sequences = x.reshape(x.shape[0], *self.grid, x.shape[-1]).swapaxes(mixed_axis, 2)
        mixed = self.mixer(sequences.reshape(-1, *sequences.shape[2:])).reshape(sequences.shape)
        return mixed.swapaxes(mixed_axis, 2).reshape(x.shape)[:, :first]


class AxialBlock(nnx.Module):
    """Row attention, an MLP, column attention, and another MLP."""

    def __init__(self, spec: vit_spec.ViTSpec, index: int, rngs: nnx.Rngs):
        self.rows, self.columns = (
            vit_layers.create_transformer_block(spec, index, rngs) for _ in range(2)
        )
        self.rows.token_mixer = AxisMixer(self.rows.token_mixer, spec.grid, "row")
        self.columns.token_mixer = AxisMixer(self.columns.token_mixer, spec.grid, "column")

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        key: Array | None = None,
        first: int | None = None,
        drop_rate: float | None = None,
    ) -> Float[Array, "batch first width"]:
        row_key, column_key = split_key(key, 2)
        return self.columns(self.rows(x, row_key, None, drop_rate), column_key, first, drop_rate)


def build_model(spec: AxialSpec, rngs: nnx.Rngs) -> vit.ViT:
    return vit.ViT(spec, rngs, AxialBlock)
