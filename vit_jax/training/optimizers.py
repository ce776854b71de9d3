"""Builds the optax transformation that a config describes."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from vit_jax.models import lora
from vit_jax.models.weights import Weights
from vit_jax.training import parameter_groups
from vit_jax.training.config import OptimizerConfig
from vit_jax.training.muon import scale_by_muon
from vit_jax.training.schedules import StepHyperparameters


def create_optimizer(
    config: OptimizerConfig,
    names: Collection[str],
    hyperparameters: StepHyperparameters,
    update_factors: Mapping[str, float] | None = None,
) -> optax.GradientTransformation:
    """Returns the optimizer of the trainable subset of the parameters `names`.

    muP's `update_factors` precede weight decay, whose strength is thus the same at every width.
    """
    factors = update_factors or {}
    scale_by_width = optax.stateless(
        lambda updates, _: {name: factors.get(name, 1) * x for name, x in updates.items()}
    )
    patterns = config.decayed if config.weight_decay else ()
    decayed = parameter_groups.match_patterns(patterns, names, "decayed")
    decayed |= {name for name in names if lora.get_base_name(name) in decayed}
    clip = _clip_by_norm(hyperparameters.grad_norm_clip, config.clip_per_parameter)
    return optax.chain(
        clip if config.grad_norm_clip else optax.identity(),
        _create_update_rule(config),
        *[scale_by_width] * bool(config.mup_base_width),
        optax.add_decayed_weights(
            hyperparameters.weight_decay, lambda tree: {name: name in decayed for name in tree}
        ),
        *[optax.scale_by_trust_ratio()] * (config.optimizer == "lamb"),
        _scale_by_layer(config, names),
        optax.scale(-hyperparameters.learning_rate),
    )


def _clip_by_norm(max_norm: ArrayLike, per_parameter: bool) -> optax.GradientTransformation:
    """Optax's version divides each gradient, which makes XLA materialize a copy of them all."""

    def clip(tree: Any) -> Any:
        return optax.tree.scale(max_norm / jnp.maximum(optax.tree.norm(tree), max_norm), tree)

    return optax.stateless(lambda x, _: jax.tree.map(clip, x) if per_parameter else clip(x))


def _scale_by_layer(
    config: OptimizerConfig, names: Collection[str]
) -> optax.GradientTransformation:
    """The multipliers are state: as constants, they would compile one kernel per layer."""
    if config.layer_decay == config.head_lr_factor == 1:
        return optax.identity()
    depths = parameter_groups.get_layer_depths(names)
    groups = {x: "head" if parameter_groups.is_in_head(x) else str(depths[x]) for x in names}
    multipliers = {str(depth): config.layer_decay**depth for depth in depths.values()}
    multipliers["head"] = config.head_lr_factor

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Weights, Any]:
        return {name: state[groups[name]] * x for name, x in updates.items()}, state

    return optax.GradientTransformation(lambda _: jax.tree.map(jnp.float32, multipliers), update)


def _create_update_rule(config: OptimizerConfig) -> optax.GradientTransformation:
    if config.optimizer == "sgd":
        return optax.trace(config.momentum, accumulator_dtype=config.optim_dtype)
    adam = optax.scale_by_adam(
        b1=config.momentum, b2=config.adam_beta2, mu_dtype=config.optim_dtype
    )
    if config.optimizer in ("adamw", "lamb"):
        return adam
    return optax.partition(
        {"muon": scale_by_muon(config.compute_dtype, config.optim_dtype), "adam": adam},
        lambda tree: {x: "muon" if parameter_groups.is_hidden_matrix(x) else "adam" for x in tree},
    )
