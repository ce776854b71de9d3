"""Tasks by name, and their options in configs and checkpoints."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from vit_jax import fields
from vit_jax.errors import UserError, create_conflict_error, format_suggestion
from vit_jax.models.description import Description
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.dino import Dino
from vit_jax.tasks.mae import Mae
from vit_jax.tasks.masked_patches import MaskedPatches
from vit_jax.tasks.regression import Regression
from vit_jax.tasks.task import NoOptions, Task

_INFERENCE_METHODS = ("create_evaluator", "predict", "predict_batch")
_TASKS: dict[str, type[Task]] = {}
_BUILT_IN_TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "dino": Dino,
    "mae": Mae,
    "masked-patches": MaskedPatches,
    "regression": Regression,
}


def register_task(name: str, task: type[Task]) -> None:
    """Makes a task available to configs.

    Args:
      name: The value of the config field `task`.
      task: A subclass of `vit_jax.tasks.task.Task`.
    """
    if _BUILT_IN_TASKS.get(name, task) is not task:
        raise UserError(f"'{name}' is a built-in task. Register yours under another name.")
    _TASKS[name] = task


for _name, _task in _BUILT_IN_TASKS.items():
    register_task(_name, _task)


def is_registered(name: str) -> bool:
    return name in _TASKS


def get_task_type(name: str) -> type[Task]:
    if name not in _TASKS:
        raise UserError(f"There is no task '{name}'. {format_suggestion(name, _TASKS)}")
    return _TASKS[name]


def get_options_group(name: str) -> str:
    """Returns the config group of the options, or "" if it has none or they are top-level."""
    task = get_task_type(name)
    if not dataclasses.fields(task.options_type):
        return ""
    return name.replace("-", "_") if task.options_group is None else task.options_group


def find_task_by_group(group: str) -> str | None:
    """Returns the name of a task whose options are the config group `group`."""
    return next((name for name in _TASKS if get_options_group(name) == group), None)


def parse_options(name: str, config: Mapping[str, Any]) -> Any:
    """Returns the options of the task `name`, from a config's top-level values."""
    options_type, group = get_task_type(name).options_type, get_options_group(name)
    if not group:
        return options_type(**{x: config[x] for x in _list_config_keys(name)})
    values = config.get(group, {})
    if isinstance(values, options_type):
        return values
    if not isinstance(values, Mapping):
        raise UserError(f"{group} is a group of fields; set one of them, as {group}.FIELD.")
    return fields.parse_dataclass(options_type, values, f"{group}.")


def reject_unused_options(name: str, changed_keys: set[str]) -> None:
    """Raises UserError if `changed_keys` has options of a built-in task that `name` lacks."""
    used_keys = _list_config_keys(name) if name in _TASKS else []
    for other in _BUILT_IN_TASKS:
        for key in _list_config_keys(other):
            if key in changed_keys and key not in used_keys:
                raise create_conflict_error(key, f"task={name}")


def get_inference_task_name(name: str) -> str:
    """Returns the task that evaluates and predicts with a model that `name` trained.

    A task that changes only the training leaves a classifier or a backbone, which loads without
    the task's code.
    """
    task = get_task_type(name)
    is_inherited = (
        getattr(task, method) in (getattr(Task, method), getattr(Classification, method))
        for method in _INFERENCE_METHODS
    )
    return "classification" if all(is_inherited) else name


def restore_task(description: Description) -> Task:
    """Returns the task that a model's description names, for evaluation and prediction."""
    if (name := description.task) not in _TASKS:
        raise UserError(
            f"This model was trained with task={name}, which is not registered. Import the file "
            "that registers it, or pass that file to --import."
        )
    return _restore_task(description, name, _TASKS[name])


@functools.lru_cache(maxsize=16)  # Reusing the instance reuses its compiled programs.
def _restore_task(description: Description, name: str, task: type[Task]) -> Task:
    if not (group := get_options_group(name)):
        return task(description, options=task.options_type())
    values = json.loads(description.task_options)
    if task is Regression:  # Another library's checkpoint names its outputs, and has no options.
        values.setdefault("targets", description.labels)
    return task(description, options=parse_options(name, {group: values}))


def _list_config_keys(name: str) -> list[str]:
    options = dataclasses.fields(get_task_type(name).options_type)
    group = get_options_group(name)
    return [group] if group else [field.name for field in options]


def has_custom_options(name: str) -> bool:
    """Returns whether the task defines options, as opposed to inheriting a built-in task's."""
    inherited = [NoOptions, *(task.options_type for task in _BUILT_IN_TASKS.values())]
    return get_task_type(name).options_type not in inherited


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN_TASKS
