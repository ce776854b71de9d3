"""Evaluation of a trained model on a dataset."""

import contextlib
import functools
import os
from typing import Any

from vit_jax.errors import UserError
from vit_jax.evaluation.runner import Runner
from vit_jax.filesystem import stage_output
from vit_jax.inference.datasets import log_split, open_model_dataset, select_labeled_split
from vit_jax.inference.evaluation_details import EvaluationDetails
from vit_jax.inference.task_loading import load_task, require_no_task_head
from vit_jax.models.description import Model


def evaluate(
    model: Model,
    dataset: str | os.PathLike,
    *,
    split: str | None = None,
    batch: int | None = None,
    tfds_data_dir: str | None = None,
    intervals: bool = False,
    out: str | os.PathLike | None = None,
) -> dict[str, Any]:
    """Computes the metrics of the model's task.

    Args:
      model: A trained model.
      dataset: A directory, a file, a pattern or a TFDS name.
      split: A split expression. The default is the test split, else the validation split, else
        all images. If the model's run split this data itself, it is that run's test split.
      batch: The batch size.
      tfds_data_dir: The directory of TFDS datasets.
      intervals: If true, the result of a classifier also has `intervals`, which maps each accuracy
        to its 95% confidence interval.
      out: A new directory, which receives images.csv and, for a classifier, classes.csv.

    Returns:
      `count`, and the task's metrics. A classifier's are `top1`, `top5`, `balanced`, `loss` and,
      for multi-label data, `map`. A regression model's are `rmse`, `mae` and `r2`.
    """
    task = load_task(model)
    data, default_split = open_model_dataset(model, dataset, tfds_data_dir, split, task)
    expression = split or default_split
    if task.needs_labels:
        multi_label = data.multi_label or model.description.multi_label
        examples = select_labeled_split(model, data, expression, multi_label)
    else:
        log_split(data, expression)
        examples = data.select(expression)
    details: list[EvaluationDetails] = []
    create_details = functools.partial(EvaluationDetails, examples, model.description.labels)
    runner = Runner(
        model,
        batch,
        wrap_transform=task.create_eval_transform,
        on_evaluated=lambda evaluator, state: details.append(create_details(evaluator, state)),
    )
    with stage_output(out) if out else contextlib.nullcontext() as directory:
        with require_no_task_head():
            metrics: dict[str, Any] = task.evaluate(examples, runner)
        if not metrics or (directory and not details):
            raise UserError(f"task={model.description.task} has no evaluator.")
        if directory:
            details[-1].write_tables(directory)
    metrics = {"count": len(examples)} | metrics
    if intervals and details and (bounds := details[-1].compute_intervals(metrics)):
        metrics["intervals"] = bounds
    return metrics
