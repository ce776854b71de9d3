"""Scaling-law fits of an error or loss (lower is better) against a cost."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

MIN_POINTS = 5  # Three parameters, plus degrees of freedom to estimate the noise.
_COST_TOLERANCE = 0.05
_EXPONENT_GRID = np.geomspace(0.005, 4, 1200)
_RESAMPLE_COUNT, _INTERVAL_QUANTILES = 500, (0.025, 0.975)

Estimate = tuple[float, float, float]  # A point estimate and its 95% confidence interval.


class FitError(Exception):
    """The data cannot be fitted. The message is displayed in the report."""


@dataclasses.dataclass(frozen=True)
class PowerLaw:
    """error = floor + scale * (cost / reference_cost) ** -exponent."""

    reference_cost: float
    # Rows: exponent, floor and scale. Column 0 is the fit, and the rest are bootstrap resamples.
    parameters: np.ndarray

    @property
    def exponent(self) -> Estimate:
        return summarize_bootstrap(self.parameters[0])

    @property
    def floor(self) -> Estimate:
        return summarize_bootstrap(self.parameters[1])

    def predict(self, cost: float) -> Estimate:
        exponents, floors, scales = self.parameters
        return summarize_bootstrap(floors + scales * (cost / self.reference_cost) ** -exponents)


def find_pareto_frontier(costs: ArrayLike, errors: ArrayLike) -> np.ndarray:
    """Returns the indices of the non-dominated points, in order of increasing cost."""
    order = np.lexsort(np.array([errors, costs], float))
    sorted_errors = np.asarray(errors, float)[order]
    return order[sorted_errors < np.minimum.accumulate(np.append(np.inf, sorted_errors))[:-1]]


def find_budget_frontier(costs: ArrayLike, errors: ArrayLike, budgets: ArrayLike) -> np.ndarray:
    """Returns the indices of the Pareto frontier, with at most one point for each budget.

    Rounding a budget to whole steps makes some of its trials slightly cheaper than others. Where
    `budgets` is NaN, costs within `_COST_TOLERANCE` of each other count as one budget.
    """
    costs, budgets = np.asarray(costs, float), np.asarray(budgets, float)
    nominal_costs = np.where(np.abs(costs - budgets) <= budgets / 2, budgets, costs)
    group_cost = -np.inf
    for index in np.argsort(nominal_costs):
        if nominal_costs[index] > group_cost * (1 + _COST_TOLERANCE):
            group_cost = nominal_costs[index]
        nominal_costs[index] = group_cost
    return find_pareto_frontier(nominal_costs, errors)


def fit_power_law(costs: ArrayLike, errors: ArrayLike, min_points: int = MIN_POINTS) -> PowerLaw:
    """Fits by least squares on relative residuals, with intervals from a residual bootstrap."""
    x, y = np.asarray(costs, float), np.asarray(errors, float)
    if (cost_count := len(set(x))) < min_points:
        raise FitError(
            f"A power law needs {min_points} different costs, and there are {cost_count}."
        )
    if min(x) <= 0 or min(y) <= 0:
        raise FitError("A power law needs costs and errors above 0.")
    reference_cost = float(min(x))
    x = x / reference_cost
    exponent, floor, scale = solution = _solve_least_squares(x, y[:, None], y)
    if not scale > 0 or exponent in _EXPONENT_GRID[[0, -1]]:
        raise FitError("The error does not decrease as a power of the cost.")
    fitted = floor + scale * x**-exponent
    noise = resample_residuals(y / fitted - 1, 3, (len(x), _RESAMPLE_COUNT))
    resampled = _solve_least_squares(x, fitted[:, None] * (1 + noise), y)
    return PowerLaw(reference_cost, np.hstack([solution, resampled]))


def resample_residuals(
    residuals: np.ndarray, parameter_count: int, shape: tuple[int, int]
) -> np.ndarray:
    """Samples the centered `residuals` of a fit with replacement."""
    degrees_of_freedom = len(residuals) - parameter_count
    # With few points, the residual variance is biased low and uncertain. Student's t corrects both.
    t_quantile = special.stdtrit(degrees_of_freedom, 0.975)
    inflation = np.sqrt(len(residuals) / degrees_of_freedom) * t_quantile / special.ndtri(0.975)
    return inflation * np.random.default_rng(0).choice(residuals - residuals.mean(), shape)


def predict_largest_run(costs: ArrayLike, errors: ArrayLike) -> Estimate:
    """Predicts the error at the largest cost from a power law fitted to the other points."""
    x, y = np.asarray(costs, float), np.asarray(errors, float)
    is_smaller = x < x.max()
    return fit_power_law(x[is_smaller], y[is_smaller], MIN_POINTS - 1).predict(x.max())


def find_optimal_size(
    sizes: ArrayLike, errors: ArrayLike
) -> tuple[float, np.polynomial.Polynomial]:
    """Fits a parabola in log(size), and returns the size at its minimum and the parabola."""
    x = np.log(np.asarray(sizes, float))
    if len(set(x)) < 3:
        raise FitError(f"The fit needs 3 sizes, and there are {len(set(x))}.")
    parabola = np.polynomial.Polynomial.fit(x, np.asarray(errors, float), 2)
    if parabola.deriv(2)(0) <= 0 or not min(x) < (vertex := parabola.deriv().roots()[0]) < max(x):
        raise FitError("The optimal size is outside the range of the trials.")
    return float(np.exp(vertex)), parabola


def _solve_least_squares(x: np.ndarray, targets: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """Fits each column of `targets` by grid search over the exponent; the rest is linear."""
    design = np.stack(np.broadcast_arrays(1, x ** -_EXPONENT_GRID[:, None]), -1) / sigmas[:, None]
    targets = targets / sigmas[:, None]
    unconstrained, zero_floor = (np.linalg.pinv(a) @ targets for a in (design, design * [0, 1]))
    coefficients = np.where(unconstrained[:, :1] < 0, zero_floor, unconstrained)
    # Each solution is an orthogonal projection, so the largest one has the smallest residual.
    best = (coefficients * (design.mT @ targets)).sum(1).argmax(0)
    return np.vstack([_EXPONENT_GRID[best], coefficients[best, :, np.arange(len(best))].T])


def summarize_bootstrap(samples: np.ndarray) -> Estimate:
    low, high = np.quantile(samples[1:], _INTERVAL_QUANTILES)
    return float(samples[0]), float(low), float(high)


def format_estimate(estimate: Estimate) -> str:
    return "{:.3g} ({:.3g} to {:.3g})".format(*estimate)
