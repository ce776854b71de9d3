"""Aggregates a metric over trials, for table cells and plot points."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from vit_jax.reports.content import to_display_units
from vit_jax.reports.records import TrialRecord


class MetricSummary(NamedTuple):
    mean: float
    std: float | None  # Across seeds. None for a single seed.
    seed_count: int


def aggregate_metric(
    trials: Sequence[TrialRecord], group_by: Sequence[str | None], metric: str
) -> dict[tuple[Any, ...], MetricSummary]:
    """Summarizes `metric` for each combination of the labels in `group_by`, in trial order.

    A seed is included only if all its trials have `metric`: a partial mean would be biased.
    """
    groups: dict[tuple[Any, ...], Any] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    for trial in trials:
        values, key = trial.values, _get_key(trial, group_by)
        groups[key][values.get("seed")].append(to_display_units(metric, values.get(metric)))
    summaries = {}
    for key, values_by_seed in groups.items():
        if means := [statistics.fmean(x) for x in values_by_seed.values() if None not in x]:
            std = statistics.stdev(means) if len(means) > 1 else None
            summaries[key] = MetricSummary(statistics.fmean(means), std, len(means))
    return summaries


def select_best_trials(
    trials: Sequence[TrialRecord], choosing: Sequence[str], metric: str, higher_is_better: bool
) -> list[TrialRecord]:
    """Among trials that differ only in `choosing` and the seed, keeps those of the best values."""
    names = dict.fromkeys(name for trial in trials for name in trial.labels)
    fixed = [name for name in names if name not in (*choosing, "seed")]
    ranks = {
        key: (summary.seed_count, summary.mean if higher_is_better else -summary.mean)
        for key, summary in aggregate_metric(trials, [*fixed, *choosing], metric).items()
        if not math.isnan(summary.mean)
    }
    best_keys = set(
        {key[: len(fixed)]: key for key in sorted(ranks, key=ranks.__getitem__)}.values()
    )
    return [trial for trial in trials if _get_key(trial, [*fixed, *choosing]) in best_keys]


def _get_key(trial: TrialRecord, names: Sequence[str | None]) -> tuple[Any, ...]:
    values = trial.values
    return tuple(_to_hashable(values.get(name)) if name else None for name in names)


def _to_hashable(value: Any) -> Any:
    return str(tuple(value)) if isinstance(value, list) else value
