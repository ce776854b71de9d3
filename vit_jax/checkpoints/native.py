"""The native checkpoint format, which Orbax reads and writes.

A checkpoint is an Orbax directory with `weights`, a flat tree of float32 arrays, and the model's
description as custom metadata. A training checkpoint also has `optimizer`, and may have `average`
(the EMA weights) and `task_head`.

In a LoRA run, `weights` also has the unmerged adapters, `average` has only the adapters and the
head, and the metadata `lora_shapes` lists the arrays of both trees.
"""

import contextlib
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from vit_jax.checkpoints.checkpoint import (
    Checkpoint,
    check_host_memory,
    create_placeholder_weights,
    deserialize_description,
    get_shapes,
    serialize_description,
)
from vit_jax.checkpoints.orbax_paths import MANIFEST_NAME, alias_checkpoint, alias_directory
from vit_jax.errors import UserError, summarize_error
from vit_jax.filesystem import get_absolute_path, is_gcs_path
from vit_jax.models import lora
from vit_jax.models.description import Description
from vit_jax.models.weights import Weights
from vit_jax.runtime import distributed

_RECENT_CHECKPOINT_COUNT = 2


class CheckpointReadError(UserError):
    """A checkpoint is corrupt, or its storage has failed."""


def read_checkpoint(
    directory: Path, tree_name: str = "weights", with_weights: bool = True
) -> Checkpoint:
    """Reads one tree into host memory, regardless of the devices that saved it.

    Args:
      directory: The checkpoint directory.
      tree_name: `weights`, or `average` for the EMA weights.
      with_weights: If false, the weights are placeholders and no array is read.

    Returns:
      The description and the weights of `tree_name`, with any LoRA adapters merged.
    """
    with _open_checkpoint(directory) as (alias, metadata), _create_no_copy_context():
        description = deserialize_description(metadata, directory)
        if tree_name not in metadata["checksums"]:
            raise UserError(
                f"{directory} has no {tree_name} weights. A run keeps them if average_decay is set."
            )
        if not with_weights:
            return Checkpoint(description, create_placeholder_weights(description))
        check_host_memory(placeholders := create_placeholder_weights(description))
        if "lora_shapes" in metadata:
            return Checkpoint(description, _load_merged_weights(alias, metadata, tree_name))
        return Checkpoint(
            description, _load_trees(alias, metadata, {tree_name: placeholders})[tree_name]
        )


def restore_trees(directory: Path, abstract_trees: dict[str, Weights]) -> dict[str, Weights]:
    """Restores the trees of a training checkpoint. Each device reads only its own shards.

    Args:
      directory: The checkpoint directory.
      abstract_trees: The shapes, dtypes and shardings to restore, by tree name.

    Returns:
      The arrays of each requested tree.
    """
    with _open_checkpoint(directory) as (alias, metadata):
        return _load_trees(alias, metadata, abstract_trees)


def write_checkpoint(checkpoint: Checkpoint, directory: Path) -> list[str]:
    """Writes `checkpoint` atomically.

    Args:
      checkpoint: The checkpoint to write.
      directory: The directory to create.

    Returns:
      Notes for the user, of which this format has none.
    """
    trees = {"weights": jax.device_get(checkpoint.weights)}
    metadata = _create_metadata(checkpoint.description, trees)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        _wrap_errors(f"Cannot write {directory.name}"),
        _create_no_copy_context(),
        tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory,
        alias_directory(Path(staging_directory)) as alias,
    ):
        ocp.save_checkpointables(alias / "checkpoint", trees, custom_metadata=metadata)
        _require_finalized(alias / "checkpoint", trees)
        Path(staging_directory, "checkpoint").rename(directory)
    return []


class RunCheckpointManager(contextlib.AbstractContextManager):
    """Saves one run's checkpoints asynchronously. Exiting the context waits for the last save."""

    def __init__(self, directory: Path):
        self._directory = get_absolute_path(directory)
        self._preserved_steps: Collection[int] = ()
        self._pending_save: tuple[int, list[str]] | None = None  # Its step and tree names.
        if not is_gcs_path(directory):
            self._directory.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            self._checkpointer = ocp.training.Checkpointer(
                stack.enter_context(alias_directory(self._directory)),
                preservation_policy=self,
                cleanup_tmp_directories=True,
            )
            self._stack = stack.pop_all()

    def save(
        self,
        step: int,
        trees: dict[str, Weights],
        description: Description,
        metrics: dict[str, float],
        preserved_steps: Collection[int],
    ) -> None:
        """Starts an asynchronous save. Older checkpoints are deleted after it completes.

        Args:
          step: The training step, which names the checkpoint.
          trees: The arrays to save, by tree name.
          description: The model's description.
          metrics: The metrics at `step`.
          preserved_steps: The checkpoints to keep in addition to the most recent ones.
        """
        metadata = _create_metadata(description, trees) | {"metrics": metrics}
        with self._wrap_save_errors():
            self._verify_last_save()
            self._preserved_steps = preserved_steps
            self._checkpointer.save_checkpointables_async(
                step, trees, force=True, custom_metadata=metadata
            )
            self._pending_save = step, list(trees)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Implements Orbax's `PreservationPolicy`."""
        preserved_steps = {
            *self._preserved_steps,
            *sorted(checkpoint.step for checkpoint in checkpoints)[-_RECENT_CHECKPOINT_COUNT:],
        }
        return [checkpoint.step in preserved_steps for checkpoint in checkpoints]

    def __exit__(self, *exception: object) -> None:
        with self._stack, self._wrap_save_errors():
            self._checkpointer.close()
            self._verify_last_save()

    def _verify_last_save(self) -> None:
        """Waits for the pending save, so that a failed save never evicts a valid checkpoint."""
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            self._checkpointer.wait()
            if distributed.is_primary():
                _require_finalized(self._directory / str(pending_save[0]), pending_save[1])

    def _wrap_save_errors(self) -> contextlib.AbstractContextManager:
        return _wrap_errors(f"Saving to {self._directory} failed; earlier checkpoints are intact")


