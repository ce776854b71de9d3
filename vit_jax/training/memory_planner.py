"""Chooses gradient accumulation, rematerialization and scan so that a step fits in memory."""

import dataclasses
import math

import jax
import numpy as np

from vit_jax.errors import UserError
from vit_jax.models.cost import estimate_cost
from vit_jax.models.weights import is_statistic
from vit_jax.runtime import distributed, hardware, sharding
from vit_jax.training.config import RuntimeConfig, TrainConfig
from vit_jax.training.parameter_groups import list_trainable
from vit_jax.training.phases import Phase
from vit_jax.training.program import TrainProgram

_USABLE_FRACTION = 0.9  # The remainder is for prefetched batches and fragmentation.
# On a CPU, small micro-batches are faster until summing their gradients dominates.
_CPU_ACTIVATION_BYTES_RANGE, _CPU_ACTIVATION_BYTES_PER_PARAMETER = (2**29, 2**31), 96
_REMAT_CAPACITY_FACTOR = 4  # A conservative estimate of the gain in micro-batch size.
_MIN_SCAN_DEPTH = 24
_MIN_BATCH_NORM_BATCH_SIZE = 32  # Statistics are per micro-batch, and noisy below this.


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    accum_steps: int  # In the most expensive phase.
    remat: bool
    scan: bool


class MemoryPlanner:
    """Prefers accumulation, which costs little time, and rematerializes only if that fails."""

    def __init__(self, program: TrainProgram):
        config, device_count = program.config, program.mesh.size
        self._program, self._limit = program, get_memory_limit(config)
        self._largest_phase = max(program.phases, key=lambda phase: phase.visible_pixel_count)
        self._local_batch_size = size = config.batch // device_count
        self._min_size = min(size, math.ceil(_get_min_micro_batch_size(program) / device_count))
        # The candidate micro-batch sizes per device, in descending order.
        self._sizes = [x for x in range(size, self._min_size - 1, -1) if size % x == 0]
        if config.accum_steps:
            self._sizes = [size // config.accum_steps]
        # The state, the gradients and their running sum.
        state = program.abstract_state
        names = list_trainable(config, state.weights) if config.lora_rank else list(state.weights)
        gradients = [state.weights[name] for name in names]
        self._fixed_bytes = sharding.count_bytes_per_device([state, gradients, gradients])
        self.usable_bytes = _USABLE_FRACTION * self._limit

    def estimate_plan(self, remat: bool) -> MemoryPlan:
        """Returns a first plan, from the model's activation count."""
        capacity = self._estimate_capacity() * (_REMAT_CAPACITY_FACTOR if remat else 1)
        return self._create_plan(capacity, remat)

    def reduce_plan(self, plan: MemoryPlan, required_bytes: int) -> MemoryPlan:
        """Returns a smaller plan than one that needed `required_bytes`, or raises UserError."""
        config, size = self._program.config, self._local_batch_size // plan.accum_steps
        if size > self._sizes[-1]:
            available_bytes = self.usable_bytes - self._fixed_bytes
            capacity = size * available_bytes / max(required_bytes - self._fixed_bytes, 1)
            return self._create_plan(min(size - 1, capacity), plan.remat)
        if not plan.remat and config.remat is None:
            return self.estimate_plan(remat=True)
        if not self._program.task.allows_micro_batches:
            hint = (
                f"Lower batch, set allows_micro_batches = True in the class of task={config.task} "
                "if its loss is a mean of independent per-example terms"
            )
        elif self._min_size > 1 and not config.accum_steps:
            minimum = _MIN_BATCH_NORM_BATCH_SIZE
            hint = f"Set accum_steps, which leaves BatchNorm under {minimum} images"
        elif config.accum_steps or not plan.remat:
            hint = "Leave accum_steps and remat unset"
        else:
            hint = "Raise fsdp"
        raise UserError(
            f"A step needs {required_bytes / 2**30:.3g} GiB on each device, which has "
            f"{self._limit / 2**30:.3g} GiB. {hint}, or use a smaller model or pp.crop."
        )

    def get_accum_steps(self, plan: MemoryPlan, phase: Phase) -> int:
        """Returns the number of micro-batches in `phase`, which is lower at lower resolutions."""
        size, largest = self._local_batch_size, self._largest_phase.visible_pixel_count
        minimum = math.ceil(plan.accum_steps * phase.visible_pixel_count / largest)
        divisor = next(count for count in range(minimum, size + 1) if size % count == 0)
        return self._program.config.accum_steps or divisor

    def _create_plan(self, capacity: float, remat: bool) -> MemoryPlan:
        size = next((size for size in self._sizes if size <= capacity), self._sizes[-1])
        if (scan := self._program.config.scan) is None:
            depth = getattr(self._program.description.spec, "depth", 0)
            scan = depth >= _MIN_SCAN_DEPTH and jax.default_backend() != "cpu"
        return MemoryPlan(self._local_batch_size // size, remat, scan)

    def _estimate_capacity(self) -> float:
        """Returns a micro-batch size. The backward pass saves two values per matmul output."""
        if self._program.caches_features:
            return self._local_batch_size
        description = self._largest_phase.description
        cost, available_bytes = estimate_cost(description), self.usable_bytes - self._fixed_bytes
        if jax.default_backend() != "cpu":
            itemsize = 2 if description.spec.dtype == "bfloat16" else 4
            return available_bytes / (2 * itemsize * cost.activation_count)
        # On a CPU, the backward pass recomputes attention.
        capacity = available_bytes / (8 * (cost.activation_count - cost.attention_activation_count))
        if self._program.config.device_memory_gb:
            return capacity
        target_bytes = np.clip(
            _CPU_ACTIVATION_BYTES_PER_PARAMETER * cost.parameter_count, *_CPU_ACTIVATION_BYTES_RANGE
        )
        return min(capacity, target_bytes / (8 * cost.activation_count))


def validate_batch_size(config: TrainConfig, device_count: int) -> None:
    accum_steps = config.accum_steps or 1
    if config.batch % (device_count * accum_steps):
        raise UserError(
            f"batch={config.batch} does not divide among {device_count} device(s) and "
            f"accum_steps={accum_steps}. Make it a multiple of {device_count * accum_steps}."
        )


def get_memory_limit(config: RuntimeConfig) -> int:
    """Returns the memory of one device, in bytes."""
    gibibytes = config.device_memory_gb
    return (
        int(gibibytes * 2**30)
        if gibibytes
        else distributed.run_on_primary(hardware.get_device_memory_bytes)
    )


def _get_min_micro_batch_size(program: TrainProgram) -> int:
    if not program.task.allows_micro_batches:
        return program.config.batch
    has_batch_norm = any(map(is_statistic, program.abstract_state.weights))
    is_frozen = program.config.linear_probe or program.config.lora_rank
    return _MIN_BATCH_NORM_BATCH_SIZE if has_batch_norm and not is_frozen else 1
