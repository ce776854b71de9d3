"""The GPU time of each kernel in a JAX benchmark candidate."""

import collections
import re
import tempfile
from pathlib import Path

import jax

from benchmarks.timing import Candidate

_CALL_COUNT = 3


def profile_kernels(candidate: Candidate) -> dict[str, float]:
    """Returns milliseconds per call by kernel name, largest first."""
    milliseconds: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as trace_directory:
        with jax.profiler.trace(trace_directory):
            candidate.measure_seconds_per_call(_CALL_COUNT)
        trace_file = next(Path(trace_directory).rglob("*.xplane.pb"))
        planes = jax.profiler.ProfileData.from_file(str(trace_file)).planes
        streams = (x for plane in planes for x in plane.lines if x.name.startswith("Stream"))
        for event in (event for stream in streams for event in stream.events):
            name = re.sub(r"[_.]+\d+$", "", event.name)[:80]
            milliseconds[name] += event.duration_ns / 1e6 / _CALL_COUNT
    return {name: round(value, 3) for name, value in milliseconds.most_common()}
