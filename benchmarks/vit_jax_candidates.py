"""Benchmark candidates for vit-jax: the functions that `train` and `eval` run, on random data."""

import functools
import itertools
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.cases import Case
from benchmarks.timing import Candidate
from vit_jax import ops, process
from vit_jax.evaluation.accuracy import create_top_k_fn
from vit_jax.evaluation.step import compile_eval_step
from vit_jax.models import weights
from vit_jax.models.acceleration import DEFAULT_LEVEL, accelerate
from vit_jax.models.cost import estimate_cost
from vit_jax.models.description import Description
from vit_jax.runtime import hardware, sharding
from vit_jax.training.compilation import compile_step
from vit_jax.training.config import TrainConfig
from vit_jax.training.initialization import create_task
from vit_jax.training.program import TrainProgram

process.tune_memory()


def create_training_candidate(case: Case) -> Candidate:
    fields = dict(dtype=case.dtype, total_steps=10**6, base_lr=1e-4, weight_decay=0.1)
    config = TrainConfig(batch=case.batch, **fields)
    task = create_task(config, _create_description(case))
    program = TrainProgram(config, task, sharding.make_mesh())
    # The state is created on the first call, so that a compiled candidate holds no GPU memory.
    initial_weights, state = _create_random_weights(case), None
    train_step, inputs = compile_step(program), _create_random_batch(case)
    step_indices = itertools.count()

    def call() -> object:
        nonlocal state
        state = state or program.create_state(initial_weights)
        state, metrics = train_step(state, inputs, next(step_indices))
        return metrics

    return _create_candidate(call)


def create_inference_candidate(case: Case, level: float = 0) -> Candidate:
    mesh, inputs = sharding.make_mesh(), _create_random_batch(case)
    model = weights.get_abstract_model(_create_description(case))[0](
        sharding.shard_state(_create_random_weights(case), mesh)
    )
    structure, arrays = weights.split_model(accelerate(model, level))
    forward = compile_eval_step(create_top_k_fn(5), mesh)
    compiled = forward.lower(structure, arrays, inputs).compile()
    return _create_candidate(lambda: compiled(arrays, inputs))


create_fast_candidate = functools.partial(create_inference_candidate, level=DEFAULT_LEVEL)


def create_roofline_candidate(case: Case) -> Candidate:
    """Measures the matmul roofline: the forward pass's FLOPs at the FLOP/s of one large matmul."""
    matrix_size = 4096 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size), case.dtype)
    matmul = jax.jit(lambda a, b: ops.einsum("ij,jk->ik", a, b, case.dtype))
    matmul_count = (
        case.batch * estimate_cost(_create_description(case)).flops / (2 * matrix_size**3)
    )
    return _create_candidate(lambda: matmul(matrix, matrix), matmul_count)


def describe_device() -> str:
    on_cpu = jax.default_backend() == "cpu"
    return f"{hardware.get_cpu_count()} CPU cores" if on_cpu else jax.local_devices()[0].device_kind


get_fastest_dtype = hardware.get_fastest_dtype


def get_peak_device_bytes() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def _create_candidate(call: Callable[[], object], scale: float = 1) -> Candidate:
    """Dispatches asynchronously only on backends where the training and evaluation loops do."""
    dispatch = call if hardware.get_dispatch_depth() else lambda: jax.block_until_ready(call())
    return Candidate(dispatch, jax.block_until_ready, scale)


def _create_description(case: Case) -> Description:
    # timm uses the exact GELU, so this makes both libraries compute the same function.
    gelu = {} if case.model.startswith("BiT") else {"gelu": "exact"}
    return Description.from_name(case.model, image_size=case.size, dtype=case.dtype, **gelu)


def _create_random_weights(case: Case) -> weights.Weights:
    """Avoids zeros, which a newly initialized head has and which make matmuls faster."""
    rng = np.random.default_rng(0)
    return {
        name: (rng.random(x.shape, np.float32) - 0.5) / 15 + name.endswith("scale")
        for name, x in weights.get_abstract_model(_create_description(case))[1].items()
    }


def _create_random_batch(case: Case) -> dict[str, jax.Array]:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(case.batch, case.size, case.size, 3), dtype=np.uint8)
    labels = rng.integers(1000, size=case.batch, dtype=np.int32)
    return sharding.shard_batch({"image": images, "label": labels}, sharding.make_mesh())
