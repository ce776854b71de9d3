"""Formats a report's tables as LaTeX and Markdown. Cells are escaped, so they remain text."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from vit_jax.reports import labels
from vit_jax.reports.content import STD_COLUMN, ReportTable, format_value

_LATEX_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"[": "{[}", "]": "{]}", "*": "{*}"},  # They would be options of the preceding "\\".
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "²": r"$^2$",
}


def format_latex(table: ReportTable) -> str:
    """Returns a `tabular` environment, which needs the booktabs package."""
    (header, *rows), is_numeric = _format_cells(table, _escape_latex)
    lines = [
        rf"\begin{{tabular}}{{{''.join('r' if x else 'l' for x in is_numeric)}}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def format_markdown(table: ReportTable) -> str:
    """Returns a table in GitHub Flavored Markdown."""
    (header, *rows), is_numeric = _format_cells(table, _escape_markdown)
    separator = ["---:" if x else "---" for x in is_numeric]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))


def _format_cells(
    table: ReportTable, escape: Callable[[str], str]
) -> tuple[list[Sequence[str]], list[bool]]:
    """Returns the rows with the header first, and whether each column is numeric.

    A standard deviation is merged into the preceding column, as in "91.3 ± 0.4".
    """
    columns, is_numeric = [], []
    for index, name in enumerate(table.columns):
        if name == STD_COLUMN and index:
            continue
        values = [row[index] for row in table.rows]
        has_std = STD_COLUMN in table.columns[index + 1 : index + 2]
        stds = [row[index + 1] if has_std else None for row in table.rows]
        heading = labels.format_column_heading(name)
        is_numeric.append(all(isinstance(x, int | float | None) for x in values))
        cells = _format_column(values, stds, is_numeric[-1] and name.endswith(", %"))
        columns.append([escape(" ".join(x.split())) for x in (heading, *cells)])
    return list(zip(*columns, strict=True)), is_numeric


def _format_column(values: Sequence[Any], stds: Sequence[Any], is_percentage: bool) -> list[str]:
    """Rounds to two significant digits of the largest standard deviation, if there is one."""
    largest_std = max((x for x in stds if x and math.isfinite(x)), default=0)
    if not (largest_std or is_percentage):
        return [format_value(value) for value in values]
    decimals = max(0, 1 - math.floor(math.log10(largest_std))) if largest_std else 2
    return [
        " ± ".join(f"{x:,.{decimals}f}" for x in pair if x is not None)
        for pair in zip(values, stds, strict=True)
    ]


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_REPLACEMENTS.get(character, character) for character in text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", text)
