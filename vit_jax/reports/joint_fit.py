"""Fits loss = floor + a * parameters^-alpha + b * examples^-beta (Hoffmann et al., 2022)."""

import dataclasses
import itertools

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

from vit_jax.reports.fits import Estimate, FitError, resample_residuals, summarize_bootstrap

MIN_POINTS, MIN_DISTINCT_VALUES = 8, 3
_PARAMETER_COUNT, _RESAMPLE_COUNT = 5, 200
_EXPONENT_BOUNDS, _INITIAL_EXPONENTS = (0.01, 3.0), (0.2, 0.5, 1.0)


@dataclasses.dataclass(frozen=True)
class JointLaw:
    """A fit and its bootstrap resamples. Each array has the fit first, and then the resamples.

    Attributes:
      reference: The parameter and example counts by which the terms are normalized.
      coefficients: Rows are the floor, a, alpha, b and beta.
      noise: The relative residual of a new run under each resample.
    """

    reference: tuple[float, float]
    coefficients: np.ndarray
    noise: np.ndarray

    def summarize_coefficients(self) -> dict[str, Estimate]:
        """Returns the coefficients for unnormalized counts."""
        floor, a, alpha, b, beta = self.coefficients
        floor = floor.round(9)  # The solver only approaches the bound of 0.
        a, b = a * self.reference[0] ** alpha, b * self.reference[1] ** beta
        values = dict(floor=floor, a=a, alpha=alpha, b=b, beta=beta)
        return {name: summarize_bootstrap(samples) for name, samples in values.items()}

    def compute_losses(self, parameters: ArrayLike, examples: ArrayLike) -> np.ndarray:
        """Returns the loss under each resample, on a new last axis."""
        counts = np.divide(parameters, self.reference[0]), np.divide(examples, self.reference[1])
        return _evaluate_law(self.coefficients, *(np.expand_dims(x, -1) for x in counts))

    def predict_run(self, parameters: float, examples: float) -> Estimate:
        """Returns a prediction interval, which includes the noise of one run."""
        return summarize_bootstrap(self.compute_losses(parameters, examples) * (1 + self.noise))

    def find_optimum(
        self, budget: float, sizes: np.ndarray, example_flops: np.ndarray
    ) -> tuple[Estimate, Estimate]:
        """Returns the best of `sizes` at `budget` FLOPs, and its loss.

        Args:
          budget: The training FLOPs.
          sizes: The candidate parameter counts.
          example_flops: The FLOPs of training each candidate on one example.
        """
        losses = self.compute_losses(sizes, budget / example_flops)
        return summarize_bootstrap(sizes[losses.argmin(0)]), summarize_bootstrap(losses.min(0))


def fit_joint_law(parameters: ArrayLike, examples: ArrayLike, losses: ArrayLike) -> JointLaw:
    """Fits by least squares on relative residuals, with intervals from a residual bootstrap."""
    n, d, y = (np.asarray(x, float) for x in (parameters, examples, losses))
    if len(y) < MIN_POINTS or min(len(set(n)), len(set(d))) < MIN_DISTINCT_VALUES:
        raise FitError(
            f"A joint fit needs {MIN_POINTS} runs with {MIN_DISTINCT_VALUES} sizes and "
            f"{MIN_DISTINCT_VALUES} lengths. There are {len(y)}, {len(set(n))} and {len(set(d))}."
        )
    if min(n) <= 0 or not (np.isfinite(y) & (y > 0)).all():
        raise FitError("A joint fit needs parameter counts and finite losses above 0.")
    reference = float(min(n)), float(min(d))
    n, d = n / reference[0], d / reference[1]
    low, high = _EXPONENT_BOUNDS

    def solve(targets: np.ndarray, initial: ArrayLike) -> optimize.OptimizeResult:
        return optimize.least_squares(
            lambda coefficients: (_evaluate_law(coefficients, n, d) - targets) / y,
            initial,
            bounds=([0, 0, low, 0, low], [np.inf, np.inf, high, np.inf, high]),
            x_scale=[min(y), min(y), 1, min(y), 1],
        )

    solutions = (
        solve(y, [min(y) / 2, max(y) / 4, alpha, max(y) / 4, beta])
        for alpha, beta in itertools.product(_INITIAL_EXPONENTS, repeat=2)
    )
    best = min(solutions, key=lambda solution: solution.cost).x
    fitted = _evaluate_law(best, n, d)
    *noise, new_run_noise = resample_residuals(
        y / fitted - 1, _PARAMETER_COUNT, (len(y) + 1, _RESAMPLE_COUNT)
    )
    resampled = [solve(fitted * (1 + column), best).x for column in np.transpose(noise)]
    return JointLaw(reference, np.transpose([best, *resampled]), np.append(0, new_run_noise))


def _evaluate_law(coefficients: np.ndarray, n: np.ndarray, d: np.ndarray) -> np.ndarray:
    floor, a, alpha, b, beta = coefficients
    return floor + a * n**-alpha + b * d**-beta
