"""Config files and their overrides. No other module uses ConfigDict."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax import fields
from vit_jax.errors import UserError
from vit_jax.filesystem import is_gcs_path, read_json, resolve_directory
from vit_jax.training.config import MUTUALLY_EXCLUSIVE_FIELDS, TrainConfig
from vit_jax.user_modules import find_script, import_file

_UNTYPED_GROUPS = (["model"], ["first_stage"])

type ConfigLike = ConfigDict | Mapping[str, Any] | TrainConfig | str


def read_config(name: str | os.PathLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Runs a config file.

    Args:
      name: A run's config.json, or the path or shipped name of a Python file, with any arguments
        after a colon, as in "vit:b16,cifar10".
      overrides: Values by dotted name, as in {"pp.crop": 224}.

    Returns:
      A validated config with every field.
    """
    config = parse_settings({**(overrides or {}), "config": os.fspath(name)})
    return ConfigDict(config.to_dict(), type_safe=False)


def parse_config(config: ConfigLike) -> TrainConfig:
    """Returns the `TrainConfig` of a ConfigDict, a dictionary, or a name for `read_config`."""
    if isinstance(config, TrainConfig):
        return config
    if isinstance(config, str):
        return parse_settings({"config": config})
    return TrainConfig.from_dict(ConfigDict(config).to_dict())


def parse_settings(settings: Mapping[str, Any]) -> TrainConfig:
    """Parses dotted fields, as on a command line. The key "config" names the base config."""
    overrides = dict(settings)
    name = overrides.pop("config", None)
    config = ConfigDict() if name is None else _run_config_file(*name.partition(":")[::2])
    _apply_overrides(config, overrides)
    return parse_config(config)


def resolve_paths(config: TrainConfig) -> TrainConfig:
    """Makes local paths absolute, so that a run resumes from any working directory."""

    def resolve(name: str | None) -> str | None:
        return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name

    return dataclasses.replace(
        config,
        dataset=resolve(config.dataset),
        pretrained=resolve(config.pretrained),
        distill=dataclasses.replace(config.distill, teacher=resolve(config.distill.teacher)),
    )


def get_first_stage(config: TrainConfig) -> TrainConfig:
    """Returns the config of the run that `first_stage` describes."""
    values = config.to_dict()
    values["fork_from"], values["keep_head"], values["keep_steps"] = None, False, ()
    values["first_stage"], overrides = {}, fields.flatten_fields(config.first_stage)
    if overrides.get("task", config.task) != config.task:
        values = {key: value for key, value in values.items() if key not in config.option_groups}
    _apply_overrides(stage := ConfigDict(values), overrides)
    return parse_config(stage)


def _find_stored_config(name: str, arguments: str) -> Path | None:
    """Returns the JSON file that a config's name and its text after a colon refer to, if any."""
    path_text = f"{name}:{arguments}" if arguments else name  # A gs:// URL has a colon.
    if not path_text.lower().endswith(".json"):
        return None
    if (file := resolve_directory(path_text)).exists():
        return file
    if not arguments or is_gcs_path(path_text):
        raise UserError(f"There is no file {path_text}.")
    return None


def _run_config_file(name: str, arguments: str) -> ConfigDict:
    if stored_file := _find_stored_config(name, arguments):
        return ConfigDict(read_json(stored_file), type_safe=False)
    file = find_script(name, "config")
    if file.suffix != ".py" or not callable(get_config := import_file(file).get("get_config")):
        raise UserError(
            f"{file} is not a config, which is a Python file with get_config() or a run's "
            "config.json."
        )
    positional = [arguments] if arguments else []
    try:
        inspect.signature(get_config).bind(*positional)
    except TypeError:
        problem = "takes no arguments" if positional else "needs arguments"
        raise UserError(f"The config '{name}' {problem} after a colon.") from None
    if not isinstance(config := get_config(*positional), ConfigDict | dict):
        raise UserError(f"get_config() in {file} must return the config.")
    return config if isinstance(config, ConfigDict) else ConfigDict(config)


def _apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Sets fields in place, so that fields linked to them with `get_ref` follow."""
    for dotted_name, value in overrides.items():
        *groups, name = dotted_name.split(".")
        parent = config
        for group in (group.replace("-", "_") for group in groups):
            if parent.get(group) is None:
                _set_field(parent, group, ConfigDict())
            if not isinstance(parent := parent[group], ConfigDict):
                raise UserError(f"There is no field '{dotted_name}'.")
        for alternative in (
            x for names in MUTUALLY_EXCLUSIVE_FIELDS if name in names for x in names
        ):
            if ".".join([*groups, alternative]) not in overrides and fields.is_set(value):
                _set_field(parent, alternative, None)
        # Other fields may be computed from a number, whereas "2024" may be a directory's name.
        is_number = isinstance(parent.get(name), int | float) or groups[:1] in _UNTYPED_GROUPS
        _set_field(parent, name, fields.parse_literal(value) if is_number else value)


def _set_field(config: ConfigDict, name: str, value: Any) -> None:
    with config.unlocked(), config.ignore_type():  # `parse_config` validates names and types.
        config[name] = value
