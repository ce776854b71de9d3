"""Decides whether a directory's class directories or its data files define its dataset."""

import functools
import glob
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from vit_jax import console
from vit_jax.data.dataset import Dataset, DirectorySplitAssignment
from vit_jax.data.sources.arrays import IDX_IMAGES_PATTERN
from vit_jax.data.sources.directories import NoClassDirectoriesError, open_class_directories
from vit_jax.data.sources.features import FeatureRequest
from vit_jax.data.sources.listing import get_natural_sort_key, list_entries
from vit_jax.data.sources.shards import build_dataset
from vit_jax.data.sources.table_rows import (
    LABEL_COLUMNS,
    NoImageColumnError,
    Table,
    find_column,
    parse_table,
)
from vit_jax.data.sources.tables import read_table
from vit_jax.data.split_names import find_file_splits, find_splits
from vit_jax.errors import UserError, format_truncated_list

type TableParser = Callable[[Path], Table]  # `parse_table`, memoized while one dataset is opened.

_TABLE_PATTERN = r"\.([ct]sv|jsonl)$"
# The module and the function that read each binary format, in order of precedence. Tables are last.
_READERS = {
    r"\.parquet$": ("parquet", "read_parquet"),
    r"\.arrow$": ("parquet", "read_arrow"),
    r"\.tar$": ("webdataset", "read_tar"),
    IDX_IMAGES_PATTERN.pattern: ("arrays", "read_idx"),
    r"\.npz$": ("arrays", "read_npz"),
}
_LABEL_FILE_STEMS = ("metadata", "labels")


def open_directory(
    name: str, root: Path, division: DirectorySplitAssignment | None, request: FeatureRequest
) -> Dataset:
    """Opens the class directories or the data files in `root`. Raises if the two disagree."""
    if request.types:  # Only data files can store features.
        if dataset := open_files(name, _list_nested_files(root), request, filter_tables=True):
            return dataset
        request.require_no_features(name, "directories and images, and no table that lists them")
    try:
        directory_dataset = open_class_directories(root, division=division)
    except NoClassDirectoriesError:
        if dataset := open_files(name, _list_nested_files(root), request):
            return dataset
        raise
    parse = functools.cache(parse_table)
    if directory_dataset.division or not (tables := _select_tables(_list_tables(root), parse)):
        return directory_dataset
    is_conventional = all(
        x.stem.lower() in _LABEL_FILE_STEMS or find_splits(x.name) for x in tables
    )
    has_one_class = len(directory_dataset.class_names) < 2
    try:
        table_dataset = _read_files(name, _TABLE_PATTERN, tables, request, parse)
    except UserError as error:
        if is_conventional or has_one_class:
            raise
        console.log_info(
            f"Using the class directories of {root}, since its table is unusable: {error}"
        )
        return directory_dataset
    expected, listed = _map_examples(directory_dataset), _map_examples(table_dataset)
    if listed.items() <= expected.items():
        return directory_dataset
    has_same_classes = all(expected.get(x, ("", ""))[1] == listed[x][1] for x in listed)
    only_adds_splits = has_same_classes and set(directory_dataset.splits) == {"train"}
    table_names = format_truncated_list(str(x.relative_to(root)) for x in tables)
    has_precedence = is_conventional and not any(_is_unlabeled_metadata(parse(x)) for x in tables)
    if has_precedence or only_adds_splits or has_one_class:
        console.log_info(f"Using the labels and splits in {table_names}.")
        return table_dataset
    raise UserError(
        f"{root} has the class directories "
        f"{format_truncated_list(directory_dataset.class_names)}, but "
        f"{table_names} has other labels or splits. Pass that file as the dataset, or move it out."
    )


