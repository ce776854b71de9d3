"""Ranks examples by how strongly the other examples' features contradict their labels."""

import numpy as np
from jaxtyping import Float, Int

from vit_jax.evaluation.fewshot import DEFAULT_PENALTY, Features, standardize_features

_CHUNK_SIZE = 8192


def compute_label_margins(
    features: Features, labels: Int[np.ndarray, " images"]
) -> tuple[Int[np.ndarray, " images"], Float[np.ndarray, " images"]]:
    """Scores each example with a ridge classifier that is fitted to all the others.

    Leave-one-out predictions have a closed form, so the time is linear in the example count.

    Returns:
      The best class other than each example's label, and by how much its score exceeds the
      label's. The targets are 0 and 1, so a margin near 1 is a confident contradiction.
    """
    mean, std = features.mean(0, np.float64), features.std(0, np.float64)
    chunks = [slice(start, start + _CHUNK_SIZE) for start in range(0, len(labels), _CHUNK_SIZE)]
    classes, width = np.arange(labels.max() + 1), features.shape[1] + 1

    def read_chunk(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        return standardize_features(features[rows], mean, std), 1.0 * (
            labels[rows, None] == classes
        )

    gram, moments = DEFAULT_PENALTY * np.eye(width), np.zeros((width, len(classes)))
    for x, y in map(read_chunk, chunks):
        gram, moments = gram + x.T @ x, moments + x.T @ y
    inverse = np.linalg.inv(gram)
    coefficients, alternatives, margins = inverse @ moments, [], []
    for x, y in map(read_chunk, chunks):
        leverage = ((x @ inverse) * x).sum(1, keepdims=True)
        scores = (x @ coefficients - leverage * y) / (1 - leverage)
        other_scores = np.where(y, -np.inf, scores)
        alternatives.append(other_scores.argmax(1))
        margins.append(other_scores.max(1) - (scores * y).sum(1))
    return np.concatenate(alternatives), np.concatenate(margins)
