"""What a model's source records about its run: its splits, and whether it finished."""

import os
from pathlib import Path

from vit_jax.console import log_info
from vit_jax.data.assignment import FILE_NAME, SPLITS, SplitAssignment
from vit_jax.data.signatures import scan_split
from vit_jax.data.sources.registry import open_dataset
from vit_jax.filesystem import is_gcs_path, read_json, resolve_directory
from vit_jax.workdir import CHECKPOINTS_DIRECTORY, CONFIG_FILE, list_checkpoint_steps, read_manifest


def get_assignment_path(model_path: Path) -> Path:
    if model_path.is_file():
        return model_path.with_name(f"{model_path.name}.{FILE_NAME}")
    is_checkpoint = model_path.parent.name == CHECKPOINTS_DIRECTORY and model_path.name.isdecimal()
    return (model_path.parents[1] if is_checkpoint else model_path) / FILE_NAME


def load_assignment(source: str | os.PathLike | None) -> SplitAssignment | None:
    """For a run without splits.json, it is computed from the run's data, if that is unchanged."""
    if (path := _resolve_source(source)) is None:
        return None
    if (file := get_assignment_path(path)).exists():
        return SplitAssignment.read(file)
    if path.is_file() or not (run := read_manifest(file.parent)):
        return None
    config = read_json(file.parent / CONFIG_FILE, ("dataset", "pp"))
    if not Path(config["dataset"]).exists():
        return None
    data = open_dataset(config["dataset"], division=run["division"])
    if not data.division and (data.test_split or data.fingerprint != run["fingerprint"]):
        return None
    expressions = zip(SPLITS, map(config["pp"].get, ("train", "val", "test")), strict=True)
    return SplitAssignment({name: scan_split(data.select(x)) for name, x in expressions if x}, {})


def report_unfinished_run(source: str | os.PathLike) -> None:
    path = _resolve_source(source)
    if (
        path
        and path.is_dir()
        and (path / CONFIG_FILE).exists()
        and (steps := list_checkpoint_steps(path))
    ):
        total = read_json(path / CONFIG_FILE).get("total_steps") or 0
        if steps[-1] < total:
            log_info(
                f"The run in {path} is unfinished: it stopped at step {steps[-1]:,} of {total:,}."
            )


def _resolve_source(source: str | os.PathLike | None) -> Path | None:
    name = os.fspath(source or "")
    if not name or ("://" in name and (not is_gcs_path(name) or name.endswith(".npz"))):
        return None
    return resolve_directory(name)
