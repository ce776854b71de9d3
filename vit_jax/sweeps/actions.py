"""Trial actions. Each takes a `TrainConfig` and the trial directory, and returns metrics.

Function names are part of stored fingerprints, so renaming one prevents sweeps from resuming.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax.analysis.coordinate_check import compute_activation_changes
from vit_jax.data.split_selection import AUTO
from vit_jax.errors import create_conflict_error
from vit_jax.evaluation.accuracy import create_top_k_fn
from vit_jax.evaluation.step import compile_eval_step
from vit_jax.filesystem import read_json
from vit_jax.formats import factory
from vit_jax.inference import evaluation
from vit_jax.models import weights
from vit_jax.models.acceleration import precast_model_weights
from vit_jax.reports.records import read_run_results
from vit_jax.runtime import hardware, sharding
from vit_jax.training import trainer
from vit_jax.training.batches import iterate_batches
from vit_jax.training.config import TrainConfig
from vit_jax.training.initialization import describe_model

Action = Callable[[TrainConfig, Path], dict[str, Any]]

_MIN_TIMING_SECONDS = 0.5


def train(config: TrainConfig, directory: Path) -> dict[str, Any]:
    """Trains `config` in `directory`, and returns the final metrics."""
    trainer.train(config, directory)
    return read_run_results(directory)


def evaluate(config: TrainConfig, directory: Path) -> dict[str, Any]:
    """Evaluates `pretrained` on the `pp.test` split of `dataset`, without training."""
    scores = evaluation.evaluate(
        factory.load(str(config.pretrained), dtype=config.compute_dtype),  # type: ignore[arg-type]
        str(config.dataset),
        **_get_data_options(config),
    )
    return {f"eval/{name}": value for name, value in scores.items()}


def robustness(config: TrainConfig, directory: Path, **options: Any) -> dict[str, Any]:
    """`vit_jax.robustness` of `pretrained`, in float32. `functools.partial` binds its options."""
    from vit_jax.inference.robustness import robustness
    from vit_jax.reports.robustness import RESULTS_FILE, TRIAL_SUBDIRECTORY

    if not (directory / TRIAL_SUBDIRECTORY).exists():  # Written atomically, so it can be reused.
        model = factory.load(str(config.pretrained))
        robustness(
            model,
            str(config.dataset),
            directory / TRIAL_SUBDIRECTORY,
            **_get_data_options(config),
            **options,
        )
    results = read_json(directory / TRIAL_SUBDIRECTORY / RESULTS_FILE)
    return {x: results[x]["share"] for x in ("clean", "shape_bias") if results.get(x)}


def check_coordinates(config: TrainConfig, directory: Path) -> dict[str, Any]:
    """Trains from scratch, and returns how far that moved the outputs of some layers, as an RMS."""
    if config.is_transfer:
        raise create_conflict_error("check_coordinates", "pretrained or first_stage")
    trainer.train(config, directory)
    trained = factory.load(directory)
    with contextlib.closing(iterate_batches(config)) as batches:
        pixels = next(batches)["pixels"]
    changes = compute_activation_changes(trained.description.build(config.seed), trained, pixels)
    return {f"change/{name}": value for name, value in changes.items()}


def _get_data_options(config: TrainConfig) -> dict[str, Any]:
    split = None if config.pp.test == AUTO else config.pp.test
    return {"split": split, "batch": config.batch_eval, "tfds_data_dir": config.tfds_data_dir}


def measure_speed(config: TrainConfig, directory: Path) -> dict[str, Any]:
    """Returns peak single-device throughput at batch sizes up to `batch`, and the maximum batch.

    The maximum is extrapolated from the memory use of the two largest compiled batch sizes.
    """
    description = describe_model(config, tuple(map(str, range(1000))), False)
    model = precast_model_weights(description.with_spec(dtype=config.compute_dtype).build())
    mesh = sharding.make_mesh(devices=jax.local_devices()[:1])
    graphdef, arrays = weights.split_model(model)
    forward, memory_limit = (
        compile_eval_step(create_top_k_fn(1), mesh),
        hardware.get_device_memory_bytes(),
    )
    speeds = []
    bytes_by_batch: dict[int, int] = {}
    for batch in sorted({max(config.batch // 4**power, 1) for power in range(4)} | {1, 2}):
        if len(bytes_by_batch) > 1 and batch > _estimate_max_batch(
            bytes_by_batch, 0.9 * memory_limit
        ):
            break
        shape = (batch, *description.spec.input_shape)
        images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        inputs = sharding.shard_batch({"image": images, "label": np.zeros(batch, np.int32)}, mesh)
        compiled = forward.lower(graphdef, arrays, inputs).compile()
        bytes_by_batch[batch] = hardware.get_peak_memory_bytes(compiled)
        speeds.append(batch / _measure_latency(compiled, arrays, inputs))
    return {
        "images_per_second": max(speeds),
        "largest_batch": _estimate_max_batch(bytes_by_batch, memory_limit),
    }


def _estimate_max_batch(bytes_by_batch: dict[int, int], memory_limit: float) -> int:
    (small_batch, small_bytes), (large_batch, large_bytes) = list(bytes_by_batch.items())[-2:]
    return int(
        large_batch
        + (memory_limit - large_bytes)
        * (large_batch - small_batch)
        / max(large_bytes - small_bytes, 1)
    )


def _measure_latency(function: Callable[..., Any], *arguments: Any) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _MIN_TIMING_SECONDS:
        start_time = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start_time)
    return float(np.median(times[1:]))
