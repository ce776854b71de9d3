"""Builds report sections from the output directories of `vit_jax.robustness`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.errors import UserError
from vit_jax.filesystem import read_json
from vit_jax.reports import plots
from vit_jax.reports.content import ReportTable, Section
from vit_jax.reports.images import to_rgb

FORMAT_VERSION = 1
RESULTS_FILE, NOISE_FILE, TRIAL_SUBDIRECTORY = "robustness.json", "noise.npz", "robustness"

_EPSILON_LABEL = "Epsilon, in 1/255"
# The title and x-axis label for each key of robustness.json.
_ATTACK_LABELS = {"fgsm": ("FGSM", _EPSILON_LABEL), "pgd": ("PGD", _EPSILON_LABEL)}
_PERTURBATION_LABELS = {
    "shuffled": ("Shuffled", "Tiles per side"),
    "hidden": ("Occluded", "Fraction of tiles"),
}
_INTERVAL_NOTE = "Ranges are 95% Wilson score intervals."

ResultsByModel = Mapping[str, dict[str, Any]]


def build_sections(directories: Mapping[str, Path]) -> list[Section]:
    """Builds the sections that compare the robustness of one or more models.

    Args:
      directories: Output directories of `vit_jax.robustness`, by model name.

    Returns:
      The sections for which there are results.
    """
    results = {name: read_json(directory / RESULTS_FILE) for name, directory in directories.items()}
    for name in (name for name in results if results[name]["vit_jax_format"] > FORMAT_VERSION):
        raise UserError(f"{directories[name]} was written by a newer vit-jax. Upgrade to read it.")
    sections = []
    if attacked := {name: x for name, x in results.items() if "clean" in x}:
        sections = [
            _build_accuracy_section("Attacks", _ATTACK_LABELS, attacked),
            *_build_noise_sections({name: directories[name] / NOISE_FILE for name in attacked}),
            _build_accuracy_section("Shuffling and occlusion", _PERTURBATION_LABELS, attacked),
        ]
    if cue_results := {name: x for name, x in results.items() if "cues" in x}:
        sections.append(_build_shape_bias_section(cue_results))
    return sections


def _build_accuracy_section(
    title: str, labels: Mapping[str, tuple[str, str]], results: ResultsByModel
) -> Section:
    figure, panels = plots.create_panels(len(labels))
    tables = []
    for axes, (key, (heading, x_label)) in zip(panels, labels.items(), strict=True):
        levels = sorted({point["level"] for x in results.values() for point in x[key]})
        lines, rows = [], []
        for name, result in results.items():
            indices = [levels.index(point["level"]) for point in result[key]]
            accuracy, low, high = np.array([_to_percentages(point) for point in result[key]]).T
            lines += axes.plot(indices, accuracy, "o-", markersize=4, linewidth=1)
            axes.fill_between(indices, low, high, alpha=0.15, linewidth=0)
            rows += [[name, x["level"], *_to_percentages(x), x["count"]] for x in result[key]]
        axes.set_xticks(range(len(levels)), [f"{x:g}" for x in levels])
        axes.set_ylim(-2, 102)
        plots.set_labels(axes, heading, x_label, "Top-1, %")
        plots.add_legend(axes, lines, list(results))
        columns = ["model", x_label, "top-1, %", "lower bound", "upper bound", "images"]
        tables.append(ReportTable(heading, columns, rows))
    return Section(title, figure, tables, [_INTERVAL_NOTE])


def _build_noise_sections(paths: Mapping[str, Path]) -> list[Section]:
    summaries = {}
    for name, path in paths.items():
        with path.open("rb") as file:
            arrays = dict(np.load(file))
        for attack in (x for x in _ATTACK_LABELS if f"{x}_noise" in arrays):
            summary = (arrays[f"{attack}_{key}"] for key in ("images", "noise", "spectrum"))
            summaries[f"{_ATTACK_LABELS[attack][0]}, {name}"] = tuple(summary)
    if not summaries:
        note = "No image was classified correctly, so no attack was run."
        return [Section("Noise", notes=[note])]
    column_count = max(len(images) for images, _, _ in summaries.values())
    noise_figure, noise_panels = plots.create_image_grid(
        column_count * len(summaries), column_count, (2.8, 1.7)
    )
    spectrum_figure, spectrum_panels = plots.create_image_grid(len(summaries), 4, (3, 2.7))
    for row, (title, (images, noises, spectrum)) in enumerate(summaries.items()):
        row_panels = noise_panels[row * column_count :]
        row_panels[0].set_title(plots.escape_label(title, 44), fontsize=8, loc="left")
        for axes, image, noise in zip(row_panels, images, noises, strict=False):
            rescaled = 0.5 + noise / (2 * np.abs(noise).max() or 1)
            axes.imshow(to_rgb(np.hstack([image / 255, rescaled])))
        decibels = 10 * np.log10(np.maximum(spectrum / (spectrum.mean() or 1), 1e-6))
        heatmap = spectrum_panels[row].imshow(decibels, cmap="magma", vmin=-10, vmax=10)
        spectrum_panels[row].set_title(plots.escape_label(title, 40), fontsize=8)
    spectrum_figure.colorbar(heatmap, ax=spectrum_panels, label="dB relative to mean", shrink=0.8)
    noise_note = "Adversarial noise at the smallest epsilon, rescaled to the full pixel range."
    spectrum_note = "Mean power spectrum of the noise, with zero frequency at the center."
    return [
        Section("Noise", noise_figure, notes=[noise_note]),
        Section("Spectrum", spectrum_figure, notes=[spectrum_note]),
    ]


def _build_shape_bias_section(results: ResultsByModel) -> Section:
    figure, (axes,) = plots.create_panels(size=(6.4, 1.1 + 0.4 * len(results)))
    rows = []
    for index, (name, result) in enumerate(results.items()):
        bias: Any = _to_percentages(result["shape_bias"]) if result["shape_bias"] else [None] * 3
        rows.append([name, *bias, *result["cues"].values()])
        if result["shape_bias"]:
            axes.errorbar(bias[0], index, xerr=np.abs(np.subtract([bias[1:]], bias[0])).T, fmt="o")
    axes.set_yticks(range(len(results)), [plots.escape_label(name, 32) for name in results])
    axes.set(xlim=(0, 100), ylim=(len(results) - 0.5, -0.5), xlabel="Shape bias, %")
    bounds = "lower bound", "upper bound"
    columns = ["model", "shape bias, %", *bounds, "shape", "texture", "neither"]
    note = (
        "Among predictions that match the shape or the texture, the fraction that match the shape."
    )
    return Section("Shape bias", figure, [ReportTable("", columns, rows)], [note, _INTERVAL_NOTE])


def _to_percentages(estimate: Mapping[str, float]) -> list[float]:
    return [100 * estimate[key] for key in ("share", "low", "high")]
