"""Vision Transformers in JAX and Flax.

The functions are imported on first use, so that `vit-jax --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vit_jax.errors import UserError as UserError

__version__ = "0.1.0.dev0"

if TYPE_CHECKING:
    from vit_jax.data.codecs.images import read_image as read_image
    from vit_jax.data.packing import pack as pack
    from vit_jax.formats.conversion import convert as convert
    from vit_jax.formats.factory import create as create
    from vit_jax.formats.factory import list_models as list_models
    from vit_jax.formats.factory import load as load
    from vit_jax.inference.embedding import embed as embed
    from vit_jax.inference.evaluation import evaluate as evaluate
    from vit_jax.inference.fewshot import fewshot as fewshot
    from vit_jax.inference.inspection import attention as attention
    from vit_jax.inference.inspection import inspect as inspect
    from vit_jax.inference.inspection import tokens as tokens
    from vit_jax.inference.label_errors import find_label_errors as find_label_errors
    from vit_jax.inference.prediction import predict as predict
    from vit_jax.inference.prediction import preprocess as preprocess
    from vit_jax.inference.robustness import robustness as robustness
    from vit_jax.models.acceleration import accelerate as accelerate
    from vit_jax.models.registry import register as register
    from vit_jax.reports.generation import report as report
    from vit_jax.runtime.distributed import join_cluster as join_cluster
    from vit_jax.sweeps.planning import plan_sweep as plan_sweep
    from vit_jax.sweeps.scheduling import sweep as sweep
    from vit_jax.tasks.registry import register_task as register_task
    from vit_jax.training.batches import iterate_batches as iterate_batches
    from vit_jax.training.config_files import read_config as read_config
    from vit_jax.training.dry_run import plan_training as plan_training
    from vit_jax.training.trainer import train as train

_EXPORT_MODULES = {
    "accelerate": "models.acceleration",
    "attention": "inference.inspection",
    "convert": "formats.conversion",
    "create": "formats.factory",
    "embed": "inference.embedding",
    "evaluate": "inference.evaluation",
    "fewshot": "inference.fewshot",
    "find_label_errors": "inference.label_errors",
    "inspect": "inference.inspection",
    "iterate_batches": "training.batches",
    "join_cluster": "runtime.distributed",
    "list_models": "formats.factory",
    "load": "formats.factory",
    "pack": "data.packing",
    "plan_sweep": "sweeps.planning",
    "plan_training": "training.dry_run",
    "predict": "inference.prediction",
    "preprocess": "inference.prediction",
    "read_config": "training.config_files",
    "read_image": "data.codecs.images",
    "register": "models.registry",
    "register_task": "tasks.registry",
    "report": "reports.generation",
    "robustness": "inference.robustness",
    "sweep": "sweeps.scheduling",
    "tokens": "inference.inspection",
    "train": "training.trainer",
}
__all__ = ["UserError", *_EXPORT_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'vit_jax' has no attribute '{name}'")
    return getattr(importlib.import_module(f"vit_jax.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
