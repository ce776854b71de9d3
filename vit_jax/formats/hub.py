"""Directories of JSON and safetensors files, as transformers and timm write them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Registers bfloat16, the dtype of some weights, with NumPy.
import numpy as np
import safetensors.numpy

from vit_jax.console import log_info
from vit_jax.data.labels import load_imagenet_ids
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.errors import UserError, summarize_error
from vit_jax.filesystem import read_json
from vit_jax.formats.tensors import LazyTensors
from vit_jax.models.description import Description

_DOWNLOAD_PATTERNS = ["config.json", "preprocessor_config.json", "model*.safetensors*"]
# Not weights: a counter, and buffers that are derived from a Swin's sizes.
_BUFFER_SUFFIXES = (".num_batches_tracked", ".relative_position_index", ".attn_mask")
_IMAGENET_NAMES_MODEL_ID = "google/vit-base-patch16-224"
_MULTI_LABEL_PROBLEM_TYPE = "multi_label_classification"
_PORTABLE_PREPROCESSING = ("mean", "std", "resize", "crop_fraction", "filter")
# Holds the `Preprocessing` fields that a format cannot express. Other readers ignore it.
PREPROCESSING_KEY = "vit_jax_preprocessing"
# Holds `task` and `task_options` if `problem_type` does not imply them. Other readers ignore it.
_TASK_KEY = "vit_jax_task"


def download_model(model_id: str, validate_config: Callable[[dict[str, Any]], None]) -> Path:
    """Downloads a model from the Hugging Face hub, and returns its cache directory.

    `validate_config` is called on config.json before any weights are downloaded.
    """
    import huggingface_hub.utils  # Slow to import.

    class DelayedProgressBar(huggingface_hub.utils.tqdm):
        __init__: Any = functools.partialmethod(huggingface_hub.utils.tqdm.__init__, delay=1)

    def download_files(patterns: list[str]) -> Path:
        try:
            directory = huggingface_hub.snapshot_download(
                model_id, allow_patterns=patterns, tqdm_class=DelayedProgressBar
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"'{model_id}' is not a file or directory, and its download from the Hugging "
                f"Face hub failed ({summarize_error(error)[:100]}). Check the name and the "
                f"connection."
            ) from error
        return Path(str(directory))

    config_file = download_files(["config.json"]) / "config.json"
    validate_config(read_json(config_file) if config_file.exists() else {})
    return download_files(_DOWNLOAD_PATTERNS)


def parse_task_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `Description` fields that define the task, from the contents of config.json."""
    problem_type = config.get("problem_type")
    is_regression = problem_type == "regression"
    values = {
        "multi_label": problem_type == _MULTI_LABEL_PROBLEM_TYPE,
        "regression": is_regression,
        "task": "regression" if is_regression else Description.task,
        "task_options": Description.task_options,
    }
    stored = config.get(_TASK_KEY)
    # Fine-tuning in transformers can change `problem_type` and preserve a stale `_TASK_KEY`.
    if stored and (stored["task"] == "regression") == is_regression:
        values |= {"task": stored["task"], "task_options": stored["task_options"]}
    return values


def format_task_fields(description: Description) -> dict[str, Any]:
    """Returns the entries of config.json that `parse_task_fields` reads."""
    config: dict[str, Any] = {}
    if description.regression:
        config["problem_type"] = "regression"
    elif description.multi_label:
        config["problem_type"] = _MULTI_LABEL_PROBLEM_TYPE
    values = {"task": description.task, "task_options": description.task_options}
    if not values.items() <= parse_task_fields(config).items():
        config[_TASK_KEY] = values
    return config


def get_nonportable_preprocessing(preprocessing: Preprocessing) -> tuple[dict[str, Any], list[str]]:
    """Returns the non-default fields that timm and transformers lack, and a note for each."""
    defaults = dataclasses.asdict(Preprocessing())
    values = {
        name: value
        for name, value in dataclasses.asdict(preprocessing).items()
        if name not in _PORTABLE_PREPROCESSING and value != defaults[name]
    }
    return values, [
        f"Only vit-jax applies the preprocessing's {name}={value}. Apply it in any other reader."
        for name, value in values.items()
    ]


def load_imagenet_names() -> tuple[str, ...]:
    """Returns ImageNet's class names, which timm's files omit, or WordNet ids if offline."""
    import huggingface_hub

    for local_files_only in (True, False):
        with contextlib.suppress(OSError):
            file = huggingface_hub.hf_hub_download(
                _IMAGENET_NAMES_MODEL_ID, "config.json", local_files_only=local_files_only
            )
            return parse_class_names(read_json(Path(file))["id2label"], 1000)
    log_info("Could not fetch ImageNet's class names, so WordNet ids are used instead.")
    return load_imagenet_ids()


def parse_class_names(names: list[str] | dict[str, str], class_count: int) -> tuple[str, ...]:
    """Returns the names in `id2label` or `label_names`, ordered by class index."""
    if isinstance(names, list):
        return tuple(map(str, names))
    if not isinstance(names, dict):
        raise UserError(
            f"config.json's class names must be a list or an object, not {names!r:.40}."
        )
    for key in names:
        if not (key.removeprefix("-").isdecimal() and len(key) < 20 and int(key) < class_count):
            raise UserError(
                f"config.json names the class index {key:.40}, but the head has "
                f"{class_count:,} outputs. Correct id2label or label_names."
            )
    return tuple(str(names.get(str(index), index)) for index in range(max(map(int, names)) + 1))


def open_tensors(directory: Path) -> LazyTensors:
    """Opens model.safetensors in `directory`, or its shards."""
    files = list(directory.glob("model.safetensors")) or sorted(
        directory.glob("model-*.safetensors")
    )
    if not files:
        raise UserError(
            f"{directory} has no model.safetensors. Pickles such as pytorch_model.bin are not "
            "read, because opening one can run code. Save the weights as safetensors."
        )
    shapes, file_by_name = {}, {}
    for file in files:
        with _open_safetensors(file) as reader:
            for name in reader.keys():  # noqa: SIM118  It is not a dictionary.
                if not name.endswith(_BUFFER_SUFFIXES):
                    shapes[name], file_by_name[name] = (
                        tuple(reader.get_slice(name).get_shape()),
                        file,
                    )

    def read_tensor(name: str) -> np.ndarray:
        # Reopened per tensor, so that memory-mapped pages do not accumulate as a second copy.
        with _open_safetensors(file_by_name[name]) as reader:
            return reader.get_tensor(name)

    return LazyTensors(shapes, read_tensor)


def write_tensors(directory: Path, arrays: Mapping[str, Any]) -> None:
    """Writes `arrays` to model.safetensors in `directory`."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    file = directory / "model.safetensors"
    file.touch()
    default_mode = file.stat().st_mode
    try:
        safetensors.numpy.save_file(contiguous, file, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write {file.name}: {summarize_error(error)}") from error
    file.chmod(default_mode)  # safetensors creates the file with owner-only permissions.


def _open_safetensors(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, framework="numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged or truncated: {summarize_error(error)}") from error
