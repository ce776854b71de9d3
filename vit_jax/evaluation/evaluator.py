"""Base classes for evaluators, which compute metrics over a split."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.models.description import Model

type Batch = dict[str, Any]


class Evaluator(abc.ABC):
    """Reduces a split to metrics: each batch on the device, and their results on the host.

    An evaluator is immutable, because its compiled `compute_batch` is cached.
    """

    @abc.abstractmethod
    def compute_batch(self, model: Model, batch: Batch) -> Any:
        """Computes the outputs of one batch, under `jax.jit`.

        Args:
          model: The model to evaluate.
          batch: The transformed examples. `example_mask` is false for the rows that pad the last
            batch, and `example_index` is each example's index in the split.

        Returns:
          A pytree of arrays, which every host receives.
        """

    @abc.abstractmethod
    def update_state(self, state: Any, outputs: Any) -> Any:
        """Returns `state`, which is initially None, updated with one batch's NumPy `outputs`."""

    @abc.abstractmethod
    def compute_metrics(self, state: Any) -> dict[str, float]:
        """Returns the metrics of the split from the final `state`."""


class MeanEvaluator(Evaluator):
    """Averages per-example metrics. Memory does not grow with the split."""

    @abc.abstractmethod
    def compute_examples(self, model: Model, batch: Batch) -> dict[str, Array]:
        """Returns each metric as an array of shape (batch,)."""

    def compute_batch(self, model: Model, batch: Batch) -> dict[str, Array]:
        mask = batch["example_mask"]
        metrics = self.compute_examples(model, batch)
        sums = {name: jnp.sum(x.astype(jnp.float32), where=mask) for name, x in metrics.items()}
        return {"count": mask.sum(), **sums}

    def update_state(self, state: Any, outputs: Any) -> dict[str, float]:
        return {name: x.item() + (state[name] if state else 0) for name, x in outputs.items()}

    def compute_metrics(self, state: Any) -> dict[str, float]:
        count = state["count"]
        return {"count": count} | {name: x / count for name, x in state.items() if name != "count"}


class PerExampleEvaluator(Evaluator):
    """Gathers per-example outputs on the host, for metrics that need all of them."""

    @abc.abstractmethod
    def compute_examples(self, model: Model, batch: Batch) -> dict[str, Array]:
        """Returns arrays whose first axis is the batch."""

    @abc.abstractmethod
    def summarize_outputs(self, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        """Returns the metrics from the outputs of all examples."""

    def compute_batch(self, model: Model, batch: Batch) -> Any:
        return self.compute_examples(model, batch), batch["example_mask"]

    def update_state(self, state: Any, outputs: Any) -> list[dict[str, np.ndarray]]:
        arrays, mask = outputs
        state = state or []
        state.append({name: array[mask] for name, array in arrays.items()})
        return state

    def compute_metrics(self, state: Any) -> dict[str, float]:
        return self.summarize_outputs(concatenate_batches(state))


def concatenate_batches(batches: Any) -> Any:
    """Concatenates the corresponding arrays of a sequence of pytrees along their first axis."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
