"""Report sections on per-class accuracy and misclassified images."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vit_jax.evaluation.intervals import compute_wilson_interval
from vit_jax.reports import plots
from vit_jax.reports.content import CaptionedImage, ReportTable, Section

_MAX_CONFUSION_MATRIX_CLASSES = 30


def build_sections(summary: dict[str, Any]) -> list[Section]:
    """Builds the sections from the contents of mistakes.json."""
    names, counts, errors = (summary[key] for key in ("classes", "counts", "errors"))
    accuracies = [
        [name, count, 100 * (1 - error_count / count)]
        + [100 * x for x in compute_wilson_interval(count - error_count, count)]
        for name, count, error_count in zip(names, counts, errors, strict=True)
        if count
    ]
    accuracies.sort(key=lambda row: row[2])
    confusions = [
        [names[label], names[predicted], count] for label, predicted, count in summary["confusions"]
    ]
    tables = [
        ReportTable(
            "Accuracy by class",
            ["class", "images", "accuracy, %", "95% low", "95% high"],
            accuracies,
        ),
        ReportTable("Most frequent confusions", ["class", "predicted", "images"], confusions),
    ]
    has_matrix = len(names) <= _MAX_CONFUSION_MATRIX_CLASSES
    figure = _plot_confusion_matrix(summary) if has_matrix else None
    note = f"On the {summary['split']} split, at the last evaluation."
    images = [
        CaptionedImage(
            x["jpeg"],
            f"{names[x['label']]}, predicted as {names[x['guess']]} ({x['probability']:.0%})",
            x["name"] or "",
        )
        for x in summary["worst"]
    ]
    gallery = [Section("Highest-loss misclassifications", images=images)] if images else []
    return [Section("Classes", figure, tables, [note]), *gallery]


def _plot_confusion_matrix(summary: dict[str, Any]) -> Figure:
    names = [plots.escape_label(name, 20) for name in summary["classes"]]
    matrix = np.diag(np.subtract(summary["counts"], summary["errors"]))
    for label, predicted, count in summary["confusions"]:
        matrix[label, predicted] = count
    fractions = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    figure, (axes,) = plots.create_panels(size=(3 + 0.25 * len(names),) * 2)
    # The square root makes rare confusions visible.
    axes.imshow(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(matrix):
        color = "white" if fractions[row, column] > 0.4 else "black"
        axes.text(column, row, matrix[row, column], ha="center", va="center", size=7, c=color)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.grid(False)
    plots.set_labels(axes, "", "Predicted class", "True class")
    return figure
