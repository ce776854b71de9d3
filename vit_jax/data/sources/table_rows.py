"""Parses a CSV, TSV or JSON Lines file into a header and rows."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.codecs.images import SUFFIXES
from vit_jax.data.sources.features import normalize_key
from vit_jax.errors import UserError, format_truncated_list

Row = tuple[int, list[str]]  # Its line number, and its cells.

SINGLE_LABEL_COLUMNS = ("label", "class", "classname", "labelname", "category", "target")
MULTI_LABEL_COLUMNS = ("labels", "classes", "categories", "targets", "tags")
LABEL_COLUMNS = SINGLE_LABEL_COLUMNS + MULTI_LABEL_COLUMNS
_ID_COLUMNS = "filename imageid imagename image imgid img file path idcode id".split()
_DELIMITERS = "\t;,|"
_LINES_TO_SNIFF = 100


class NoImageColumnError(UserError):
    """The file is a table of something other than images."""


class Table(NamedTuple):
    file: Path
    delimiter: str | None  # None for JSON Lines.
    header: list[str]  # Empty if the file has none.
    rows: list[Row]
    path_column: int


def parse_table(file: Path) -> Table:
    """Skips blank rows, and titles above the header."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix.lower() == ".jsonl":
            delimiter, rows = None, _parse_json_lines(file, text)
        else:
            delimiter = max(_DELIMITERS, key=lambda x: _score_delimiter(text, x))
            rows = list(_parse_csv(text, delimiter))
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"Cannot read {file} ({error}). Save it in UTF-8.") from error
    header, first_row, path_column = _find_first_row(file, rows)
    width = max(i + 1 for i, cell in enumerate(header or rows[first_row][1]) if cell)
    for line, cells in rows[first_row:]:
        if any(cells[width:]):
            raise UserError(
                f"{file}, line {line}: more than {width} cells. "
                f"Quote any '{delimiter or ','}' in a cell."
            )
    padded_rows = [(line, (cells + [""] * width)[:width]) for line, cells in rows[first_row:]]
    return Table(file, delimiter, header[:width], padded_rows, path_column)


def find_column(header: list[str], names: tuple[str, ...] | list[str]) -> int | None:
    """Returns the column of the first of `names`, ignoring letter case and punctuation."""
    keys = [normalize_key(cell) for cell in header]
    return next((keys.index(name) for name in names if name in keys), None)


def _find_first_row(file: Path, rows: list[Row]) -> tuple[list[str], int, int]:
    """Returns the header, the index of the first row of data, and the column of paths."""
    for index, (_, cells) in enumerate(rows):
        for column in (i for i, cell in enumerate(cells) if _is_image_name(cell)):
            return _find_header(file, rows[:index], column), index, column
    for index, (_, cells) in enumerate(rows[:-1][:_LINES_TO_SNIFF]):
        if (id_column := find_column(cells, _ID_COLUMNS)) is not None:
            return cells, index + 1, id_column
    raise NoImageColumnError(
        f"No row of {file} names an image file, such as cats/1.jpg, and it has no 'id' column."
    )


def _find_header(file: Path, preceding: list[Row], path_column: int) -> list[str]:
    """Searches the rows above the first image, and raises instead of skipping a data row."""
    candidates = [row for row in preceding if sum(map(bool, row[1])) > 1]
    labeled = [row for row in candidates if find_column(row[1], LABEL_COLUMNS) is not None]
    if not candidates:
        return []
    header = (labeled or candidates)[-1]
    is_data = not labeled and re.search(r"[/\\.]", "".join(header[1][path_column:][:1]))
    if invalid_rows := [header] if is_data else [row for row in preceding if row[0] > header[0]]:
        line, cells = invalid_rows[0]
        raise UserError(
            f"{file}, line {line}: no image file is named in '{format_truncated_list(cells)}'."
        )
    return header[1]


def _parse_csv(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]) and not cells[0].startswith("# "):
            yield reader.line_num, cells


def _parse_json_lines(file: Path, text: str) -> list[Row]:
    def parse_record(number: int, line: str) -> dict:
        with contextlib.suppress(json.JSONDecodeError):
            if isinstance(record := json.loads(line), dict):
                return record
        raise UserError(f"{file}, line {number}: expected one complete JSON object.")

    lines = enumerate(text.split("\n"), 1)
    records = [(number, parse_record(number, line)) for number, line in lines if line.strip()]
    header = list(dict.fromkeys(key for _, record in records for key in record))

    def format_cell(value: object) -> str:
        return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    rows = [(number, [format_cell(x.get(key)) for key in header]) for number, x in records]
    return [(0, header), *rows]


def _score_delimiter(text: str, delimiter: str) -> tuple[int, int]:
    """Only the right delimiter separates a file name, or an id heading, from the next cell."""
    sample = itertools.islice(_parse_csv(text, delimiter), _LINES_TO_SNIFF)
    rows = [cells for _, cells in sample if len(cells) > 1]
    id_header_count = sum(find_column(cells, _ID_COLUMNS) is not None for cells in rows)
    return sum(any(map(_is_image_name, cells)) for cells in rows), id_header_count


def _is_image_name(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)
