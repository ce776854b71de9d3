"""Evaluates a classifier under adversarial attacks, perturbations and cue conflicts."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax.analysis import shape_bias
from vit_jax.analysis.robustness import measure_robustness, measure_shape_bias
from vit_jax.data.sources.listing import find_images, walk_images
from vit_jax.errors import UserError
from vit_jax.evaluation.accuracy import require_trained_head
from vit_jax.fields import require_at_least
from vit_jax.filesystem import stage_output, write_json
from vit_jax.inference.datasets import open_model_dataset, select_labeled_split
from vit_jax.models.acceleration import require_unaccelerated
from vit_jax.models.description import Model
from vit_jax.reports import robustness as robustness_report
from vit_jax.reports.content import Report
from vit_jax.reports.generation import get_model_display_name, write_report

_MAX_EPSILON_COUNT = 32


def robustness(
    model: Model,
    dataset: str | os.PathLike,
    out: str | os.PathLike,
    *,
    cue_conflict: str | os.PathLike | None = None,
    sizes: Sequence[float] = (0.25, 0.5, 1, 2, 4),
    count: int = 1000,
    pgd_count: int = 100,
    pgd_steps: int = 10,
    split: str | None = None,
    batch: int | None = None,
    tfds_data_dir: str | None = None,
) -> dict[str, Any]:
    """Measures a classifier's robustness, and writes a report.

    Args:
      model: A classifier that has not been accelerated.
      dataset: As for `evaluate`. For a directory of cue-conflict images, only the shape bias is
        measured.
      out: A new directory for the HTML page, figures, tables and adversarial noise.
      cue_conflict: A directory of the images of Geirhos et al., named like cat4-oven1.png.
      sizes: The attacks' L-infinity bounds (epsilon), on the pixel scale of 0 to 255.
      count: The maximum number of images, sampled with a fixed seed.
      pgd_count: How many of those images PGD uses.
      pgd_steps: The number of PGD iterations.
      split: The split of `dataset`, as for `evaluate`.
      batch: The batch size.
      tfds_data_dir: The TFDS data directory.

    Returns:
      The contents of robustness.json.
    """
    require_at_least(1, count=count, pgd_count=pgd_count, pgd_steps=pgd_steps, batch=batch)
    if not 0 < len(sizes) <= _MAX_EPSILON_COUNT or not all(0 < size <= 255 for size in sizes):
        raise UserError(
            f"sizes must have 1 to {_MAX_EPSILON_COUNT} values above 0 and at most 255, "
            f"not {sizes}."
        )
    if model.description.output_activation == "identity":
        raise UserError(
            "robustness measures classification accuracy, but this is a regression model. "
            "Use eval to measure its error."
        )
    require_trained_head(model)
    if model.description.spec.num_classes == 1:
        raise UserError("robustness compares the logits of two or more classes, not of one.")
    require_unaccelerated(model, "attacked")
    has_only_cues = _is_cue_conflict_directory(dataset)
    cue_conflict = cue_conflict or (dataset if has_only_cues else None)
    results: dict[str, Any] = {"vit_jax_format": robustness_report.FORMAT_VERSION, "notes": []}
    with stage_output(out) as directory:
        directory.mkdir()
        if cue_conflict:
            paths = _find_cue_conflict_images(cue_conflict)
            category_matrix = _create_category_matrix(model)
        if not has_only_cues:
            data, default_split = open_model_dataset(model, dataset, tfds_data_dir, split)
            examples = select_labeled_split(model, data, split or default_split, multi_label=True)
            accuracies, noise = measure_robustness(
                model,
                examples.take(np.random.default_rng(0).permutation(len(examples))[:count]),
                epsilons=sorted(set(sizes)),
                pgd_count=pgd_count,
                pgd_steps=pgd_steps,
                batch_size=batch or _get_default_batch_size(),
            )
            results |= accuracies
            noise_path = directory / robustness_report.NOISE_FILE
            np.savez_compressed(noise_path, allow_pickle=False, **noise)
        if cue_conflict:
            results |= measure_shape_bias(model, paths, category_matrix, batch)
        else:
            results["notes"].append("Shape bias needs the cue-conflict images: --cue-conflict DIR.")
        write_json(directory / robustness_report.RESULTS_FILE, results)
        name = get_model_display_name(model)
        sections = robustness_report.build_sections({name: directory})
        report = Report(f"Robustness of {name}", results["notes"], sections)
        write_report(report, directory, directory)
    return results


def _get_default_batch_size() -> int:
    """Smaller than for inference, since backpropagation stores every layer's activations."""
    return jax.device_count() * (4 if jax.default_backend() == "cpu" else 32)


def _is_cue_conflict_directory(dataset: str | os.PathLike) -> bool:
    directory = Path(dataset).expanduser()
    first_path = next(walk_images(directory), "") if directory.is_dir() else ""
    return bool(shape_bias.parse_cues(first_path)) and all(
        map(shape_bias.parse_cues, walk_images(directory))
    )


def _find_cue_conflict_images(directory: str | os.PathLike) -> list[str]:
    """Returns the paths of the images whose shape and texture categories differ."""
    cues = {x: shape_bias.parse_cues(x) for x in find_images([Path(directory).expanduser()])}
    for path in (path for path in cues if not cues[path]):
        raise UserError(f"{path} is not named by its shape and texture, as in cat4-oven1.png.")
    if not (paths := [path for path, pair in cues.items() if pair and pair[0] != pair[1]]):
        raise UserError(f"No image in {directory} has different shape and texture categories.")
    return paths


def _create_category_matrix(model: Model) -> np.ndarray:
    try:
        return shape_bias.create_category_matrix(model.description.labels)
    except UserError as error:
        raise UserError(
            "Shape bias needs a model with ImageNet's classes, or the 16 categories of Geirhos "
            f"et al. {error}"
        ) from error
