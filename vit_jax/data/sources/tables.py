"""Reads a table of image paths with their labels, splits and named features."""

import collections
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vit_jax.console import log_info
from vit_jax.data.dataset import FeatureType
from vit_jax.data.sources.features import FeatureRequest, RawFeatures, is_missing_value
from vit_jax.data.sources.label_values import (
    NoClassLabelsError,
    decode_indicator_vectors,
    is_missing_label,
)
from vit_jax.data.sources.listing import walk_images
from vit_jax.data.sources.shards import Shard
from vit_jax.data.sources.table_rows import (
    LABEL_COLUMNS,
    MULTI_LABEL_COLUMNS,
    Table,
    find_column,
)
from vit_jax.data.split_names import find_splits, get_file_split, normalize_split_name
from vit_jax.errors import UserError, format_truncated_list

_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage")
# The split of a row whose flag is true, and of one whose flag is false.
_SPLIT_FLAG_COLUMNS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("validation", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
    "istest": ("test", "train"),
}
_CAPTION_COLUMNS = ("text", "caption", "description", "prompt")
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,\[\]]+)""")
_DECIMAL_COMMA_DELIMITERS = (";", "\t")
_DECIMAL_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_THOUSANDS_GROUP = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_table(table: Table, request: FeatureRequest) -> Iterator[Shard]:
    """Yields one shard for each split in `table`."""
    file = table.file
    split_column, splits = _read_splits(file, table)
    resolver = _PathResolver(file)
    paths = [
        resolver.resolve_path(line, cells[table.path_column], split)
        for (line, cells), split in zip(table.rows, splits, strict=True)
    ]
    labels: list[Any] = [None] * len(paths)
    if not request.types:
        labels = _infer_labels(table, paths, split_column)
    elif request.with_labels:
        labels = _read_labels_beside_features(table, request)
    features = _read_features(table, request)
    rows_by_split = collections.defaultdict(list)
    lines: dict[str, int] = {}
    for row, ((line, _), path) in enumerate(zip(table.rows, paths, strict=True)):
        if lines.setdefault(path, line) != line:
            raise UserError(
                f"{file}, line {line}: {path} is also on line {lines[path]}. List it once, with "
                "'|' between its labels if it has several."
            )
        rows_by_split[splits[row]].append(row)
    for split, rows in rows_by_split.items():
        labels_by_path = {paths[row]: labels[row] for row in rows}
        fingerprint = hashlib.sha256(ascii(labels_by_path).encode()).hexdigest()
        full_paths = [os.path.join(file.parent, "", path) for path in labels_by_path]
        split_labels = list(labels_by_path.values())
        yield Shard(
            split, full_paths.__getitem__, split_labels, fingerprint, (), features.take(rows)
        )


def _read_features(table: Table, request: FeatureRequest) -> RawFeatures:
    columns = {}
    for name, heading in request.match_keys(table.header).items():
        column = table.header.index(heading)
        values = [cells[column] for _, cells in table.rows]
        if table.delimiter is None:  # JSON's null, or an absent key.
            values = ["" if value == "null" else value for value in values]
        elif table.delimiter in _DECIMAL_COMMA_DELIMITERS:
            values = _convert_decimal_commas(table, heading, values, request.types[name])
        columns[name] = values
    headings = list(filter(None, table.header))
    return RawFeatures(
        str(table.file), headings, columns, lambda row: f"{table.file}, line {table.rows[row][0]}"
    )


def _convert_decimal_commas(
    table: Table, heading: str, values: list[str], feature_type: FeatureType | None
) -> list[str]:
    """Replaces decimal commas with points. Raises if they could be thousands separators."""
    numbers = [x for x in values if _DECIMAL_NUMBER.fullmatch(x)]
    has_text = len(numbers) < sum(not is_missing_value(x, None) for x in values)
    comma_numbers = [x for x in numbers if "," in x]
    if feature_type == "text" or (feature_type is None and has_text) or not comma_numbers:
        return values
    if all(map(_THOUSANDS_GROUP.fullmatch, comma_numbers)) or any("." in x for x in numbers):
        line = table.rows[values.index(comma_numbers[0])][0]
        raise UserError(
            f"{table.file}, line {line}, column '{heading}': '{comma_numbers[0]}' is ambiguous. "
            "Write the column with decimal points, and without thousands separators."
        )
    return [x.replace(",", ".") if _DECIMAL_NUMBER.fullmatch(x) else x for x in values]


class _PathResolver:
    """Finds a row's image below the table's directory, also without its suffix or directory."""

    def __init__(self, file: Path):
        self._file, self._directory = file, os.path.join(file.parent, "")

    def resolve_path(self, line: int, cell: str, split: str) -> str:
        """Returns the path relative to the table."""
        name = cell.replace("\\", "/")
        if os.path.isfile(os.path.join(self._directory, name)):
            return name
        matches = self._paths_by_name.get(name, [])
        if len(matches) > 1:  # As with train_images/1.jpg and test_images/1.jpg.
            matches = [x for x in matches if find_splits(os.path.dirname(x)) == {split}] or matches
        if len(matches) == 1:
            return matches[0]
        problem = f"there is no file {os.path.join(self._directory, name)}"
        if matches:
            problem = f"{name} matches {format_truncated_list(sorted(matches))}. Specify its path"
        raise UserError(f"{self._file}, line {line}: {problem}.")

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        index = collections.defaultdict(list)
        for full_path in walk_images(self._directory):
            parts = full_path.removeprefix(self._directory).split(os.sep)
            for path_suffix in ("/".join(parts[start:]) for start in range(len(parts))):
                for name in path_suffix, os.path.splitext(path_suffix)[0]:
                    index[name].append("/".join(parts))
        return index


def _read_splits(file: Path, table: Table) -> tuple[int | None, list[str]]:
    """Returns the split column, if there is one, and each row's split."""
    for name, (if_true, if_false) in _SPLIT_FLAG_COLUMNS.items():
        if (column := find_column(table.header, [name])) is not None:
            by_flag = {text: if_true if flag else if_false for text, flag in _FLAGS.items()}
            return column, _parse_split_column(file, table, column, by_flag.get, "true or false")
    if (column := _find_split_column(table)) is None:
        return None, [get_file_split(file)] * len(table.rows)
    return column, _parse_split_column(
        file, table, column, normalize_split_name, "train, validation or test"
    )


