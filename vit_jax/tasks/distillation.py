"""Knowledge distillation from a frozen teacher, as in DeiT (Touvron et al., 2021)."""

import dataclasses
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.checkpoints.resizing import adapt_checkpoint
from vit_jax.data.labels import match_classes
from vit_jax.errors import UserError
from vit_jax.evaluation.accuracy import require_trained_head
from vit_jax.models.description import Description
from vit_jax.models.spec import Pixels
from vit_jax.models.weights import Weights, get_abstract_model

if TYPE_CHECKING:
    from vit_jax.training.initialization import CheckpointLoader


@dataclasses.dataclass(frozen=True)
class DistillationConfig:
    teacher: str | None = None
    kind: Literal["hard", "soft"] = "hard"
    weight: float = 0.5  # Of the teacher's loss. The label loss has weight `1 - weight`.
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.weight <= 1 and self.temperature > 0):
            raise UserError("distill.weight must be from 0 to 1, and distill.temperature above 0.")

    def compute_loss(self, logits: Array, teacher_logits: Array) -> Array:
        logits, temperature = logits.astype(jnp.float32), self.temperature
        if self.kind == "hard":
            labels = teacher_logits.argmax(-1)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        student, teacher = (jax.nn.log_softmax(x / temperature) for x in (logits, teacher_logits))
        return temperature**2 * optax.losses.kl_divergence_with_log_targets(student, teacher).mean()


@dataclasses.dataclass(frozen=True)
class Teacher:
    checkpoint: Checkpoint
    class_indices: tuple[int, ...]  # The teacher's index of each of the student's classes.

    def compute_logits(self, parameters: Weights, pixels: Pixels, student: Description) -> Array:
        """Runs the teacher on the student's augmented pixels, resized and renormalized."""
        teacher = self.checkpoint.description
        images = student.preprocessing.denormalize(pixels)
        images = jax.image.resize(images, (len(images), *teacher.spec.input_shape), "bilinear")
        logits = get_abstract_model(teacher)[0](parameters)(teacher.preprocessing.normalize(images))
        return logits[:, jnp.array(self.class_indices)].astype(jnp.float32)


def load_teacher(name: str, loader: "CheckpointLoader", student: Description) -> Teacher:
    """Reads a model with the student's channels and dtype, and matches their classes."""
    checkpoint = adapt_checkpoint(
        loader.read(name), channels=student.spec.channels, dtype=student.spec.dtype
    )
    if not loader.with_weights and not student.class_names:
        return Teacher(checkpoint, (0,) * student.spec.num_classes)
    try:
        if loader.with_weights:
            copy = dataclasses.replace(checkpoint, weights=dict(checkpoint.weights))
            require_trained_head(copy.to_model())
        class_indices = match_classes(student.labels, checkpoint.description.labels)
    except UserError as error:
        raise UserError(f"distill.teacher={name} cannot teach these classes. {error}") from error
    return Teacher(checkpoint, tuple(class_indices))
