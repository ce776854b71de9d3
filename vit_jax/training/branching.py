"""Forks a run into a new workdir, or extends it in its own, from one of its checkpoints."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from vit_jax import workdir
from vit_jax.checkpoints.copying import copy_checkpoint, copy_files, move_checkpoint
from vit_jax.console import log_info
from vit_jax.data.assignment import FILE_NAME
from vit_jax.errors import UserError, format_truncated_list
from vit_jax.filesystem import get_absolute_path, resolve_directory
from vit_jax.tasks.registry import get_task_type
from vit_jax.training.config import ScheduleConfig, TrainConfig

LENGTH_FIELDS = ("total_steps", "cooldown_steps")
# The other fields determine the model, the splits or the optimizer's state in the checkpoint.
FORKABLE_FIELDS = frozenset(
    [field.name for field in dataclasses.fields(ScheduleConfig)]
    + "fork_from seed loss label_smoothing class_balance momentum adam_beta2 weight_decay".split()
    + "final_weight_decay decayed grad_norm_clip clip_per_parameter dtype".split()
    + [f"pp.{x}" for x in "random_crop flip augment mixup cutmix erase repeats".split()]
)
_BRANCH_FILES = (
    workdir.MANIFEST_FILE,
    workdir.CONFIG_FILE,
    workdir.METRICS_FILE,
    workdir.COST_FILE,
    FILE_NAME,
)


class ForkPoint(NamedTuple):
    run: Path
    step: int | None  # None until `resolve_fork` resolves it.

    @classmethod
    def parse(cls, name: str) -> Self:
        """Parses a `fork_from` value: a workdir, or a checkpoint in one."""
        path = get_absolute_path(resolve_directory(name))
        if path.parent.name == workdir.CHECKPOINTS_DIRECTORY and path.name.isdecimal():
            return cls(path.parents[1], int(path.name))
        return cls(path, None)

    def __str__(self) -> str:
        return str(self.run / workdir.CHECKPOINTS_DIRECTORY / str(self.step))


def find_parent_run(fork_from: str) -> Path:
    """Returns the workdir that `fork_from` names, which has at least one checkpoint."""
    run = ForkPoint.parse(fork_from).run
    if not (workdir.read_manifest(run) and workdir.list_checkpoint_steps(run)):
        raise UserError(
            f"fork_from={fork_from} is not a run with a checkpoint. To start from other weights, "
            "set pretrained."
        )
    return run


def resolve_fork(config: TrainConfig, stored: Mapping[str, Any], is_resuming: bool) -> TrainConfig:
    """Returns `config` with a checkpoint as `fork_from`.

    Args:
      config: A config whose schedule is resolved.
      stored: The config.json of the run to resume, or else of the run to fork.
      is_resuming: If true, the fork has begun, and its parent need not exist any more.
    """
    if not config.fork_from:
        return config
    run, step = ForkPoint.parse(config.fork_from)
    if is_resuming:
        original = ForkPoint.parse(stored.get("fork_from") or config.fork_from)
        step = original.step if step is None else step
    else:
        step = _select_fork_step(ForkPoint(run, step), config, stored)
    return dataclasses.replace(config, fork_from=str(ForkPoint(run, step)))


def _select_fork_step(point: ForkPoint, config: TrainConfig, stored: Mapping[str, Any]) -> int:
    steps = workdir.list_checkpoint_steps(point.run)
    available = f"{point.run} has checkpoints at steps {format_truncated_list(map(str, steps), 12)}"
    if point.step is None:
        limit = min(_count_shared_steps(stored, config), config.steps - 1)
        if not (candidates := [step for step in steps if step <= limit]):
            raise UserError(
                f"{available}, and a fork needs one by step {limit:,}, before either run's "
                "cooldown or end. Raise total_steps, or set fork_from=RUN/checkpoints/STEP."
            )
        return candidates[-1]
    if point.step not in steps:
        raise UserError(f"{available}, but none at step {point.step}.")
    if point.step >= config.steps:
        raise UserError(f"A fork at step {point.step:,} needs a greater total_steps than that.")
    return point.step


def _count_shared_steps(stored: Mapping[str, Any], config: TrainConfig) -> int:
    return min(stored["total_steps"] - (stored.get("cooldown_steps") or 0), config.cooldown_start)


def find_length_dependence(config: TrainConfig) -> str | None:
    """Returns a setting through which `total_steps` affects the steps before the cooldown."""
    settings = {
        f"decay_type={config.decay_type}": config.decay_type not in ("constant", "rsqrt"),
        "scales": len(set(config.scales)) > 1,
        "patch_dropout": len(set(config.patch_dropout)) > 1,
        "final_weight_decay": config.final_weight_decay is not None,
        f"task={config.task}": get_task_type(config.task).depends_on_total_steps,
    }
    return next(filter(settings.get, settings), None)


def find_extension_step(directory: Path, stored: Mapping[str, Any], config: TrainConfig) -> int:
    """Returns the last checkpoint that the run would also have with the length of `config`."""
    limit = _count_shared_steps(stored, config)
    steps = [step for step in workdir.list_checkpoint_steps(directory) if step <= limit]
    if setting := find_length_dependence(config):
        problem = f"with {setting}, its earlier steps depend on its length"
    elif config.steps < stored["total_steps"]:
        problem = "it would be shorter"
    elif not steps:
        problem = f"it has no checkpoint up to step {limit:,}, where a cooldown starts"
    else:
        return steps[-1]
    changes = [
        f"{name} ({stored.get(name)} -> {getattr(config, name)})"
        for name in LENGTH_FIELDS
        if stored.get(name, 0) != getattr(config, name)
    ]
    raise UserError(
        f"{directory} holds a run with other settings: {', '.join(changes)}. It cannot be extended "
        f"in place, because {problem}. Change them back to resume, or use a new workdir, where "
        f"--config.fork_from={directory} continues from its checkpoint."
    )


def archive_later_checkpoints(directory: Path, step: int) -> None:
    """Moves the checkpoints after `step` to a workdir of their own, which loads as a model."""
    later_steps = [x for x in workdir.list_checkpoint_steps(directory) if x > step]
    if not later_steps:
        return
    names = (str(later_steps[-1]) + "_" * count for count in itertools.count())
    branch = next(
        x for name in names if not (x := directory / workdir.BRANCHES_DIRECTORY / name).exists()
    )
    copy_files(directory, branch, _BRANCH_FILES)
    for later_step in reversed(later_steps):
        relative_path = f"{workdir.CHECKPOINTS_DIRECTORY}/{later_step}"
        move_checkpoint(directory / relative_path, branch / relative_path)
    log_info(f"Moved the checkpoints after step {step:,} to {branch}.")


def copy_fork_point(point: ForkPoint, directory: Path) -> None:
    """Copies the checkpoint, the best one before it, the metrics and the splits to `directory`."""
    assert point.step is not None
    copy_files(point.run, directory, (workdir.METRICS_FILE, FILE_NAME))
    best_steps = [x for x in workdir.list_best_steps(point.run) if x <= point.step]
    available = workdir.list_checkpoint_steps(point.run)
    # The fork's own step comes first, so that an interrupted copy never resumes from an older one.
    for step in sorted({point.step, *best_steps[-1:]}.intersection(available), reverse=True):
        relative_path = f"{workdir.CHECKPOINTS_DIRECTORY}/{step}"
        copy_checkpoint(point.run / relative_path, directory / relative_path)
