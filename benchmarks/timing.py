"""Interleaved timing, so that drift in machine speed affects all candidates equally."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One implementation of a benchmarked workload."""

    call: Callable[[], object]  # May return before the device has finished.
    wait: Callable[[object], object] = id  # Blocks on the result of the last call.
    scale: float = 1  # The number of calls that equals the compared workload.
    compile: Callable[[], object] = lambda: None  # Compiles without allocating activations.

    def measure_seconds_per_call(self, call_count: int) -> float:
        """Returns the mean duration of `call_count` consecutive calls, multiplied by `scale`."""
        start = time.perf_counter()
        for _ in range(call_count):
            result = self.call()
        self.wait(result)
        return self.scale * (time.perf_counter() - start) / call_count


def time_interleaved(
    candidates: Mapping[str, Candidate], round_count: int = 5, seconds_per_round: float = 1.0
) -> dict[str, float]:
    """Times candidates in round-robin order.

    Args:
        candidates: Candidates by name. Each must already have been called, so that it is compiled
            and its caches are warm.
        round_count: The number of samples per candidate.
        seconds_per_round: The approximate duration of one sample.

    Returns:
        The median seconds per call, by name.
    """
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(round_count):
        for name, get_candidate in candidates.items():
            call_count = math.ceil(seconds_per_round / samples[name][-1]) if samples[name] else 1
            samples[name].append(get_candidate.measure_seconds_per_call(call_count))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
