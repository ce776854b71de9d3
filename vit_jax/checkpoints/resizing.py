"""Adapts a checkpoint to other input sizes or classes, for loading, conversion and fine-tuning."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from vit_jax import fields
from vit_jax.checkpoints.checkpoint import Checkpoint, check_host_memory
from vit_jax.console import log_info
from vit_jax.errors import UserError
from vit_jax.layers.interpolation import (
    apply_grid_matrices,
    compute_bilinear_matrix,
    resize_grid,
)
from vit_jax.models import weights
from vit_jax.models.backbones.pvt import PvtSpec
from vit_jax.models.description import Description
from vit_jax.models.spec import Spec
from vit_jax.models.vit_spec import ViTSpec
from vit_jax.models.weights import Weights

_PATCH_KERNEL_NAME = "patches.projection.kernel"
HEAD_PREFIXES = ("head.", "distillation_head.")
INPUT_KERNEL_NAMES = (
    _PATCH_KERNEL_NAME,
    "patches.stem.kernel",
    "patches.trunk.stem.kernel",
    "trunk.stem.kernel",
    "trunk.stem.conv.kernel",
    "stages.0.embedding.projection.kernel",
)


def adapt_checkpoint(checkpoint: Checkpoint, **changes: Any) -> Checkpoint:
    """Changes spec fields, and the weights that depend on them.

    Args:
      checkpoint: The source checkpoint, which is not modified.
      **changes: New values of spec fields; None is ignored. A different `num_classes` replaces the
        head, and 0 removes it.

    Returns:
      The adapted checkpoint.
    """
    changes = {name: value for name, value in changes.items() if value is not None}
    if checkpoint.unresized:  # Interpolating twice would blur the position embeddings.
        changes = {"image_size": checkpoint.description.spec.image_size} | changes
        checkpoint = checkpoint.unresized
    old_spec: Any = checkpoint.description.spec
    new_spec = fields.replace_fields(old_spec, changes, "model.")
    if new_spec.num_classes != old_spec.num_classes:
        return adapt_checkpoint(replace_head(checkpoint, new_spec.num_classes), **changes)
    if not old_spec.is_resizable and new_spec.grid != old_spec.grid:
        raise UserError(
            f"A {checkpoint.description.family} has weights for each of its patches, so it cannot "
            "change their number. Keep its image size, {}x{}.".format(*old_spec.image_size)
        )
    description, arrays = _replace_spec(checkpoint.description, new_spec), dict(checkpoint.weights)
    shapes = weights.get_abstract_model(description)[1]
    check_host_memory(shapes)
    if new_spec.channels != old_spec.channels:
        if not (name := next((x for x in INPUT_KERNEL_NAMES if x in arrays), None)):
            raise UserError(f"The channels of a {description.family} cannot be changed.")
        kernel = np.reshape(arrays[name], (-1, old_spec.channels, arrays[name].shape[-1]))
        mixed_kernel = _get_channel_mixing_matrix(old_spec.channels, new_spec.channels).T @ kernel
        arrays[name] = mixed_kernel.reshape(*arrays[name].shape[:-2], -1, kernel.shape[-1])
    if getattr(new_spec, "patch_size", None) != getattr(old_spec, "patch_size", None):
        if _PATCH_KERNEL_NAME not in arrays:
            raise UserError(f"The patch size of a {description.family} cannot be changed.")
        arrays[_PATCH_KERNEL_NAME] = resize_patches(
            arrays[_PATCH_KERNEL_NAME], old_spec.patch_size, new_spec.patch_size
        )
    return Checkpoint(description, resize_position_tables(arrays, old_spec, description))


def resize_to_input_size(
    checkpoint: Checkpoint, size: tuple[int, int] | None, origin: object
) -> Checkpoint:
    """Adapts a checkpoint to the input size that its stored preprocessing sets.

    Args:
      checkpoint: The checkpoint as stored.
      size: The height and width, or None if the preprocessing sets none.
      origin: The file that sets `size`, for error messages.

    Returns:
      `checkpoint`, resized if `size` differs from its image size.
    """
    original_spec = checkpoint.description.spec
    if size in (None, original_spec.image_size):
        return checkpoint
    try:
        resized = adapt_checkpoint(checkpoint, image_size=size)
    except UserError as error:
        raise UserError(
            f"{origin} sets the input size {size}, and the weights, which are for "
            f"{original_spec.image_size}, cannot be resized to it. {error}"
        ) from error
    changes = " ".join(describe_spec_changes(original_spec, resized.description.spec))
    log_info(f"The model's stored preprocessing sets its input size. {changes}")
    return dataclasses.replace(resized, unresized=checkpoint)


def resize_position_tables(
    arrays: Weights, old_spec: Spec, new_description: Description
) -> Weights:
    """Resizes a model's position embeddings and relative position biases, differentiably.

    Args:
      arrays: The model's weights.
      old_spec: The spec that `arrays` match.
      new_description: The model to resize them for.

    Returns:
      `arrays`, with those tables resized.
    """
    if isinstance(old_spec, ViTSpec) and isinstance(new_description.spec, ViTSpec):
        return (
            arrays
            if old_spec.grid == new_description.spec.grid
            else _resize_vit_positions(arrays, old_spec, new_description.spec)
        )
    resized = {}
    for name, expected in weights.get_abstract_model(new_description)[1].items():
        if name not in arrays or (table := arrays[name]).shape == expected.shape:
            continue
        if (
            isinstance(old_spec, PvtSpec)
            and isinstance(new_description.spec, PvtSpec)
            and name.endswith("positions")
        ):
            stage = int(name.split(".")[1])
            grids = old_spec.grid_of(stage), new_description.spec.grid_of(stage)
            resized[name] = resize_positions(
                table, old_spec.get_prefix_token_count(stage), *grids, "bilinear"
            )
        elif name.endswith("offsets") and table.ndim == 3:  # As in the original Swin.
            resized[name] = resize_grid(table, expected.shape[:2], "bicubic")
        elif name.endswith("offsets"):
            column = resize_grid(table[:, None], (expected.shape[0], 1), "bilinear-corners")
            resized[name] = column[:, 0]
    return arrays | resized


def _resize_vit_positions(arrays: Weights, old_spec: ViTSpec, new_spec: ViTSpec) -> Weights:
    if old_spec.positions == "relative":
        raise UserError("With positions=relative a model has one grid, and cannot be resized.")
    resized, method = {}, new_spec.position_resize
    if "positions" in arrays:
        table = arrays["positions"]
        resized["positions"] = resize_positions(
            table, old_spec.prefix_token_count, old_spec.grid, new_spec.grid, method
        )
    for name, length in zip(("row_positions", "column_positions"), new_spec.grid, strict=True):
        if name in arrays:
            resized[name] = resize_grid(arrays[name][..., None, :], (length, 1), method)[..., 0, :]
    return arrays | resized


def resize_positions(
    table: Float[Any, "*layers tokens width"],
    prefix_token_count: int,
    old_grid: tuple[int, int],
    new_grid: tuple[int, int],
    method: str,
) -> Any:
    """Interpolates a table of position embeddings to another patch grid.

    Args:
      table: The prefix tokens' rows, followed by the grid's in row-major order.
      prefix_token_count: The number of initial rows that are copied unchanged.
      old_grid: The current row and column counts.
      new_grid: The new row and column counts.
      method: A key of `INTERPOLATION_METHODS`.

    Returns:
      The resized table.
    """
    if old_grid == new_grid:
        return table
    *layers, _, width = table.shape
    grid = resize_grid(
        table[..., prefix_token_count:, :].reshape(*layers, *old_grid, width), new_grid, method
    )
    parts = [table[..., :prefix_token_count, :], grid.reshape(*layers, -1, width)]
    return table.__array_namespace__().concatenate(parts, axis=-2)


def resize_patches(
    kernel: Float[np.ndarray, "inputs width"], old_size: int, new_size: int
) -> np.ndarray:
    """Applies FlexiViT's pseudo-inverse resize (Beyer et al., 2023) to a patch embedding.

    A resized patch is embedded as the same token as before. This is exact for a larger patch, and
    the least-squares solution for a smaller one.

    Args:
      kernel: The patch embedding kernel.
      old_size: The current patch size in pixels.
      new_size: The new patch size in pixels.

    Returns:
      The kernel for `new_size`.
    """
    inverse = np.linalg.pinv(compute_bilinear_matrix(old_size, new_size).T)
    resized = apply_grid_matrices(inverse, inverse, np.reshape(kernel, (old_size, old_size, -1)))
    return resized.reshape(-1, kernel.shape[-1])


def replace_head(checkpoint: Checkpoint, num_classes: int) -> Checkpoint:
    """Replaces the head and `pre_logits` with one zero-initialized layer, as in the ViT paper.

    Args:
      checkpoint: The source checkpoint, which is not modified.
      num_classes: The new output count. 0 removes the head and keeps `pre_logits`, whose output is
        the model's features.

    Returns:
      A checkpoint whose class names and task fields have their default values.
    """
    changes: dict[str, Any] = {"num_classes": num_classes}
    if num_classes and getattr(checkpoint.description.spec, "pre_logits", False):
        changes["pre_logits"] = False
    description = dataclasses.replace(
        checkpoint.description,
        class_names=(),
        multi_label=False,
        regression=False,
        task=Description.task,
        task_options=Description.task_options,
    ).with_spec(**changes)
    shapes = weights.get_abstract_model(description)[1]
    check_host_memory(shapes)
    head = {
        name: np.zeros(x.shape, x.dtype)
        for name, x in shapes.items()
        if name.startswith(HEAD_PREFIXES)
    }
    backbone = {name: checkpoint.weights[name] for name in shapes if name not in head}
    unresized = checkpoint.unresized and replace_head(checkpoint.unresized, num_classes)
    return Checkpoint(description, backbone | head, unresized)


def materialize_positions(checkpoint: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """Converts position embeddings to one learned table, for formats that support no other.

    Args:
      checkpoint: The source checkpoint, which is not modified.

    Returns:
      The equivalent checkpoint, and notes for the user.
    """
    spec = checkpoint.description.spec
    if not isinstance(spec, ViTSpec) or not spec.is_resizable:
        return checkpoint, []
    has_only_rope = spec.positions == "none" and spec.rope != "none"
    if has_only_rope or (spec.positions, spec.positions_added) == ("learned", "once"):
        return checkpoint, []
    if spec.positions == "relative" or spec.positions_added != "once":
        raise UserError("This format does not support positions inside the blocks. Try stablehlo.")
    structure, _ = weights.get_abstract_model(checkpoint.description)
    arrays = {name: x for name, x in checkpoint.weights.items() if not name.endswith("_positions")}
    arrays["positions"] = np.asarray(structure(checkpoint.weights).get_position_table())
    note = f"The {spec.positions} positions are written as a table, which a reader will train."
    return Checkpoint(checkpoint.description.with_spec(positions="learned"), arrays), [note]


def describe_spec_changes(old_spec: Any, new_spec: Any) -> list[str]:
    """Describes the changes that `adapt_checkpoint` makes between two specs.

    Args:
      old_spec: The spec before adaptation.
      new_spec: The spec after adaptation.

    Returns:
      One sentence per change.
    """
    notes = []
    if new_spec.image_size != old_spec.image_size:
        notes.append(
            "Resized from {}x{} to {}x{} px.".format(*old_spec.image_size, *new_spec.image_size)
        )
    are_vits = isinstance(old_spec, ViTSpec) and isinstance(new_spec, ViTSpec)
    if are_vits and new_spec.patch_size != old_spec.patch_size:
        notes.append(f"Resized the patches from {old_spec.patch_size} to {new_spec.patch_size} px.")
    if are_vits and new_spec.grid != old_spec.grid:
        method = (
            new_spec.position_resize if new_spec.positions.startswith("learned") else "recomputed"
        )
        notes.append(
            "Resized the position grid from {}x{} to {}x{} ({}).".format(
                *old_spec.grid, *new_spec.grid, method
            )
        )
    if (
        hasattr(old_spec, "window")
        and getattr(new_spec, "window", old_spec.window) != old_spec.window
    ):
        notes.append(
            f"Resized the window and its bias tables from {old_spec.window} to {new_spec.window}."
        )
    if new_spec.channels != old_spec.channels:
        notes.append(
            f"Distributed the weights of {old_spec.channels} input channels "
            f"among {new_spec.channels}."
        )
    if new_spec.num_classes != old_spec.num_classes:
        replacement_note = f"The head is replaced by zeros for {new_spec.num_classes:,} outputs."
        notes.append(replacement_note if new_spec.num_classes else "The head is removed.")
    if getattr(old_spec, "pre_logits", False) and not getattr(new_spec, "pre_logits", False):
        notes.append("pre_logits, the old head's tanh layer, is dropped.")
    return notes


def _get_channel_mixing_matrix(old_count: int, new_count: int) -> Float[np.ndarray, "old new"]:
    """Repeats or merges channels. Each row sums to 1, so grayscale outputs are unchanged."""
    period = min(old_count, new_count)
    is_connected = np.arange(old_count)[:, None] % period == np.arange(new_count) % period
    return (is_connected / is_connected.sum(1, keepdims=True)).astype(np.float32)


def _replace_spec(description: Description, spec: Any) -> Description:
    """Replaces the spec, and adapts the pixel mean and standard deviation to its channels."""
    old_channels, preprocessing = description.spec.channels, description.preprocessing
    if spec.channels != old_channels:
        mixing_matrix = _get_channel_mixing_matrix(old_channels, spec.channels)
        mean, std = (
            x
            if len(x) == 1
            else tuple((np.array(x) @ mixing_matrix / mixing_matrix.sum(0)).tolist())
            for x in (preprocessing.mean, preprocessing.std)
        )
        preprocessing = dataclasses.replace(preprocessing, mean=mean, std=std)
    return dataclasses.replace(description, spec=spec, preprocessing=preprocessing)
