"""Feature extraction over a dataset."""

import os
from pathlib import Path

import numpy as np

from vit_jax.data.codecs.images import get_image_name
from vit_jax.data.sources.directories import open_unlabeled_directory
from vit_jax.data.sources.listing import get_natural_sort_key
from vit_jax.errors import UserError
from vit_jax.evaluation.runner import Runner
from vit_jax.evaluation.step import compute_features_and_labels
from vit_jax.inference.datasets import log_split, open_model_dataset
from vit_jax.models.description import Model
from vit_jax.tasks.registry import restore_task


def embed(
    model: Model,
    dataset: str | os.PathLike,
    *,
    split: str | None = None,
    batch: int | None = None,
    tfds_data_dir: str | None = None,
) -> dict[str, np.ndarray]:
    """Computes the pooled features of each image.

    Args:
      model: Any model.
      dataset: A directory, a file, a pattern or a TFDS name.
      split: A split expression. The default is all splits.
      batch: The batch size.
      tfds_data_dir: The directory of TFDS datasets.

    Returns:
      `features`, `labels` and `paths`, with a row for each image, and `class_names`. The label of
      an image without a class is -1.
    """
    split = split or "all"
    data = open_unlabeled_directory(Path(dataset).expanduser())
    try:
        data = data or open_model_dataset(model, dataset, tfds_data_dir, split)[0]
    except UserError:
        if model.description.task == "classification":
            raise
        # The dataset may have the task's features instead of class labels.
        task = restore_task(model.description)
        data = open_model_dataset(model, dataset, tfds_data_dir, split, task)[0]
    log_split(data, split)
    examples = data.select(split)
    paths = [str(get_image_name(examples[i]["image"])) for i in range(len(examples))]
    order = sorted(range(len(paths)), key=lambda index: get_natural_sort_key(paths[index]))
    features, labels = Runner(model, batch)(examples.take(order), compute_features_and_labels)
    return {
        "features": features,
        "labels": labels,
        "paths": np.array(paths)[order],
        "class_names": np.array(data.class_names, str),
    }
