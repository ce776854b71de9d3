"""Times a training step of MAE against one of masked patch prediction, on ViT-B/16 at 224 px."""

import argparse
import itertools

from vit_jax import process

process.tune_memory()  # Must precede any thread's start, as in `vit-jax`.

import jax
import numpy as np

import vit_jax
from benchmarks.timing import Candidate, time_interleaved
from vit_jax.runtime import sharding
from vit_jax.training.compilation import compile_step
from vit_jax.training.config_files import parse_config
from vit_jax.training.initialization import create_task, describe_model
from vit_jax.training.program import TrainProgram


def create_candidate(config_name: str, batch_size: int) -> Candidate:
    fields = {"batch": batch_size, "total_steps": 1000, "warmup_steps": 100}
    config = parse_config(vit_jax.read_config(config_name, fields))
    task = create_task(config, describe_model(config, (), multi_label=False))
    program = TrainProgram(config, task, sharding.make_mesh())
    train_step, state, steps = compile_step(program), program.create_state({}), itertools.count()
    shape = batch_size, *program.description.spec.input_shape
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    batch = sharding.shard_batch({"image": images}, program.mesh)

    def call() -> object:
        nonlocal state
        state, metrics = train_step(state, batch, next(steps))
        return metrics

    jax.block_until_ready(call())
    return Candidate(call, jax.block_until_ready)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    batch_size = parser.parse_args().batch
    candidates = {name: create_candidate(name, batch_size) for name in ("masked_patches", "mae")}
    seconds = time_interleaved(candidates, round_count=3)
    for name, value in seconds.items():
        print(f"{name:16}{value:7.3f} s  {value / seconds['masked_patches']:.2f}")


if __name__ == "__main__":
    main()
