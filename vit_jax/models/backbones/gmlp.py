"""gMLP (Liu et al., 2021): half of an MLP's hidden layer, mixed across tokens, gates the other."""

import dataclasses

from flax import nnx
from jax.nn.initializers import normal, ones

from vit_jax import ops
from vit_jax.errors import UserError
from vit_jax.layers.block import Block
from vit_jax.layers.dense import Dense
from vit_jax.layers.norms import LayerNorm
from vit_jax.layers.token_mixing import TokenDense
from vit_jax.models import vit
from vit_jax.models.backbone import Tokens
from vit_jax.models.vit_spec import FixedGridSpec
from vit_jax.ops import GeluForm, gelu

_GATE_KERNEL_INIT = normal(1e-6)
_GATE_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class GmlpSpec(FixedGridSpec):
    gelu: GeluForm = "exact"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mlp_width % 2:
            raise UserError(f"A gMLP needs an even mlp_width, not {self.mlp_width}.")


VARIANTS = {
    f"gMLP-{size}/16": GmlpSpec(depth=30, width=width, mlp_width=6 * width, patch_size=16)
    for size, width in {"Ti": 128, "S": 256, "B": 512}.items()
}


class GatedMlp(nnx.Module):
    def __init__(self, spec: GmlpSpec, rngs: nnx.Rngs):
        token_count, gate_width, dtype = spec.token_count, spec.mlp_width // 2, spec.dtype
        self.gelu = spec.gelu
        self.up = Dense(spec.width, 2 * gate_width, rngs=rngs, dtype=dtype)
        self.norm = LayerNorm(gate_width, _GATE_EPSILON)
        # The gate is initialized to 1, so the block is initially a standard MLP.
        self.gate = TokenDense(
            token_count,
            token_count,
            rngs=rngs,
            dtype=dtype,
            kernel_init=_GATE_KERNEL_INIT,
            bias_init=ones,
        )
        self.down = Dense(gate_width, spec.width, rngs=rngs, dtype=dtype)

    def __call__(self, x: Tokens, first: int | None = None) -> Tokens:
        gate_width = len(self.down.kernel)
        halves = (self.up(x, columns) for columns in (slice(gate_width), slice(gate_width, None)))
        gated, gates = (gelu(y, self.gelu, self.up.dtype) for y in halves)
        return self.down(gated * self.gate(self.norm(ops.prevent_fusion(gates))))[:, :first]


def _create_block(spec: GmlpSpec, index: int, rngs: nnx.Rngs) -> Block:
    mixer = GatedMlp(spec, rngs)
    return Block(spec.width, mixer, None, epsilon=spec.norm_epsilon, dropout=spec.dropout)


def build_model(spec: GmlpSpec, rngs: nnx.Rngs) -> vit.ViT:
    return vit.ViT(spec, rngs, _create_block)
