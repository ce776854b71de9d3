"""Restores the task of a loaded model."""

import contextlib
from collections.abc import Iterator

from vit_jax.errors import UserError
from vit_jax.evaluation.accuracy import require_trained_head
from vit_jax.models.description import Model
from vit_jax.tasks.registry import is_built_in, restore_task
from vit_jax.tasks.task import Task


def load_task(model: Model) -> Task:
    """Returns the task that evaluates and predicts with `model`."""
    if is_built_in(model.description.task) or model.description.spec.num_classes:
        require_trained_head(model)
    return restore_task(model.description)


@contextlib.contextmanager
def require_no_task_head() -> Iterator[None]:
    """Explains the failure of a task that uses `model.task_head` on a loaded model."""
    try:
        yield
    except AttributeError as error:
        if error.name != "task_head":
            raise
        raise UserError(
            "The task uses model.task_head, which exists only during training. Make those layers "
            "part of a registered model."
        ) from error
