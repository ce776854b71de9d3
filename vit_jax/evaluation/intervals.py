"""95% confidence intervals of accuracies, for the sampling of the evaluated images."""

import math
import statistics
from collections.abc import Sequence

type Interval = tuple[float, float]

_Z = statistics.NormalDist().inv_cdf(0.975)


def compute_wilson_interval(correct_count: float, count: int) -> Interval:
    center = (correct_count + _Z**2 / 2) / (count + _Z**2)
    variance = correct_count * (count - correct_count) / count + _Z**2 / 4
    radius = _Z * math.sqrt(variance) / (count + _Z**2)
    return max(0.0, center - radius), min(1.0, center + radius)


def compute_balanced_interval(correct_counts: Sequence[int], counts: Sequence[int]) -> Interval:
    """Returns the Wilson interval of the mean class accuracy, at its effective sample size."""
    pairs = [
        (correct, count) for correct, count in zip(correct_counts, counts, strict=True) if count
    ]
    mean = statistics.fmean(correct / count for correct, count in pairs)
    effective_count = round(len(pairs) ** 2 / sum(1 / count for _, count in pairs))
    return compute_wilson_interval(mean * effective_count, effective_count)
