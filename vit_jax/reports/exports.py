"""Exports a report's tables as CSV, LaTeX and Markdown, and its figures as image files."""

import re
from pathlib import Path
from typing import Any

from vit_jax.filesystem import write_atomically
from vit_jax.reports import plots, text_tables
from vit_jax.reports.content import Report
from vit_jax.reports.csv_files import write_csv

_TEXT_FORMATS = {".tex": text_tables.format_latex, ".md": text_tables.format_markdown}


def export_report(report: Report, directory: Path, figure_format: str) -> None:
    """Writes each table and figure to `directory`, named after its section."""
    directory.mkdir(exist_ok=True)
    used_names: set[str] = set()

    def create_unique_path(title: str, suffix: str) -> Path:
        stem = re.sub(r"\W+", "-", title.lower())[:80].strip("-") or "untitled"
        while f"{stem}.{suffix}" in used_names:
            stem += "_"
        used_names.add(name := f"{stem}.{suffix}")
        return directory / name

    for section in report.sections:
        if section.figure:
            data = plots.encode_figure(section.figure, figure_format)
            write_atomically(create_unique_path(section.title, figure_format), data)
        for table in section.tables:
            title = f"{section.title} {table.caption.partition(':')[0]}"
            rows = [[_round_float(cell) for cell in row] for row in table.rows]
            write_csv(path := create_unique_path(title, "csv"), table.columns, rows)
            for suffix, format_table in _TEXT_FORMATS.items():
                write_atomically(path.with_suffix(suffix), format_table(table).encode())


def _round_float(cell: Any) -> Any:
    return float(f"{cell:.6g}") if isinstance(cell, float) else cell
