"""Creates, restores and validates the splits of a run."""

import itertools

import numpy as np

from vit_jax.checkpoints.provenance import load_assignment
from vit_jax.console import log_info
from vit_jax.data.assignment import SplitAssignment, apply_splits, assign_splits, match_splits
from vit_jax.data.dataset import Dataset, Split
from vit_jax.data.signatures import match_signatures, scan_split
from vit_jax.errors import create_conflict_error
from vit_jax.training.config import PreprocessingConfig

MAX_SCANNED_IMAGES = 100_000  # Per split, for data with a held-out split of its own.


def create_splits(
    dataset: Dataset, pretrained: str | None
) -> tuple[Dataset, dict[str, np.ndarray]]:
    """Returns `dataset` with automatic splits, and their signatures."""
    signatures, inherited = scan_split(dataset.select("all")), {}
    if parent := load_assignment(pretrained):
        matches = match_splits(signatures, parent.automatic or parent.used)
        if len(matches.get("test", ())):
            inherited = matches
            log_info(f"Using the splits of {pretrained} for the images that it used.")
        elif count := len(matches["train"]):
            log_info(
                f"{pretrained} trained on {count:,} of these images, which may now be held out."
            )
    indices = assign_splits(signatures, inherited)
    return apply_splits(dataset, indices), {name: signatures[x] for name, x in indices.items()}


def restore_splits(dataset: Dataset, assignment: SplitAssignment) -> Dataset | None:
    """Returns the run's automatic splits, or None if too many training images are missing.

    The next image replaces a deleted training image, so all other batches stay the same.
    """
    signatures = scan_split(dataset.select("all"))
    indices = {x: match_signatures(y, signatures) for x, y in assignment.automatic.items()}
    train = indices["train"]
    missing, present = np.flatnonzero(train < 0), np.flatnonzero(train >= 0)
    if not len(present) or len(missing) > max(1, len(train) // 100):
        return None
    if count := sum(int((x < 0).sum()) for x in indices.values()):
        log_info(f"Resuming without {count:,} image(s) that were deleted or changed.")
    train[missing] = train[present[np.searchsorted(present, missing) % len(present)]]
    return apply_splits(dataset, {name: x[x >= 0] for name, x in indices.items()})


def require_disjoint_splits(pp: PreprocessingConfig, dataset: Dataset) -> None:
    fields = [(name, x) for name in ("train", "val", "test") if (x := getattr(pp, name))]
    for (first, one), (second, other) in itertools.combinations(fields, 2):
        if count := dataset.count_overlap(one, other):
            reason = f"they have {count:,} images in common"
            raise create_conflict_error(f"pp.{first}={one}", f"pp.{second}={other}", reason)


def record_assignment(
    pp: PreprocessingConfig, dataset: Dataset, automatic: dict[str, np.ndarray]
) -> SplitAssignment:
    """Also reports the duplicates across the splits that `pp` selects."""
    used, sizes = {}, {}
    for name, expression in {"train": pp.train, "validation": pp.val, "test": pp.test}.items():
        if expression:
            sizes[name] = len(split := dataset.select(expression))
            if automatic:
                slices = dataset.parse_slices(expression)
                used[name] = np.concatenate([automatic[x][y.start : y.stop] for x, y in slices])
            else:
                used[name] = scan_split(_sample_split(split) if dataset.test_split else split)
    for first, second in itertools.combinations(used, 2):
        count = int((match_signatures(used[second], used[first]) >= 0).sum())
        is_sampled = len(used[first]) < sizes[first]
        sample = f", in a sample of {len(used[first]):,} of {sizes[first]:,}" * is_sampled
        if count:
            total = len(used[second])
            log_info(f"{count:,} of {total:,} {second} images have a duplicate in {first}{sample}.")
    return SplitAssignment(used, automatic)


def _sample_split(split: Split) -> Split:
    if len(split) <= MAX_SCANNED_IMAGES:
        return split
    return split.take(np.linspace(0, len(split) - 1, MAX_SCANNED_IMAGES).astype(int))
