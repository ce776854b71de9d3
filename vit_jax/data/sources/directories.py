"""Reads class directories: ROOT/CLASS/image, or ROOT/SPLIT/CLASS/image."""

import collections
import hashlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vit_jax.console import log_info
from vit_jax.data.dataset import Dataset, DirectorySplitAssignment, Split, get_stratified_order
from vit_jax.data.labels import collect_class_names
from vit_jax.data.sources.listing import is_image, list_entries, walk_images
from vit_jax.data.split_names import (
    GENERIC_WORDS,
    find_splits,
    normalize_split_name,
    remove_split_words,
)
from vit_jax.errors import UserError, format_truncated_list

# Paths are relative to the root, with forward slashes.
FilesByClass = dict[str, list[str]]

NO_LABEL = -1


class NoClassDirectoriesError(UserError):
    """The directory has no class directories, but may contain data files."""


def open_class_directories(root: Path, *, division: DirectorySplitAssignment | None) -> Dataset:
    """Lists the images in `root` by split and class.

    If `root` has no held-out split, `division` assigns the splits, provided that it was created
    from this directory or a copy of it.
    """
    directories = _find_split_directories(root) or {"train": root}
    files = {split: _list_classes(root, directory) for split, directory in directories.items()}
    files = {split: classes for split, classes in files.items() if classes}
    if not files:
        raise NoClassDirectoriesError(
            f"{root} has no images in class directories. Lay it out as CLASS/image.jpg."
        )
    if set(files) != {"train"}:
        return _create_dataset(root, files)
    if division and _matches_directory(root, division):
        return _create_dataset(root, _filter_existing_files(division, files["train"]), division)
    return _create_dataset(root, files)


def open_unlabeled_directory(root: Path) -> Dataset | None:
    """Opens a flat directory of images.

    Args:
        root: The directory.

    Returns:
        One train split whose labels are `NO_LABEL`, or None if `root` has subdirectories or no
        images.
    """
    root_entries = list_entries(root) if root.is_dir() else []
    if any(entry.is_dir() for entry in root_entries) or not any(map(is_image, root_entries)):
        return None
    names = [entry.name for entry in root_entries if is_image(entry)]
    paths, labels = _order_examples({"": names}, {"": NO_LABEL})
    splits = {"train": _create_split(os.path.join(root, ""), paths, labels)}
    return Dataset(str(root), (), splits, _compute_fingerprint(paths.tolist()))


def _find_split_directories(root: Path) -> dict[str, Path]:
    """Returns the directory that holds each split's classes, or nothing if `root` has no splits."""
    directories = _list_directories(root)
    if len(directories) == 1 and not find_splits(directories[0].name):  # An archive's wrapper.
        return _find_split_directories(directories[0])
    candidates = _select_split_directories(directories)
    # A class may be called "train" or "valid", but it holds images where a split holds classes.
    if not any(map(_list_directories, candidates)):
        if len(candidates) > 1 and any(find_splits(x.name) == {"train"} for x in candidates):
            raise NoClassDirectoriesError(
                f"The splits in {root} have no class directories: use train/CLASS/image, or add a "
                "table of labels."
            )
        return {}
    by_split = {find_splits(x.name).pop(): _enter_repeated_directory(x) for x in candidates}
    if len(by_split) < len(candidates):
        names = format_truncated_list(sorted(x.name for x in candidates))
        raise UserError(f"Two directories in {root} name the same split ({names}). Keep one.")
    if others := sorted(x.name for x in directories if x not in candidates):
        log_info(
            f"{root} has split directories, so the others are skipped: "
            f"{format_truncated_list(others)}."
        )
    return by_split


def _select_split_directories(directories: list[Path]) -> list[Path]:
    """A name such as seg_train counts if it has a counterpart, or if every name has a split word.

    That distinguishes it from the classes bullet_train and test_tube among other classes.
    """
    named = [x for x in directories if len(find_splits(x.name)) == 1]
    pattern_counts = collections.Counter(remove_split_words(x.name) for x in named)
    has_only_splits = len(named) == len(directories) and all(map(_list_directories, named))
    return [
        x
        for x in named
        if has_only_splits
        or normalize_split_name(x.name)
        or pattern_counts[remove_split_words(x.name)] > 1
        or _is_training_directory(x)
    ]


def _is_training_directory(directory: Path) -> bool:
    """Recognizes train_images/CLASS and seg_train/seg_train/CLASS without a counterpart."""
    inner = _enter_repeated_directory(directory)
    is_generic = set(remove_split_words(directory.name)).issubset(GENERIC_WORDS)
    has_classes = len(_list_directories(inner)) > 1
    is_train = find_splits(directory.name) == {"train"}
    return is_train and has_classes and (is_generic or inner != directory)


