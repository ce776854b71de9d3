"""Generates the report of a run, of several runs, or of a sweep."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from vit_jax.errors import UserError, format_suggestion
from vit_jax.filesystem import resolve_directory, stage_output, write_atomically
from vit_jax.models.description import Model
from vit_jax.reports import exports, page, records, sections
from vit_jax.reports.content import Report
from vit_jax.workdir import REPORT_FILE

_FIGURE_FORMATS = ("png", "pdf")
_EXPORT_DIRECTORY = "report"


def report(
    folders: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike | None = None,
    *,
    figures: str = "png",
    title: str | None = None,
) -> Path:
    """Writes report.html, and exports its tables and figures to report/ next to it.

    Args:
      folders: One or more run or sweep directories.
      out: A new output directory. By default, the report of a single run or sweep is updated in
        place, and that of several is written to a new directory named "comparison".
      figures: The format of exported figures: "png" or "pdf".
      title: The title of the page, and of the scaling figures unless an experiment names them.

    Returns:
      The path of report.html.
    """
    if figures not in _FIGURE_FORMATS:
        raise UserError(
            f"Unknown figure format '{figures}'. {format_suggestion(figures, _FIGURE_FORMATS)}"
        )
    names = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = [resolve_directory(name) for name in names]
    out = out or (None if len(paths) == 1 else "comparison")
    with stage_output(out) if out else contextlib.nullcontext(paths[0]) as directory:
        content = sections.build_report(records.read_study(paths), title)
        directory.mkdir(exist_ok=True)
        write_report(content, directory, directory / _EXPORT_DIRECTORY, figures)
    return (Path(out) if out else paths[0]) / REPORT_FILE


def write_report(
    content: Report, directory: Path, export_directory: Path, figure_format: str = "png"
) -> None:
    """Writes a report's HTML page and exports its tables and figures.

    Args:
      content: The report.
      directory: Receives report.html.
      export_directory: Receives the tables and figures.
      figure_format: "png" or "pdf".
    """
    write_atomically(directory / REPORT_FILE, page.render_html(content))
    exports.export_report(content, export_directory, figure_format)


def get_model_display_name(model: Model) -> str:
    """Returns the name of `model` for a report title: its source, or else its family."""
    source = getattr(model, "source", None)
    return Path(source).name if source else f"a {model.description.family}"
