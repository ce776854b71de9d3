"""Writes CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vit_jax.filesystem import write_atomically

_FORMULA_PREFIX_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_csv(path: Path, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    escaped = (map(_escape_formula, row) for row in (columns, *rows))
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(escaped)
    write_atomically(path, buffer.getvalue().encode(errors="backslashreplace"))


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX_PATTERN.match(cell) else cell
