"""Builds the report sections that an experiment's views specify."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vit_jax.reports import fits, labels, plots, robustness, scaling_law
from vit_jax.reports.aggregation import MetricSummary, aggregate_metric, select_best_trials
from vit_jax.reports.content import (
    STD_COLUMN,
    ReportTable,
    Section,
    format_heading,
    format_value,
    is_accuracy,
)
from vit_jax.reports.records import FINISHED, STOPPED, TrialRecord, find_metric_direction
from vit_jax.reports.views import (
    DEFAULT_METRIC,
    IsoFlops,
    Plot,
    Robustness,
    ScalingLaw,
    Table,
    View,
)

_UNKNOWN_DIRECTION_NOTE = "The direction of {} is unknown. Pass higher_is_better to this view."


class _Point(NamedTuple):
    series: Any
    name: Any
    x: Any
    y: MetricSummary
    budget: float = np.nan  # The trial's `total_flops`.


def build_sections(view: View, trials: Sequence[TrialRecord]) -> list[Section]:
    """Builds the sections of `view` from the trials of its stage."""
    trials = [trial for trial in trials if trial.stage == view.stage and trial.state != STOPPED]
    if not isinstance(view, Robustness):
        return [_build_section(view, trials)]
    directories = {
        ", ".join(map(str, trial.labels.values())): trial.directory / robustness.TRIAL_SUBDIRECTORY
        for trial in trials
        if trial.state == FINISHED
    }
    return robustness.build_sections(directories)


def _build_section(
    view: Table | Plot | IsoFlops | ScalingLaw, trials: Sequence[TrialRecord]
) -> Section:
    available = {name for trial in trials for name in trial.values}
    if view.metric == DEFAULT_METRIC and view.metric not in available:
        primary_metrics = (f"eval/{x.metric_names[0]}" for x in trials if x.metric_names)
        view = dataclasses.replace(view, metric=next(primary_metrics, view.metric))
    fields = ("metric", "rows", "columns", "x", "series", "points")
    selection_metric = view.metric.replace("eval/", "val/", 1)
    required = {getattr(view, field, None) for field in fields} | set(view.choosing)
    if missing := (required | {selection_metric if view.choosing else None}) - {None} - available:
        return Section(view.title, notes=[f"No trial has {', '.join(map(str, missing))} yet."])
    direction = _find_view_direction(view, trials)
    if view.choosing and not selection_metric.startswith("val/"):
        return Section(view.title, notes=[f"choosing needs a validation metric for {view.metric}."])
    if direction is None and (view.choosing or not isinstance(view, Table | Plot)):
        return Section(view.title, notes=[_UNKNOWN_DIRECTION_NOTE.format(view.metric)])
    if view.choosing:
        trials = select_best_trials(trials, view.choosing, selection_metric, bool(direction))
    if isinstance(view, Table):
        return _build_table_section(view, trials)
    if isinstance(view, Plot):
        return _build_plot_section(view, trials)
    if isinstance(view, ScalingLaw):
        return scaling_law.build_section(view, trials, bool(direction))
    return _build_iso_flops_section(view, trials, bool(direction))


def _find_view_direction(view: View, trials: Sequence[TrialRecord]) -> bool | None:
    if view.higher_is_better is not None:
        return view.higher_is_better
    direction = find_metric_direction(view.metric, trials)
    return True if direction is None and is_accuracy(view.metric) else direction


def _build_table_section(view: Table, trials: Sequence[TrialRecord]) -> Section:
    cells = aggregate_metric(trials, (view.rows, view.columns), view.metric)
    if view.metrics:
        cells = {
            (row, format_heading(metric)): summary
            for metric in view.metrics
            for (row,), summary in aggregate_metric(trials, (view.rows,), metric).items()
        }
    rows, columns = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    max_seed_count = max((x.seed_count for x in cells.values()), default=0)
    span = 2 if max_seed_count > 1 else 1  # Table columns per cell: the mean, and its std.
    names = [format_heading(view.metric) if x is None else format_value(x) for x in columns]
    body = [
        [row, *(x for column in columns for x in cells.get((row, column), (None, None))[:span])]
        for row in rows
    ]
    suffix = f", with the standard deviation over up to {max_seed_count} seeds" if span > 1 else ""
    headings = [view.rows or "", *(x for name in names for x in (name, STD_COLUMN)[:span])]
    quantity = "means" if view.metrics else format_heading(view.metric)
    tables = [ReportTable(f"Results: {quantity}{suffix}", headings, body)]
    if view.paper:
        names = list(dict.fromkeys(name for row in view.paper.values() for name in row))
        body = [[name, *map(row.get, names)] for name, row in view.paper.items()]
        tables.append(ReportTable(f"The paper: {view.paper_metric}", ["", *names], body))
    return Section(view.title, tables=tables)


def _build_plot_section(view: Plot, trials: Sequence[TrialRecord]) -> Section:
    group_by = view.series, view.points or view.x
    x_summaries = aggregate_metric(trials, group_by, view.x) if view.points else {}
    budgets = aggregate_metric(trials, group_by, "total_flops") if view.fit else {}
    points = [
        _Point(
            series=key[0],
            name=key[1],
            x=x_summaries[key].mean if view.points else key[1],
            y=summary,
            budget=budgets[key].mean if key in budgets else np.nan,
        )
        for key, summary in aggregate_metric(trials, group_by, view.metric).items()
    ]
    figure, (axes, *paper_panels) = plots.create_panels(2 if view.paper else 1)
    x_label = view.x_label or labels.format_axis_label(view.x)
    _plot_series(axes, points, view)
    plots.set_labels(
        axes, view.title, x_label, view.y_label or labels.format_axis_label(view.metric)
    )
    if len({point.series for point in points}) == len(points) > plots.MAX_LEGEND_ENTRIES:
        plots.annotate_points(axes, [(point.series, point.x, point.y.mean) for point in points])
    for paper_axes in paper_panels:
        paper_points = [
            _Point(name, x, x, MetricSummary(y, None, 1))
            for name, series in (view.paper or {}).items()
            for x, y in series
        ]
        _plot_series(paper_axes, paper_points, view)
        plots.set_labels(paper_axes, "The paper", x_label, view.paper_metric)
    column_mask = [bool(view.series), bool(view.points), True, True, True, True]
    headings = [
        view.series or "",
        group_by[1],
        view.x,
        format_heading(view.metric),
        STD_COLUMN,
        "seeds",
    ]
    columns = list(itertools.compress(headings, column_mask))
    rows = [list(itertools.compress([*point[:3], *point.y], column_mask)) for point in points]
    section = Section(view.title, figure, [ReportTable("Results", columns, rows)])
    if view.fit:
        direction = _find_view_direction(view, trials)
        section.notes = (
            [_UNKNOWN_DIRECTION_NOTE.format(view.metric)]
            if direction is None
            else _plot_power_law(axes, points, view.metric, direction)
        )
    return section


def _plot_series(axes: Any, points: Sequence[_Point], view: Plot) -> None:
    is_numeric = all(isinstance(point.x, int | float) for point in points)
    names, lines = list(dict.fromkeys(point.series for point in points)), []
    for name in names:
        series = [point for point in points if point.series == name]
        series = sorted(series, key=lambda point: point.x) if is_numeric else series
        x = [point.x if is_numeric else plots.escape_label(point.x) for point in series]
        y, std = [point.y.mean for point in series], [point.y.std or 0 for point in series]
        style = {"linestyle": "none"} if view.points == "trial" else {}  # They are unrelated runs.
        lines.append(axes.errorbar(x, y, std, marker="o", markersize=5, linewidth=1, **style)[0])
    x_values, y_values = [point.x for point in points], [point.y.mean for point in points]
    plots.set_scales(axes, x_values, y_values, view.log_x, view.log_y)
    plots.add_legend(axes, lines, names, labels.format_axis_label(view.series or ""))


def _plot_power_law(
    axes: Any, points: Sequence[_Point], metric: str, higher_is_better: bool
) -> list[str]:
    """Draws the Pareto frontier and its power-law fit, and returns notes on them."""

    def complement(value: Any) -> Any:
        """Converts an accuracy to an error rate, or the reverse."""
        return 100 - value if higher_is_better else value

    costs = np.array([point.x for point in points])
    errors = complement(np.array([point.y.mean for point in points]))
    frontier = fits.find_budget_frontier(costs, errors, [point.budget for point in points])
    costs, errors = costs[frontier], errors[frontier]
    axes.scatter(
        costs, complement(errors), 130, facecolors="none", edgecolors="black", linewidths=0.7
    )
    names = "; ".join(format_value(points[index].name) for index in frontier)
    notes = [f"Pareto frontier (circled): {names}."]
    try:
        if higher_is_better and not is_accuracy(metric):
            raise fits.FitError(f"A power law needs an error, and {metric} has no known maximum.")
        law = fits.fit_power_law(costs, errors)
        if law.floor[2] > errors.max():
            raise fits.FitError("These points do not determine the floor of a power law.")
        axes.set_ylim(axes.get_ylim())  # The confidence band must not widen the axis.
        cost_grid = np.geomspace(costs[0], costs[-1], 50)
        estimate, low, high = complement(np.array([law.predict(cost) for cost in cost_grid])).T
        axes.plot(cost_grid, estimate, "k--", linewidth=1)
        axes.fill_between(cost_grid, low, high, color="black", alpha=0.08, linewidth=0)
        notes.append(
            "Fit on the frontier: error = floor + scale * cost^-exponent, with floor "
            f"{fits.format_estimate(law.floor)} and exponent {fits.format_estimate(law.exponent)}. "
            "Ranges are 95% bootstrap confidence intervals."
        )
        predicted = fits.predict_largest_run(costs, errors)
        notes.append(
            "With the largest run held out, its predicted error is "
            f"{fits.format_estimate(predicted)}. Its measured error is {errors[-1]:.3g}."
        )
    except fits.FitError as error:
        notes.append(f"No {'validation of the fit' if len(notes) > 1 else 'fit'}. {error}")
    return notes


def _build_iso_flops_section(
    view: IsoFlops, trials: Sequence[TrialRecord], higher_is_better: bool
) -> Section:
    finished = [trial for trial in trials if "parameters" in trial.results]
    cells = aggregate_metric(finished, ("total_flops", "parameters"), view.metric)
    figure, (axes,) = plots.create_panels()
    budgets, lines, rows = sorted({budget or 0 for budget, _ in cells}), [], []
    sign = -1 if higher_is_better else 1
    for budget in budgets:
        pairs = sorted((key[1], y.mean) for key, y in cells.items() if (key[0] or 0) == budget)
        sizes, values = np.array(pairs).T
        lines += axes.plot(sizes, values, "o", markersize=5)
        try:
            size, parabola = fits.find_optimal_size(sizes, sign * values)
        except fits.FitError as error:
            axes.plot(sizes, values, ":", color=lines[-1].get_color(), linewidth=1)
            rows.append([budget, None, str(error)])
            continue
        size_grid, color = np.geomspace(sizes[0], sizes[-1], 50), lines[-1].get_color()
        axes.plot(size_grid, sign * parabola(np.log(size_grid)), color=color, linewidth=1)
        axes.plot(size, sign * parabola(np.log(size)), "*", color=color, markersize=12)
        rows.append([budget, round(size), ""])
    means = [summary.mean for summary in cells.values()]
    plots.set_scales(axes, [key[1] for key in cells], means, log_x=True, log_y=view.log_y)
    y_label = view.y_label or labels.format_axis_label(view.metric)
    plots.set_labels(axes, view.title, view.x_label or "Parameters", y_label)
    names = [re.sub(r"e\+0?", "e", f"{budget:.3g}") for budget in budgets]
    plots.add_legend(axes, lines, names, "Training FLOPs")
    log_optima = np.log(np.array([row[:2] for row in rows if row[1]], float))
    note = f"A scaling exponent needs 3 budgets with an optimal size; there are {len(log_optima)}."
    if len(log_optima) >= 3:
        exponent = np.polyfit(log_optima[:, 0], log_optima[:, 1], 1)[0]
        note = f"The optimal size scales as the budget to the power of {exponent:.2f}."
    table = ReportTable("Optimal size per budget", ["total_flops", "parameters", ""], rows)
    return Section(view.title, figure, [table], [note])
