"""Weighted k-nearest-neighbor classification of frozen features, with DINOv2's rule."""

import dataclasses

import numpy as np
from jaxtyping import Int

from vit_jax.data.dataset import Split
from vit_jax.errors import UserError
from vit_jax.evaluation.fewshot import Features
from vit_jax.evaluation.runner import Runner
from vit_jax.evaluation.step import compute_features_and_labels
from vit_jax.fields import require_at_least

_TEMPERATURE = 0.07
_MAX_CHUNK_ELEMENTS = 2**24  # 64 MiB of similarities, and 128 MiB of their indices.


@dataclasses.dataclass(frozen=True)
class KnnEvaluation:
    """A memory bank and a test split, validated once for any number of models."""

    bank: Split
    test: Split
    class_count: int
    neighbor_count: int

    def __post_init__(self) -> None:
        require_at_least(1, knn=self.neighbor_count)
        if self.neighbor_count > len(self.bank):
            raise UserError(
                f"knn={self.neighbor_count} exceeds the {len(self.bank):,} training images. "
                "Use fewer neighbors."
            )
        if self.class_count < 2 or np.ndim(self.bank[0]["label"]):
            raise UserError("k-NN evaluation needs two or more classes, and one label per image.")

    def compute_accuracy(self, runner: Runner) -> float:
        """Returns the top-1 accuracy on `test`."""
        features, labels = runner(self.bank + self.test, compute_features_and_labels)
        bank_size = len(self.bank)
        predictions = predict_knn_labels(
            features[:bank_size], labels[:bank_size], features[bank_size:], self.neighbor_count
        )
        return float(np.mean(predictions == labels[bank_size:]))


def predict_knn_labels(
    bank: Features, labels: np.ndarray, queries: Features, neighbor_count: int
) -> Int[np.ndarray, " queries"]:
    """Classifies `queries` in chunks, so that the full similarity matrix is never allocated.

    Args:
      bank: The features of the training examples.
      labels: The class index of each row of `bank`.
      queries: The features to classify.
      neighbor_count: The number of rows of `bank` that vote, each with the weight
        exp(cosine similarity / 0.07).

    Returns:
      The class with the largest total weight, for each query.
    """
    bank, class_count = _normalize_rows(bank), int(labels.max()) + 1
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // max(len(bank), class_count))

    def predict_chunk(chunk: Features) -> np.ndarray:
        similarities = _normalize_rows(chunk) @ bank.T
        neighbors = np.argpartition(similarities, -neighbor_count, axis=1)[:, -neighbor_count:]
        rows, votes = np.arange(len(chunk))[:, None], np.zeros((len(chunk), class_count))
        weights = np.exp(similarities[rows, neighbors] / _TEMPERATURE)
        np.add.at(votes, (rows, labels[neighbors]), weights)
        return votes.argmax(1)

    starts = range(0, len(queries), chunk_size)
    return np.concatenate([predict_chunk(queries[i : i + chunk_size]) for i in starts])


def _normalize_rows(features: Features) -> Features:
    """Scales each row to an L2 norm of 1. A row of zeros is unchanged."""
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
