"""The files of a run's workdir: their names, the manifest, the metrics and the checkpoints."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict, get_args

from vit_jax.errors import UserError, format_suggestion
from vit_jax.filesystem import is_gcs_path, read_json, require_keys

if TYPE_CHECKING:
    from vit_jax.data.dataset import DirectorySplitAssignment

WeightsChoice = Literal["last", "best", "average"]

FORMAT_VERSION = 1

CHECKPOINTS_DIRECTORY = "checkpoints"  # Each checkpoint is named by its step.
FIRST_STAGE_DIRECTORY = "first_stage"
DAMAGED_DIRECTORY = "damaged"
BRANCHES_DIRECTORY = "branches"  # The cooldowns that extending the run superseded.
COMMIT_MARKER_FILE = "commit_success.txt"  # In each complete checkpoint in a bucket.
MANIFEST_FILE = "run.json"
CONFIG_FILE = "config.json"
METRICS_FILE = "metrics.jsonl"
LAUNCHES_FILE = "launches.json"
TRACKER_FILE = "tracker.json"
COST_FILE = "cost.json"
BATCH_PREVIEW_FILE = "batch.png"
MISCLASSIFICATIONS_FILE = "mistakes.json"
REGRESSION_FILE = "regression.json"
REPORT_FILE = "report.html"

IS_BEST_KEY = "val/is_best"  # Marks a record whose validation score is the best so far.


class RunManifest(TypedDict):
    """The content of run.json."""

    vit_jax_format: int
    fingerprint: str
    test_split: str | None
    division: "DirectorySplitAssignment | None"
    teacher_fingerprint: NotRequired[str | None]
    task: NotRequired[str]
    scores: NotRequired[list[str]]
    higher_is_better: NotRequired[dict[str, bool]]


def read_manifest(workdir: Path) -> RunManifest | None:
    """Returns the manifest of the run in `workdir`, or None if it holds no run."""
    if not (workdir / MANIFEST_FILE).exists():
        return None
    manifest: Any = read_json(workdir / MANIFEST_FILE)
    if not isinstance(manifest.get("vit_jax_format"), int):
        return None
    if manifest["vit_jax_format"] > FORMAT_VERSION:
        raise UserError(f"{workdir} was written by a newer vit-jax. Upgrade to read it.")
    require_keys(manifest, ("fingerprint", "test_split", "division"), workdir / MANIFEST_FILE)
    return manifest


def find_manifest(source: Path) -> RunManifest | None:
    """Like `read_manifest`, where `source` may also be one of the run's checkpoints."""
    is_checkpoint = source.parent.name == CHECKPOINTS_DIRECTORY
    return read_manifest(source.parents[1] if is_checkpoint else source)


def list_checkpoint_steps(workdir: Path) -> list[int]:
    """Returns the steps of the complete checkpoints, in ascending order."""
    # Orbax commits a checkpoint by renaming it or, in a bucket, by adding a marker file.
    pattern = f"*/{COMMIT_MARKER_FILE}" if is_gcs_path(workdir) else "*"
    paths = (workdir / CHECKPOINTS_DIRECTORY).glob(pattern)
    names = (path.parts[-1 - pattern.count("/")] for path in paths)
    return sorted(int(name) for name in names if name.isdecimal())


def read_metrics(workdir: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields each record, and its length in bytes including the blank lines before it.

    It stops at what a crash leaves: a truncated last line, or a zero-filled block.
    """
    if not (file := workdir / METRICS_FILE).exists():
        return
    byte_count = 0
    for line_number, line in enumerate(file.read_bytes().splitlines(keepends=True), 1):
        byte_count += len(line)
        if not line.strip():
            continue
        if record := _parse_record(line):
            yield record, byte_count
            byte_count = 0
        elif not line.endswith((b"\n", b"\r")) or bytes(4) in line:
            return
        else:
            raise UserError(
                f"Line {line_number} of {file} is not a JSON object with a step and numeric "
                "metrics. Correct or delete that line."
            )


def list_best_steps(workdir: Path) -> list[int]:
    """Returns each step whose validation score was the best so far, in ascending order."""
    return [record["step"] for record, _ in read_metrics(workdir) if record.get(IS_BEST_KEY)]


def _parse_record(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        record = json.loads(line.decode("utf-8-sig"))
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            is_numeric = all(isinstance(x, int | float | None) for x in record.values())
            return record if is_numeric else None
    return None


def select_checkpoint(workdir: Path, choice: str | None) -> tuple[Path, str]:
    """Resolves a choice of weights.

    Args:
      workdir: A run that has at least one checkpoint.
      choice: "last", "best" or "average". By default it is the run's `weights` setting.

    Returns:
      The checkpoint's directory, and the name of the tree to read from it.
    """
    config = read_json(workdir / CONFIG_FILE) if (workdir / CONFIG_FILE).exists() else {}
    configured = config.get("weights", "last")
    steps, choice = list_checkpoint_steps(workdir), choice or configured
    if choice not in (choices := get_args(WeightsChoice)):
        raise UserError(
            f"There are no '{choice}' weights. {format_suggestion(str(choice), choices)}"
        )
    if choice == "best":
        steps = [step for step in list_best_steps(workdir) if step in steps]
        if not steps:
            raise UserError(
                f"The run in {workdir} has not been evaluated on a validation split, so it has no "
                "best weights. Use --weights last."
            )
    # The best step was selected by evaluating the configured weights.
    is_average = choice == "average" or (choice, configured) == ("best", "average")
    return workdir / CHECKPOINTS_DIRECTORY / str(steps[-1]), "average" if is_average else "weights"
