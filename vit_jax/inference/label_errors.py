"""Finds the likeliest label errors in a dataset, from any model's features."""

import os
from typing import TypedDict

import numpy as np

from vit_jax.data.codecs.images import get_image_name
from vit_jax.errors import UserError
from vit_jax.evaluation.label_errors import compute_label_margins
from vit_jax.evaluation.runner import Runner
from vit_jax.evaluation.step import compute_features_and_labels
from vit_jax.inference.datasets import log_split, open_model_dataset
from vit_jax.models.description import Model


class LabelError(TypedDict):
    index: int  # In the split.
    path: str | None
    label: str
    suggestion: str
    margin: float


def find_label_errors(
    model: Model,
    dataset: str | os.PathLike,
    *,
    split: str | None = None,
    batch: int | None = None,
    tfds_data_dir: str | None = None,
) -> list[LabelError]:
    """Lists the images that a linear classifier, fitted to the other images, assigns elsewhere.

    Args:
      model: Any model. One that was trained on these labels has memorized some of the errors.
      dataset: A directory, a file, a pattern or a TFDS name.
      split: A split expression. The default is the training split.
      batch: The batch size.
      tfds_data_dir: The directory of TFDS datasets.

    Returns:
      The images whose `margin` is positive, with the likeliest error first.
    """
    expression = split or "train"
    data = open_model_dataset(model, dataset, tfds_data_dir, split or "all")[0]
    examples, names = data.select(expression), data.class_names
    if len(names) < 2 or data.multi_label or examples[0].get("label", -1) < 0:
        raise UserError("Finding label errors needs two or more classes, and one label per image.")
    log_split(data, expression)
    features, labels = Runner(model, batch)(examples, compute_features_and_labels)
    suggestions, margins = compute_label_margins(features, labels)
    return [
        LabelError(
            index=index,
            path=get_image_name(examples[index]["image"]),
            label=names[labels[index]],
            suggestion=names[suggestions[index]],
            margin=float(margins[index]),
        )
        for index in np.argsort(-margins)[: np.count_nonzero(margins > 0)].tolist()
    ]
