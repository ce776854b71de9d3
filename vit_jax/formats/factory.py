"""Creating, loading and listing models."""

import os
from pathlib import Path
from typing import Any

from vit_jax.checkpoints.provenance import report_unfinished_run
from vit_jax.checkpoints.resizing import adapt_checkpoint, describe_spec_changes
from vit_jax.console import log_info
from vit_jax.errors import UserError
from vit_jax.fields import SizeLike
from vit_jax.filesystem import is_gcs_path
from vit_jax.formats.loading import read_checkpoint
from vit_jax.models import registry
from vit_jax.models.cost import estimate_cost
from vit_jax.models.description import Description, Model
from vit_jax.models.spec import DType
from vit_jax.workdir import WeightsChoice


def create(name: str, *, seed: int = 0, **overrides: Any) -> Model:
    """Creates a randomly initialized model, as in `create("ViT-B/16", num_classes=10)`.

    Args:
      name: A registered model name.
      seed: The seed for weight initialization.
      **overrides: Spec fields, such as `image_size`, `channels`, `dtype`, `depth` and `pool`.

    Returns:
      The model.
    """
    return Description.from_name(name, **overrides).build(seed)


def load(
    source: str | os.PathLike,
    *,
    image_size: SizeLike | None = None,
    dtype: DType = "float32",
    weights: WeightsChoice | None = None,
    **changes: Any,
) -> Model:
    """Loads a trained model.

    Args:
      source: A run directory, a checkpoint, a Hugging Face or timm ID or directory, or a Google
        .npz file by path, gs:// or https:// URL.
      image_size: A new input resolution, to which the position embeddings are resized.
      dtype: The matmul dtype.
      weights: A run's last, best or average (EMA) weights, instead of those that its config
        selects.
      **changes: `patch_size` and `channels` resize the first layer, and `window` resizes a Swin's
        bias tables. `num_classes` creates a zero-initialized head, or removes the head if 0.
        `position_resize` overrides the source's interpolation method.

    Returns:
      The model, with its preprocessing and class names in `model.description`.
    """
    checkpoint = read_checkpoint(source, weights)
    report_unfinished_run(source)
    original_spec = checkpoint.description.spec
    checkpoint = adapt_checkpoint(checkpoint, image_size=image_size, dtype=dtype, **changes)
    if notes := describe_spec_changes(original_spec, checkpoint.description.spec):
        log_info(" ".join(notes))
    model = checkpoint.to_model()
    # Evaluation finds a run's test split through this path.
    model.source = (
        os.fspath(source) if is_gcs_path(source) else str(Path(source).expanduser().absolute())
    )
    return model


def list_models(containing: str = "") -> list[dict[str, Any]]:
    """Lists the published model variants, each with a 1,000-class head.

    Args:
      containing: A case-insensitive substring of the names to list.

    Returns:
      Each variant's `name`, `params`, `gflops` and `image_size`. A multiply-add counts as two
      FLOPs.
    """
    return [get_model_summary(name) for name in find_model_names(containing)]


def find_model_names(substring: str) -> list[str]:
    """Searches the registered model names, and raises `UserError` if none matches.

    Args:
      substring: The text to search for, case-insensitively.

    Returns:
      The matching names.
    """
    if not (
        names := [name for name in registry.list_model_names() if substring.lower() in name.lower()]
    ):
        raise UserError(f"No model has '{substring}' in its name.")
    return names


def get_model_summary(name: str) -> dict[str, Any]:
    """Computes one entry of `list_models`.

    Args:
      name: A registered model name.

    Returns:
      The variant's `name`, `params`, `gflops` and `image_size`.
    """
    description = Description.from_name(name, num_classes=1000)
    cost, (height, width) = estimate_cost(description), description.spec.image_size
    size = height if height == width else [height, width]
    gflops = round(cost.flops / 1e9, 2)
    return {"name": name, "params": cost.parameter_count, "gflops": gflops, "image_size": size}
