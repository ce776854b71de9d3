"""Sweep axes. A stage runs one trial for each element of the Cartesian product of its axes."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vit_jax.errors import UserError

MAX_TRIALS = 10_000


class Point(NamedTuple):
    labels: Mapping[str, Any]  # Determine the trial's name and its grouping in reports.
    settings: Mapping[str, Any]  # Config fields, by their dotted names.


Axis = Sequence[Point]


def grid(values: Mapping[str, Iterable[Any]]) -> Axis:
    """Returns the Cartesian product of `values`, such as `{"base_lr": [1e-3, 3e-3]}`."""
    lists = [_to_value_list(name, x) for name, x in values.items()]
    check_trial_count(math.prod(map(len, lists)))
    return _create_points(values, itertools.product(*lists))


def zipped(values: Mapping[str, Iterable[Any]]) -> Axis:
    """Returns an axis whose point `i` has element `i` of each list in `values`."""
    lists = {name: _to_value_list(name, x) for name, x in values.items()}
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"{name} has {len(x)}" for name, x in lists.items())
        raise UserError(f"Zipped fields need equal lengths, but {lengths}.")
    return _create_points(values, zip(*lists.values(), strict=True))


def seeds(count: int) -> Axis:
    """Returns an axis over `seed`, from 0 to `count - 1`."""
    return grid({"seed": range(count)})


def cases(label: str, settings: Mapping[Any, Mapping[str, Any]]) -> Axis:
    """Returns one point for each entry of `settings`, with its key as the value of `label`."""
    return [Point({label: name}, fields) for name, fields in settings.items()]


def random_search(count: int, ranges: Mapping[str, Any], seed: int = 0) -> Axis:
    """Samples each field from a list, or a SciPy distribution such as `loguniform(1e-4, 1e-2)`.

    A larger `count` preserves the earlier samples. Duplicate samples are dropped.
    """
    check_trial_count(count)
    rng = np.random.default_rng(seed)

    def sample_value(name: str, source: Any) -> Any:
        if not hasattr(source, "rvs"):
            return (choices := _to_value_list(name, source))[rng.integers(len(choices))]
        value = np.asarray(source.rvs(random_state=rng)).item()
        return float(f"{value:.3g}") if isinstance(value, float) else value

    samples = [[sample_value(*pair) for pair in ranges.items()] for _ in range(count)]
    return _create_points(ranges, {repr(row): row for row in samples}.values())


def check_trial_count(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise UserError(f"A sweep is limited to {MAX_TRIALS:,} trials, and this has {trials:,}.")


def _to_value_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UserError(f"Give {name} a list of values, not {values!r}.")
    if not (value_list := list(itertools.islice(values, MAX_TRIALS + 1))):
        raise UserError(f"{name} has no values to try.")
    return value_list


def _create_points(names: Iterable[str], rows: Iterable[Sequence[Any]]) -> Axis:
    return [Point(*[dict(zip(names, row, strict=True))] * 2) for row in rows]
