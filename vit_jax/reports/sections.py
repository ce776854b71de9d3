"""Assembles the report of a run, of several runs, or of a sweep."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vit_jax.fields import flatten_fields
from vit_jax.filesystem import read_json
from vit_jax.reports import classes, labels, plots, regression_sections
from vit_jax.reports.content import (
    Report,
    ReportTable,
    Section,
    format_heading,
    is_accuracy,
    to_display_units,
)
from vit_jax.reports.records import FINISHED, STOPPED, Study, TrialRecord, find_metric_direction
from vit_jax.reports.views import IsoFlops, Plot, ScalingLaw, View
from vit_jax.workdir import CONFIG_FILE, MISCLASSIFICATIONS_FILE, REGRESSION_FILE, read_metrics

_MAX_CURVES, _MAX_POINTS_PER_CURVE = 64, 500
_BUDGET_LABELS = ("total_flops", "total_steps", "total_epochs")
_MIN_JOINT_FIT_TRIALS = 9
# In order of preference, for runs that store no metric names or lack values for them.
_FALLBACK_CURVE_METRICS = ("val/top1", "eval/top1", "val/loss", "eval/loss", "train/top1")
_FALLBACK_SCALING_METRICS = ("eval/top1", "val/top1", "val/loss", "eval/loss")
# Omitted from the table of trials, to limit its width.
_SECONDARY_METRIC_PATTERN = re.compile(r"train/(?!loss|images)|.*/(count|is_best|top5|balanced)$")


def build_report(study: Study, title: str | None = None) -> Report:
    """Builds a report.

    Args:
      study: The runs or trials to report on.
      title: Replaces the study's title, which the scaling figures also have if it has no views.

    Returns:
      The details of a single run, or else a comparison of the trials.
    """
    trials, study = study.trials, dataclasses.replace(study, title=title or study.title)
    if study.is_single_run:
        return Report(study.title, study.notes, list(_build_run_sections(trials[0])))
    from vit_jax.reports import comparisons  # Imports SciPy, which a single run does not need.

    stages = [
        [trial for trial in trials if trial.stage == name]
        for name in dict.fromkeys(trial.stage for trial in trials)
    ]
    views = study.views or [view for stage in stages for view in _create_default_views(stage)]
    sections = [x for view in views for x in comparisons.build_sections(view, trials)]
    has_users_title = study.title and (title or trials[0].stage)  # Only a sweep has stages.
    for section in sections if has_users_title and not study.views else ():
        if section.figure:
            section.figure.axes[0].set_title(plots.escape_label(study.title))
    sections.append(Section("Trials", tables=[_build_trial_table(trials)]))
    sections += filter(None, map(_build_ranking_section, stages))
    sections += filter(None, map(_build_curve_section, stages))
    notes = list(study.notes)
    if unfinished_count := sum(trial.state not in (FINISHED, STOPPED) for trial in trials):
        notes.append(f"{unfinished_count} of {len(trials)} trials have not finished.")
    return Report(study.title, notes, sections)


def _build_trial_table(trials: Sequence[TrialRecord]) -> ReportTable:
    label_names = list(dict.fromkeys(name for trial in trials for name in trial.labels))
    primary = {
        f"{prefix}/{name}"
        for trial in trials
        for name in trial.metric_names[:1]
        for prefix in ("eval", "val")
    }
    names = label_names + [
        name
        for name in _sort_result_names(trials)
        if name not in label_names
        and (name in primary or not _SECONDARY_METRIC_PATTERN.match(name))
    ]
    rows = [
        [
            x.name,
            x.state,
            *(to_display_units(name, x.values.get(name)) for name in names),
            x.failure,
        ]
        for x in trials
    ]
    return ReportTable("", ["trial", "state", *map(format_heading, names), "failure"], rows)


def _sort_result_names(trials: Sequence[TrialRecord]) -> list[str]:
    """Returns the names of all results, with task metrics first and training metrics last."""
    metric_names = list(dict.fromkeys(name for trial in trials for name in trial.metric_names))
    indices = {name: index for index, name in enumerate(metric_names)}

    def get_sort_key(name: str) -> tuple[int, ...]:
        index = indices.get(name.partition("/")[2], len(indices))
        return name.startswith("train/"), index, not is_accuracy(name), not name.startswith("eval/")

    return sorted(dict.fromkeys(x for trial in trials for x in trial.results), key=get_sort_key)


def _build_ranking_section(trials: Sequence[TrialRecord]) -> Section | None:
    """Ranks finished trials by their task's primary metric, on validation data if all have it."""
    finished = [trial for trial in trials if trial.state == FINISHED and trial.metric_names]
    tables = []
    for name in dict.fromkeys(trial.metric_names[0] for trial in finished):
        group = [trial for trial in finished if trial.metric_names[0] == name]
        metric = f"val/{name}" if all(f"val/{name}" in x.results for x in group) else f"eval/{name}"
        higher_is_better = find_metric_direction(metric, group)
        values = {
            trial.name: value
            for trial in group
            if (value := trial.results.get(metric)) is not None and not math.isnan(value)
        }
        if higher_is_better is None or len(values) < 2:
            continue
        ranking = sorted(values.items(), key=lambda item: item[1], reverse=higher_is_better)
        rows = [
            [rank, trial_name, to_display_units(metric, value)]
            for rank, (trial_name, value) in enumerate(ranking, 1)
        ]
        caption = f"{metric}: {'higher' if higher_is_better else 'lower'} is better"
        tables.append(ReportTable(caption, ["rank", "trial", format_heading(metric)], rows))
    return Section(_format_title("Ranking", trials[0].stage), tables=tables) if tables else None


