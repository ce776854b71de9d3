"""The Transformer encoder block."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax.layers.dropout import dropout, split_key, stochastic_depth
from vit_jax.layers.norms import LayerNorm, NormFactory
from vit_jax.runtime import sharding


class Block(nnx.Module):
    """Two pre-norm residual branches, which mix tokens and then channels (ViT paper, Eq. 2, 3).

    Args:
        width: The number of features in the residual stream.
        token_mixer: Called as `token_mixer(x, first)`, like `SelfAttention`.
        channel_mixer: Called as `channel_mixer(x, key)`, like `Mlp`. None omits the branch.
        epsilon: The epsilon of the layer norms.
        dropout: The dropout rate on each branch's output.
        post_norm: If true, each norm follows the residual addition, as in BERT.
        norm: Creates the norms. The default is a LayerNorm with `epsilon`.
        layer_scale: If set, the initial value of a learned per-feature scale on each branch.
    """

    def __init__(
        self,
        width: int,
        token_mixer: Callable[..., Array],
        channel_mixer: Callable[[Array, Array | None], Array] | None,
        *,
        epsilon: float = 1e-6,
        dropout: float = 0.0,
        post_norm: bool = False,
        norm: NormFactory | None = None,
        layer_scale: float | None = None,
    ):
        self.dropout, self.post_norm = dropout, post_norm
        norm = norm or functools.partial(LayerNorm, epsilon=epsilon)
        self.token_norm = norm(width)
        self.token_mixer = token_mixer
        self.channel_norm = norm(width) if channel_mixer else None
        self.channel_mixer = channel_mixer
        self.token_scale = _create_layer_scale(width, layer_scale)
        self.channel_scale = _create_layer_scale(width, layer_scale if channel_mixer else None)

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        key: Array | None = None,
        first: int | None = None,
        drop_rate: float | None = None,
        **mixer_inputs: Any,
    ) -> Float[Array, "batch first width"]:
        """Applies both residual branches.

        Args:
            x: The input tokens.
            key: The PRNG key for dropout and stochastic depth. None disables both.
            first: If set, only the outputs of `x[:, :first]` are computed.
            drop_rate: The stochastic depth rate. It is an argument so that all blocks have the
                same pytree structure.
            **mixer_inputs: Keyword arguments for `token_mixer`.

        Returns:
            The output tokens.
        """
        token_key, channel_key, mixer_key = split_key(key, 3)
        batch, _, width = x.shape
        # The residual stream is kept 2-D. With three axes, XLA's GPU backend selects a
        # batch-minor layout and transposes it around every matmul.
        residual = sharding.constrain_batch_sharding(x.reshape(-1, width))
        pre_norm, post_norm = self._get_pre_and_post_norm(self.token_norm)
        branch = self.token_mixer(pre_norm(residual).reshape(x.shape), first, **mixer_inputs)
        residual = residual if first is None else x[:, :first].reshape(-1, width)
        branch = self._scale_and_regularize(branch, self.token_scale, drop_rate, token_key)
        residual = post_norm(residual + branch.reshape(residual.shape))
        if self.channel_mixer:
            pre_norm, post_norm = self._get_pre_and_post_norm(self.channel_norm)
            branch = self.channel_mixer(pre_norm(residual).reshape(batch, -1, width), mixer_key)
            branch = self._scale_and_regularize(branch, self.channel_scale, drop_rate, channel_key)
            residual = post_norm(residual + branch.reshape(residual.shape))
        return residual.reshape(batch, -1, width)

    def _get_pre_and_post_norm(
        self, norm: Any
    ) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        return (jnp.asarray, norm) if self.post_norm else (norm, jnp.asarray)

    def _scale_and_regularize(
        self, branch: Array, scale: nnx.Param | None, drop_rate: float | None, key: Array | None
    ) -> Array:
        if scale is not None:
            branch = (branch * scale[...]).astype(branch.dtype)
        dropout_key, depth_key = split_key(key, 2)
        branch = dropout(branch, self.dropout, dropout_key)
        return stochastic_depth(branch, drop_rate, depth_key)


def _create_layer_scale(width: int, initial_value: float | None) -> nnx.Param | None:
    return None if initial_value is None else nnx.Param(jnp.full(width, initial_value, jnp.float32))
