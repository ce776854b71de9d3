"""Prediction on individual images."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from vit_jax.data.codecs.images import ImageLike, get_image_name
from vit_jax.data.dataset import Split
from vit_jax.data.workers import MAX_THREADS
from vit_jax.errors import create_conflict_error
from vit_jax.evaluation.runner import Runner, preprocess_image
from vit_jax.inference.task_loading import load_task, require_no_task_head
from vit_jax.models.description import Model

Images = ImageLike | Iterable[ImageLike]


def preprocess(model: Model, images: Images) -> Float[np.ndarray, "batch height width channels"]:
    """Decodes, resizes and normalizes images.

    Args:
      model: The model whose preprocessing to apply.
      images: One or several paths, PIL images or arrays.

    Returns:
      The float32 pixels that `model` takes.
    """
    pixels = np.stack([preprocess_image(model.description, x) for x in list_images(images)])
    return model.description.preprocessing.normalize(pixels)


def predict(
    model: Model, images: Images, *, top_k: int | None = None, batch: int | None = None
) -> list[Any]:
    """Runs the model's task on images.

    Args:
      model: A trained model.
      images: One or several paths, PIL images or arrays.
      top_k: The number of classes to return, for a classifier. The default is 5.
      batch: The batch size.

    Returns:
      A prediction for each image. A classifier's is a list of `index`, `label` and `probability`,
      most probable first. A regression model's is {"values": {target: value}}.
    """
    task, options = load_task(model), {} if top_k is None else {"top_k": top_k}
    if options and "top_k" not in inspect.signature(task.predict).parameters:
        raise create_conflict_error("top_k", f"a model of task={model.description.task}")
    if not (image_list := list_images(images)):
        return []
    split, workers = create_image_split(image_list)
    runner = Runner(model, batch, workers=workers, wrap_transform=task.create_eval_transform)
    with require_no_task_head():
        return task.predict(split, runner, **options)


def create_image_split(images: list[ImageLike]) -> tuple[Split, int | None]:
    """Also returns `workers`: threads for in-memory images, which each process would copy."""
    split = Split(len(images), lambda index: {"image": images[index]})
    return split, None if all(map(get_image_name, images)) else MAX_THREADS


def list_images(images: Any) -> list[ImageLike]:
    is_path_or_pil = isinstance(images, str | os.PathLike | Image.Image)
    return [images] if is_path_or_pil or getattr(images, "ndim", 4) < 4 else list(images)