def _find_split_column(table: Table) -> int | None:
    if (column := find_column(table.header, _SPLIT_COLUMNS)) is not None:
        return column
    label_column = find_column(table.header, LABEL_COLUMNS)
    for column in range(len(table.rows[0][1])):
        splits = {normalize_split_name(cells[column]) for _, cells in table.rows}
        if column != label_column and len(splits) > 1 and None not in splits:
            return column
    return None


def _parse_split_column(
    file: Path, table: Table, column: int, parse: Any, expected: str
) -> list[str]:
    splits = [parse(cells[column].lower()) for _, cells in table.rows]
    if None in splits:
        line, cells = table.rows[splits.index(None)]
        raise UserError(
            f"{file}, line {line}: the split must be {expected}, not '{cells[column]}'."
        )
    return splits


def _read_labels_beside_features(table: Table, request: FeatureRequest) -> list[Any]:
    """Requires a label heading, since any other column may be a feature that is not requested."""
    feature_headings = request.match_keys(table.header).values()
    header = ["" if heading in feature_headings else heading for heading in table.header]
    if (column := find_column(header, LABEL_COLUMNS)) is None:
        return [None] * len(table.rows)
    return _read_label_column(table, column)


def _read_label_column(table: Table, column: int) -> list[Any]:
    labeled_rows = [row for row in table.rows if not is_missing_label(row[1][column])]
    parsed = _parse_label_column(table.file, table._replace(rows=labeled_rows), column)
    labels = iter(_unwrap_single_labels(parsed))
    return [None if is_missing_label(cells[column]) else next(labels) for _, cells in table.rows]


def _infer_labels(table: Table, paths: list[str], split_column: int | None) -> list[Any]:
    """Returns a label, None, or for multi-label data a tuple of labels, for each row."""
    file, header, rows = table.file, table.header, table.rows
    reserved_columns = {table.path_column, split_column}
    other_columns = [
        i for i in range(len(rows[0][1])) if i not in reserved_columns and (not header or header[i])
    ]
    column = find_column(header, LABEL_COLUMNS)
    if column is None and len(other_columns) == 1 and not _has_captions(table, other_columns[0]):
        column = other_columns[0]
    if column is not None:
        return _read_label_column(table, column)
    if not other_columns and split_column is not None and all("/" in path for path in paths):
        log_info(f"{file} has no label column, so each image's directory is its class.")
        return [path.split("/")[-2] for path in paths]
    if not other_columns:
        return [None] * len(rows)
    if header and all(cells[i].lower() in _FLAGS for _, cells in rows for i in other_columns):
        flagged = [tuple(header[i] for i in other_columns if _FLAGS[x[i].lower()]) for _, x in rows]
        return _unwrap_single_labels(flagged)
    raise NoClassLabelsError(
        f"Cannot determine which column of {file} contains the label; its headings are "
        f"{format_truncated_list(header) or 'missing'}. "
        "Name it 'label', or 'labels' if an image may have several."
    )


def _has_captions(table: Table, column: int) -> bool:
    has_caption_heading = column == find_column(table.header, _CAPTION_COLUMNS)
    return has_caption_heading and any(" " in cells[column] for _, cells in table.rows)


def _parse_label_column(file: Path, table: Table, column: int) -> list[tuple]:
    cells = [cells[column] for _, cells in table.rows]
    if not any(cells):
        return [(None,)] * len(cells)
    if all(cell[0] + cell[-1] == "[]" for cell in cells if cell):
        items = [tuple(map("".join, _LIST_ITEM.findall(cell))) for cell in cells]
        return list(decode_indicator_vectors(items))
    separator = r"\s*\|\s*"
    if column == find_column(table.header, MULTI_LABEL_COLUMNS):
        separator = _choose_label_separator(file, table.header[column], cells)
    labels = [tuple(filter(None, re.split(separator, cell))) for cell in cells]
    if max(map(len, labels)) < 2 and () in labels:
        raise UserError(f"{file}, line {table.rows[labels.index(())][0]}: the image has no label.")
    return labels


def _choose_label_separator(file: Path, heading: str, cells: list[str]) -> str:
    values = set(cells)
    if not any(re.search("[|;,]", value) for value in values):
        if heading.lower() == "tags":
            return r"\s+"
        for value in sorted(x for x in values if " " in x and values.issuperset(x.split())):
            raise UserError(
                f"'{value}' in {file} could be one class or several. Name the column 'label' "
                "for one, or 'tags' for labels separated by spaces."
            )
    return r"\s*[|;,]\s*"


def _unwrap_single_labels(labels: list[tuple]) -> list[Any]:
    return [label[0] for label in labels] if all(len(x) == 1 for x in labels) else labels
