"""Results, on standard output."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

_ACCURACIES = ("top1", "top5", "balanced", "map")


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(columns: Mapping[str, Any], rows: Iterable[Sequence[str]]) -> None:
    """`columns` maps each heading to "left" or "right"."""
    headings = (
        Column(name, justify=alignment, overflow="fold") for name, alignment in columns.items()
    )
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell.encode(errors="backslashreplace").decode() for cell in row))
    width = None if sys.stdout.isatty() else 10_000  # In a pipe, a row stays on one line.
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_scores(scores: Mapping[str, Mapping[str, Any]], heading: str) -> None:
    """Prints a row for each entry of `scores`, and for each target of metrics such as rmse/NAME."""
    by_row: dict[str, dict[str, str]] = {}
    for label, metrics in scores.items():
        intervals = metrics.get("intervals", {})
        for key in (key for key in metrics if key != "intervals"):
            name, _, target = key.partition("/")
            text = _format_score(name, metrics[key])
            if key in intervals:
                text += " ({:.1%} to {:.1%})".format(*intervals[key])
            by_row.setdefault(f"{label}: {target}" if target else label, {})[name] = text
    names = [name for name in next(iter(by_row.values())) if name != "is_best"]
    names.sort(key=lambda name: (name != "count", name == "loss"))
    rows = ([label, *(row.get(x, "") for x in names)] for label, row in by_row.items())
    print_table({heading: "left"} | dict.fromkeys(names, "right"), rows)


def _format_score(name: str, value: float | None) -> str:
    if value is None:  # metrics.jsonl stores NaN as null.
        return "nan"
    if name in _ACCURACIES:
        return f"{value:.2%}"
    return format(value, {"count": ",", "loss": ".4f"}.get(name, ".5g"))
