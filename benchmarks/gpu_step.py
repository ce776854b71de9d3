"""`benchmarks.step` on a GPU: training and inference against compiled timm, with kernel profiles.

Compilation takes far longer than timing, so all processes of a group compile concurrently. The
candidates of each case are then timed in interleaved order, with no other work on the GPU.
"""

import concurrent.futures
import contextlib
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import GPU_FAMILY_CASES, GPU_VIT_CASES, Case
from benchmarks.isolation import CandidateProcess
from benchmarks.timing import time_interleaved
from vit_jax.filesystem import write_json

_REFERENCE = "timm"
# Regular expressions on kernel names. The remainder is XLA fusions, including the optimizer.
_KERNEL_CLASSES = {
    "Attention": "sdpa",
    "cuBLAS, cuDNN": "nvjet|gemm|cutlass|xmma|cudnn|splitK",
    "XLA": "",
}


class Comparison(NamedTuple):
    table: str
    case: Case
    candidates: dict[str, tuple[str, str]]  # (module, factory function) by candidate name.


_TRAINING = {
    "vit-jax": ("vit_jax_candidates", "create_training_candidate"),
    _REFERENCE: ("peer_timm", "create_compiled_training_candidate"),
}
_INFERENCE = {
    "vit-jax": ("vit_jax_candidates", "create_inference_candidate"),
    "--fast": ("vit_jax_candidates", "create_fast_candidate"),
    _REFERENCE: ("peer_timm", "create_compiled_inference_candidate"),
}
_GROUPS = [
    [
        *(Comparison("Other training", case, _TRAINING) for case in GPU_FAMILY_CASES),
        *(Comparison("ViT training", case, _TRAINING) for case in GPU_VIT_CASES),
    ],
    [Comparison("ViT inference", case, _INFERENCE) for case in GPU_VIT_CASES],
]


def run_benchmark(case_filter: str, output_directory: Path | None) -> None:
    """Measures the selected cases, and prints Markdown tables.

    Args:
        case_filter: A substring of the table and case names to select.
        output_directory: Where to write gpu_speed.json, or None.
    """
    results: dict[str, dict[str, Any]] = {}
    for group in _GROUPS:
        selected = [x for x in group if case_filter in f"{x.table} {x.case}"]
        for comparison, measurements in _measure_group(selected):
            results.setdefault(comparison.table, {})[str(comparison.case)] = measurements
            if output_directory:
                output_directory.mkdir(parents=True, exist_ok=True)
                write_json(output_directory / "gpu_speed.json", results)
    for table, by_case in results.items():
        _print_speeds(table, by_case)
        _print_profiles(table, by_case)


def _measure_group(group: Sequence[Comparison]) -> Iterator[tuple[Comparison, dict[str, Any]]]:
    with contextlib.ExitStack() as stack:
        workers = [
            {
                name: stack.enter_context(CandidateProcess(module))
                for name, (module, _) in x.candidates.items()
            }
            for x in group
        ]
        with concurrent.futures.ThreadPoolExecutor(64) as threads:
            compilations = [
                threads.submit(by_name[name].compile, function, comparison.case)
                for comparison, by_name in zip(group, workers, strict=True)
                for name, (_, function) in comparison.candidates.items()
            ]
        for compilation in compilations:
            compilation.result()
        for comparison, by_name in zip(group, workers, strict=True):
            yield comparison, _measure_case(comparison, by_name)


def _measure_case(comparison: Comparison, workers: dict[str, CandidateProcess]) -> dict[str, Any]:
    """Interleaves each vit-jax candidate with the reference. Three would not fit in memory."""
    case, measurements = comparison.case, {}
    functions = {name: function for name, (_, function) in comparison.candidates.items()}
    for name in (name for name in functions if name != _REFERENCE):
        pair = {x: workers[x].get_candidate(functions[x], case) for x in (name, _REFERENCE)}
        for candidate in pair.values():
            candidate.measure_seconds_per_call(2)
        seconds = time_interleaved(pair, seconds_per_round=0.3)
        measurements[name] = {
            "images_per_second": round(case.batch / seconds[name], 1),
            "peer_images_per_second": round(case.batch / seconds[_REFERENCE], 1),
            "peak_bytes": workers[name].get_peak_bytes(),
            "peer_peak_bytes": workers[_REFERENCE].get_peak_bytes(),
            "kernel_milliseconds": workers[name].profile_kernels(functions[name], case),
        }
        workers[name].close()
    workers[_REFERENCE].close()
    return measurements


def _print_speeds(table: str, by_case: dict[str, Any]) -> None:
    _print_header(table, "", "Images/s", _REFERENCE, "Ratio", "Peak, GiB")
    for name in next(iter(by_case.values())):
        ratios = []
        for case, measurements in by_case.items():
            speeds = [measurements[name][f"{prefix}images_per_second"] for prefix in ("", "peer_")]
            peaks = [measurements[name][f"{prefix}peak_bytes"] / 2**30 for prefix in ("", "peer_")]
            ratios.append(speeds[0] / speeds[1])
            cells = *(f"{x:,.0f}" for x in speeds), f"{ratios[-1]:.2f}"
            _print_row(case, name, *cells, " / ".join(f"{x:.1f}" for x in peaks))
        _print_row("Geometric mean", name, "", "", f"{statistics.geometric_mean(ratios):.2f}", "")


def _print_profiles(table: str, by_case: dict[str, Any]) -> None:
    _print_header(f"{table}, ms", *_KERNEL_CLASSES)
    for case, measurements in by_case.items():
        for name in measurements:
            totals = dict.fromkeys(_KERNEL_CLASSES, 0.0)
            for kernel, milliseconds in measurements[name]["kernel_milliseconds"].items():
                kernel_class = next(
                    x for x in _KERNEL_CLASSES if re.search(_KERNEL_CLASSES[x], kernel)
                )
                totals[kernel_class] += milliseconds
            _print_row(f"{case}, {name}", *(f"{total:.1f}" for total in totals.values()))


def _print_header(*cells: str) -> None:
    print()
    _print_row(*cells)
    print("|---" * len(cells) + "|")


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")
