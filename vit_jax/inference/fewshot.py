"""Few-shot linear evaluation and k-NN evaluation of a model on a dataset."""

import os
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from vit_jax.console import log_info
from vit_jax.data.dataset import Dataset, Split
from vit_jax.data.split_selection import resolve_splits
from vit_jax.errors import UserError, create_conflict_error
from vit_jax.evaluation.fewshot import FewShotEpisodes, sample_episodes
from vit_jax.evaluation.knn import KnnEvaluation
from vit_jax.evaluation.runner import Runner
from vit_jax.inference.datasets import log_split, open_model_dataset
from vit_jax.models.description import Model

_DEFAULT_SHOTS = (1, 5, 10)


class FewShotScore(TypedDict):
    shots: int
    top1: float  # The mean over seeds.
    deviation: float  # The standard deviation over seeds.
    count: int  # The number of test images.


class KnnScore(TypedDict):
    neighbors: int
    top1: float
    count: int  # The number of test images.


def fewshot(
    model: Model,
    dataset: str | os.PathLike,
    *,
    shots: Sequence[int] | None = None,
    seeds: int | None = None,
    penalty: float | None = None,
    knn: int | None = None,
    split: str | None = None,
    batch: int | None = None,
    tfds_data_dir: str | None = None,
) -> list[FewShotScore] | list[KnnScore]:
    """Fits a linear classifier to the features of a few training images per class.

    Args:
      model: Any model.
      dataset: A directory, a file, a pattern or a TFDS name.
      shots: The numbers of training images per class. The default is 1, 5 and 10.
      seeds: The number of random support sets. The default is 3.
      penalty: The L2 penalty of the ridge regression. The default is 1024.
      knn: If set, each test image is instead classified by this many nearest neighbors in the
        whole training split. It cannot be combined with `shots`, `seeds` or `penalty`.
      split: The test split. The default is the dataset's, else its validation split, else a tenth
        of the images.
      batch: The batch size.
      tfds_data_dir: The directory of TFDS datasets.

    Returns:
      The top-1 accuracy for each of `shots`, or one accuracy for `knn`.
    """
    ridge_options = {"shots": shots, "seeds": seeds, "penalty": penalty}
    options: dict[str, Any] = {name: x for name, x in ridge_options.items() if x is not None}
    if knn is not None and options:
        raise create_conflict_error("knn", next(iter(options)), "k-NN fits no linear classifier")
    data, default_split = open_model_dataset(model, dataset, tfds_data_dir, split)
    test = split or (None if default_split == "all" else default_split)
    if knn is not None:
        evaluation = KnnEvaluation(*select_train_and_test(data, test), len(data.class_names), knn)
        top1 = evaluation.compute_accuracy(Runner(model, batch))
        return [KnnScore(neighbors=knn, top1=top1, count=len(evaluation.test))]
    episodes = sample_dataset_episodes(data, options.pop("shots", _DEFAULT_SHOTS), test, **options)
    count = len(episodes.test)
    return [
        FewShotScore(shots=k, top1=float(np.mean(x)), deviation=float(np.std(x)), count=count)
        for k, x in episodes.compute_accuracies(Runner(model, batch)).items()
    ]


def sample_dataset_episodes(
    data: Dataset, shots: Sequence[int], test: str | None = None, **options: Any
) -> FewShotEpisodes:
    """Samples support sets from the training images outside the split expression `test`."""
    return sample_episodes(*select_train_and_test(data, test), data.class_names, shots, **options)


def select_train_and_test(data: Dataset, test: str | None = None) -> tuple[Split, Split]:
    """Returns the training images outside the split expression `test`, and those inside it."""
    if test is None:
        test = resolve_splits(data).test
        if not data.test_split:
            log_info(f"{data.name} has no test split, so a tenth of it is held out.")
    if not test or not (candidates := data.select_train_excluding(test)):
        raise UserError(f"{data.name} has no training images outside '{test}'.")
    log_split(data, test)
    return candidates, data.select(test)
