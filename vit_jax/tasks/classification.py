"""Single-label and multi-label classification, with optional distillation."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vit_jax.data.dataset import Split
from vit_jax.errors import create_conflict_error
from vit_jax.evaluation.accuracy import AccuracyEvaluator, MultiLabelEvaluator, create_top_k_fn
from vit_jax.evaluation.evaluator import Batch, Evaluator
from vit_jax.fields import require_at_least
from vit_jax.models.description import Description, Model
from vit_jax.models.weights import Weights
from vit_jax.tasks import mixing
from vit_jax.tasks.distillation import DistillationConfig, Teacher, load_teacher
from vit_jax.tasks.task import Metrics, Task

if TYPE_CHECKING:
    from vit_jax.evaluation.runner import Runner
    from vit_jax.training.config import TrainConfig
    from vit_jax.training.initialization import CheckpointLoader

LossName = Literal["auto", "softmax", "sigmoid"]


class Prediction(TypedDict):
    index: int
    label: str
    probability: float


@dataclasses.dataclass(frozen=True)
class ClassificationOptions:
    loss: LossName = "auto"
    label_smoothing: float = 0.0
    distill: DistillationConfig = DistillationConfig()


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    options: ClassificationOptions = ClassificationOptions()
    teacher: Teacher | None = None
    class_weights: tuple[float, ...] = ()

    options_type: ClassVar[type] = ClassificationOptions
    options_group: ClassVar[str | None] = ""
    scores: ClassVar[tuple[str, ...]] = ("top1", "top5", "balanced", "loss", "map")
    allows_micro_batches: ClassVar[bool] = True

    @classmethod
    def create(
        cls,
        description: Description,
        options: Any,
        config: "TrainConfig",
        loader: "CheckpointLoader",
    ) -> Task:
        task = cls(description, config.pp.policy, options)
        if description.multi_label and options.loss == "softmax":
            raise create_conflict_error("loss=softmax", "multi-label data")
        if not (teacher_name := options.distill.teacher):
            has_token = getattr(description.spec, "distillation", "none") != "none"
            if has_token and not config.is_transfer:
                raise create_conflict_error(
                    "A new model with a distillation token", "distill.teacher=none"
                )
            return task
        if cls.loss is not Classification.loss:
            raise create_conflict_error("distill", f"task={config.task}", "it has its own loss")
        if task.uses_sigmoid:
            raise create_conflict_error("distill.teacher", "loss=sigmoid or multi-label data")
        teacher = load_teacher(teacher_name, loader, description)
        return dataclasses.replace(task, teacher=teacher)

    @property
    def uses_sigmoid(self) -> bool:
        """If true, the loss is per-class sigmoid cross-entropy instead of softmax."""
        return self.description.multi_label or self.options.loss == "sigmoid"

    def constants(self) -> dict[str, Weights]:
        return {"teacher": self.teacher.checkpoint.weights} if self.teacher else {}

    def loss(
        self, model: Model, batch: Batch, key: Array, teacher: Weights | None = None
    ) -> tuple[Array, Metrics]:
        input_key, model_key = jax.random.split(key)
        pixels, targets = self.prepare_inputs(batch, input_key)
        if self.teacher is None or teacher is None:
            return self.compute_label_loss(model(pixels, model_key), targets)
        if getattr(self.description.spec, "distillation", None) == "head":
            logits, distillation_logits = model.compute_head_logits(pixels, model_key)
        else:
            logits = distillation_logits = model(pixels, model_key)
        label_loss, metrics = self.compute_label_loss(logits, targets)
        teacher_logits = self.teacher.compute_logits(teacher, pixels, self.description)
        teacher_loss = self.options.distill.compute_loss(distillation_logits, teacher_logits)
        loss = label_loss + self.options.distill.weight * (teacher_loss - label_loss)
        return loss, metrics | {"label_loss": label_loss, "teacher_loss": teacher_loss}

    def prepare_inputs(self, batch: Batch, key: Array) -> tuple[Array, mixing.Targets]:
        """Returns the normalized pixels and the target distributions, after mixup and CutMix."""
        erase_key, mix_key = jax.random.split(key)
        pixels, policy = self.pixels(batch, erase_key), self.policy
        targets = self._encode_labels(batch["label"])
        if policy.mixup or policy.cutmix:
            return mixing.mix_examples(pixels, targets, policy.mixup, policy.cutmix, mix_key)
        return pixels, targets

    def _encode_labels(self, labels: Array) -> mixing.Targets:
        if self.description.multi_label:
            return labels.astype(jnp.float32)
        return jax.nn.one_hot(labels, self.description.spec.num_classes)

    @property
    def has_output_loss(self) -> bool:
        return not (self.teacher or self._overrides_inputs_or_loss(Classification))

    def compute_output_loss(self, outputs: Array, batch: Batch) -> tuple[Array, Metrics]:
        return self.compute_label_loss(outputs, self._encode_labels(batch["label"]))

    def compute_label_loss(self, logits: Array, targets: mixing.Targets) -> tuple[Array, Metrics]:
        logits = logits.astype(jnp.float32)
        smoothed = optax.smooth_labels(targets, self.options.label_smoothing)
        if self.uses_sigmoid:
            losses = optax.sigmoid_binary_cross_entropy(logits, smoothed).sum(-1)
        else:
            losses = optax.softmax_cross_entropy(logits, smoothed)
        if self.class_weights:
            losses *= (targets * np.array(self.class_weights, np.float32)).sum(-1)
        top1 = jnp.take_along_axis(targets, logits.argmax(-1, keepdims=True), axis=-1)
        return losses.mean(), {"top1": top1.mean()}

    def create_evaluator(self) -> Evaluator:
        return MultiLabelEvaluator() if self.description.multi_label else AccuracyEvaluator()

    def evaluate(self, split: Split, infer: "Runner") -> dict[str, float]:
        if np.ndim(split[0]["label"]) and not self.description.multi_label:
            # A softmax always predicts a class, so it is not scored on images without labels.
            return infer.evaluate(split, MultiLabelEvaluator(skip_unlabeled=True))
        return super().evaluate(split, infer)

    def predict(self, split: Split, infer: "Runner", top_k: int = 5) -> list[list[Prediction]]:
        require_at_least(1, top_k=top_k)
        probabilities, indices = infer(split, create_top_k_fn(top_k))
        labels = self.description.labels
        return [
            [Prediction(index=i, label=labels[i], probability=p) for i, p in zip(*row, strict=True)]
            for row in zip(indices.tolist(), probabilities.tolist(), strict=True)
        ]

    def show(self, batch: Batch) -> tuple[np.ndarray, list[str]]:
        pixels, targets = jax.device_get(jax.jit(self.prepare_inputs)(batch, jax.random.key(0)))
        captions = map(functools.partial(_format_caption, self.description.labels), targets)
        return self.description.preprocessing.to_image(pixels), list(captions)


def _format_caption(class_names: tuple[str, ...], target: np.ndarray) -> str:
    indices = sorted(np.flatnonzero(target > 0.005), key=lambda index: -target[index])
    return " + ".join(
        class_names[i] + ("" if target[i] > 0.995 else f" {target[i]:.0%}") for i in indices
    )
