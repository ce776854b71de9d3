"""Forward hooks, which capture hidden states and attention weights at trace time.

With no hook registered, they add nothing to the traced program.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from jax import Array
from jaxtyping import Float

Grid = tuple[int, int]
AttentionWeights = Float[Array, "sequences heads queries keys"]
LayerHook = Callable[[Array, Grid | None], None]
AttentionHook = Callable[[AttentionWeights], None]

_HOOKS: contextvars.ContextVar[tuple[tuple[LayerHook | None, AttentionHook | None], ...]]
_HOOKS = contextvars.ContextVar("hooks", default=())


@contextlib.contextmanager
def register_hooks(
    on_layer: LayerHook | None = None, on_attention: AttentionHook | None = None
) -> Iterator[None]:
    """Registers forward hooks for the duration of the context.

    Enter the context inside a jitted function, not around one: a cached trace runs no hooks.

    Args:
        on_layer: Called with each layer's output and the grid of its patch tokens, if any.
        on_attention: Called with each attention layer's weights.
    """
    reset_token = _HOOKS.set((*_HOOKS.get(), (on_layer, on_attention)))
    try:
        yield
    finally:
        _HOOKS.reset(reset_token)


def has_hooks() -> bool:
    """Returns whether any hook is registered."""
    return bool(_HOOKS.get())


def has_attention_hooks() -> bool:
    return any(on_attention for _, on_attention in _HOOKS.get())


def run_layer_hooks(output: Array, grid: Grid | None) -> None:
    for on_layer, _ in _HOOKS.get():
        if on_layer:
            on_layer(output, grid)


def run_attention_hooks(weights: AttentionWeights) -> None:
    for _, on_attention in _HOOKS.get():
        if on_attention:
            on_attention(weights)
