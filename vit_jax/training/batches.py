"""The trainer's input pipeline, for a user's own training loop."""

import functools
from collections.abc import Generator
from typing import Any, Literal

import jax

from vit_jax.data.loader import create_evaluation_loader
from vit_jax.errors import UserError, create_conflict_error, format_suggestion
from vit_jax.evaluation.runner import create_eval_transform
from vit_jax.runtime import sharding
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.task import Task
from vit_jax.training import config_files, initialization
from vit_jax.training.data import create_loader, open_training_data
from vit_jax.training.memory_planner import validate_batch_size
from vit_jax.training.phases import create_phases
from vit_jax.training.splitting import require_disjoint_splits

_METRIC_PREFIXES = {"val": "val", "test": "eval"}


def iterate_batches(
    config: config_files.ConfigLike,
    split: Literal["train", "val", "test"] = "train",
    start_step: int = 0,
) -> Generator[dict[str, Any]]:
    """Yields the batches that `vit_jax.train` would use, sharded over the devices.

    Args:
      config: A ConfigDict, a dictionary, or a name for `read_config`. Its model determines the
        image size and the normalization.
      split: "train" yields a shuffled, augmented batch for each step of the schedule. "val" and
        "test" yield each image once, and `example_mask` is false where the last batch is padded.
      start_step: The first training step. A batch depends only on `seed` and its step.

    Yields:
      The transformed examples, such as `image` and `label`, and the normalized `pixels`. A
      classifier's training batch also has `targets`, the distributions after mixup and CutMix.
    """
    if split not in (names := ("train", *_METRIC_PREFIXES)):
        raise UserError(f"There is no split '{split}'. {format_suggestion(split, names)}")
    if start_step and split != "train":
        raise create_conflict_error("start_step", f"split={split}")
    config = config_files.resolve_paths(config_files.parse_config(config))
    mesh = sharding.make_mesh(config.fsdp)
    validate_batch_size(config, mesh.size)
    config, data = open_training_data(config)
    require_disjoint_splits(config.pp, data.dataset)
    classes = data.class_names, data.multi_label
    config = initialization.resolve_schedule(config, len(data.train), *classes)
    if not 0 <= start_step <= config.steps:
        raise UserError(f"start_step must be from 0 to {config.steps:,}, not {start_step}.")
    description = initialization.create_initial_checkpoint(config, *classes, False).description
    description = initialization.adapt_description_to_data(config, description, data.train)
    task = initialization.create_task(config, description, with_weights=False)
    local_indices = sharding.get_local_batch_indices(config.batch)
    shard_batch = functools.partial(sharding.shard_batch, mesh=mesh)

    if split == "train":
        steps, phases = range(start_step, config.steps), create_phases(config, description)
        prepare = jax.jit(functools.partial(_prepare_training_batch, task, config.seed))
        arguments = data.train, steps, local_indices, shard_batch, data.sampling_labels
        with create_loader(config, task, phases, *arguments) as batches:
            yield from map(prepare, batches, steps)
        return
    if (examples := data.held_out.get(_METRIC_PREFIXES[split])) is None:
        raise UserError(f"This config has no {split} split. Set pp.{split}.")
    transform = create_eval_transform(description, bool(config.pp.upright))
    normalize = jax.jit(description.preprocessing.normalize)
    with create_evaluation_loader(
        examples,
        task.create_eval_transform(transform),
        batch_size=config.batch,
        shard_batch=shard_batch,
        local_indices=local_indices,
        workers=config.workers,
    ) as batches:
        yield from (batch | {"pixels": normalize(batch["image"])} for batch in batches)


def _prepare_training_batch(task: Task, seed: int, batch: Any, step: jax.Array) -> dict[str, Any]:
    key = jax.random.fold_in(jax.random.key(seed), step)
    if isinstance(task, Classification):
        return batch | dict(
            zip(("pixels", "targets"), task.prepare_inputs(batch, key), strict=True)
        )
    return batch | {"pixels": task.pixels(batch, key)}
