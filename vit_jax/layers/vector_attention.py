"""SAN's vector attention (Zhao et al., 2020): an MLP computes a weight vector per neighbor."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from vit_jax.layers.dense import Dense
from vit_jax.layers.local_attention import CHANNELS_PER_GROUP
from vit_jax.layers.neighborhood_attention import (
    NeighborWeights,
    aggregate_neighbors,
    map_neighbors,
)
from vit_jax.layers.norms import BatchNorm
from vit_jax.layers.windows import FeatureMap


class VectorAttention(nnx.Module):
    """Local vector attention, which returns `width // 4` channels.

    Args:
        width: The number of input channels.
        window: The neighborhood's height and width.
        is_pairwise: If true, the MLP maps each query-key difference and relative position to
            logits for a softmax over the window. If false (patchwise), it maps the query and all
            keys of the window to all weights.
        rngs: The random streams for initialization.
        dtype: The compute dtype.
    """

    def __init__(
        self, width: int, window: int, *, is_pairwise: bool, rngs: nnx.Rngs, dtype: DTypeLike
    ):
        key_width, group_count = width // 16, width // 4 // CHANNELS_PER_GROUP
        self.window, self.is_pairwise = window, is_pairwise
        self.qk = Dense(width, 2 * key_width, rngs=rngs, dtype=dtype)
        self.values = Dense(width, width // 4, rngs=rngs, dtype=dtype)
        if is_pairwise:
            self.places = Dense(2, 2, rngs=rngs, bias_init=None)
            mlp_in_width, mlp_hidden_width, mlp_out_width = key_width + 2, key_width, group_count
        else:
            mlp_in_width, mlp_hidden_width, mlp_out_width = (
                key_width * (window**2 + 1),
                group_count,
                group_count * window**2,
            )
        self.norm1, self.norm2 = BatchNorm(mlp_in_width), BatchNorm(mlp_hidden_width)
        self.up = Dense(mlp_in_width, mlp_hidden_width, rngs=rngs, dtype=dtype, bias_init=None)
        self.down = Dense(mlp_hidden_width, mlp_out_width, rngs=rngs, dtype=dtype)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        q, k = jnp.split(self.qk(x), 2, axis=-1)
        if self.is_pairwise:
            weights = self._compute_pairwise_weights(q, k)
        else:
            weights = self._compute_patchwise_weights(q, k)
        return aggregate_neighbors(weights, self.values(x), self.window, padding_mode="reflect")

    def _compute_pairwise_weights(self, q: FeatureMap, k: FeatureMap) -> NeighborWeights:
        axes = (np.linspace(-1, 1, size, dtype=np.float32) for size in q.shape[1:3])
        positions = self.places(jnp.asarray(np.dstack(np.meshgrid(*axes, indexing="ij"))))
        q, k = (
            jnp.concatenate([y, jnp.broadcast_to(positions, (*y.shape[:3], 2))], -1) for y in (q, k)
        )
        logits = self._apply_mlp(q[..., None, :] - self._gather_window(k)).astype(jnp.float32)
        return jax.nn.softmax(jnp.moveaxis(logits, 3, 0), axis=0)

    def _compute_patchwise_weights(self, q: FeatureMap, k: FeatureMap) -> NeighborWeights:
        features = jnp.concatenate([q, self._gather_window(k).reshape(*q.shape[:3], -1)], axis=-1)
        return jnp.moveaxis(
            self._apply_mlp(features).reshape(*q.shape[:3], self.window**2, -1), 3, 0
        )

    def _gather_window(self, k: FeatureMap) -> Array:
        keys = map_neighbors(lambda key, _: key, k, self.window, padding_mode="reflect")
        return jnp.moveaxis(keys, 0, 3)

    def _apply_mlp(self, x: Array) -> Array:
        return self.down(jax.nn.relu(self.norm2(self.up(jax.nn.relu(self.norm1(x))))))