def read_summary(directory: Path) -> tuple[Description, dict[str, float]]:
    """Reads the metadata of a training checkpoint, without its arrays.

    Args:
      directory: The checkpoint directory.

    Returns:
      The model's description, and the metrics at the checkpoint's step.
    """
    with _open_checkpoint(directory) as (_, metadata):
        return deserialize_description(metadata, directory), metadata["metrics"]


def _create_metadata(description: Description, trees: dict[str, Weights]) -> dict[str, Any]:
    metadata = serialize_description(description) | {
        "checksums": {name: _compute_checksum(trees[name]) for name in trees}
    }
    if any(map(lora.is_adapter, trees["weights"])):
        metadata["lora_shapes"] = {
            name: get_shapes(trees[name]) for name in ("weights", "average") if name in trees
        }
    return metadata


def _require_finalized(checkpoint: Path, tree_names: Iterable[str]) -> None:
    """Orbax only logs a warning when it finds no arrays to merge."""
    for name in tree_names:
        if not (checkpoint / name / MANIFEST_NAME).exists():
            raise OSError(f"Orbax did not finalize {checkpoint.name}/{name}")


def _load_trees(
    alias: Path, metadata: Any, abstract_trees: dict[str, Weights]
) -> dict[str, Weights]:
    trees = ocp.load_checkpointables(alias, abstract_trees)
    for name in abstract_trees:
        if _compute_checksum(trees[name]) != metadata["checksums"][name]:
            raise OSError(f"its {name} do not match the saved checksum")
    return trees


def _load_merged_weights(alias: Path, metadata: Any, tree_name: str) -> Weights:
    """Reads a LoRA run's tree. `average` takes its frozen arrays from `weights`."""
    placeholders = {
        tree: {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}
        for tree, shapes in metadata["lora_shapes"].items()
        if tree in ("weights", tree_name)
    }
    trees = _load_trees(alias, metadata, placeholders)
    weights = trees.pop("weights")
    weights |= trees.get(tree_name, {})
    lora.merge_adapters(weights)
    return weights


def _compute_checksum(arrays: Weights) -> int:
    """Sums the bit patterns, which is mesh-independent. Orbax does not detect changed values."""
    on_host = jax.default_backend() == "cpu" and jax.device_count() == 1  # Avoids compilation.
    sums = [
        _sum_bits(np.asarray(x))
        if on_host or isinstance(x, np.ndarray)
        else distributed.block_if_cpu(_sum_bits_on_device(x))
        for x in arrays.values()
    ]
    return sum(map(int, jax.device_get(sums))) % 2**32


def _sum_bits(array: Any) -> Any:
    return array.view(f"uint{8 * array.dtype.itemsize}").sum(dtype=np.uint32)


_sum_bits_on_device = jax.jit(_sum_bits)


def _create_no_copy_context() -> ocp.Context:
    """Disables Orbax's copy of host arrays, which blocking reads and writes do not need."""
    context = ocp.Context()
    context.memory.deepcopy_host_arrays = False
    return context


@contextlib.contextmanager
def _open_checkpoint(directory: Path) -> Iterator[tuple[Path, Any]]:
    """Yields the path for Orbax and the custom metadata. Raises `CheckpointReadError`."""
    with (
        _wrap_errors(
            f"Cannot read the checkpoint {directory}; it may be damaged", CheckpointReadError
        ),
        alias_checkpoint(directory) as alias,
    ):
        metadata: Any = ocp.checkpointables_metadata(alias).custom_metadata or {}
        if "vit_jax_format" not in metadata:
            raise CheckpointReadError(
                f"{directory} is damaged, or an Orbax checkpoint that vit-jax did not write."
            )
        yield alias, metadata


@contextlib.contextmanager
def _wrap_errors(message: str, error_type: type[UserError] = UserError) -> Iterator[None]:
    try:
        yield
    except (UserError, jax.errors.JaxRuntimeError):  # Device errors are not file errors.
        raise
    except Exception as error:  # Orbax and TensorStore raise many types for a corrupt file.
        raise error_type(f"{message}: {summarize_error(error)[:300].rstrip('.')}.") from error
