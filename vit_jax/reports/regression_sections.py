"""Report sections on a regression run's predictions and largest errors."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vit_jax.reports import plots
from vit_jax.reports.content import CaptionedImage, Section, format_value

_MAX_PLOTTED_TARGETS, _MAX_CAPTION_TARGETS = 12, 3


def build_sections(summary: dict[str, Any]) -> list[Section]:
    """Builds the sections from the contents of regression.json."""
    names = summary["targets"]
    expected, predicted = (np.array(summary[key], float) for key in ("expected", "predicted"))
    notes = [
        f"{len(expected):,} examples of the {summary['split']} split, at the last evaluation. "
        "The dashed line marks zero error."
    ]
    if len(names) > _MAX_PLOTTED_TARGETS:
        notes.append(f"Showing the first {_MAX_PLOTTED_TARGETS} of {len(names):,} targets.")
    figure = _plot_predictions(names[:_MAX_PLOTTED_TARGETS], expected, predicted)
    std = np.where(np.ptp(expected, axis=0) > 0, expected.std(0), 1)
    images = [
        CaptionedImage(example["image"], _format_caption(example, names, std), example["name"])
        for example in summary["worst"]
    ]
    error_note = "Ranked by absolute error divided by the target's standard deviation."
    return [
        Section("Predicted against actual", figure, notes=notes),
        Section("Largest errors", images=images, notes=[error_note]),
    ]


def _plot_predictions(names: list[str], expected: np.ndarray, predicted: np.ndarray) -> Figure:
    figure, panels = plots.create_panels(len(names), size=(2.7, 2.7), max_columns=4)
    for index, (axes, name) in enumerate(zip(panels, names, strict=True)):
        axes.plot(expected[:, index], predicted[:, index], "o", markersize=3, alpha=0.5, mew=0)
        bounds = (*axes.get_xlim(), *axes.get_ylim())
        limits = min(bounds), max(bounds)
        axes.plot(limits, limits, "k--", linewidth=1)
        axes.set(xlim=limits, ylim=limits)
        axes.locator_params(nbins=4)
        axes.ticklabel_format(scilimits=(-2, 4))  # Longer tick labels would overlap.
        plots.set_labels(axes, "", "Actual", "Predicted")
        axes.set_title(plots.escape_label(name, 24))
    return figure


def _format_caption(example: dict[str, Any], names: list[str], std: np.ndarray) -> str:
    """Lists the targets with the largest standardized errors."""
    expected, predicted = example["expected"], example["predicted"]
    errors = np.nan_to_num(np.abs(np.subtract(predicted, expected)) / std, nan=np.inf)
    return "; ".join(
        f"{names[index]}: {format_value(expected[index])}, "
        f"predicted {format_value(predicted[index])}"
        for index in np.argsort(-errors, kind="stable")[:_MAX_CAPTION_TARGETS]
    )
