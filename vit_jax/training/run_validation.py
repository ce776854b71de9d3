"""Decides whether a config may start or resume in a workdir, and records the run there."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax import workdir
from vit_jax.console import log_info
from vit_jax.data.dataset import Dataset
from vit_jax.errors import UserError, format_truncated_list
from vit_jax.fields import flatten_fields
from vit_jax.filesystem import is_gcs_path, read_json, write_json
from vit_jax.locking import lock_workdir
from vit_jax.runtime import distributed
from vit_jax.tasks import registry
from vit_jax.training import branching
from vit_jax.training.config import TrainConfig, list_fields
from vit_jax.training.initialization import CheckpointLoader

_RUN_FILES = (
    workdir.CONFIG_FILE,
    workdir.MANIFEST_FILE,
    workdir.METRICS_FILE,
    workdir.CHECKPOINTS_DIRECTORY,
    workdir.BATCH_PREVIEW_FILE,
    workdir.COST_FILE,
    workdir.LAUNCHES_FILE,
    workdir.TRACKER_FILE,
    workdir.MISCLASSIFICATIONS_FILE,
    workdir.REGRESSION_FILE,
    workdir.REPORT_FILE,
)


def validate_workdir(directory: Path, config: TrainConfig, dataset: Dataset) -> None:
    """Raises UserError if the run would overwrite files or another run. It writes nothing."""
    if is_gcs_path(directory) and re.search(r"[][*?\\]", str(directory)):
        raise UserError(
            f"Orbax cannot save to {directory}. Use a bucket path without [, ], *, ? or a "
            "backslash."
        )
    if directory.exists() and not directory.is_dir():
        raise UserError(f"The workdir {directory} is a file. Give a directory.")
    if not (manifest := workdir.read_manifest(directory)):
        if existing := [name for name in _RUN_FILES if (directory / name).exists()]:
            raise UserError(
                f"{directory} has {format_truncated_list(existing)} but is not a run. Use a new "
                f"workdir."
            )
        return
    has_checkpoint = bool(workdir.list_checkpoint_steps(directory))
    has_metrics = any(workdir.read_metrics(directory))
    if not (has_checkpoint or has_metrics):  # No step has run, so nothing can be lost.
        return
    stored = read_json(directory / workdir.CONFIG_FILE)
    changes = list_changes(stored, config.to_json())
    if (
        has_checkpoint
        and changes
        and not list_changes(stored, config.to_json(), branching.LENGTH_FIELDS)
    ):
        branching.find_extension_step(directory, stored, config)
    elif changes:
        raise UserError(
            f"{directory} holds a run with other settings: {', '.join(changes)}. "
            "Change them back to resume, or use a new workdir."
        )
    if has_checkpoint and manifest["fingerprint"] != dataset.fingerprint:
        raise UserError(
            f"The training images or targets in {dataset.name} have changed since the run in "
            f"{directory} began. Restore them to resume, or use a new workdir."
        )


def validate_fork(parent: Path, config: TrainConfig, dataset: Dataset) -> None:
    """Raises UserError unless `config` can continue from a checkpoint of the run `parent`."""
    stored, manifest = read_json(parent / workdir.CONFIG_FILE), workdir.read_manifest(parent)
    if changes := list_changes(stored, config.to_json(), branching.FORKABLE_FIELDS):
        raise UserError(
            f"A fork of {parent} cannot change {', '.join(changes)}. Start from its settings with "
            f"--config={parent / workdir.CONFIG_FILE}, or set pretrained to use only its weights."
        )
    if manifest and manifest["fingerprint"] != dataset.fingerprint:
        raise UserError(
            f"The training images or targets in {dataset.name} have changed since the run in "
            f"{parent} began. Restore them, or set pretrained to use only its weights."
        )
    changes = list_changes(stored, config.to_json(), ["fork_from"])
    log_info(f"Forking {config.fork_from}. Changed settings: {', '.join(changes) or 'none'}.")


@contextlib.contextmanager
def acquire_workdir(directory: Path, config: TrainConfig, dataset: Dataset) -> Iterator[None]:
    """Locks `directory`, validates it again under the lock, and writes the run's manifest."""
    task = registry.get_task_type(config.task)
    manifest = workdir.RunManifest(
        vit_jax_format=workdir.FORMAT_VERSION,
        fingerprint=dataset.fingerprint,
        test_split=config.pp.test,
        division=dataset.division,
        teacher_fingerprint=_fingerprint_teacher(config),  # All hosts must call Orbax together.
        task=config.task,
        scores=list(task.scores),
        higher_is_better=dict(task.higher_is_better),
    )
    with contextlib.ExitStack() as stack:

        def lock_and_write() -> None:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_workdir(directory))
            validate_workdir(directory, config, dataset)
            _require_same_teacher(directory, config, manifest["teacher_fingerprint"])
            _prepare_extension(directory, config)
            write_json(directory / workdir.MANIFEST_FILE, manifest)
            write_json(directory / workdir.CONFIG_FILE, config.to_json())

        distributed.run_on_primary(lock_and_write)
        written = workdir.read_manifest(directory)
        if not written or written["fingerprint"] != dataset.fingerprint:
            raise UserError(
                f"All hosts must see the same directory at {directory}, and the same data."
            )
        yield


