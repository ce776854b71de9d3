"""The report section of a `ScalingLaw` view."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.filesystem import read_json
from vit_jax.reports import fits, joint_fit, labels, plots
from vit_jax.reports.aggregation import aggregate_metric
from vit_jax.reports.content import STD_COLUMN, ReportTable, Section, format_heading, is_accuracy
from vit_jax.reports.records import FINISHED, TrialRecord
from vit_jax.reports.views import ScalingLaw
from vit_jax.workdir import CONFIG_FILE

_MAX_SIZE_EXTRAPOLATION = 100  # Candidate sizes extend this factor beyond the trained ones.
_INTERVAL_COLUMNS = ("95% low", "95% high")


def build_section(
    view: ScalingLaw, trials: Sequence[TrialRecord], higher_is_better: bool
) -> Section:
    """Plots the metric against compute for each model size, with the joint fit and its tables."""
    runs = (x for x in trials if x.state == FINISHED and (x.directory / CONFIG_FILE).exists())
    trained = [_add_example_count(x) for x in runs if "flops" in x.results]
    group_by = "parameters", "examples"
    costs, cells = (aggregate_metric(trained, group_by, x) for x in ("flops", view.metric))
    if not cells:
        return Section(view.title, notes=[f"No training trial has {view.metric} yet."])
    rows = sorted((*key, costs[key].mean, y.mean, y.std or 0) for key, y in cells.items())
    sizes, examples, flops, values, stds = np.array(rows).T

    def complement(value: Any) -> Any:
        """Converts an accuracy to an error rate, or the reverse."""
        return 100 - np.asarray(value) if higher_is_better else value

    figure, (axes,) = plots.create_panels()
    masks = {size: sizes == size for size in np.unique(sizes)}
    lines = [
        axes.errorbar(flops[x], values[x], stds[x], fmt="o", markersize=5)[0]
        for x in masks.values()
    ]
    names = [f"{labels.format_count(size)} parameters" for size in masks]
    columns = [*group_by, "flops", format_heading(view.metric), STD_COLUMN, "seeds"]
    body = [[*row[:3], *cells[row[0], row[1]]] for row in rows]
    section = Section(view.title, figure, [ReportTable("", columns, body)])
    try:
        if higher_is_better and not is_accuracy(view.metric):
            raise fits.FitError(f"The fit needs an error, and {view.metric} has no known maximum.")
        law = joint_fit.fit_joint_law(sizes, examples, complement(values))
    except fits.FitError as error:
        section.notes.append(f"No fit. {error}")
        for line, mask in zip(lines, masks.values(), strict=True):
            axes.plot(flops[mask], values[mask], color=line.get_color(), linewidth=1)
    else:
        for line, (size, mask) in zip(lines, masks.items(), strict=True):
            counts = np.geomspace(examples[mask].min(), examples[mask].max(), 50)
            curve = complement(law.compute_losses(size, counts)[:, 0])
            example_flops = (flops / examples)[mask].mean()
            axes.plot(counts * example_flops, curve, color=line.get_color(), linewidth=1)
        quantity = "error (%)" if higher_is_better else view.metric
        section.notes.append(
            f"Lines are the joint fit {quantity} = floor + a * parameters^-alpha + b * "
            "examples^-beta. Its intervals come from a residual bootstrap."
        )
        coefficients = [[name, *x] for name, x in law.summarize_coefficients().items()]
        section.tables += [
            ReportTable("Fit", ["coefficient", "estimate", *_INTERVAL_COLUMNS], coefficients),
            _tabulate_optima(view, law, sizes, flops, flops / examples, quantity),
        ]
        section.notes.append(_check_held_out_run(sizes, examples, complement(values), flops))
    plots.set_scales(axes, flops, values, log_y=view.log_y)
    x_label, y_label = map(labels.format_axis_label, ("flops", view.metric))
    plots.set_labels(axes, view.title, view.x_label or x_label, view.y_label or y_label)
    plots.add_legend(axes, lines, names)
    return section


def _add_example_count(trial: TrialRecord) -> TrialRecord:
    config = read_json(trial.directory / CONFIG_FILE, ("total_steps", "batch"))
    example_count = config["total_steps"] * config["batch"]
    return dataclasses.replace(trial, results=trial.results | {"examples": example_count})


def _tabulate_optima(
    view: ScalingLaw,
    law: joint_fit.JointLaw,
    sizes: np.ndarray,
    flops: np.ndarray,
    example_flops: np.ndarray,
    quantity: str,
) -> ReportTable:
    factor = _MAX_SIZE_EXTRAPOLATION
    candidates = np.geomspace(sizes.min() / factor, sizes.max() * factor, 2000)
    cost_law = np.polynomial.Polynomial.fit(np.log(sizes), np.log(example_flops), 1)
    candidate_flops = np.exp(cost_law(np.log(candidates)))
    rows = []
    for budget in view.budgets or [float(f"{flops.max() * x:.1g}") for x in (0.1, 1, 10)]:
        size, loss = law.find_optimum(budget, candidates, candidate_flops)
        example_count = budget / np.interp(size[0], candidates, candidate_flops)
        is_inside = sizes.min() <= size[0] <= sizes.max() and flops.min() <= budget <= flops.max()
        note = "" if is_inside else "extrapolated"
        rows.append([float(budget), *map(round, (*size, example_count)), loss[0], note])
    columns = ["flops", "parameters", *_INTERVAL_COLUMNS, "examples", quantity, ""]
    return ReportTable("Compute-optimal size", columns, rows)


def _check_held_out_run(
    sizes: np.ndarray, examples: np.ndarray, losses: np.ndarray, flops: np.ndarray
) -> str:
    """Predicts the largest model at the largest budget from the other runs."""
    index = int(np.argmax(np.where(flops >= 0.95 * flops.max(), sizes, 0)))
    try:
        law = joint_fit.fit_joint_law(*(np.delete(x, index) for x in (sizes, examples, losses)))
    except fits.FitError as error:
        return f"The fit is not validated on a held-out run. {error}"
    estimate = law.predict_run(sizes[index], examples[index])
    verdict = "inside" if estimate[1] <= losses[index] <= estimate[2] else "outside"
    return (
        f"With the largest run held out, the fit predicts {fits.format_estimate(estimate)} for it. "
        f"It measured {losses[index]:.3g}, {verdict} that 95% prediction interval."
    )
