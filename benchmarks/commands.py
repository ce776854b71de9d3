"""Times commands from launch to exit, against equivalent timm scripts."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import launches
from benchmarks.cases import Case
from benchmarks.isolation import CandidateProcess
from benchmarks.timing import Candidate, time_interleaved
from vit_jax.workdir import read_metrics

CHECKPOINTS = {
    "B/16": "google/vit-base-patch16-224",
    "Ti/16": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains flowers-1000 and imagenet-val-400")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    flowers, imagenet = options.data / "flowers-1000", options.data / "imagenet-val-400"
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_paths = (Path(temporary_directory, str(index)) for index in itertools.count())
        model_directories = {variant: next(temporary_paths) for variant in CHECKPOINTS}
        for variant, directory in model_directories.items():
            launches.run_module(
                ["vit_jax", "convert", CHECKPOINTS[variant], directory, "--to=timm"]
            )
        jobs = [
            ("predict", "B/16", min(flowers.glob("**/*.jpg")), "float32"),
            ("predict", "Ti/16", flowers, "bfloat16"),
            ("embed", "Ti/16", flowers, "bfloat16"),
            ("eval", "Ti/16", imagenet, "bfloat16"),
        ]
        for command, variant, images, dtype in jobs:
            seconds = _compare_with_timm(
                command, model_directories[variant], images, dtype, temporary_paths, options.rounds
            )
            times = (
                f"{name} {x:.1f} s ({seconds['timm'] / x:.2f}x)" for name, x in seconds.items()
            )
            print(f"{command}, {variant}, {dtype}, {images.name}:", ", ".join(times), flush=True)
        cache_variables = {"JAX_COMPILATION_CACHE_DIR": str(next(temporary_paths))}
        for cache_state in ("cold", "warm"):
            seconds = _measure_time_to_first_step(flowers, next(temporary_paths), cache_variables)
            print(f"First training step of B/16, {cache_state}: {seconds:.1f} s", flush=True)
        fraction = _measure_step_throughput_fraction(flowers, temporary_paths, options.rounds)
        print(f"train on JPEGs, S/16: {fraction:.0%} of the isolated step's throughput")


def _compare_with_timm(
    command: str,
    model_directory: Path,
    images: Path,
    dtype: str,
    temporary_paths: Iterator[Path],
    rounds: int,
) -> dict[str, float]:
    def create_vit_jax_runner(*flags: str) -> Callable[[], object]:
        def run() -> None:
            output_flags = ["--out", next(temporary_paths)] if command == "embed" else []
            launches.run_module(
                [
                    "vit_jax",
                    command,
                    model_directory,
                    images,
                    f"--dtype={dtype}",
                    *flags,
                    *output_flags,
                ]
            )

        run()  # Warms the compilation cache.
        return run

    def run_timm() -> None:
        arguments = [command, model_directory, images, dtype, next(temporary_paths)]
        launches.run_module(["benchmarks.timm_commands", *arguments], launches.TUNED_ALLOCATOR)

    runs = {
        "vit-jax": create_vit_jax_runner(),
        **({"--fast": create_vit_jax_runner("--fast")} if images.is_dir() else {}),
    }
    return time_interleaved(
        {name: Candidate(run) for name, run in (runs | {"timm": run_timm}).items()}, rounds
    )


def _measure_time_to_first_step(images: Path, workdir: Path, variables: dict[str, str]) -> float:
    fields = {"pretrained": CHECKPOINTS["B/16"], "dataset": images, "scales": 1}
    command = [sys.executable, "-m", *launches.create_train_command("finetune", fields, workdir)]
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, env=launches.create_environment(variables), stderr=subprocess.DEVNULL
    ) as process:
        while not any(read_metrics(workdir)):
            if process.poll() is not None:
                raise RuntimeError(f"{' '.join(command)} failed.")
            time.sleep(0.05)
        process.kill()
        return time.perf_counter() - start_time


def _measure_step_throughput_fraction(
    images: Path, temporary_paths: Iterator[Path], rounds: int
) -> float:
    """Divides the throughput of `train`'s last 20 steps, with no image cache, by the step's own."""
    case = Case("ViT-S/16", 224, 8)
    fields = {"dataset": images, "model.name": case.model, "model.gelu": "exact"}
    fields |= {"model.pool": "token", "model.positions": "learned", "optimizer": "adamw"}
    fields |= {"batch": case.batch, "total_steps": 24, "scales": 1, "dtype": "bfloat16"}
    fields |= {"pp.random_crop": "inception", "pp.test": "none", "cache_mb": 0}
    fractions = []
    with CandidateProcess("vit_jax_candidates") as worker:
        isolated_step = worker.get_candidate("create_training_candidate", case)
        isolated_step.measure_seconds_per_call(1)
        for workdir in itertools.islice(temporary_paths, rounds):
            seconds_before = isolated_step.measure_seconds_per_call(8)
            launches.run_module(launches.create_train_command("pretrain", fields, workdir))
            images_per_second = list(read_metrics(workdir))[-1][0]["train/images_per_second"]
            fractions.append(
                images_per_second
                * (seconds_before + isolated_step.measure_seconds_per_call(8))
                / 2
                / case.batch
            )
    return statistics.median(fractions)


if __name__ == "__main__":
    main()
