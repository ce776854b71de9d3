"""L-infinity attacks: FGSM (Goodfellow et al., 2015) and PGD (Madry et al., 2018).

Images, noise and epsilon are in pixel units, from 0 to 255.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from vit_jax.models.description import Model

ImageBatch = Float[Array, "images height width channels"]
MultiHotLabels = Bool[Array, "images classes"]

# PGD's step sizes sum to this multiple of epsilon, which exceeds the epsilon ball's diameter.
_PGD_TOTAL_STEP_SIZE = 2.5


def run_fgsm(
    model: Model, pixels: ImageBatch, labels: MultiHotLabels, epsilons: Array
) -> dict[str, Any]:
    """Takes one signed-gradient step per epsilon. The returned noise is that of the first."""
    images = _to_pixel_units(model, pixels)
    loss_fn = functools.partial(_compute_attack_loss, model, labels)
    gradient, is_clean_correct = jax.grad(loss_fn, has_aux=True)(images)

    def is_robust(epsilon: Array) -> Array:
        return loss_fn(images + _project_noise(epsilon * jnp.sign(gradient), images, epsilon))[1]

    noise = _project_noise(epsilons[0] * jnp.sign(gradient), images, epsilons[0])
    correct = is_clean_correct[:, None] & jax.lax.map(is_robust, epsilons).T
    return _create_outputs(correct, images, noise)


def run_pgd(
    model: Model, pixels: ImageBatch, labels: MultiHotLabels, epsilon: Array, step_count: Array
) -> dict[str, Any]:
    """Runs PGD from a random start. An image counts as correct only if it is at every iterate."""
    images = _to_pixel_units(model, pixels)
    loss_fn = functools.partial(_compute_attack_loss, model, labels)

    def update_noise(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        noise, is_robust = state
        gradient, correct = jax.grad(loss_fn, has_aux=True)(images + noise)
        noise += _PGD_TOTAL_STEP_SIZE * epsilon / step_count * jnp.sign(gradient)
        return _project_noise(noise, images, epsilon), is_robust & correct

    sample_fn = functools.partial(jax.random.uniform, shape=images.shape[1:], minval=-1, maxval=1)
    initial_noise = epsilon * sample_per_image(sample_fn, model, pixels)
    state = _project_noise(initial_noise, images, epsilon), jnp.ones(len(images), bool)
    noise, is_robust = jax.lax.fori_loop(0, step_count, update_noise, state)
    return _create_outputs(is_robust & loss_fn(images + noise)[1], images, noise)


def is_correct(logits: Array, labels: MultiHotLabels) -> Bool[Array, " images"]:
    """Returns whether each image's top-1 class is one of its labels."""
    return jnp.take_along_axis(labels, logits.argmax(-1, keepdims=True), axis=-1)[:, 0]


def sample_per_image(sample_fn: Callable[[Array], Any], model: Model, pixels: ImageBatch) -> Any:
    """Calls `sample_fn` with a key derived from each image, so batching has no effect."""
    seeds = _to_pixel_units(model, pixels).astype(jnp.uint32).sum((1, 2, 3))
    return jax.vmap(lambda seed: sample_fn(jax.random.key(seed)))(seeds)


def _project_noise(noise: ImageBatch, images: ImageBatch, epsilon: Array | float) -> ImageBatch:
    """Clips `noise` to the epsilon ball, and so that `images + noise` is in the pixel range."""
    return jnp.clip(noise, jnp.maximum(-epsilon, -images), jnp.minimum(epsilon, 255 - images))


def _to_pixel_units(model: Model, pixels: ImageBatch) -> ImageBatch:
    return jnp.round(model.description.preprocessing.denormalize(pixels))


def _compute_attack_loss(
    model: Model, labels: MultiHotLabels, images: ImageBatch
) -> tuple[Array, Array]:
    """Returns the log-odds of misclassification, and whether each prediction is correct.

    The gradient has the direction of the cross-entropy gradient, but does not saturate.
    """
    logits = model(model.description.preprocessing.normalize(images)).astype(jnp.float32)
    incorrect_logit, correct_logit = (
        jax.nn.logsumexp(jnp.where(mask, logits, -1e30), -1) for mask in (~labels, labels)
    )
    return (incorrect_logit - correct_logit).sum(), is_correct(logits, labels)


def _create_outputs(correct: Array, images: ImageBatch, noise: ImageBatch) -> dict[str, Any]:
    return {"correct": correct, "image": images.astype(jnp.uint8), "noise": noise}
