"""Times the training step of a config on blank batches, without its data or weights."""

import statistics
import time

import jax
import numpy as np

from vit_jax.models.description import Description
from vit_jax.runtime import sharding
from vit_jax.training.compilation import compile_step
from vit_jax.training.config import TrainConfig
from vit_jax.training.initialization import create_task
from vit_jax.training.program import TrainProgram

_TIMED_STEP_COUNT = 3


def measure_step_seconds(config: TrainConfig, description: Description) -> float:
    """Returns the mean duration of a step over the run's phases, on this machine's devices."""
    task = create_task(config, description, with_weights=False)
    program = TrainProgram(config, task, sharding.make_mesh(config.fsdp))
    train_step, state, total_seconds = compile_step(program), program.create_state({}), 0.0
    for phase in program.phases:
        batch = {
            name: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding)
            for name, x in program.get_abstract_batch(phase).items()
        }
        durations = []
        for _ in range(1 + _TIMED_STEP_COUNT):  # The first step is a warm-up.
            start_time = time.perf_counter()
            state = jax.block_until_ready(train_step(state, batch, phase.steps.start))[0]
            durations.append(time.perf_counter() - start_time)
        total_seconds += statistics.median(durations[1:]) * len(phase.steps)
    return total_seconds / config.steps