def _enter_repeated_directory(directory: Path) -> Path:
    """Returns train/train for train, unless the inner directory is a class among others."""
    inner = _list_directories(directory)
    is_repeat = len(inner) == 1 and find_splits(inner[0].name) == find_splits(directory.name)
    return _enter_repeated_directory(inner[0]) if is_repeat else directory


def _list_directories(directory: Path) -> list[Path]:
    return [Path(entry.path) for entry in list_entries(directory) if entry.is_dir()]


def _require_no_nested_splits(directory: Path, paths: list[str]) -> None:
    """Rejects CLASS/train and CLASS/test, which would otherwise merge."""
    start = len(os.path.join(directory, ""))
    parents = {os.path.dirname(path[start:]) for path in paths}
    names = {name for parent in parents for name in parent.split(os.sep)}
    if (
        "train" in (splits := set(filter(None, map(normalize_split_name, names))))
        and len(splits) > 1
    ):
        raise UserError(
            f"{directory} contains the splits {format_truncated_list(sorted(splits))}. Pass it as "
            f"the dataset, "
            "or arrange the images as SPLIT/CLASS/image."
        )


def _list_classes(root: Path, directory: Path) -> FilesByClass:
    prefix_length = len(os.path.join(root, ""))
    classes, unclassified = {}, []
    skipped: list[str] = []
    for entry in list_entries(directory):
        if not entry.is_dir():
            unclassified += [entry.path] if is_image(entry) else []
        elif paths := list(walk_images(entry.path, skipped)):
            _require_no_nested_splits(Path(entry.path), paths)
            classes[entry.name] = [path[prefix_length:].replace(os.sep, "/") for path in paths]
    if skipped and classes:
        names = format_truncated_list(sorted(path[prefix_length:] for path in skipped))
        log_info(f"Skipping {len(skipped):,} files without a supported image suffix: {names}.")
    if unclassified and classes:
        raise NoClassDirectoriesError(
            f"{min(unclassified)} is in no class directory. Move it into one, or out."
        )
    if unclassified:
        log_info(f"Skipping {directory}, whose images are in no class directory.")
    return classes


def _matches_directory(root: Path, division: DirectorySplitAssignment) -> bool:
    digests = division["witnesses"].items()
    return any(
        (root / path).is_file() and _hash_file(root / path) == digest for path, digest in digests
    )


def _filter_existing_files(
    division: DirectorySplitAssignment, existing_files: FilesByClass
) -> dict[str, FilesByClass]:
    existing_paths = {path for paths in existing_files.values() for path in paths}
    listed = {x for split in division["files"].values() for paths in split.values() for x in paths}
    if missing := listed - existing_paths:
        log_info(
            f"Removed since the run split this directory: {format_truncated_list(sorted(missing))}."
        )
    if added := existing_paths - listed:
        log_info(
            f"Added since the run split this directory, and not used: "
            f"{format_truncated_list(sorted(added))}."
        )
    return {
        split: {name: [x for x in paths if x in existing_paths] for name, paths in classes.items()}
        for split, classes in division["files"].items()
    }


def _create_dataset(
    root: Path, files: Mapping[str, FilesByClass], division: DirectorySplitAssignment | None = None
) -> Dataset:
    class_names = collect_class_names(str(root), files)
    labels = {name: label for label, name in enumerate(class_names)}
    listings = {split: _order_examples(classes, labels) for split, classes in sorted(files.items())}
    train_paths = listings["train"][0].tolist() if "train" in listings else []
    splits = {
        split: _create_split(os.path.join(root, ""), *listing)
        for split, listing in listings.items()
    }
    return Dataset(str(root), class_names, splits, _compute_fingerprint(train_paths), division)


def _compute_fingerprint(paths: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(paths))).hexdigest()


def _order_examples(
    classes: FilesByClass, labels: Mapping[str, int]
) -> tuple[np.ndarray, np.ndarray]:
    paths = [path for name in classes for path in sorted(classes[name])]
    indices = np.repeat([labels[name] for name in classes], [len(x) for x in classes.values()])
    order = get_stratified_order(indices, _hash_paths(paths))
    return np.array(paths, object)[order], indices[order]


def _create_split(root: str, paths: np.ndarray, labels: np.ndarray) -> Split:
    return Split(
        len(paths), lambda index: {"image": root + paths[index], "label": int(labels[index])}
    )


def _hash_paths(paths: list[str]) -> np.ndarray:
    """Returns pseudo-random sort keys that are identical on every machine."""
    checksums = (zlib.crc32(path.encode(errors="surrogateescape")) for path in paths)
    # CRCs of sequential names are correlated, and multiplicative hashing decorrelates them.
    return np.fromiter(checksums, np.uint64, len(paths)) * np.uint64(0x9E3779B97F4A7C15)


def _hash_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
