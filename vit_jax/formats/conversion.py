"""Converts a model to another format, and verifies the outputs of the result."""

import gc
import importlib
import os
from pathlib import Path
from typing import TypedDict

import jax
import numpy as np

from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.checkpoints.provenance import (
    get_assignment_path,
    load_assignment,
    report_unfinished_run,
)
from vit_jax.checkpoints.resizing import adapt_checkpoint, describe_spec_changes
from vit_jax.errors import UserError, format_suggestion
from vit_jax.fields import SizeLike
from vit_jax.filesystem import stage_output
from vit_jax.formats.export import serving
from vit_jax.formats.loading import read_checkpoint
from vit_jax.models.description import Model
from vit_jax.runtime import hardware

# The module, relative to `vit_jax`, that writes each format.
_WRITER_MODULES = {
    "native": "checkpoints.native",
    "npz": "formats.npz",
    "hf": "formats.huggingface",
    "timm": "formats.timm",
    "onnx": "formats.export.onnx",
    "stablehlo": "formats.export.stablehlo",
}
_FORMAT_BY_SUFFIX = {".npz": "npz", ".onnx": "onnx"}
_TOLERANCE = 1e-4  # Relative to max(1, largest absolute output).


class ConversionResult(TypedDict):
    """The result of `convert`."""

    path: str
    format: str
    notes: list[str]  # The changes made, and the settings that other readers need.
    difference: float  # The maximum absolute output difference on a sample input.


def convert(
    source: str | os.PathLike | Model,
    destination: str | os.PathLike,
    *,
    to: str | None = None,
    weights: str | None = None,
    image_size: SizeLike | None = None,
    patch_size: int | None = None,
    window: int | None = None,
    channels: int | None = None,
    num_classes: int | None = None,
    position_resize: str | None = None,
) -> ConversionResult:
    """Writes a model in another format or size.

    Nothing is written unless the converted model reproduces the source's outputs.

    Args:
      source: A model, or any source that `load` accepts.
      destination: The path to create.
      to: native, npz, hf, timm, onnx or stablehlo. The default follows the suffix of `destination`,
        and is native otherwise.
      weights: Which of a run's weights to read: last, best or average.
      image_size: A new input resolution.
      patch_size: A new patch size.
      window: A new attention window size.
      channels: A new input channel count.
      num_classes: The output count of a new, zero-initialized head. 0 removes the head.
      position_resize: Overrides the source's interpolation method for position embeddings.

    Returns:
      The path, the format, notes for the user, and the maximum output difference.
    """
    to = to or _FORMAT_BY_SUFFIX.get(Path(destination).suffix.lower(), "native")
    if to not in _WRITER_MODULES:
        raise UserError(f"There is no format '{to}'. {format_suggestion(to, _WRITER_MODULES)}")
    writer = importlib.import_module(f"vit_jax.{_WRITER_MODULES[to]}")
    with (
        stage_output(destination) as path,
        hardware.translate_out_of_memory_errors("Use a smaller size."),
    ):
        if isinstance(source, str | os.PathLike):
            checkpoint, origin = read_checkpoint(source, weights), os.fspath(source)
            report_unfinished_run(source)
        else:
            checkpoint, origin = Checkpoint.from_model(source), getattr(source, "source", "")
        original_spec = checkpoint.description.spec
        if to in ("hf", "timm") and num_classes is None and checkpoint.has_zero_pretraining_head:
            num_classes = 0  # These formats cannot store this head, which is all zeros.
        checkpoint = adapt_checkpoint(
            checkpoint,
            dtype="float32",
            image_size=image_size,
            patch_size=patch_size,
            window=window,
            channels=channels,
            num_classes=num_classes,
            position_resize=position_resize,
        )
        notes = describe_spec_changes(original_spec, checkpoint.description.spec)
        if checkpoint.description.output_activation == "sigmoid" and to not in ("native", "hf"):
            notes.append("Take the sigmoid of its logits, not their softmax.")
        notes += writer.write_checkpoint(checkpoint, path)

        shape = (2, *checkpoint.description.spec.input_shape)
        pixels = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        expected = _compute_outputs(checkpoint, pixels)
        del checkpoint
        gc.collect()  # Frees the source's arrays before the copy is read.
        run_model = getattr(
            writer,
            "run_model",
            lambda path, pixels: _compute_outputs(read_checkpoint(path), pixels),
        )
        difference = float(np.abs(run_model(path, pixels) - expected).max())
        if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
            reason = f"the {to} copy's outputs differ from the source's by {difference:.2g}"
            reason = (
                reason if np.isfinite(expected).all() else "the source's outputs are not finite"
            )
            raise UserError(f"Nothing was written, because {reason}.")
        if not hasattr(writer, "run_model") and (assignment := load_assignment(origin)):
            assignment.write(get_assignment_path(path))
    return ConversionResult(
        path=os.fspath(destination), format=to, notes=notes, difference=difference
    )


def _compute_outputs(checkpoint: Checkpoint, pixels: np.ndarray) -> np.ndarray:
    forward_fn = jax.jit(serving.create_forward_fn(checkpoint.description))
    return np.asarray(forward_fn(checkpoint.move_to_device(), pixels))
