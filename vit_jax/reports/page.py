"""Renders a report as a self-contained HTML page."""

import base64
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from vit_jax.reports import plots
from vit_jax.reports.content import Report, format_value


def render_html(report: Report) -> bytes:
    """Renders a page that loads no other file and makes no network request.

    Args:
      report: The contents of the page.

    Returns:
      UTF-8 encoded HTML.
    """
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(format_value=format_value, encode_png=_encode_png)
    template = environment.get_template("page.html")
    return template.render(report=report).encode(errors="backslashreplace")


def _encode_png(figure: Figure) -> str:
    return base64.b64encode(plots.encode_figure(figure, "png")).decode()
