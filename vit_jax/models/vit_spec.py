"""A ViT's sizes and options."""

import dataclasses
import math
import re
from typing import Literal

from vit_jax.errors import UserError, create_conflict_error
from vit_jax.fields import Size, parse_dataclass, require_at_least
from vit_jax.models.spec import MAX_DEPTH, Spec
from vit_jax.ops import GeluForm

Positions = Literal["learned", "learned-2d", "relative", "sincos", "sincos-1d", "none"]
PositionResize = Literal["bilinear-corners", "bicubic", "bicubic-antialias"]

MAX_TOKENS = 2**15
_MAX_REGISTERS = 1024
_EXTENDED_OPTIONS = (
    "class_token registers patch_bias patch_norm input_norm rms_norm layer_scale qk_norm "
    "attention_norm mlp mlp_norm projection_bias rope final_norm pools_prefix".split()
)
_POSITION_WIDTH_DIVISORS = {"sincos": 4, "sincos-1d": 2, "learned-2d": 2}

# Depth, width, MLP width and heads: Table 1, with the later Ti, S, g and G.
SIZES = {
    "Ti": (12, 192, 768, 3),
    "S": (12, 384, 1536, 6),
    "B": (12, 768, 3072, 12),
    "L": (24, 1024, 4096, 16),
    "H": (32, 1280, 5120, 16),
    "g": (40, 1408, 6144, 16),
    "G": (48, 1664, 8192, 16),
}
VARIANT_NAMES = [
    f"ViT-{variant}" for variant in "Ti/16 S/32 S/16 B/32 B/16 B/8 L/32 L/16 H/14 g/14 G/14".split()
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTSpec(Spec):
    """The hyperparameters of a ViT, and of the families that reuse its encoder."""

    depth: int
    width: int
    mlp_width: int
    heads: int
    patch_size: int
    # "token+mean" concatenates the class token and the mean of the patches.
    pool: Literal["token", "mean", "map", "token+mean"] = "token"
    positions: Positions = "learned"
    # "once": after the stem. Otherwise before every block, from its own or a shared table.
    positions_added: Literal["once", "each", "shared"] = "once"
    distillation: Literal["none", "token", "head"] = "none"  # DeiT's token, or it and its head.
    pre_logits: bool = False  # The tanh layer of the pre-training head.
    head_bias: float = 0.0
    dropout: float = 0.0
    stochastic_depth: float = 0.0  # The last block's rate; it increases linearly from 0.
    patch_dropout: float = 0.0
    merging: float = 0.0  # The fraction of the patches that each of three merges removes.
    full_grid: Size | None = None  # The grid that sin-cos positions span at reduced resolution.
    initial_deviation: float | None = None  # If set, the standard deviation of every kernel.
    # Implementations differ in these fields, so checkpoints store them.
    gelu: GeluForm = "tanh"
    norm_epsilon: float = 1e-6
    qkv_bias: bool = True
    position_resize: PositionResize = "bilinear-corners"
    # Options of later ViTs. The defaults are the paper's model.
    class_token: bool = False  # Adds a class token even if `pool` does not read it.
    registers: int = 0
    patch_bias: bool = True
    patch_norm: bool = False  # Normalizes the patch embeddings.
    input_norm: bool = False  # Normalizes the tokens after adding positions, as in CLIP.
    rms_norm: bool = False
    layer_scale: float | None = None  # The initial value.
    qk_norm: bool = False
    attention_norm: bool = False  # A norm before the attention's output projection.
    mlp: Literal["gelu", "swiglu"] = "gelu"
    mlp_norm: bool = False  # A norm before the MLP's second layer.
    projection_bias: bool = True  # In the attention's output projection and in the MLP.
    rope: Literal["none", "axial", "axial-xy", "dinov3"] = "none"
    rope_base: float = 100.0
    rope_grid: Size | None = None  # Axial coordinates are rescaled to the extent of this grid.
    rope_offset: float = 0.0  # The first row's and column's axial coordinate.
    final_norm: Literal["tokens", "pooled", "none"] = "tokens"
    pools_prefix: bool = False  # Whether "mean" and "map" include the prefix tokens.
    pool_heads: int | None = None  # Of "map". The default is `heads`.
    pool_mlp_width: int | None = None  # Of "map". The default is `mlp_width`.

    def __post_init__(self) -> None:
        super().__post_init__()
        size_fields = ("depth", "width", "mlp_width", "heads", "patch_size")
        require_at_least(1, **{name: getattr(self, name) for name in size_fields})
        if self.width % self.heads:
            raise UserError(f"The model's {self.heads} heads must divide its width, {self.width}.")
        require_at_least(0, initial_deviation=self.initial_deviation, registers=self.registers)
        require_at_least(1, pool_heads=self.pool_heads, pool_mlp_width=self.pool_mlp_width)
        require_at_least(1, rope_base=self.rope_base)
        if self.registers > _MAX_REGISTERS:
            raise UserError(f"registers is limited to {_MAX_REGISTERS}, not {self.registers}.")
        if self.width % (self.pool_heads or 1):
            raise UserError(f"pool_heads={self.pool_heads} must divide the width, {self.width}.")
        if self.rope != "none" and (head_dim := self.width // self.heads) % 4:
            raise UserError(f"rope={self.rope} needs a head width divisible by 4, not {head_dim}.")
        for name in ("dropout", "stochastic_depth", "patch_dropout", "merging"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 0 and less than 1.")
        if self.width % (divisor := _POSITION_WIDTH_DIVISORS.get(self.positions, 1)):
            raise UserError(
                f"positions={self.positions} needs a width divisible by {divisor}, "
                f"not {self.width}."
            )
        self._validate_option_combinations()
        self.require_divisible_image_size("Patch size")
        if self.depth > MAX_DEPTH or math.prod(self.grid) > MAX_TOKENS:
            raise UserError(
                f"A ViT is limited to {MAX_DEPTH} blocks and {MAX_TOKENS:,} patches, but this has "
                f"{self.depth:,} and {math.prod(self.grid):,}."
            )

    def _validate_option_combinations(self) -> None:
        has_table = self.positions not in ("none", "relative")
        is_added_per_block = self.positions_added != "once"
        drops_patches, has_distillation = self.patch_dropout > 0, self.distillation != "none"
        conflicts = {
            ("positions_added", "positions"): is_added_per_block and not has_table,
            ("patch_dropout", "positions_added"): drops_patches and is_added_per_block,
            ("patch_dropout", "positions"): drops_patches and self.positions == "relative",
            ("distillation", "pool"): has_distillation and self.pool != "token",
            ("distillation", "pre_logits"): self.distillation == "head" and self.pre_logits,
            ("distillation", "registers"): has_distillation and self.registers > 0,
            ("distillation", "final_norm"): has_distillation and self.final_norm == "pooled",
            ("rope", "patch_dropout"): self.rope != "none" and drops_patches,
            ("rope", "positions"): self.rope != "none" and self.positions == "relative",
            ("rope_base", "rope"): self.rope_base != ViTSpec.rope_base and self.rope == "none",
            ("rope_grid", "rope"): bool(self.rope_grid) and not self.rope.startswith("axial"),
            ("rope_offset", "rope"): bool(self.rope_offset) and not self.rope.startswith("axial"),
            ("pools_prefix", "pool"): self.pools_prefix and self.pool.startswith("token"),
            ("pre_logits", "pool"): self.pre_logits and self.pool == "token+mean",
            ("final_norm", "pool"): self.final_norm == "pooled" and self.pool == "token+mean",
            ("pool_heads", "pool"): bool(self.pool_heads) and self.pool != "map",
            ("pool_mlp_width", "pool"): bool(self.pool_mlp_width) and self.pool != "map",
        }
        for names in filter(conflicts.get, conflicts):
            raise create_conflict_error(*(f"{name}={getattr(self, name)}" for name in names))

    def reject_extended_options(self, subject: str) -> None:
        """Raises a `UserError` that names the options of later ViTs, if any is set."""
        if options := self.extended_options:
            raise UserError(f"{subject} does not support {', '.join(options)}.")

    @property
    def extended_options(self) -> list[str]:
        """The options of later ViTs that differ from the paper's model, as NAME=VALUE."""
        names = [x for x in _EXTENDED_OPTIONS if getattr(self, x) != getattr(ViTSpec, x)]
        is_later_pool = self.pool not in ("token", "mean")
        return [f"{x}={getattr(self, x)}" for x in names + ["pool"] * is_later_pool]

    @property
    def has_class_token(self) -> bool:
        return self.class_token or self.pool.startswith("token")

    def require_unordered_patches(self) -> None:
        """Raises a `UserError` if the blocks depend on a token's index in the sequence."""
        if self.positions == "relative" or self.positions_added != "once":
            name = "positions" if self.positions == "relative" else "positions_added"
            raise UserError(f"A model with {name}={getattr(self, name)} needs every patch.")

    def require_full_grid(self, model_name: str) -> None:
        """Raises a `UserError` for options that a model of the full patch grid cannot support."""
        if self.patch_dropout or self.positions == "relative":
            option = "patch_dropout" if self.patch_dropout else "positions=relative"
            raise UserError(f"{model_name} needs the full patch grid, so it cannot have {option}.")

    @property
    def stride(self) -> int:
        return self.patch_size

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.stride, self.image_size[1] // self.stride

    @property
    def prefix_token_count(self) -> int:
        """The number of class, distillation and register tokens, which precede the patches."""
        return self.has_class_token + (self.distillation != "none") + self.registers

    @property
    def requires_float32_residuals(self) -> bool:
        """True if a residual branch ends in a norm, whose output is float32 even in inference."""
        return False

    @property
    def pooled_token_count(self) -> int | None:
        """The number of prefix tokens that pooling averages, or None if it reads the patches."""
        return None if self.pool != "token" else 1 + (self.distillation == "head")

    @property
    def token_count(self) -> int:
        return self.prefix_token_count + math.prod(self.grid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StemmedSpec(ViTSpec):
    """For DeiT-style models with a custom stem. `patch_size` is the total stride of the stem."""

    patch_size: int = 16
    stem_width: int = 64
    gelu: GeluForm = "exact"
    position_resize: PositionResize = "bicubic"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, stem_width=self.stem_width)
        self.reject_extended_options("This family")
        if self.patch_size % 4:
            raise UserError(f"This stem needs a patch_size that 4 divides, not {self.patch_size}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionFreeSpec(ViTSpec):
    heads: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_full_grid("A model without attention")
        self.reject_extended_options("A model without attention")
        if self.heads != 1:
            raise UserError("A model without attention has no heads. Do not set heads.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixedGridSpec(AttentionFreeSpec):
    """For models with per-token weights, which need no position embeddings."""

    pool: Literal["mean"] = "mean"
    positions: Literal["none"] = "none"

    @property
    def is_resizable(self) -> bool:
        return False


def parse_model_name(name: str) -> ViTSpec | None:
    """Returns the spec for a name such as "ViT-B/16", with any patch size, or None."""
    match = re.fullmatch(r"(?i:ViT)-(\w+?)[/_](\d+)", name)
    size = match and (SIZES.get(match[1]) or SIZES.get(match[1].capitalize()))
    if not (match and size):
        return None
    depth, width, mlp_width, heads = size
    patch_size = int(match[2])
    resolution = math.ceil(224 / max(patch_size, 1)) * patch_size or 224
    dimensions = dict(
        depth=depth, width=width, mlp_width=mlp_width, heads=heads, patch_size=patch_size
    )
    return parse_dataclass(ViTSpec, dimensions | {"image_size": resolution})