def _prepare_extension(directory: Path, config: TrainConfig) -> None:
    """If the run's length has changed, rewinds it to the last checkpoint that is still valid."""
    if not workdir.list_checkpoint_steps(directory):
        return
    stored = read_json(directory / workdir.CONFIG_FILE)
    if changes := list_changes(stored, config.to_json()):
        log_info(f"Extending the run: {', '.join(changes)}.")
        step = branching.find_extension_step(directory, stored, config)
        branching.archive_later_checkpoints(directory, step)


def list_changes(
    before: dict[str, Any], after: dict[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    """Lists the changed fields that affect a run's result, each with both of its values.

    A field that a config lacks has its default, so adding a field changes no stored run.
    """
    defaults = flatten_fields(_get_defaults(after.get("task", TrainConfig.task)))
    old, new = defaults | flatten_fields(before), defaults | flatten_fields(after)
    if _is_same_path(old["pretrained"], new["pretrained"]):
        new["pretrained"] = old["pretrained"]
    resumable = list_fields("resumable", True)
    return [
        f"{name} ({old.get(name)} -> {new.get(name)})"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
        and name not in ignored
        and name.removeprefix("first_stage.").partition(".")[0] not in resumable
    ]


def _get_defaults(task: str) -> dict[str, Any]:
    defaults = TrainConfig().to_json()
    if registry.is_registered(task) and (group := registry.get_options_group(task)):
        options = dataclasses.fields(registry.get_task_type(task).options_type)
        values = {x.name: x.default for x in options if x.default is not dataclasses.MISSING}
        defaults[group] = json.loads(json.dumps(values, default=dataclasses.asdict))
    return defaults


def _is_same_path(first: object, second: object) -> bool:
    """A relative `pretrained` stays relative once it is deleted, and resuming does not need it."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _fingerprint_teacher(config: TrainConfig) -> str | None:
    """Hashes the weights and class names of `distill.teacher`, independently of its format."""
    if not config.distill.teacher:
        return None
    teacher = CheckpointLoader(config.pretrained_dir).read(config.distill.teacher)
    digest = hashlib.sha256(json.dumps(list(teacher.description.labels)).encode())
    for name in sorted(teacher.weights):
        digest.update(np.asarray(teacher.weights[name], np.float32).tobytes())
    return digest.hexdigest()


def _require_same_teacher(directory: Path, config: TrainConfig, fingerprint: str | None) -> None:
    stored = workdir.read_manifest(directory) if workdir.list_checkpoint_steps(directory) else None
    if stored and stored.get("teacher_fingerprint", fingerprint) != fingerprint:
        raise UserError(
            f"distill.teacher={config.distill.teacher} has changed since the run in {directory} "
            "began. Restore it to resume, or use a new workdir."
        )
