"""Times the vit-jax training step and inference against timm, OpenVINO and ONNX Runtime.

All use bfloat16 if the device has bfloat16 matmuls, and float32 otherwise. The `ceiling` result is
the matmul roofline.
"""

import argparse
import concurrent.futures
import contextlib
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks import gpu_step, step_report
from benchmarks.cases import CASES, FAMILY_CASES, Case
from benchmarks.isolation import CandidateProcess
from benchmarks.timing import time_interleaved
from vit_jax.filesystem import read_json, write_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="a filter such as 'training', or 'ViT-B/16, 224 px'"
    )
    parser.add_argument(
        "--families", action="store_true", help="measure Mixer, gMLP and Swin instead"
    )
    parser.add_argument("--out", type=Path, help="a directory for the chart and resumable results")
    options = parser.parse_args()
    with CandidateProcess("vit_jax_candidates") as vit_jax_worker:
        dtype = vit_jax_worker.call_function("get_fastest_dtype")
        device = f"{vit_jax_worker.call_function('describe_device')}, {dtype}"
    print(device, *(f"{name} {version(name)}" for name in ("jax", "torch", "timm")), sep=", ")
    if "CPU" not in device:
        return gpu_step.run_benchmark(options.only, options.out)
    results_file = options.out and options.out / "speed.json"
    results = read_json(results_file) if results_file and results_file.exists() else {}
    cases = [x._replace(dtype=dtype) for x in (FAMILY_CASES if options.families else CASES)]
    for workload, measure in {"inference": measure_inference, "training": measure_training}.items():
        for case in cases:
            if options.only in f"{workload} {case}" and str(case) not in results.get(workload, {}):
                results.setdefault(workload, {})[str(case)] = measure(case)
                if results_file:
                    results_file.parent.mkdir(parents=True, exist_ok=True)
                    write_json(results_file, results)
    step_report.print_tables(results)
    if results_file:
        step_report.save_chart(results, device, results_file.with_suffix(".png"))


def measure_training(case: Case) -> dict[str, float]:
    # The tuned allocator retains freed memory, so timm's memory is measured without it.
    with CandidateProcess("peer_timm", tune_allocator=False) as timm_worker:
        measurements = _measure_cold_start("timm", timm_worker, case)
    with (
        CandidateProcess("vit_jax_candidates") as vit_jax_worker,
        CandidateProcess("peer_timm") as timm_worker,
    ):
        measurements |= _measure_cold_start("vit-jax", vit_jax_worker, case)
        candidates = {
            "vit-jax": vit_jax_worker.get_candidate("create_training_candidate", case),
            "timm": timm_worker.get_candidate("create_training_candidate", case),
            "timm, compiled": timm_worker.get_candidate("create_compiled_training_candidate", case),
            "ceiling": vit_jax_worker.get_candidate("create_roofline_candidate", case),
        }
        throughputs = _measure_throughputs(case, candidates)
    return measurements | throughputs | {"ceiling": throughputs["ceiling"] / 3}


def measure_inference(case: Case) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        names = ("vit_jax_candidates", "peer_timm", "peer_runtimes")
        vit_jax_worker, timm_worker, runtime_worker = (
            stack.enter_context(CandidateProcess(name)) for name in names
        )
        candidates = {
            "vit-jax": vit_jax_worker.get_candidate("create_inference_candidate", case),
            "--fast": vit_jax_worker.get_candidate("create_fast_candidate", case),
            "timm": timm_worker.get_candidate("create_inference_candidate", case),
            "timm, compiled": timm_worker.get_candidate(
                "create_compiled_inference_candidate", case
            ),
            "ceiling": vit_jax_worker.get_candidate("create_roofline_candidate", case),
            "OpenVINO": runtime_worker.get_candidate("create_openvino_latency_candidate", case),
            "ONNX Runtime": runtime_worker.get_candidate("create_onnx_runtime_candidate", case),
        }
        if case.batch > 1:
            candidates["OpenVINO, streams"] = runtime_worker.get_candidate(
                "create_openvino_throughput_candidate", case
            )
        return _measure_throughputs(case, candidates)


def _measure_cold_start(name: str, worker: CandidateProcess, case: Case) -> dict[str, float]:
    """Measures peak memory, and the time from launch to the first step with a cold cache."""
    start_time, step = time.perf_counter(), worker.get_candidate("create_training_candidate", case)
    step.measure_seconds_per_call(1)
    seconds = time.perf_counter() - start_time
    step.measure_seconds_per_call(1)  # Includes the optimizer state in the peak.
    return {f"{name} seconds": round(seconds, 2), f"{name} bytes": worker.get_peak_bytes()}


def _measure_throughputs(case: Case, candidates: dict) -> dict[str, float]:
    with concurrent.futures.ThreadPoolExecutor(len(candidates)) as threads:  # Compile in parallel.
        list(
            threads.map(
                lambda get_candidate: get_candidate.measure_seconds_per_call(1), candidates.values()
            )
        )
    seconds = time_interleaved(candidates, seconds_per_round=0.4)
    return {name: round(case.batch / value, 3) for name, value in seconds.items()}


if __name__ == "__main__":
    main()