def _build_run_sections(run: TrialRecord) -> Iterator[Section]:
    results = [
        [format_heading(name), to_display_units(name, run.results[name])]
        for name in _sort_result_names([run])
    ]
    config = [
        [name, str(x)] for name, x in flatten_fields(read_json(run.directory / CONFIG_FILE)).items()
    ]
    tables = [
        ReportTable("Results", ["name", "value"], results),
        ReportTable("Config", ["field", "value"], config),
    ]
    yield Section("Summary", tables=tables, notes=[f"The run is {run.state}."])
    yield from filter(None, [_build_curve_section([run])])
    if (run.directory / MISCLASSIFICATIONS_FILE).exists():
        yield from classes.build_sections(read_json(run.directory / MISCLASSIFICATIONS_FILE))
    if (run.directory / REGRESSION_FILE).exists():
        yield from regression_sections.build_sections(read_json(run.directory / REGRESSION_FILE))


def _create_default_views(trials: Sequence[TrialRecord]) -> Iterator[View]:
    """Yields scaling views if the trials' costs differ. Used when an experiment defines none."""
    finished = [trial for trial in trials if trial.state == FINISHED]
    task_metrics = _qualify_metric_names(
        finished[0].metric_names if finished else (), "eval", "val"
    )
    candidates = (*task_metrics, *_FALLBACK_SCALING_METRICS)
    metric = next((x for x in candidates if any(x in trial.results for trial in finished)), None)
    if not metric or len({trial.results.get("flops") for trial in finished}) < 2:
        return
    stage, first_labels = trials[0].stage, trials[0].labels
    varied = [x for x in first_labels if len({repr(y.labels.get(x)) for y in finished}) > 1]
    is_tuned = "base_lr" in varied and metric.replace("eval/", "val/") in finished[0].results
    varied = [x for x in varied if x != "seed" and not (is_tuned and x == "base_lr")]
    options: Any = dict(stage=stage, metric=metric, choosing=("base_lr",) * is_tuned)
    budget = next((name for name in varied if name in _BUDGET_LABELS), None)
    series = [name for name in varied if name != budget]
    if budget == "total_flops" and series:
        yield IsoFlops(title=_format_title("IsoFLOP curves", stage), **options)
    if budget and series:
        grouping: Any = {"series": series[0], "points": budget}
        # Labels that follow from the first, as zipped ones do, distinguish no further series.
        keys = {repr([x.labels.get(name) for name in series]) for x in finished}
        if len(keys) > len({repr(x.labels.get(series[0])) for x in finished}):
            grouping = {"series": series[0], "points": "trial"}
    else:
        grouping = {"points": budget or "trial"}
    yield Plot(title=_format_title("Scaling", stage), x="flops", fit=True, **grouping, **options)
    if budget and series and len(finished) >= _MIN_JOINT_FIT_TRIALS:
        yield ScalingLaw(title=_format_title("Scaling law", stage), **options)


def _build_curve_section(trials: Sequence[TrialRecord]) -> Section | None:
    """Plots the training loss, and for each task the first metric that was logged repeatedly."""
    plotted = [trial for trial in trials if trial.state != STOPPED][:_MAX_CURVES]
    logs = {x.name: [record for record, _ in read_metrics(x.directory)] for x in plotted}
    counts = [collections.Counter(name for x in log for name in x) for log in logs.values()]
    if not any(count["train/loss"] for count in counts):
        return None
    metrics = ["train/loss"]
    for names in dict.fromkeys(trial.metric_names for trial in plotted if logs[trial.name]):
        candidates = (
            *_qualify_metric_names(names, "val", "eval"),
            *_FALLBACK_CURVE_METRICS,
            *(f"train/{name}" for name in names if name != "loss"),
        )
        repeated = [x for x in candidates if any(count[x] > 1 for count in counts)]
        metrics += [x for x in repeated[:1] if x not in metrics]
    figure, panels = plots.create_panels(len(metrics))
    for axes, metric in zip(panels, metrics, strict=True):
        lines = []
        for log in logs.values():
            points = [
                (x["step"], to_display_units(metric, x[metric]))
                for x in log
                if x.get(metric) is not None
            ]
            points = points[:: -1 - len(points) // _MAX_POINTS_PER_CURVE]
            style = "o-" if len(points) < 20 else "-"
            lines += axes.plot([x for x, _ in points], [y for _, y in points], style, lw=1, ms=4)
        plots.set_labels(axes, "", "Step", labels.format_axis_label(metric))
    plots.add_legend(panels[-1], lines, list(logs))
    notes = [f"Showing the first {_MAX_CURVES} trials."] if len(trials) > _MAX_CURVES else []
    return Section(_format_title("Curves", trials[0].stage), figure, notes=notes)


def _qualify_metric_names(names: Sequence[str], *prefixes: str) -> list[str]:
    return [f"{prefix}/{name}" for name in names for prefix in prefixes]


def _format_title(title: str, stage: str) -> str:
    return f"{title}: {stage}" if stage else title
