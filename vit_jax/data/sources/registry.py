"""Resolves a dataset name or path to its reader."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path

from vit_jax.data.dataset import Dataset, DirectorySplitAssignment, FeatureType
from vit_jax.data.sources import packed
from vit_jax.data.sources.digits import open_digits
from vit_jax.data.sources.features import FeatureRequest
from vit_jax.data.sources.layouts import open_directory, open_files
from vit_jax.errors import UserError

TFDS_NAME = re.compile(r"[A-Za-z]\w*(/[\w=,-][\w.=,-]*)?(:[\d.*]+)?")
NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def open_dataset(
    name: str,
    *,
    features: Mapping[str, FeatureType] | None = None,
    with_labels: bool = True,
    division: DirectorySplitAssignment | None = None,
    tfds_data_dir: str | None = None,
    tfds_manual_dir: str | None = None,
) -> Dataset:
    """Opens a dataset in any supported format.

    Args:
        name: A directory, a file, a file pattern, a TFDS name, "vtab/TASK", or "digits".
        features: The type of each feature to add to every example, by name. A numeric value is a
            float32 or int32 scalar, or an array in its stored shape. The labels, if they are read,
            come from a column that is not requested here.
        with_labels: If false, which requires `features`, examples have no class label,
            `class_names` is empty, and each split has a fixed pseudo-random order.
        division: The split assignment that a run in format 1 stored. See `open_class_directories`.
        tfds_data_dir: The directory of prepared TFDS datasets.
        tfds_manual_dir: The directory of manually downloaded TFDS source files.

    Returns:
        The dataset. Its feature values have been validated; its images are read on demand.
    """
    return open_source(
        name,
        FeatureRequest(dict(features or {}), with_labels),
        division=division,
        tfds_data_dir=tfds_data_dir,
        tfds_manual_dir=tfds_manual_dir,
    )


def open_source(
    name: str,
    request: FeatureRequest,
    *,
    division: DirectorySplitAssignment | None = None,
    tfds_data_dir: str | None = None,
    tfds_manual_dir: str | None = None,
) -> Dataset:
    """Like `open_dataset`, but takes a `request`, which can leave feature types unspecified."""
    path = Path(name).expanduser()
    if any((path / marker).is_file() for marker in (packed.MANIFEST_FILE, packed.PLAN_FILE)):
        return packed.open_packed(path, request)
    # Hugging Face's save_to_disk also writes dataset_info.json, beside state.json.
    is_tfds = (path / "dataset_info.json").exists() and not (path / "state.json").exists()
    if path.is_dir() and not is_tfds:
        return open_directory(name, path, division, request)
    if name == "digits":
        request.require_no_features(name)
        return open_digits()
    if not path.is_dir() and (files := [str(path)] if path.is_file() else _expand_pattern(path)):
        if dataset := open_files(name, files, request):
            return dataset
        raise UserError(
            f"{name} is not a .csv, .tsv, .jsonl, .tar, .parquet, .arrow, .npz or IDX file. "
            "If it is an archive, extract it and pass the directory."
        )
    if name.startswith("vtab/") and not path.is_dir():
        from vit_jax.data.sources import vtab

        request.require_no_features(name)
        return vtab.open_task(name.removeprefix("vtab/"), tfds_data_dir, tfds_manual_dir)
    if not (path.is_dir() or TFDS_NAME.fullmatch(name)):
        raise UserError(f"There is no directory or file {name}.")

    from vit_jax.data.sources import tfds

    if path.is_dir():
        return tfds.open_by_directory(str(path), request)
    return tfds.open_by_name(name, tfds_data_dir, tfds_manual_dir, request)


def _expand_pattern(path: Path) -> list[str]:
    """Expands a glob, or a WebDataset brace range such as train-{000..099}.tar."""
    pattern = str(path)
    if not (match := NUMBER_RANGE.search(pattern)):
        return glob.glob(pattern)
    files = []
    for number in range(int(match[1]), int(match[2]) + 1):
        files.append(pattern.replace(match[0], str(number).zfill(len(match[1]))))
        if not Path(files[-1]).is_file():
            raise UserError(f"There is no file {files[-1]}.")
    return files
