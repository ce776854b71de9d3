"""Plans a run from shapes alone."""

from pathlib import Path
from typing import Any, NamedTuple

from vit_jax import process
from vit_jax.console import log_info
from vit_jax.data.dataset import Example
from vit_jax.data.dataset_sizes import get_published_size
from vit_jax.models.cost import estimate_cost
from vit_jax.models.description import Description
from vit_jax.runtime import sharding
from vit_jax.tasks.registry import get_task_type
from vit_jax.training import config_files, summary
from vit_jax.training.compilation import compile_step
from vit_jax.training.config import TrainConfig
from vit_jax.training.data import open_training_data
from vit_jax.training.flops import count_training_flops
from vit_jax.training.initialization import create_task, describe_model, resolve_schedule
from vit_jax.training.memory_planner import validate_batch_size
from vit_jax.training.program import TrainProgram
from vit_jax.training.splitting import require_disjoint_splits


class ResolvedRun(NamedTuple):
    config: TrainConfig  # With its schedule resolved.
    description: Description
    example: Example | None  # A training example, if the dataset is local.
    example_count: int


def plan_training(config: config_files.ConfigLike) -> dict[str, Any]:
    """Compiles a run's step, without allocating weights or downloading data.

    Args:
      config: A ConfigDict, a dictionary, or a name for `read_config`.

    Returns:
      The resolved `config`, and the run's parameters, FLOPs, mesh and memory per device.
    """
    process.cache_compilations()
    config = config_files.resolve_paths(config_files.parse_config(config))
    mesh = sharding.make_mesh(config.fsdp)
    validate_batch_size(config, mesh.size)
    config, description, example, example_count = resolve_run(config)
    if not _is_local(config.dataset):
        examples, classes = get_published_size(config.dataset, config.pp.train)
        log_info(
            f"The data is not opened, and is taken as {examples:,} images of {classes:,} classes."
        )
    task = create_task(config, description, with_weights=False)
    program = TrainProgram(config, task, mesh, example, example_count)
    return {
        "config": config.to_dict(),
        **summary.summarize_model(program),
        "forward_flops": estimate_cost(program.description).flops,
        "training_flops": count_training_flops(config, program.description),
        **summary.summarize_plan(compile_step(program)),
    }


def resolve_run(config: TrainConfig) -> ResolvedRun:
    """Uses the published size of a dataset that is not local."""
    if _is_local(config.dataset):
        config, data = open_training_data(config)
        require_disjoint_splits(config.pp, data.dataset)
        example_count, class_names, multi_label = (
            len(data.train),
            data.class_names,
            data.multi_label,
        )
        example = data.train[0]
    else:
        example_count, class_count = get_published_size(config.dataset, config.pp.train)
        class_names = tuple(map(str, range(class_count * get_task_type(config.task).needs_labels)))
        multi_label, example = False, None
    config = resolve_schedule(config, example_count, class_names, multi_label)
    description = describe_model(config, class_names, multi_label)
    return ResolvedRun(config, description, example, example_count)


def _is_local(dataset: str | None) -> bool:
    return dataset == "digits" or bool(dataset and Path(dataset).exists())
