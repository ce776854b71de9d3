"""Classification metrics and top-k predictions."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.errors import UserError
from vit_jax.evaluation.evaluator import Batch, PerExampleEvaluator
from vit_jax.evaluation.step import EvalStepFn, normalize_images
from vit_jax.models.description import Model

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "identity": jax.nn.identity,
}


@dataclasses.dataclass(frozen=True)
class AccuracyEvaluator(PerExampleEvaluator):
    """Single-label metrics. `balanced` is the mean accuracy of the classes that occur."""

    def compute_examples(self, model: Model, batch: Batch) -> dict[str, Array]:
        logits, labels = _compute_logits(model, batch), batch["label"]
        is_binary = logits.shape[-1] == 1
        log_probabilities = jax.nn.log_sigmoid(logits) if is_binary else jax.nn.log_softmax(logits)
        top_values, top_classes = _select_top_k(log_probabilities, 5)
        is_correct = logits >= 0 if is_binary else top_classes == labels[:, None]
        return {
            "label": labels,
            "top1": is_correct[:, 0],
            "top5": is_correct.any(1),
            "loss": -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1)[:, 0],
            "guess": top_classes[:, 0],
            "probability": jnp.exp(top_values[:, 0]),
        }

    def summarize_outputs(self, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        counts = np.bincount(outputs["label"])
        correct_counts = np.bincount(outputs["label"], outputs["top1"])
        return {
            "count": len(outputs["label"]),
            "top1": float(outputs["top1"].mean()),
            "top5": float(outputs["top5"].mean()),
            "balanced": float((correct_counts[counts > 0] / counts[counts > 0]).mean()),
            "loss": float(outputs["loss"].mean(dtype=np.float64)),
        }


@dataclasses.dataclass(frozen=True)
class MultiLabelEvaluator(PerExampleEvaluator):
    """Multi-label metrics. A top class is correct if it is among the example's labels.

    `balanced` is the mean recall at a probability of 0.5, and `map` the mean average precision.

    Attributes:
      skip_unlabeled: If true, examples without labels are excluded, as in ImageNet-ReaL.
    """

    skip_unlabeled: bool = False

    def compute_examples(self, model: Model, batch: Batch) -> dict[str, Array]:
        return {"logits": _compute_logits(model, batch), "labels": batch["label"]}

    def summarize_outputs(self, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        from sklearn.metrics import average_precision_score  # Slow to import.

        selected = outputs["labels"].any(1) if self.skip_unlabeled else slice(None)
        logits, labels = outputs["logits"][selected], outputs["labels"][selected]
        if not (is_present := labels.any(0)).any():
            raise UserError("No image in this split has a label.")
        top_classes = np.argsort(-logits, axis=1, kind="stable")[:, :5]
        is_correct = np.take_along_axis(labels, top_classes, axis=1)
        recalls = (labels & (logits > 0)).sum(0)[is_present] / labels.sum(0)[is_present]
        precisions = [
            average_precision_score(labels[:, k], logits[:, k]) for k in np.flatnonzero(is_present)
        ]
        return {
            "count": len(labels),
            "top1": float(is_correct[:, 0].mean()),
            "top5": float(is_correct.any(1).mean()),
            "balanced": float(recalls.mean()),
            "loss": float(np.logaddexp(0, np.where(labels, -logits, logits)).sum(1).mean()),
            "map": float(np.mean(precisions)),
        }


@functools.cache
def create_top_k_fn(k: int) -> EvalStepFn:
    """Returns a function that computes the probabilities and indices of the top `k` classes."""

    def compute_top_k(model: Model, pixels: Array, _: Array) -> tuple[Array, Array]:
        activation = _ACTIVATIONS[model.description.output_activation]
        return _select_top_k(activation(model(pixels).astype(jnp.float32)), k)

    return compute_top_k


def require_trained_head(model: Model) -> None:
    """Raises UserError if `model` has no head, or one whose kernel is all zeros."""
    if not model.description.spec.num_classes:
        problem = "have no head"
    elif not any(np.any(np.asarray(x)) for x in jax.tree.leaves(model.head) if x.ndim > 1):
        problem = "have a head that is all zeros"
    else:
        return
    raise UserError(
        f"These weights {problem}, so they cannot predict. Fine-tune them, or use embed."
    )


def _compute_logits(model: Model, batch: Batch) -> Array:
    return model(normalize_images(model, batch)).astype(jnp.float32)


def _select_top_k(scores: Array, k: int) -> tuple[Array, Array]:
    values, indices = jax.lax.top_k(scores, min(k, scores.shape[-1]))
    return values, indices