def open_files(
    name: str, files: list[str], request: FeatureRequest, *, filter_tables: bool = False
) -> Dataset | None:
    """Opens the data format of highest precedence among `files`, or returns None if there is none.

    Tables go through `_select_tables` if there are several, or if `filter_tables` is true.
    """
    parse = functools.cache(parse_table)
    for pattern in (*_READERS, _TABLE_PATTERN):
        names = sorted(
            (x for x in files if re.search(pattern, x.lower())), key=get_natural_sort_key
        )
        matches = list(map(Path, names))
        if pattern == _TABLE_PATTERN and (filter_tables or len(matches) > 1):
            matches = _select_tables(matches, parse)
        if matches:
            return _read_files(name, pattern, matches, request, parse)
    return None


def _read_files(
    name: str, pattern: str, files: list[Path], request: FeatureRequest, parse: TableParser
) -> Dataset:
    unnamed = [str(file) for file in files if not find_file_splits(file)]
    if 0 < len(unnamed) < len(files):
        raise UserError(
            f"Other files of {name} name their split, but {format_truncated_list(unnamed)} does "
            f"not. Put train, "
            "validation or test in its name, or pass a pattern that excludes it."
        )
    if pattern == _TABLE_PATTERN and len({re.sub(r"\d+", "", x) for x in unnamed}) > 1:
        raise UserError(
            f"The tables {format_truncated_list(unnamed)} name no split, and are not numbered "
            f"shards of one. "
            "Pass one as the dataset, or put train, validation or test in their names."
        )
    tracked_files = console.track_progress(files, "Indexing", len(files))
    if pattern == _TABLE_PATTERN:
        shards = (x for file in tracked_files for x in read_table(parse(file), request))
    else:
        module, function = _READERS[pattern]
        read_shards = getattr(importlib.import_module(f"vit_jax.data.sources.{module}"), function)
        shards = (x for file in tracked_files for x in read_shards(file, request))
    return build_dataset(name, shards, request)


def _list_nested_files(root: Path) -> list[str]:
    patterns = (f"{glob.escape(str(root))}/{depth}" for depth in ("*", "*/*", "*/*/*"))
    return [path for pattern in patterns for path in glob.glob(pattern)]


def _list_tables(root: Path) -> list[Path]:
    """Lists the tables in `root` and in its split directories."""
    entries = list_entries(root)
    split_directories = [x for x in entries if x.is_dir() and find_splits(x.name)]
    entries += [x for directory in split_directories for x in list_entries(directory.path)]
    paths = (x.path for x in entries if re.search(_TABLE_PATTERN, x.name.lower()) and x.is_file())
    return list(map(Path, sorted(paths, key=get_natural_sort_key)))


def _select_tables(files: list[Path], parse: TableParser) -> list[Path]:
    """Keeps the tables of images. Beside a training table, keeps only those that name a split."""
    tables = [x for x in files if "submission" not in x.name.lower() and _has_images(x, parse)]
    if any(find_file_splits(file) == {"train"} for file in tables):
        tables = [file for file in tables if len(find_file_splits(file)) == 1]
    if omitted := [file.name for file in files if file not in tables]:
        console.log_info(f"Not reading labels from {format_truncated_list(omitted)}.")
    return tables


def _is_unlabeled_metadata(table: Table) -> bool:
    """A metadata file's only other column may be any attribute, such as the image width."""
    has_label_column = find_column(table.header, LABEL_COLUMNS) is not None
    return table.file.stem.lower() == "metadata" and len(table.header) == 2 and not has_label_column


def _has_images(file: Path, parse: TableParser) -> bool:
    try:
        parse(file)
    except UserError as error:  # Any other error is raised again when the table is read.
        return not isinstance(error, NoImageColumnError)
    return True


def _map_examples(dataset: Dataset) -> dict[str, tuple[str, object]]:
    """Returns the split and the class name of each path."""

    def get_class_name(label: int) -> str | None:
        return None if dataset.multi_label else dataset.class_names[label]

    return {
        os.path.abspath(str(example["image"])): (name, get_class_name(example["label"]))
        for name, split in dataset.splits.items()
        for example in map(split.read, range(len(split)))
    }
