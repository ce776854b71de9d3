"""Trains a linear probe on features that the frozen backbone computes once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.data.dataset import Example, Split
from vit_jax.data.loader import Batch, Batches, create_training_loader
from vit_jax.data.transforms.randaugment import AugmentationConfig
from vit_jax.data.transforms.transform import Transform
from vit_jax.evaluation.runner import Runner
from vit_jax.evaluation.step import normalize_images
from vit_jax.models import weights
from vit_jax.models.backbone import Backbone
from vit_jax.models.description import Description, Model
from vit_jax.models.vit import ViT
from vit_jax.models.weights import Weights
from vit_jax.training.data import create_transform
from vit_jax.training.phases import Phase, find_phase
from vit_jax.training.step import FEATURES_KEY

if TYPE_CHECKING:
    from vit_jax.training.program import TrainProgram


def find_cache_obstacle(program: "TrainProgram") -> str | None:
    """Returns why a linear probe must run the backbone in every step, or None if it need not."""
    config, spec = program.config, program.description.spec
    structure, shapes = weights.get_abstract_model(program.description)
    obstacles = {
        f"pp.random_crop={config.pp.random_crop} is random": config.pp.random_crop != "none",
        "pp has random augmentation": config.pp.policy != AugmentationConfig(),
        "patch_dropout is random": any(config.patch_dropout),
        **{
            f"model.{name} is random": value
            for name, value in vars(spec).items()
            if name.endswith("dropout") or name == "stochastic_depth"
        },
        f"the loss of task={config.task} needs the image": not program.task.has_output_loss,
        "the model's outputs are not head(features)": not _has_plain_head(structure(shapes)),
        "the run is too short to reuse them": config.steps * config.batch
        <= program.example_count * len(program.phases) * (1 + config.pp.flip),
    }
    return next(filter(obstacles.get, obstacles), None)


def get_abstract_features(description: Description) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of the cached features of a batch of one image."""
    # The head's kernel has the width of the features, so this does not trace the backbone.
    kernel = weights.get_abstract_model(description)[1]["head.kernel"]
    return jax.ShapeDtypeStruct((1, kernel.shape[0]), np.float32)


def create_feature_loader(
    program: "TrainProgram",
    parameters: Weights,
    split: Split,
    steps: range,
    local_indices: range,
    shard_batch: Callable[[Batch], Batch],
    balanced_labels: np.ndarray | None,
) -> Batches:
    """Computes the features of `split`, and loads them with the image loader's order and flips."""
    config = program.config
    transforms = {
        phase.steps: functools.partial(
            _read_example, _compute_features(program, phase, parameters, split), config.pp.flip
        )
        for phase in program.phases
        if phase.steps.stop > steps.start
    }
    return create_training_loader(
        Split(len(split), lambda index: {"index": index}),
        lambda step: transforms[find_phase(program.phases, step).steps],
        batch_size=config.batch,
        seed=config.seed,
        steps=steps,
        local_indices=local_indices,
        balanced_labels=balanced_labels,
        shard_batch=shard_batch,
        workers=1,
    )


def _has_plain_head(model: Model) -> bool:
    has_one_head = hasattr(getattr(model, "head", None), "kernel") and not hasattr(
        model, "distillation_head"
    )
    return has_one_head and type(model).__call__ in (Backbone.__call__, ViT.__call__)


def _compute_features(
    program: "TrainProgram", phase: Phase, parameters: Weights, split: Split
) -> dict[str, np.ndarray]:
    """Returns the transformed examples, with (views, width) features in place of each image."""
    config, task = program.config, program.task
    unflipped = dataclasses.replace(config, pp=dataclasses.replace(config.pp, flip=False))
    transform: Transform = create_transform(unflipped, task, phase.description.spec.image_size)
    runner = Runner(
        task.bind_weights(parameters, phase.description),
        batch=config.batch_eval,
        workers=config.workers,
        mesh=program.mesh,
        wrap_transform=lambda _: transform,
    )
    return runner.collect_outputs(split, _BATCH_FUNCTIONS[config.pp.flip])


def _replace_images(flip: bool, model: Model, batch: Batch) -> Batch:
    pixels = normalize_images(model, batch)
    views = jnp.stack([pixels, pixels[:, :, ::-1]] if flip else [pixels], axis=1)
    features = model.features(views.reshape(-1, *pixels.shape[1:])).astype(jnp.float32)
    targets = {x: y for x, y in batch.items() if x != "image" and not x.startswith("example_")}
    return targets | {FEATURES_KEY: features.reshape(*views.shape[:2], -1)}


# Compiled programs are cached by the identity of their function.
_BATCH_FUNCTIONS = {flip: functools.partial(_replace_images, flip) for flip in (False, True)}


def _read_example(
    columns: dict[str, np.ndarray], flip: bool, example: Example, rng: Any
) -> Example:
    row = {name: column[example["index"]] for name, column in columns.items()}
    is_flipped = flip and rng.random() < 0.5  # The draw that `RandomFlip` makes.
    return row | {FEATURES_KEY: row[FEATURES_KEY][int(is_flipped)]}
