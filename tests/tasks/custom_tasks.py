"""Three tasks that use only the public extension points, and a dataset for them."""

import dataclasses
import json
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import vit_jax
from vit_jax.evaluation.evaluator import MeanEvaluator
from vit_jax.evaluation.step import normalize_images
from vit_jax.layers.dense import Dense
from vit_jax.tasks.task import Task


def write_boxes(directory, count=40, size=24):
    """Writes images of one white rectangle, and a table of their boxes."""
    directory.mkdir()
    rng, rows = np.random.default_rng(0), []
    for index in range(count):
        (x0, y0), (x1, y1) = rng.integers(0, 10, 2).tolist(), rng.integers(14, size, 2).tolist()
        pixels = rng.integers(40, size=(size, size, 3), dtype=np.uint8)
        pixels[y0:y1, x0:x1] = 255
        Image.fromarray(pixels).save(directory / f"{index}.png")
        rows.append(json.dumps({"path": f"{index}.png", "boxes": [x0, y0, x1, y1]}))
    (table := directory / "boxes.jsonl").write_text("\n".join(rows))
    return table


@dataclasses.dataclass(frozen=True)
class BoxOptions:
    power: float = 2.0


class BoxEvaluator(MeanEvaluator):
    def compute_examples(self, model, batch):
        boxes = model(normalize_images(model, batch)) * model.spec.image_size[0]
        return {"error": jnp.abs(boxes - batch["boxes"]).mean(-1)}


class BoxRegression(Task):
    """The config's random crops and flips move `boxes` with the image."""

    options_type = BoxOptions
    needs_labels = False
    allows_micro_batches = True
    scores = ("error",)
    higher_is_better: ClassVar = {"error": False}

    @classmethod
    def get_features(cls, options):
        return {"boxes": "float"}

    @classmethod
    def get_output_names(cls, options):
        return "x0", "y0", "x1", "y1"

    def loss(self, model, batch, key):
        errors = model(self.pixels(batch, key), key) - batch["boxes"] / model.spec.image_size[0]
        return (jnp.abs(errors) ** self.options.power).mean(), {}

    def create_evaluator(self):
        return BoxEvaluator()

    def predict_batch(self, model, batch):
        return {"box": model(normalize_images(model, batch))}


@dataclasses.dataclass(frozen=True)
class TwoViews:
    augmentation: object

    def __call__(self, example, rng):
        return {"image": np.stack([self.augmentation(example, rng)["image"] for _ in range(2)])}


class FlipInvariance(MeanEvaluator):
    def compute_examples(self, model, batch):
        pixels = normalize_images(model, batch)
        features = (model.features(x) for x in (pixels, pixels[:, :, ::-1]))
        return {"similarity": optax.cosine_similarity(*features)}


class TwoViewTask(Task):
    needs_labels = False
    scores = ("similarity",)
    higher_is_better: ClassVar = {"similarity": True}

    def create_transform(self, augmentation):
        return TwoViews(augmentation)

    def head(self, rngs):
        return Dense(self.description.spec.width, 8, rngs=rngs)

    def create_evaluator(self):
        return FlipInvariance()


def project(model, pixels, key=None):
    embeddings = model.task_head(model.features(pixels, key))
    return embeddings / jnp.sqrt(jnp.square(embeddings).sum(-1, keepdims=True) + 1e-6)


@dataclasses.dataclass(frozen=True)
class ContrastiveOptions:
    temperature: float = 0.2


class Contrastive(TwoViewTask):
    options_type = ContrastiveOptions

    def loss(self, model, batch, key):
        views = self.pixels(batch, key)
        logits = project(model, views[:, 0]) @ project(model, views[:, 1]).T
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits / self.options.temperature, jnp.arange(len(views))
        )
        return losses.mean(), {}


@dataclasses.dataclass(frozen=True)
class TeacherOptions:
    decay: float = 0.9


class EmaTeacher(TwoViewTask):
    options_type = TeacherOptions
    allows_micro_batches = True

    def init_state(self, parameters):
        return parameters

    def update_state(self, state, parameters, step):
        return optax.incremental_update(parameters, state, 1 - self.options.decay)

    def loss(self, model, batch, key, state, step):
        views = self.pixels(batch, key)
        targets = project(self.bind_weights(state, model.description), views[:, 1])
        errors = project(model, views[:, 0], key) - jax.lax.stop_gradient(targets)
        return jnp.square(errors).sum(-1).mean(), {"step_index": step}


vit_jax.register_task("box-regression", BoxRegression)
vit_jax.register_task("two-view", Contrastive)
vit_jax.register_task("ema-teacher", EmaTeacher)
