"""The model and the task that a run starts from."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vit_jax import fields
from vit_jax.checkpoints.checkpoint import Checkpoint, check_shapes, get_shapes
from vit_jax.checkpoints.resizing import (
    HEAD_PREFIXES,
    adapt_checkpoint,
    describe_spec_changes,
    replace_head,
)
from vit_jax.checkpoints.transfer import (
    load_matching_weights,
    reorder_classes,
    validate_architecture,
)
from vit_jax.console import log_info
from vit_jax.data.dataset import Split
from vit_jax.data.value_range import resolve_value_range
from vit_jax.errors import UserError, create_conflict_error
from vit_jax.formats.loading import read_checkpoint, resolve_model_source
from vit_jax.models import registry, weights
from vit_jax.models.description import Description
from vit_jax.models.spec import RUN_TIME_FIELDS
from vit_jax.tasks import registry as task_registry
from vit_jax.tasks.task import Task
from vit_jax.training import config_files
from vit_jax.training.config import TaskConfig, TrainConfig
from vit_jax.training.flops import convert_flops_to_steps
from vit_jax.training.schedules import resolve_steps

# The default length of fine-tuning counts a continuous target as this many classes.
_CLASSES_PER_TARGET = 100
# Spec fields that `model.*` cannot set, with the setting that does.
_DERIVED_SPEC_FIELDS = {
    **{name: f"the field {name}" for name in RUN_TIME_FIELDS},
    **{"image_size": "pp.crop", "num_classes": "the dataset", "full_grid": "scales"},
    "merging": "--fast, after training",
}
# The defaults of the fields that need `pretrained`. They do not affect the model's description.
_TRANSFER_DEFAULTS: dict[str, Any] = {
    name: getattr(TrainConfig, name)
    for name in ("linear_probe", "lora_rank", "lora_alpha", "lora_targets", "keep_head")
}


@dataclasses.dataclass(frozen=True)
class CheckpointLoader:
    """Reads the models that a config names. Without weights, their arrays are placeholders."""

    pretrained_dir: str | None
    with_weights: bool = True

    def read(self, name: str) -> Checkpoint:
        return read_checkpoint(
            resolve_model_source(name, self.pretrained_dir), with_weights=self.with_weights
        )


def create_task(config: TrainConfig, description: Description, with_weights: bool = True) -> Task:
    """Returns the config's task. Options that `description` stores take precedence."""
    options = config.task_options
    if stored := json.loads(description.task_options):
        options = fields.replace_fields(options, stored)
    loader = CheckpointLoader(config.pretrained_dir, with_weights)
    description = description.with_spec(dtype=config.compute_dtype)
    return task_registry.get_task_type(config.task).create(description, options, config, loader)


def adapt_description_to_data(
    config: TrainConfig, description: Description, train: Split
) -> Description:
    """Resolves the task's options and the pixel value range from the training split."""
    preprocessing = resolve_value_range(description.preprocessing, train, config.pp.value_range)
    description = _store_task_options(config, description, train)
    return dataclasses.replace(description, preprocessing=preprocessing)


def _store_task_options(config: TaskConfig, description: Description, train: Split) -> Description:
    """Resolves the options that depend on the data, and records them for resumption and loading."""
    if not task_registry.get_options_group(config.task):
        return description
    options = task_registry.get_task_type(config.task).resolve_options(config.task_options, train)
    stored = json.dumps(dataclasses.asdict(options), sort_keys=True)
    return dataclasses.replace(description, task_options=stored)


def create_initial_checkpoint(
    config: TrainConfig,
    class_names: tuple[str, ...],
    multi_label: bool = False,
    with_weights: bool = True,
) -> Checkpoint:
    """Returns the adapted pretrained model or, from scratch, a description without weights."""
    names = _get_output_names(config, class_names)
    if config.pretrained:
        checkpoint = _adapt_pretrained(config, names, with_weights)
    else:
        checkpoint = Checkpoint(_describe_new_model(config, len(names)), {})
    preprocessing = checkpoint.description.preprocessing
    overrides = {name: getattr(config.pp, name, None) for name in vars(preprocessing)}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    description = dataclasses.replace(
        checkpoint.description,
        preprocessing=fields.replace_fields(preprocessing, overrides, "pp."),
        class_names=names,
        multi_label=multi_label,
        regression=bool(names) and not task_registry.get_task_type(config.task).needs_labels,
        task=task_registry.get_inference_task_name(config.task),
        task_options="{}",
    )
    return Checkpoint(description, checkpoint.weights)


