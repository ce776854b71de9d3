"""Resolves any MODEL argument to a checkpoint."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from vit_jax import workdir
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.errors import UserError
from vit_jax.filesystem import is_gcs_path, read_json, resolve_directory
from vit_jax.formats import downloads, hub, huggingface, npz, timm
from vit_jax.formats.timm import architectures
from vit_jax.models import registry

_ORBAX_METADATA_FILE = "_CHECKPOINT_METADATA"
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_checkpoint(
    source: str | os.PathLike, weights: str | None = None, with_weights: bool = True
) -> Checkpoint:
    """Reads a checkpoint in any supported format.

    Args:
      source: A run directory, a model directory, an .npz path or URL, or a hub ID.
      weights: Which of a run's weights to read: last, best or average.
      with_weights: If false, the weights are placeholders and no array is read.

    Returns:
      The checkpoint, in host memory.
    """
    source = os.fspath(source)
    path = Path(source).expanduser()
    if path.is_dir() or (is_gcs_path(source) and not source.endswith(".npz")):
        return _read_directory(resolve_directory(source), weights, with_weights)
    _require_last_weights(source, weights)
    if path.suffix in (".safetensors", ".json") and path.is_file():
        raise UserError(f"{source} is only part of a model. Pass its parent directory.")
    if path.suffix == ".onnx":
        raise UserError(f"{source} is an export-only format. Use the source model.")
    if path.is_file():
        return npz.read_checkpoint(path, with_weights)
    if "://" in source:
        return npz.read_checkpoint(downloads.download_npz(source), with_weights)
    if is_hub_id(source):
        return _read_hub_model(source, with_weights)
    raise UserError(
        f"There are no weights at '{source}'. Pass a run directory, a checkpoint, an .npz, "
        "or a hub id such as google/vit-base-patch16-224."
    )


def is_hub_id(source: str) -> bool:
    """Returns whether `source`, if it is not a local path, names a model on the hub."""
    is_other = source.endswith(".npz") or registry.is_registered(source)
    return bool(_HUB_ID_PATTERN.fullmatch(source)) and not is_other


def resolve_model_source(name: str, pretrained_dir: str | None) -> str:
    """Resolves a model name to a source that `read_checkpoint` accepts.

    Args:
      name: A MODEL argument, or a published name such as "ViT-B_16".
      pretrained_dir: The directory or URL prefix of the published .npz files, if any.

    Returns:
      The name's .npz file in `pretrained_dir`, or `name` if it is a path, URL or hub ID.
    """
    if not pretrained_dir or "/" in name or Path(name).exists():
        return name
    return f"{pretrained_dir.rstrip('/')}/{name.removesuffix('.npz')}.npz"


def _read_hub_model(model_id: str, with_weights: bool) -> Checkpoint:
    directory = hub.download_model(model_id, functools.partial(_validate_hub_config, model_id))
    try:
        return _read_directory(directory, None, with_weights)
    except UserError as error:
        raise UserError(str(error).replace(str(directory), model_id)) from error


def _validate_hub_config(model_id: str, config: dict[str, Any]) -> None:
    if "architecture" in config:
        try:
            architectures.validate_config(config)
        except UserError as error:
            raise UserError(f"{model_id}: {error}") from error
    elif "model_type" in config:
        huggingface.validate_config(config, model_id)
    else:
        raise UserError(f"{model_id} has no config.json of a transformers or timm model.")


def _require_last_weights(source: object, weights: str | None) -> None:
    if weights not in (None, "last"):
        raise UserError(f"{source} is not a run directory, so it has no {weights} weights.")


def _read_directory(directory: Path, weights: str | None, with_weights: bool) -> Checkpoint:
    tree_name = "average" if weights == "average" else "weights"
    if workdir.list_checkpoint_steps(directory):
        directory, tree_name = workdir.select_checkpoint(directory, weights)
    elif not (tree_name == "average" and (directory / _ORBAX_METADATA_FILE).exists()):
        _require_last_weights(directory, weights)
    if (directory / _ORBAX_METADATA_FILE).exists():
        from vit_jax.checkpoints import native  # Orbax is slow to import.

        return native.read_checkpoint(directory, tree_name, with_weights)
    config = read_json(directory / "config.json") if (directory / "config.json").exists() else {}
    if "architecture" in config:
        return timm.read_checkpoint(directory, config, with_weights)
    if "model_type" in config:
        return huggingface.read_checkpoint(directory, config, with_weights)
    if "dataset" in config:
        raise UserError(f"The run in {directory} has saved no checkpoint yet.")
    raise UserError(f"{directory} contains no run, checkpoint, or Hugging Face or timm model.")
