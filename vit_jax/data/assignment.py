"""Which images a run trained on and held out, identified by content."""

import base64
import dataclasses
from pathlib import Path

import numpy as np

from vit_jax.data.dataset import Dataset, get_stratified_order
from vit_jax.data.signatures import SIGNATURE, group_duplicates, match_signatures
from vit_jax.errors import UserError
from vit_jax.filesystem import read_json, write_json

FILE_NAME = "splits.json"
SPLITS = ("train", "validation", "test")
HELD_OUT_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class SplitAssignment:
    used: dict[str, np.ndarray]  # Signatures of pp.train, pp.val and pp.test, keyed by `SPLITS`.
    automatic: dict[str, np.ndarray]  # Signatures of the automatic splits, if there are any.

    def write(self, file: Path) -> None:
        content = {
            field: {name: base64.b64encode(x.tobytes()).decode() for name, x in splits.items()}
            for field, splits in vars(self).items()
        }
        write_json(file, content)

    @classmethod
    def read(cls, file: Path) -> "SplitAssignment":
        content = read_json(file, ("used", "automatic"))
        try:
            used, automatic = (
                {k: np.frombuffer(base64.b64decode(x), SIGNATURE) for k, x in content[key].items()}
                for key in ("used", "automatic")
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{file} is damaged: its signatures cannot be decoded.") from error
        return cls(used, automatic)


def match_splits(signatures: np.ndarray, splits: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the indices of the images that are in each of `splits`, in its order."""
    names = [name for name in SPLITS if name in splits]
    matches = match_signatures(signatures, np.concatenate([splits[name] for name in names]))
    order = np.argsort(matches, kind="stable")
    bounds = np.searchsorted(matches[order], np.cumsum([0, *(len(splits[x]) for x in names)]))
    return {name: order[bounds[i] : bounds[i + 1]] for i, name in enumerate(names)}


def assign_splits(
    signatures: np.ndarray, inherited: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns the indices of a stratified 80/10/10 split that keeps duplicates together.

    The images whose indices are in `inherited` keep their split.
    """
    groups, labels = group_duplicates(signatures), signatures["label"]
    sizes = np.bincount(groups)
    split_ids = np.full(len(sizes), -1)
    for name in reversed(SPLITS):
        split_ids[groups[inherited.get(name, [])]] = SPLITS.index(name)
    order = np.lexsort((signatures["digest"], labels))
    for indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        unassigned = groups[indices][split_ids[groups[indices]] < 0]
        quota = max(1, round(HELD_OUT_FRACTION * len(unassigned)))
        remaining = list(dict.fromkeys(unassigned.tolist()))
        for split_id in (2, 1):
            count = 0
            while count < quota and len(remaining) > 1:
                split_ids[group := remaining.pop()] = split_id
                count += sizes[group]
        split_ids[remaining] = 0
    members = {
        name: np.flatnonzero(split_ids[groups] == split_id) for split_id, name in enumerate(SPLITS)
    }
    return {
        name: x[get_stratified_order(labels[x], signatures["digest"][x])]
        for name, x in members.items()
    }


def apply_splits(dataset: Dataset, indices: dict[str, np.ndarray]) -> Dataset:
    """`indices` are into the split "all"."""
    examples = dataset.select("all")
    splits = {name: examples.take(rows) for name, rows in indices.items()}
    return dataclasses.replace(dataset, splits=splits, division=None)
