"""Runs a model over a split in batches, on all devices."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from vit_jax import console
from vit_jax.data.codecs.images import ImageLike, Pixels
from vit_jax.data.dataset import Example, Split
from vit_jax.data.loader import create_evaluation_loader
from vit_jax.data.transforms.evaluation import EvalTransform
from vit_jax.data.transforms.transform import Transform
from vit_jax.data.value_range import warn_if_range_is_missing
from vit_jax.data.workers import get_default_worker_count
from vit_jax.evaluation.evaluator import Batch, Evaluator, concatenate_batches
from vit_jax.evaluation.step import BatchFn, EvalStepFn, compile_batch_fn, compile_eval_step
from vit_jax.fields import require_at_least
from vit_jax.models import weights
from vit_jax.models.acceleration import precast_model_weights
from vit_jax.models.description import Description, Model
from vit_jax.runtime import hardware, sharding


@dataclasses.dataclass(frozen=True)
class Runner:
    """A model, with the options for running it over splits.

    Attributes:
      model: The model to run.
      batch: The global batch size. By default it depends on the devices.
      upright: Whether to apply EXIF orientation.
      workers: The number of data loading workers.
      mesh: The devices. By default, all of them.
      wrap_transform: Builds a task's evaluation transform from the model's own.
      on_evaluated: Receives the evaluator and its final state after each `evaluate`.
    """

    model: Model
    batch: int | None = None
    upright: bool = True
    workers: int | None = None
    mesh: Mesh | None = None
    wrap_transform: Callable[[Transform], Transform] = lambda transform: transform
    on_evaluated: Callable[[Evaluator, Any], None] = lambda evaluator, state: None

    def __call__(self, split: Split, step_fn: EvalStepFn, *arguments: Any) -> Any:
        """Returns `step_fn(model, pixels, labels, *arguments)` of each example, in NumPy."""
        return concatenate_batches(self.iterate_outputs(split, step_fn, *arguments))

    def iterate_outputs(self, split: Split, step_fn: EvalStepFn, *arguments: Any) -> Iterator[Any]:
        """Yields the same outputs as a call, one batch at a time."""
        forward = compile_eval_step(step_fn, self._mesh)
        images = split.map(_select_image_and_label)
        return map(_remove_padding, self._run(images, forward, self._transform, *arguments))

    def collect_outputs(self, split: Split, batch_fn: BatchFn) -> Any:
        """Returns `batch_fn(model, batch)` of each example after the task's transform."""
        forward = compile_batch_fn(batch_fn, self._mesh)
        batches = self._run(split, forward, self.wrap_transform(self._transform))
        return concatenate_batches(map(_remove_padding, batches))

    def evaluate(self, split: Split, evaluator: Evaluator) -> dict[str, float]:
        """Returns the metrics of `evaluator` over `split`."""
        forward, state = _compile_evaluator(evaluator, self._mesh), None
        for outputs, _ in self._run(split, forward, self.wrap_transform(self._transform)):
            state = evaluator.update_state(state, outputs)
        self.on_evaluated(evaluator, state)
        return evaluator.compute_metrics(state)

    @property
    def _mesh(self) -> Mesh:
        return self.mesh or sharding.make_mesh()

    @property
    def _transform(self) -> Transform:
        return create_eval_transform(self.model.description, self.upright)

    def _run(
        self, split: Split, forward: Any, transform: Transform, *arguments: Any
    ) -> Iterator[tuple[Any, int]]:
        """Yields each batch's outputs, and the number of examples from its start to the end."""
        require_at_least(1, batch=self.batch)
        model, mesh, description = self.model, self._mesh, self.model.description
        warn_if_range_is_missing(description.preprocessing, split)
        batch_size = self.batch or mesh.size * (8 if jax.default_backend() == "cpu" else 128)
        batch_size = mesh.size * math.ceil(min(batch_size, len(split)) / mesh.size)
        if len(split) > batch_size and mesh.size == 1 and description.spec.dtype != "float32":
            model = precast_model_weights(model)
        structure, arrays = weights.split_model(model)
        arrays = sharding.shard_state(arrays, mesh)

        def dispatch_batches(batches: Iterator[Batch]) -> Iterator[Any]:
            pending: collections.deque[Any] = collections.deque()
            for batch in batches:
                pending.append(forward(structure, arrays, batch, *arguments))
                if len(pending) > hardware.get_dispatch_depth():
                    yield jax.device_get(pending.popleft())
            yield from jax.device_get(list(pending))

        hint = f"Lower --batch (batch_eval in a config) from {batch_size}."
        loader = create_evaluation_loader(
            split,
            transform,
            batch_size=batch_size,
            shard_batch=functools.partial(sharding.shard_batch, mesh=mesh),
            local_indices=sharding.get_local_batch_indices(batch_size),
            workers=self.workers
            or get_default_worker_count(len(split), description.spec.image_size),
        )
        with hardware.translate_out_of_memory_errors(hint), loader as batches:
            remaining_counts = range(len(split), 0, -batch_size)
            outputs = console.track_progress(
                dispatch_batches(batches), "Images", len(remaining_counts)
            )
            yield from zip(outputs, remaining_counts, strict=True)


def create_eval_transform(description: Description, upright: bool = True) -> EvalTransform:
    """Returns the transform that decodes, resizes and crops images for a model."""
    spec = description.spec
    return EvalTransform(description.preprocessing, spec.image_size, spec.channels, upright)


def preprocess_image(description: Description, image: ImageLike) -> Pixels:
    """Returns `image` at the model's input size, on the scale 0 to 255."""
    return create_eval_transform(description)({"image": image}, None)["image"]


@functools.lru_cache(maxsize=64)
def _compile_evaluator(evaluator: Evaluator, mesh: Mesh) -> Any:
    """Equal evaluators share a program, which their bound methods would not."""
    return compile_batch_fn(evaluator.compute_batch, mesh)


def _select_image_and_label(example: Example) -> Example:
    return {"image": example["image"], "label": example.get("label", -1)}


def _remove_padding(result: tuple[Any, int]) -> Any:
    outputs, remaining_count = result
    return jax.tree.map(operator.itemgetter(slice(remaining_count)), outputs)
