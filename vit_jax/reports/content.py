"""The data model of a report, independent of its output format, and metric formatting."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

_ACCURACY_PATTERN = re.compile(r"(^|[/_])(top\d+|\d+shot)$|(^|/)(balanced|map)$")
STD_COLUMN = "±"  # Heads the standard deviations of the preceding column.


class ReportTable(NamedTuple):
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


class CaptionedImage(NamedTuple):
    jpeg: str  # Base64-encoded.
    caption: str
    name: str


class AttentionExplorer(NamedTuple):
    """The data of the interactive attention map viewer."""

    grid: tuple[int, int]
    prefix_token_count: int
    head_count: int
    images: Sequence[CaptionedImage]
    # Base64-encoded WebP images, indexed by image and then by layer. Each has one row of
    # attention maps per query: the mean over heads, followed by each head.
    atlases: Sequence[Sequence[str]]


@dataclasses.dataclass
class Section:
    title: str
    figure: Figure | None = None
    tables: list[ReportTable] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    images: list[CaptionedImage] = dataclasses.field(default_factory=list)
    explorer: AttentionExplorer | None = None


class Report(NamedTuple):
    title: str
    notes: Sequence[str]
    sections: Sequence[Section]


def is_accuracy(metric: str) -> bool:
    """Returns whether `metric` is an accuracy, which is displayed as a percentage."""
    return bool(_ACCURACY_PATTERN.search(metric))


def format_heading(metric: str) -> str:
    """Returns the column heading or axis label of `metric`, with its unit."""
    return f"{metric}, %" if is_accuracy(metric) else metric


def to_display_units(metric: str, value: Any) -> Any:
    """Converts an accuracy to a percentage, and returns any other value unchanged."""
    return 100 * value if is_accuracy(metric) and isinstance(value, int | float) else value


def format_value(value: Any) -> str:
    """Formats a table cell. None becomes the empty string."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).encode(errors="backslashreplace").decode()
    omit_decimals = abs(value) >= 1000 or isinstance(value, int)
    return f"{value:,.0f}" if omit_decimals and abs(value) < 10**10 else f"{value:.4g}"
