"""Loads pretrained weights into the architecture that a config's `model.name` selects."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from vit_jax.checkpoints.checkpoint import Checkpoint, create_placeholder_weights
from vit_jax.checkpoints.resizing import HEAD_PREFIXES, adapt_checkpoint, replace_head
from vit_jax.data.labels import match_classes
from vit_jax.errors import UserError, format_truncated_list
from vit_jax.models import registry, weights
from vit_jax.models.description import Description
from vit_jax.models.spec import Spec

_RESIZABLE_FIELDS = ("image_size", "channels", "patch_size", "window")
# The source's values apply, unless the config or a registered spec sets others.
_INHERITED_FIELDS = (
    *("image_size", "channels", "gelu", "norm_epsilon", "qkv_bias", "position_resize"),
    *("standardisation", "standardisation_epsilon", "group_norm_epsilon", "pool_padding"),
)
_TRAINING_FIELDS = ("dropout", "stochastic_depth", "initial_deviation", "head_bias", "pre_logits")


def validate_architecture(
    source: Description, requested: Description, overrides: Collection[str], origin: str
) -> None:
    """Raises `UserError` if `requested` differs from `source` in a non-resizable field.

    Args:
      source: The pretrained model.
      requested: The model that the config selects.
      overrides: The names of the spec fields that the config sets explicitly.
      origin: The source of the pretrained model, for error messages.
    """
    for field in dataclasses.fields(source.spec):
        stored, value = getattr(source.spec, field.name), getattr(requested.spec, field.name, None)
        is_required = field.default is dataclasses.MISSING or field.name == "distillation"
        if stored == value or (field.name == "patch_size" and field.name in overrides):
            continue
        if is_required or (
            source.family == requested.family
            and field.name not in (*overrides, *_INHERITED_FIELDS, *_TRAINING_FIELDS)
            and _differs_between_variants(source.family, field.name)
        ):
            raise UserError(
                f"The config's model has {field.name} {value}, but {origin} has {stored}. "
                "Remove the setting to use the pretrained architecture, or set pretrained=none to "
                "train from scratch."
            )


def _differs_between_variants(family_name: str, field_name: str) -> bool:
    family = registry.get_family(family_name)
    return (
        len({getattr(family.find_spec(name), field_name, None) for name in family.variant_names})
        > 1
    )


def load_matching_weights(
    source: Checkpoint, requested: Description, overrides: Collection[str], seed: int | None
) -> tuple[Checkpoint, str]:
    """Loads the weights that match by name and shape into a model of another family.

    Args:
      source: The pretrained checkpoint.
      requested: The model that the config selects.
      overrides: The names of the spec fields that the config sets explicitly.
      seed: Initializes the unmatched weights. If None, they are placeholders.

    Returns:
      The checkpoint, whose head is zero, and a summary of what was loaded.
    """
    target = requested.with_spec(
        **_get_inherited_values(source.description.spec, requested.spec, overrides)
    )
    sizes = {
        name: getattr(target.spec, name, None)
        for name in _RESIZABLE_FIELDS
        if hasattr(source.description.spec, name)
    }
    source = adapt_checkpoint(replace_head(source, target.spec.num_classes), **sizes)
    target = dataclasses.replace(target, preprocessing=source.description.preprocessing)
    backbone = {name: x for name, x in source.weights.items() if not name.startswith(HEAD_PREFIXES)}
    placeholders = create_placeholder_weights(target)
    head = {name: np.array(x) for name, x in placeholders.items() if name.startswith(HEAD_PREFIXES)}
    loaded = {
        name: array
        for name, array in backbone.items()
        if name in placeholders and placeholders[name].shape == array.shape
    }
    if not loaded:
        raise UserError(
            f"No weight of the pretrained {source.description.family} matches model.name="
            f"{target.family} by name and shape. Set pretrained=none to train from scratch."
        )
    new_names = placeholders.keys() - loaded.keys() - head.keys()
    initial = placeholders
    if new_names and seed is not None:
        initial = weights.split_model(target.build(seed))[1]
    arrays = placeholders | {name: np.asarray(initial[name]) for name in new_names} | loaded | head
    summary = (
        f"Loaded {len(loaded)} of the {len(placeholders)} tensors of {target.family} from a "
        f"{source.description.family}. Newly initialized: {_format_names(new_names)}. "
        f"Unused: {_format_names(backbone.keys() - loaded.keys())}."
    )
    return Checkpoint(target, arrays), summary


def reorder_classes(source: Checkpoint, class_names: tuple[str, ...]) -> Checkpoint:
    """Returns `source` with its head's outputs in the order of `class_names`, matched by name."""
    description = source.description
    class_count = 0 if description.regression else description.spec.num_classes
    if class_count != len(class_names):
        raise UserError(
            f"keep_head needs a classifier of the data's {len(class_names):,} classes, but the "
            f"pretrained model has {class_count:,}."
        )
    indices = np.array(match_classes(class_names, description.labels))
    if len(set(indices.tolist())) < len(class_names):
        raise UserError("keep_head needs a distinct class of the model for each class of the data.")
    head = {
        name: np.asarray(array)[..., indices]
        for name, array in source.weights.items()
        if name.startswith(HEAD_PREFIXES)
    }
    return Checkpoint(
        dataclasses.replace(description, class_names=class_names),
        source.weights | head,
        source.unresized and reorder_classes(source.unresized, class_names),
    )


def _get_inherited_values(source: Spec, target: Spec, overrides: Collection[str]) -> dict[str, Any]:
    return {
        field.name: getattr(source, field.name)
        for field in dataclasses.fields(target)
        if field.name in _INHERITED_FIELDS
        and field.name not in overrides
        and hasattr(source, field.name)
        and getattr(target, field.name) == field.default
    }


def _format_names(names: Iterable[str]) -> str:
    """Merges names that differ only in an index, as in `blocks.*.gate`."""
    return (
        format_truncated_list(sorted({re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in names}), 24)
        or "none"
    )
