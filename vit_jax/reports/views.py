"""Declarative tables and plots for an experiment's report.

A view selects a stage, and refers to labels or results of its trials. The metric is averaged over
any label that the view does not use, such as the seed or the dataset. `paper` holds published
results, which are displayed separately from the measured ones.
"""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from typing import Any

DEFAULT_METRIC = "eval/top1"  # If no trial has it, the task's primary metric replaces it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _View:
    title: str
    stage: str
    metric: str = DEFAULT_METRIC
    paper_metric: str = ""  # The metric of the published results.
    higher_is_better: bool | None = None  # For `metric`. By default the trials' task declares it.
    choosing: Sequence[str] = ()  # Labels whose best values on the validation split are shown.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FigureView(_View):
    x_label: str = ""  # By default it is derived from the plotted label or result.
    y_label: str = ""
    log_y: bool | None = None  # By default it depends on the range of the values.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table(_View):
    """A pivot table of `metric`.

    Args:
      rows: The label that indexes rows.
      columns: The label that indexes columns.
      metrics: One column per metric. Replaces `columns` and `metric`.
      paper: Published results, by row and then by column.
    """

    rows: str | None = None
    columns: str | None = None
    metrics: Sequence[str] = ()
    paper: Mapping[str, Mapping[str, float]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plot(_FigureView):
    """A line plot of `metric`.

    Args:
      x: The label or result on the x-axis.
      series: The label that distinguishes lines.
      points: The label that distinguishes points, if `x` is a result.
      log_x: Whether the x-axis is logarithmic. By default it depends on the values.
      fit: If true, adds the Pareto frontier and a power law fitted to it.
      paper: Published (x, y) points, by series.
    """

    x: str
    series: str | None = None
    points: str | None = None
    log_x: bool | None = None
    fit: bool = False
    paper: Mapping[str, Sequence[tuple[Any, float]]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class IsoFlops(_FigureView):
    """IsoFLOP curves, for trials with several model sizes at each of several `total_flops`."""

    metric: str = "eval/loss"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScalingLaw(_FigureView):
    """A joint fit of `metric` against the parameter count and the number of training examples.

    Args:
      budgets: The training FLOPs at which to report the compute-optimal size.
    """

    metric: str = "eval/loss"
    budgets: Sequence[float] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Robustness(_View):
    """A comparison of trials that ran `actions.robustness`."""


View = Table | Plot | IsoFlops | ScalingLaw | Robustness


def serialize_view(view: View) -> dict[str, Any]:
    """Returns `view` as a JSON-compatible dictionary, with its class name under "kind"."""
    return {"kind": type(view).__name__, **dataclasses.asdict(view)}


def deserialize_view(values: Mapping[str, Any]) -> View:
    """The inverse of `serialize_view`."""
    fields = dict(values)
    view_types: dict[str, Any] = {cls.__name__: cls for cls in typing.get_args(View)}
    return view_types[fields.pop("kind")](**fields)
