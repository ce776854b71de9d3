"""Measures a run's throughput, input stalls and model FLOPs utilization."""

import collections
import time
from collections.abc import Callable, Iterator
from typing import Any

from vit_jax.runtime import hardware
from vit_jax.training.flops import count_example_flops
from vit_jax.training.metrics_writer import ScalarMetrics
from vit_jax.training.phases import find_phase
from vit_jax.training.program import TrainProgram

_WINDOW_STEPS = 20


class ThroughputMeter:
    """Times a moving window of steps. The trainer resets it after saving and evaluating."""

    def __init__(self) -> None:
        self._input_seconds = 0.0
        self._samples: collections.deque[tuple[float, float]] = collections.deque(
            maxlen=_WINDOW_STEPS + 1
        )
        self.reset()

    def fetch_batch(self, batches: Iterator[Any]) -> Any:
        start_time = time.perf_counter()
        batch = next(batches)
        self._input_seconds += time.perf_counter() - start_time
        return batch

    def reset(self) -> None:
        self._samples.clear()
        self._samples.append((time.perf_counter(), self._input_seconds))

    def record_step(self) -> tuple[float, float]:
        """Returns steps per second, and the fraction of the time spent waiting for input."""
        self._samples.append((time.perf_counter(), self._input_seconds))
        seconds, input_seconds = (
            last - first for first, last in zip(self._samples[0], self._samples[-1], strict=True)
        )
        return (len(self._samples) - 1) / seconds, input_seconds / seconds


def create_utilization_fn(program: TrainProgram) -> Callable[[int, float], ScalarMetrics]:
    """Maps a step and its images per second to model FLOPs utilization, where that is known."""
    peak = hardware.get_peak_flops(program.description.spec.dtype)
    config = program.config
    if not peak or config.frozen or config.linear_probe or config.lora_rank:
        return lambda step, images_per_second: {}
    flops = {x.steps: count_example_flops(config, x.description) for x in program.phases}

    def compute_utilization(step: int, images_per_second: float) -> ScalarMetrics:
        flops_per_second = flops[find_phase(program.phases, step).steps] * images_per_second
        return {"train/utilisation": flops_per_second / (peak * program.mesh.size)}

    return compute_utilization
