"""Compiles the training step of each phase, under a memory plan that fits the devices."""

import dataclasses
import functools
from typing import Any

from vit_jax.models import registry
from vit_jax.runtime import allocator, hardware, sharding
from vit_jax.tasks.task import Metrics
from vit_jax.training.config import PreprocessingConfig, list_fields
from vit_jax.training.memory_planner import MemoryPlan, MemoryPlanner
from vit_jax.training.phases import Phase, find_phase
from vit_jax.training.program import TrainProgram
from vit_jax.training.schedules import get_hyperparameters
from vit_jax.training.state import TrainState
from vit_jax.training.step import create_train_step

# The most recent executables, which the trials of a sweep reuse without tracing.
_CACHE: dict[Any, Any] = {}
_CACHE_SIZE = 8


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    program: TrainProgram
    plan: MemoryPlan
    executables: dict[range, Any]  # By the steps of their phase.

    def __call__(self, state: TrainState, batch: Any, step: int) -> tuple[TrainState, Metrics]:
        """Runs the update that follows `step` completed ones, and donates `state`."""
        steps = find_phase(self.program.phases, step).steps
        self._scratch_memory[steps].trim_if_relocated()
        hyperparameters = get_hyperparameters(self.program.config, step)
        return self.executables[steps](state, batch, hyperparameters, **self._constants)

    @functools.cached_property
    def bytes_per_device(self) -> int:
        """The peak memory of a step, including the state and the batch."""
        return max(map(hardware.get_peak_memory_bytes, self.executables.values()))

    @functools.cached_property
    def _scratch_memory(self) -> dict[range, allocator.ScratchMemory]:
        return {
            steps: allocator.ScratchMemory(executable.memory_analysis().temp_size_in_bytes)
            for steps, executable in self.executables.items()
        }

    @functools.cached_property
    def _constants(self) -> dict[str, Any]:
        return sharding.shard_state(self.program.task.constants(), self.program.mesh)


def compile_step(program: TrainProgram) -> CompiledStep:
    """Compiles the planner's estimate, and then smaller plans until one fits in memory."""
    config, task, mesh = program.config, program.task, program.mesh
    constants = sharding.get_abstract_state(task.constants(), mesh)
    planner = MemoryPlanner(program)
    plan = planner.estimate_plan(remat=bool(config.remat))
    while True:
        executables = {}
        for phase in program.phases:
            accum_steps = planner.get_accum_steps(plan, phase)
            batch = program.get_abstract_batch(phase)
            key = _create_cache_key(program, phase, batch), accum_steps, plan.scan, plan.remat
            if not (executable := _CACHE.pop(key, None)):
                description = phase.description.with_spec(scan=plan.scan, remat=plan.remat)
                train_step = create_train_step(task, description, config, mesh, accum_steps)
                arguments = program.abstract_state, batch, get_hyperparameters(config, 0)
                executable = train_step.lower(*arguments, **constants).compile()
            executables[phase.steps] = _CACHE[key] = executable
            if len(_CACHE) > _CACHE_SIZE:
                del _CACHE[next(iter(_CACHE))]
        compiled = CompiledStep(program, plan, executables)
        if compiled.bytes_per_device <= planner.usable_bytes:
            allocator.release_freed_memory()
            return compiled
        plan = planner.reduce_plan(plan, compiled.bytes_per_device)


def _create_cache_key(program: TrainProgram, phase: Phase, batch: Any) -> tuple[Any, ...]:
    """Programs with equal keys compile to the same step."""
    config, task, uncompiled = program.config, program.task, list_fields("compiled", False)
    values = {name: value for name, value in vars(config).items() if name not in uncompiled}
    values |= {name: bool(values[name]) for name in ("weight_decay", "grad_norm_clip")}
    values["pp"] = dataclasses.replace(
        config.pp, train=PreprocessingConfig.train, val=None, test=None
    )
    build = registry.get_family(program.description.family).build
    # A task with constants, such as a teacher's weights, cannot be compared with another.
    task_key = object() if task.constants() else (type(task), repr(task))
    model_key = program.description, phase.description, build
    return repr(values), model_key, task_key, tuple(batch.items()), program.mesh
