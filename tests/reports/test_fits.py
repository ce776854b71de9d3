import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import curve_fit

from vit_jax.reports import fits

COSTS = np.geomspace(1e17, 1e21, 10)


def create_noisy_errors(exponent, floor, seed, noise=0.02):
    errors = floor + 30 * (COSTS / COSTS[0]) ** -exponent
    return errors * (1 + noise * np.random.default_rng(seed).normal(size=len(COSTS)))


@pytest.mark.parametrize(("exponent", "floor"), [(0.2, 5), (0.35, 9), (0.7, 2)])
def test_exponent_interval_has_at_least_90_percent_coverage(exponent, floor):
    actual = np.array(
        [
            fits.fit_power_law(COSTS, create_noisy_errors(exponent, floor, s)).exponent
            for s in range(30)
        ]
    )
    assert np.mean((actual[:, 1] <= exponent) & (exponent <= actual[:, 2])) >= 0.9
    assert np.median(actual[:, 0]) == pytest.approx(exponent, rel=0.05)
    assert np.median(actual[:, 2] - actual[:, 1]) < 0.5 * exponent


def test_power_law_matches_scipy_curve_fit():
    errors = create_noisy_errors(0.3, 6, 0)
    law, x = fits.fit_power_law(COSTS, errors), COSTS / COSTS[0]
    expected, _ = curve_fit(lambda x, b, c, a: c + a * x**-b, x, errors, (0.5, 1, 10), sigma=errors)
    np.testing.assert_allclose(law.parameters[:, 0], expected, rtol=0.01)


def test_largest_run_is_held_out_from_its_prediction():
    errors = create_noisy_errors(0.3, 6, 1, noise=0.005)
    predicted = fits.predict_largest_run(COSTS, errors)
    assert predicted[0] == pytest.approx(errors[-1], rel=0.03)
    assert fits.predict_largest_run(COSTS, [*errors[:-1], 99]) == predicted


@pytest.mark.parametrize(
    ("costs", "errors", "message"),
    [
        ([1, 2, 3, 4, 4], [5, 4, 3, 2, 2], "needs 5 different costs, and there are 4"),
        ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], "does not decrease"),
        ([1, 2, 3, 4, 5], [4, 3, 2, 1, 0], "above 0"),
    ],
)
def test_invalid_points_raise_fit_error(costs, errors, message):
    with pytest.raises(fits.FitError, match=message):
        fits.fit_power_law(costs, errors)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=12))
def test_pareto_frontier_is_the_non_dominated_set(points):
    actual = [points[index] for index in fits.find_pareto_frontier(*zip(*points, strict=True))]
    dominated = {p for p in points for q in points if q != p and q[0] <= p[0] and q[1] <= p[1]}
    assert actual == sorted(set(points) - dominated)


def test_optimal_size_is_the_vertex_and_is_not_extrapolated():
    sizes = np.geomspace(1e5, 1e8, 5)
    assert fits.find_optimal_size(sizes, np.log(sizes / 2e6) ** 2)[0] == pytest.approx(2e6)
    with pytest.raises(fits.FitError, match="outside"):
        fits.find_optimal_size(sizes, np.log(sizes / 1e9) ** 2)
