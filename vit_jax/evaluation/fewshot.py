"""Few-shot linear evaluation: closed-form ridge regression on frozen features (Section 4.1)."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from vit_jax.data.dataset import Split
from vit_jax.errors import UserError
from vit_jax.evaluation.runner import Runner
from vit_jax.evaluation.step import compute_features_and_labels
from vit_jax.fields import require_at_least

Features = Float[np.ndarray, "images width"]

# big_vision's values, which produced the published results.
DEFAULT_PENALTY = 1024.0
DEFAULT_SEED_COUNT = 3
_BIAS_FEATURE = 100.0  # Large, so that the penalty barely regularizes the bias.
_CANDIDATE_COUNT = 65_000


@dataclasses.dataclass(frozen=True)
class FewShotEpisodes:
    """Support sets and a test split, sampled once for any number of models."""

    support: Split
    indices: Int[np.ndarray, "seeds classes shots"]  # Into `support`. k shots use the first k.
    test: Split
    shots: tuple[int, ...]
    penalty: float

    def compute_accuracies(self, runner: Runner) -> dict[int, list[float]]:
        """Returns the top-1 accuracy of each seed, by number of shots."""
        features, labels = runner(self.support + self.test, compute_features_and_labels)
        test_features, test_labels = features[len(self.support) :], labels[len(self.support) :]

        def compute_accuracy(indices: np.ndarray) -> float:
            scores = compute_ridge_scores(
                features[indices], labels[indices], test_features, self.penalty
            )
            return float(np.mean(scores.argmax(1) == test_labels))

        return {k: [compute_accuracy(x[:, :k].ravel()) for x in self.indices] for k in self.shots}


def sample_episodes(
    train: Split,
    test: Split,
    class_names: Sequence[str],
    shots: Sequence[int],
    seeds: int = DEFAULT_SEED_COUNT,
    penalty: float = DEFAULT_PENALTY,
) -> FewShotEpisodes:
    """Samples `max(shots)` training examples of each class, for each of `seeds` seeds."""
    require_at_least(1, shots=min(shots, default=0), seeds=seeds)
    if not penalty > 0:
        raise UserError(f"penalty must be greater than 0, not {penalty}.")
    if len(class_names) < 2 or np.ndim(train[0]["label"]):
        raise UserError("Few-shot evaluation needs two or more classes, and one label per image.")
    by_class = _group_candidates(train, len(class_names), max(shots))
    for name, members in zip(class_names, by_class, strict=True):
        if len(members) < max(shots):
            raise UserError(
                f"The class '{name}' has {len(members)} training images, which is too few for "
                f"{max(shots)} shots. Use fewer shots."
            )
    generators = map(np.random.default_rng, range(seeds))
    sampled = np.array([[rng.permutation(x)[: max(shots)] for x in by_class] for rng in generators])
    unique, inverse = np.unique(sampled, return_inverse=True)
    indices = inverse.reshape(sampled.shape)
    return FewShotEpisodes(train.take(unique), indices, test, tuple(shots), penalty)


def _group_candidates(train: Split, class_count: int, shots: int) -> list[list[int]]:
    """Groups the first examples by class, reading more while any class has fewer than `shots`."""
    by_class: list[list[int]] = [[] for _ in range(class_count)]
    for index in range(len(train)):
        if index and index % _CANDIDATE_COUNT == 0 and min(map(len, by_class)) >= shots:
            break
        by_class[train[index]["label"]].append(index)
    return by_class


def standardize_features(features: Features, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Standardizes `features`, and appends a constant feature for the bias."""
    return np.pad((features - mean) / (std + 1e-5), ((0, 0), (0, 1)), constant_values=_BIAS_FEATURE)


def compute_ridge_scores(
    support: Features, labels: np.ndarray, queries: Features, penalty: float
) -> Float[np.ndarray, "queries classes"]:
    """Fits targets of -1 and 1 to features standardized over `support`, and scores `queries`."""
    mean, std = support.mean(0, np.float64), support.std(0, np.float64)
    x, queries = (standardize_features(features, mean, std) for features in (support, queries))
    y = np.where(labels[:, None] == np.arange(labels.max() + 1), 1.0, -1.0)
    if len(x) >= x.shape[1]:
        return queries @ np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ y)
    return queries @ (x.T @ np.linalg.solve(x @ x.T + penalty * np.eye(len(x)), y))
