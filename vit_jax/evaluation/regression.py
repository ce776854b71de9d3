"""Regression metrics."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.evaluation.evaluator import Batch, PerExampleEvaluator
from vit_jax.evaluation.step import normalize_images
from vit_jax.models.description import Model


@dataclasses.dataclass(frozen=True)
class RegressionEvaluator(PerExampleEvaluator):
    """RMSE, MAE and R² of `batch["targets"]`, each averaged over targets as in scikit-learn.

    With several targets, each also has its own metrics, such as `rmse/NAME`.
    """

    target_names: tuple[str, ...]

    def compute_examples(self, model: Model, batch: Batch) -> dict[str, Array]:
        predicted = model(normalize_images(model, batch)).astype(jnp.float32)
        return {"predicted": predicted, "expected": batch["targets"]}

    def summarize_outputs(self, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        expected = outputs["expected"].astype(np.float64)
        errors = outputs["predicted"] - expected
        squared_error, variance = np.square(errors).mean(0), expected.var(0)
        # A constant target has an R² of 1 if it is predicted exactly, and of 0 otherwise.
        unexplained = np.divide(
            squared_error, variance, out=np.sign(squared_error), where=variance > 0
        )
        by_target = {
            "rmse": np.sqrt(squared_error),
            "mae": np.abs(errors).mean(0),
            "r2": 1 - unexplained,
        }
        metrics = {"count": len(expected)} | {x: float(y.mean()) for x, y in by_target.items()}
        if len(self.target_names) > 1:
            for index, target in enumerate(self.target_names):
                metrics |= {f"{x}/{target}": float(y[index]) for x, y in by_target.items()}
        return metrics
