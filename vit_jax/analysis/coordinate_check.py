"""The coordinate check of muP (Yang et al., 2022): how far training moves each layer's outputs."""

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.models.description import Model


def compute_activation_changes(before: Model, after: Model, pixels: Array) -> dict[str, float]:
    """Returns the RMS difference between two models' first blocks, last blocks and logits."""

    @jax.jit
    def compute_activations(model: Model, pixels: Array) -> dict[str, Array]:
        first, last = model.extract_features(pixels, layers=(0, -1)).feature_maps
        return {"first_block": first, "last_block": last, "logits": model(pixels)}

    old, new = (compute_activations(model, pixels) for model in (before, after))
    return {x: float(jnp.sqrt(jnp.square(new[x] - old[x]).mean(dtype=jnp.float32))) for x in old}
