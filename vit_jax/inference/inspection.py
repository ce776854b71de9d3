"""Extracts hidden states and attention weights, and generates the inspection report."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from vit_jax.analysis import activations, embeddings, receptive_fields
from vit_jax.analysis.attention import create_attention_summary_fn, get_global_attention
from vit_jax.data.codecs.images import ImageLike, get_image_name
from vit_jax.data.sources.listing import find_images
from vit_jax.errors import UserError
from vit_jax.evaluation.runner import Runner, preprocess_image
from vit_jax.filesystem import stage_output
from vit_jax.inference.prediction import Images, create_image_split, list_images
from vit_jax.models.acceleration import require_unaccelerated
from vit_jax.models.description import Model
from vit_jax.reports import explorer, inspection
from vit_jax.reports.content import Report, Section
from vit_jax.reports.generation import get_model_display_name, write_report

ARRAYS_FILE = "inspection.npz"
_MAX_ROLLOUT_EXAMPLES = 16
# The sample size of the ViT paper's statistics. Each image needs up to six backward passes.
_MAX_RECEPTIVE_FIELD_IMAGES = 128

_BatchRunner = Callable[..., Iterator[Any]]


class InspectionResult(NamedTuple):
    arrays: dict[str, Any]  # None for an array that does not apply to the model.
    sections: list[Section]


def tokens(
    model: Model, images: Images, layers: int | Sequence[int] = -1, *, batch: int | None = None
) -> Any:
    """Computes the outputs of blocks or residual units.

    Args:
      model: A model that has not been accelerated.
      images: Images, or directories of images.
      layers: One or more zero-based layer indices. Negative indices count from the end.
      batch: The batch size.

    Returns:
      An array of shape (images, tokens, width), or a ResNet's NHWC feature map. If `layers` is a
      sequence, a list with one array per layer.
    """
    return _extract_activations(model, images, "tokens", layers, batch)


def attention(
    model: Model, images: Images, layers: int | Sequence[int] = -1, *, batch: int | None = None
) -> Any:
    """Computes attention weights.

    Args:
      model: A model that has not been accelerated.
      images: Images, or directories of images.
      layers: One or more zero-based attention layer indices. Negative indices count from the end.
      batch: The batch size.

    Returns:
      An array of shape (images, heads, queries, keys). Windowed and axial attention have an extra
      axis after the first. If `layers` is a sequence, a list with one array per layer.
    """
    return _extract_activations(model, images, "attention", layers, batch)


def _extract_activations(
    model: Model, images: Images, kind: str, layers: Any, batch_size: int | None
) -> Any:
    require_unaccelerated(model, "inspected")
    indices = tuple(np.atleast_1d(layers).tolist())
    if not (layer_count := len(getattr(activations.get_activation_shapes(model), kind))):
        raise UserError(f"A {model.description.family} has no layer whose {kind} can be extracted.")
    if not all(isinstance(x, int) and -layer_count <= x < layer_count for x in indices):
        raise UserError(
            f"layers={layers} is out of range. The model has {kind} for layers 0 to "
            f"{layer_count - 1}."
        )
    split, worker_count = create_image_split(_expand_directories(images))
    step_fn = activations.create_activation_fn(kind, indices)
    arrays = Runner(model, batch_size, workers=worker_count)(split, step_fn)
    return arrays if np.ndim(layers) else arrays[0]


def inspect(
    model: Model, images: Images, out: str | os.PathLike, *, batch: int | None = None
) -> dict[str, np.ndarray]:
    """Writes a report on a model's attention, embeddings and receptive fields.

    Args:
      model: A model that has not been accelerated.
      images: Images, or directories of images.
      out: A new directory for the HTML page, its figures and their arrays.
      batch: The batch size.

    Returns:
      `paths`, and those of these arrays that apply to the model: `rollout`, `distance`, `filters`,
      `position_similarity`, and `receptive_fields` with their `depths` and `radii`.
    """
    require_unaccelerated(model, "inspected")
    inputs = _expand_directories(images)
    names = [get_image_name(image) or str(index) for index, image in enumerate(inputs)]
    split, worker_count = create_image_split(inputs)
    if batch is None:  # Smaller than for inference, to fit attention maps or a backward pass.
        batch = jax.device_count() * (2 if jax.default_backend() == "cpu" else 16)

    def run_batches(step_fn: Any, max_images: int = len(split)) -> Iterator[Any]:
        sample = split.take(np.linspace(0, len(split) - 1, min(max_images, len(split))).round())
        return Runner(model, batch, workers=worker_count).iterate_outputs(sample, step_fn)

    with stage_output(out) as directory:
        directory.mkdir()
        results = [
            _inspect_attention(model, inputs, names, run_batches, directory),
            _inspect_embeddings(model),
            _inspect_receptive_fields(model, run_batches),
        ]
        arrays = {
            name: x for result in results for name, x in result.arrays.items() if x is not None
        }
        arrays["paths"] = np.array(names)
        np.savez_compressed(directory / ARRAYS_FILE, allow_pickle=False, **arrays)
        sections = [section for result in results for section in result.sections]
        height, width = model.description.spec.image_size
        notes = [f"Computed from {len(inputs):,} image(s) at {height}x{width} px."]
        title = f"Inspection of {get_model_display_name(model)}"
        write_report(Report(title, notes, sections), directory, directory)
    return arrays


def _expand_directories(images: Images) -> list[ImageLike]:
    """Replaces each directory with the images that it contains, recursively."""
    expanded: list[ImageLike] = []
    for image in list_images(images):
        expanded += find_images([image]) if isinstance(image, str | os.PathLike) else [image]
    if not expanded:
        raise UserError("images is empty. Pass at least one image.")
    return expanded


def _inspect_attention(
    model: Model,
    images: list[ImageLike],
    names: list[str],
    run_batches: _BatchRunner,
    directory: Path,
) -> InspectionResult:
    spec, shapes = model.description.spec, activations.get_activation_shapes(model)
    if not get_global_attention(shapes, spec):
        missing = "global attention over a patch grid" if shapes.attention else "attention maps"
        note = f"This model has no {missing}, so rollout, distance and the map viewer are omitted."
        return InspectionResult({}, [Section("Attention", notes=[note])])
    builder, distance_sum, examples = explorer.ExplorerBuilder(spec), np.zeros(()), []
    rollouts: list[np.ndarray] = []
    (directory / "rollout").mkdir()
    for outputs in run_batches(create_attention_summary_fn(builder.has_capacity)):
        distance_sum = distance_sum + outputs["distance"].sum(0, dtype=np.float64)
        for batch_index, rollout in enumerate(outputs["rollout"]):
            index = len(rollouts)
            stem = Path(names[index]).stem
            image = preprocess_image(model.description, images[index]).clip(0, 255).astype(np.uint8)
            overlay = inspection.overlay_heatmap(image, rollout)
            safe_stem = re.sub(r"[^\w-]", "_", stem, flags=re.ASCII)[:80]
            Image.fromarray(overlay).save(directory / "rollout" / f"{index:04}-{safe_stem}.png")
            rollouts.append(rollout)
            if index < _MAX_ROLLOUT_EXAMPLES:
                examples.append((stem, image, overlay))
            if builder.has_capacity:
                builder.add_image(stem, image, [x[batch_index] for x in outputs["quantized_maps"]])
    distances = distance_sum / len(images)
    sections = [
        inspection.build_rollout_section(examples, len(images)),
        builder.build_section(len(images)),
        inspection.build_distance_section(distances),
    ]
    return InspectionResult({"rollout": np.stack(rollouts), "distance": distances}, sections)


def _inspect_embeddings(model: Model) -> InspectionResult:
    filters = embeddings.compute_filter_components(model)
    similarity = embeddings.compute_position_similarity(model)
    sections = [
        inspection.build_filter_section(filters),
        inspection.build_position_section(similarity),
    ]
    return InspectionResult({"filters": filters, "position_similarity": similarity}, sections)


def _inspect_receptive_fields(model: Model, run_batches: _BatchRunner) -> InspectionResult:
    if not (depths := receptive_fields.select_depths(model)):
        note = "No layer of this model outputs a spatial grid, so there is no central feature."
        return InspectionResult({}, [Section(inspection.RECEPTIVE_FIELDS_TITLE, notes=[note])])
    field_sum, image_count = np.zeros(()), 0
    step_fn = receptive_fields.create_receptive_field_fn(depths)
    for outputs in run_batches(step_fn, _MAX_RECEPTIVE_FIELD_IMAGES):
        field_sum, image_count = field_sum + outputs.sum(0), image_count + len(outputs)
    fields = (field_sum / image_count).astype(np.float32)
    radii = np.array([receptive_fields.compute_half_mass_radius(field) for field in fields])
    arrays = {"receptive_fields": fields, "depths": np.array(depths), "radii": radii}
    section = inspection.build_receptive_field_section(fields, depths, radii, image_count)
    return InspectionResult(arrays, [section])