def describe_model(
    config: TrainConfig, class_names: tuple[str, ...], multi_label: bool
) -> Description:
    """Returns the run's model, without a download if `model.name` or `pretrained` names it."""
    if config.first_stage:
        pretrained = config_files.get_first_stage(config).pretrained
        config = dataclasses.replace(config, pretrained=pretrained)
    name = config.model["name"] if fields.is_set(config.model.get("name")) else config.pretrained
    if (
        config.pretrained
        and registry.is_registered(str(name))
        and not Path(config.pretrained).exists()
    ):
        config = dataclasses.replace(
            config, pretrained=None, model=config.model | {"name": name}, **_TRANSFER_DEFAULTS
        )
    checkpoint = create_initial_checkpoint(config, class_names, multi_label, with_weights=False)
    return checkpoint.description


def resolve_schedule(
    config: TrainConfig,
    example_count: int,
    class_names: tuple[str, ...],
    multi_label: bool,
    stored: Mapping[str, Any] | None = None,
) -> TrainConfig:
    """Returns `config` with `total_steps` set, from epochs, FLOPs or the default."""
    if config.total_flops is not None:
        config = convert_flops_to_steps(config, describe_model(config, class_names, multi_label))
    class_count = len(class_names) or _CLASSES_PER_TARGET * len(_get_output_names(config, ()))
    return resolve_steps(config, example_count, class_count, stored)


def _get_output_names(config: TaskConfig, class_names: tuple[str, ...]) -> tuple[str, ...]:
    task = task_registry.get_task_type(config.task)
    return class_names if task.needs_labels else tuple(task.get_output_names(config.task_options))


def _describe_new_model(config: TrainConfig, num_classes: int) -> Description:
    if not fields.is_set(name := config.model.get("name")):
        raise UserError("Set model.name to train from scratch, or pretrained to fine-tune.")
    return Description.from_name(str(name), num_classes=num_classes, **_get_spec_overrides(config))


def _adapt_pretrained(
    config: TrainConfig, output_names: tuple[str, ...], with_weights: bool
) -> Checkpoint:
    assert config.pretrained
    num_classes = len(output_names)
    source = CheckpointLoader(config.pretrained_dir, with_weights).read(config.pretrained)
    source_spec, overrides = source.description.spec, _get_spec_overrides(config)
    overrides.pop("pre_logits", None)  # It belongs to the head, which is replaced.
    if fields.is_set(config.model.get("name")):
        requested = _describe_new_model(config, num_classes)
    else:
        requested = source.description.with_spec(**overrides)
    validate_architecture(source.description, requested, overrides, config.pretrained)
    messages = [f"Fine-tuning {config.pretrained}."]
    is_same_family = requested.family == source.description.family
    is_classifier = task_registry.get_task_type(config.task).needs_labels
    if config.keep_head:
        if not (is_same_family and is_classifier) or "head_bias" in overrides:
            raise create_conflict_error(
                "keep_head", "another model family, model.head_bias or a task without classes"
            )
        adapted = adapt_checkpoint(reorder_classes(source, output_names), **overrides)
        messages.append("Keeping its head.")
    elif is_same_family:
        adapted = adapt_checkpoint(replace_head(source, num_classes), **overrides)
        if is_classifier and set(source.description.class_names) == set(output_names):
            messages.append("Its head has the same classes, so keep_head=true can reuse it.")
    else:
        if getattr(requested.spec, "pre_logits", False):
            requested = requested.with_spec(pre_logits=False)
        seed = config.seed if with_weights else None
        adapted, summary = load_matching_weights(source, requested, overrides, seed)
        messages.append(summary)
    for name in (x for x in adapted.weights if x.startswith(HEAD_PREFIXES) and x.endswith("bias")):
        adapted.weights[name] += float(overrides.get("head_bias", 0))
    check_shapes(
        get_shapes(adapted.weights), get_shapes(weights.get_abstract_model(adapted.description)[1])
    )
    if with_weights:
        log_info(" ".join(messages))
        if not config.keep_head:  # The head is new even if the number of classes is unchanged.
            source_spec = dataclasses.replace(source_spec, num_classes=0)
        log_info(" ".join(describe_spec_changes(source_spec, adapted.description.spec)))
    return adapted


def _get_spec_overrides(config: TrainConfig) -> dict[str, Any]:
    overrides = {name: value for name, value in config.model.items() if name != "name"}
    for name in overrides.keys() & _DERIVED_SPEC_FIELDS:
        raise UserError(f"model.{name} is set by {_DERIVED_SPEC_FIELDS[name]}. Leave it out.")
    return overrides | ({"image_size": config.pp.crop} if config.pp.crop else {})
