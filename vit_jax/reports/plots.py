"""Matplotlib helpers that give all figures a common style."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import Bbox

from vit_jax.reports.content import format_value

MAX_LEGEND_ENTRIES = 14
_MIN_LOG_X_RATIO, _MIN_LOG_Y_RATIO = 4, 30  # Of the largest value to the smallest.
_MAX_TICK_COUNT, _MAX_TICK_CHARACTERS = 7, 55
_SERIES_STYLES = cycler(linestyle=["-", "--"]) * matplotlib.rcParams["axes.prop_cycle"]
# Candidate (offset, horizontal alignment) pairs for a point's label, in order of preference.
_LABEL_PLACEMENTS = [
    ((sign * dx, dy), "left" if sign > 0 else "right")
    for dx, dy in [(5, 0), (3, 7), (3, -7), (3, 14), (3, -14)]
    for sign in (1, -1)
]


def create_panels(
    count: int = 1, size: tuple[float, float] = (5.6, 3.9), max_columns: int | None = None
) -> tuple[Figure, list[Any]]:
    """Creates a figure with `count` plots of `size` inches, in rows of up to `max_columns`."""
    figure, panels = _create_subplots(count, max_columns or count, size)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_prop_cycle(_SERIES_STYLES)
    return figure, panels


def create_image_grid(
    count: int, max_columns: int, size: tuple[float, float]
) -> tuple[Figure, list[Any]]:
    """Creates a figure with `count` panels of `size` inches, with the axes hidden."""
    figure, panels = _create_subplots(count, max_columns, size)
    for axes in panels:
        axes.set_axis_off()
    return figure, panels


def _create_subplots(
    count: int, max_columns: int, size: tuple[float, float]
) -> tuple[Figure, list[Any]]:
    column_count = min(max_columns, count)
    row_count = math.ceil(count / column_count)
    figure = Figure((size[0] * column_count, size[1] * row_count), layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for axes in panels[count:]:
        axes.set_axis_off()
    return figure, panels[:count]


def set_labels(axes: Any, title: str, x_label: str, y_label: str) -> None:
    axes.set(title=escape_label(title), xlabel=escape_label(x_label), ylabel=escape_label(y_label))


def set_scales(
    axes: Any,
    x_values: Iterable[Any],
    y_values: Iterable[Any],
    log_x: bool | None = None,
    log_y: bool | None = None,
) -> None:
    """Makes an axis logarithmic on request or, by default, if its values span a wide range."""
    x_list, y_list = list(x_values), list(y_values)
    if not all(isinstance(x, int | float) for x in x_list):
        _rotate_crowded_ticks(axes)
    elif log_x or (log_x is None and _is_logarithmic(x_list, _MIN_LOG_X_RATIO)):
        set_log_x_scale(axes, x_list)
    else:
        has_integers = all(isinstance(x, int) for x in x_list)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=(1, 2, 5, 10), integer=has_integers))
        axes.xaxis.set_major_formatter(lambda x, _: format_tick(x))
    if log_y or (log_y is None and _is_logarithmic(y_list, _MIN_LOG_Y_RATIO)):
        axes.set_yscale("log")
        _set_log_ticks(axes.yaxis, *axes.get_ylim())


def _is_logarithmic(values: Sequence[float], min_ratio: float) -> bool:
    finite = [x for x in values if math.isfinite(x)]
    return bool(finite) and 0 < min_ratio * min(finite) <= max(finite)


def set_log_x_scale(axes: Any, values: Sequence[float] = ()) -> None:
    """If there are few, well separated `values`, such as a grid's, they become the ticks."""
    axes.set_xscale("log")
    _set_log_ticks(axes.xaxis, *axes.get_xlim())
    ticks = sorted(set(values))
    if len(ticks) > 1 and ticks[0] > 0 and all(x == float(f"{x:.4g}") for x in ticks):
        gaps = np.diff(np.log(ticks))
        if gaps.min() >= gaps.sum() / _MAX_TICK_COUNT:
            axes.set_xticks(ticks)
            axes.set_xticks([], minor=True)


def _set_log_ticks(axis: Any, low: float, high: float) -> None:
    if high < 4 * low:
        axis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
    elif high < 1000 * low:  # Powers of ten alone would give too few ticks.
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1, 3)))
    axis.set_major_formatter(lambda x, _: format_tick(x))
    axis.set_minor_formatter(NullFormatter())


def format_tick(value: float) -> str:
    """Formats very large and very small numbers as multiples of a power of ten, in mathtext."""
    if not value or 1e-3 <= abs(value) < 1e6:
        return f"{value:,.6g}"
    mantissa, exponent = f"{value:.3e}".split("e")
    factor = "" if float(mantissa) == 1 else rf"{float(mantissa):g}{{\times}}"
    return rf"$\mathdefault{{{factor}10^{{{int(exponent)}}}}}$"


def _rotate_crowded_ticks(axes: Any) -> None:
    ticks = axes.get_xticklabels()
    if len(ticks) * max((len(x.get_text()) for x in ticks), default=0) > _MAX_TICK_CHARACTERS:
        for tick in ticks:
            tick.set(rotation=30, ha="right", rotation_mode="anchor")


def annotate_points(axes: Any, points: Sequence[tuple[Any, Any, Any]]) -> None:
    """Labels each (name, x, y) with minimal overlap. Call it after all other drawing."""
    axes.figure.draw_without_rendering()
    pixels = [axes.transData.transform((axes.convert_xunits(x), y)) for _, x, y in points]
    occupied = [Bbox([pixel - 3, pixel + 3]) for pixel in pixels]
    for name, *point in points:
        text = axes.annotate(escape_label(name, 24), point, (0, 0), textcoords="offset points")
        text.set(fontsize=7, va="center", in_layout=False)

        def count_collisions(placement: tuple[Any, str], text: Any = text) -> int:
            text.set(position=placement[0], ha=placement[1])
            box = text.get_window_extent()
            return box.count_overlaps(occupied) + (box.x0 < axes.bbox.x0 or box.x1 > axes.bbox.x1)

        offset, alignment = min(_LABEL_PLACEMENTS, key=count_collisions)
        text.set(position=offset, ha=alignment)
        occupied.append(text.get_window_extent())


def add_legend(axes: Any, lines: Sequence[Any], names: Sequence[Any], title: str = "") -> None:
    """Adds a legend to the right of `axes`, and widens the figure by its width."""
    if not 1 < len(lines) <= MAX_LEGEND_ENTRIES:
        return
    legend = axes.legend(
        lines,
        [escape_label(name, 48) for name in names],
        title=escape_label(title, 48),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        fontsize=8,
        title_fontsize=8,
        alignment="left",
        frameon=False,
    )
    figure = axes.figure
    with _ignore_missing_glyphs():
        figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def encode_figure(figure: Figure, figure_format: str) -> bytes:
    # Publishers reject the default Type 3 fonts.
    with _ignore_missing_glyphs(), matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer := io.BytesIO(), format=figure_format, dpi=110)
    return buffer.getvalue()


@contextlib.contextmanager
def _ignore_missing_glyphs() -> Iterator[None]:
    with warnings.catch_warnings():  # Such names are still legible in the tables.
        warnings.filterwarnings("ignore", "Glyph")
        yield


def escape_label(value: Any, max_length: int = 80) -> str:
    """Truncates `value`, and escapes dollar signs, which Matplotlib would parse as mathtext."""
    text = format_value(value)
    text = text if len(text) <= max_length else f"...{text[3 - max_length :]}"
    return text.replace("$", r"\$")
