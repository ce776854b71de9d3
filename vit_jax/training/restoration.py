"""Restores a run from its newest readable checkpoint."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vit_jax.checkpoints import native
from vit_jax.checkpoints.copying import move_checkpoint
from vit_jax.console import log_info
from vit_jax.models.description import Description
from vit_jax.runtime import distributed
from vit_jax.training.metrics_writer import ScalarMetrics
from vit_jax.training.program import TrainProgram
from vit_jax.training.state import TrainState
from vit_jax.workdir import CHECKPOINTS_DIRECTORY, DAMAGED_DIRECTORY


class RestoredRun(NamedTuple):
    program: TrainProgram
    state: TrainState
    step: int
    metrics: ScalarMetrics  # Of `step`.


def restore_run(
    workdir: Path, steps: list[int], create_program: Callable[[Description], TrainProgram]
) -> RestoredRun:
    """Unreadable checkpoints are moved to `damaged`, but only after an older one is restored."""
    *older_steps, step = steps
    directory = workdir / CHECKPOINTS_DIRECTORY / str(step)
    try:
        description, metrics = native.read_summary(directory)
        program = create_program(description)
        trees = native.restore_trees(directory, program.abstract_state.to_trees())
    except native.CheckpointReadError as error:
        if not older_steps:
            raise
        log_info(f"{error} Trying the previous checkpoint.")
    else:
        return RestoredRun(program, program.abstract_state.replace_arrays(trees), step, metrics)
    restored = restore_run(workdir, older_steps, create_program)
    distributed.run_on_primary(
        lambda: _quarantine_checkpoint(directory, workdir / DAMAGED_DIRECTORY)
    )
    return restored


def _quarantine_checkpoint(checkpoint: Path, destination: Path) -> None:
    path = destination / f"{checkpoint.name}-{time.time():.0f}"
    move_checkpoint(checkpoint, path)
    log_info(f"Moved it to {path}.")
