"""The default training, validation and test splits of a dataset."""

from typing import NamedTuple

from vit_jax.data.dataset import Dataset
from vit_jax.data.split_names import normalize_split_name

AUTO = "auto"


class SplitExpressions(NamedTuple):
    train: str
    val: str | None
    test: str | None


def resolve_splits(
    dataset: Dataset, train: str = "train", val: str | None = AUTO, test: str | None = AUTO
) -> SplitExpressions:
    """Returns the expressions with each `AUTO` replaced by a split of `dataset`, or by None."""
    default_val, default_test = dataset.validation_split, dataset.test_split
    if not default_test and (train, test) == ("train", AUTO) and "test" not in dataset.splits:
        train, default_val, default_test = "train[:80%]", "train[80%:90%]", "train[90%:]"
    if test == AUTO:
        test = default_test
    if val == AUTO:
        # The validation split selects checkpoints, so it must differ from the other two.
        val = default_val if default_val != normalize_split_name(test or "") else None
        if val and dataset.count_overlap(train, val):
            val = None
    return SplitExpressions(train, val, test)
