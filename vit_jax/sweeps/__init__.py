"""Hyperparameter sweeps: the API from which an experiment file builds its `Experiment`."""

from vit_jax.reports.views import IsoFlops, Plot, Robustness, ScalingLaw, Table
from vit_jax.sweeps import actions, presets
from vit_jax.sweeps.axes import Point, cases, grid, random_search, seeds, zipped
from vit_jax.sweeps.experiment import Experiment, Stage

__all__ = [
    "Experiment",
    "IsoFlops",
    "Plot",
    "Point",
    "Robustness",
    "ScalingLaw",
    "Stage",
    "Table",
    "actions",
    "cases",
    "grid",
    "presets",
    "random_search",
    "seeds",
    "zipped",
]
