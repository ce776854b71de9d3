"""Measures accuracy under adversarial attacks and perturbations, and shape bias."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.analysis import attacks, perturbations, shape_bias
from vit_jax.console import log_info
from vit_jax.data.dataset import Split
from vit_jax.errors import UserError
from vit_jax.evaluation.intervals import compute_wilson_interval
from vit_jax.evaluation.runner import Runner
from vit_jax.models.description import Model

_NOISE_EXAMPLE_COUNT = 4
_OUTPUT_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
}


class ProportionEstimate(TypedDict):
    """A binomial proportion, as stored in robustness.json."""

    hits: int
    count: int
    share: float  # hits / count.
    low: float  # The bounds of the 95% Wilson score interval.
    high: float


def estimate_proportion(hits: int, count: int) -> ProportionEstimate:
    """Returns the proportion `hits / count` with its confidence interval."""
    low, high = compute_wilson_interval(hits, count)
    return ProportionEstimate(
        hits=hits, count=count, share=hits / count, low=float(low), high=float(high)
    )


class NoiseSummary:
    """Accumulates the mean power spectrum of adversarial noise, and the first few examples."""

    def __init__(self) -> None:
        self._examples: list[tuple[np.ndarray, np.ndarray]] = []
        self._power_sum: Any = 0
        self._image_count = 0

    def add_batch(self, images: np.ndarray, noise: np.ndarray) -> None:
        self._examples = [*self._examples, *zip(images, noise, strict=True)][:_NOISE_EXAMPLE_COUNT]
        spectra = np.fft.fftshift(np.fft.fft2(noise, axes=(1, 2), norm="ortho"), axes=(1, 2))
        self._power_sum += np.square(np.abs(spectra)).mean(-1).sum(0)
        self._image_count += len(images)

    def to_arrays(self, attack_name: str) -> dict[str, np.ndarray]:
        if not self._image_count:
            return {}
        images, noise = map(np.stack, zip(*self._examples, strict=True))
        arrays = {"images": images, "noise": noise, "spectrum": self._power_sum / self._image_count}
        return {f"{attack_name}_{name}": array for name, array in arrays.items()}


def measure_robustness(
    model: Model,
    split: Split,
    *,
    epsilons: Sequence[float],
    pgd_count: int,
    pgd_steps: int,
    batch_size: int | None,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Measures top-1 accuracy under FGSM, PGD, tile shuffling and occlusion.

    Args:
      model: A classifier.
      split: Shuffled examples with multi-hot boolean labels.
      epsilons: L-infinity bounds in pixel units, in increasing order.
      pgd_count: The number of labeled examples that PGD uses.
      pgd_steps: The number of PGD iterations.
      batch_size: Images per step.

    Returns:
      The accuracies for robustness.json, and the arrays for noise.npz.
    """
    log_info(f"Evaluating tile shuffling and occlusion on {len(split):,} images.")
    outputs = Runner(model, batch_size)(split, perturbations.evaluate_perturbations)
    # As in `eval`, unlabeled images are excluded, since no prediction for them is correct.
    if not len(labeled := np.flatnonzero(outputs["has_label"])):
        raise UserError("No image in this split has a label.")
    correct, pgd_subset = np.flatnonzero(outputs["clean"]), labeled[:pgd_count]

    def create_curve(levels: Sequence[float], hits: Any, count: int = len(labeled)) -> list[Any]:
        return [
            {"level": level, **estimate_proportion(int(hit_count), count)}
            for level, hit_count in zip(levels, hits, strict=True)
        ]

    run_attack = functools.partial(_run_attack, model, split, batch_size=batch_size)
    fgsm_noise, pgd_noise = NoiseSummary(), NoiseSummary()
    log_info(f"Running FGSM on {len(correct):,} correctly classified images.")
    fgsm_correct = run_attack(correct, fgsm_noise, attacks.run_fgsm, np.array(epsilons, np.float32))
    fgsm_hits = fgsm_correct.reshape(-1, len(epsilons)).sum(0)
    pgd_indices = np.intersect1d(correct, pgd_subset)
    pgd_hits = list(_count_pgd_hits(run_attack, pgd_indices, pgd_noise, epsilons, pgd_steps))
    grid_sizes = perturbations.get_grid_sizes(model.description.spec.image_size)
    results = {
        "clean": estimate_proportion(len(correct), len(labeled)),
        "fgsm": create_curve([0, *epsilons], [len(correct), *fgsm_hits]),
        "pgd": create_curve([0, *epsilons], pgd_hits, len(pgd_subset)),
        "pgd_steps": pgd_steps,
        "shuffled": create_curve([1, *grid_sizes], [len(correct), *outputs["shuffled"].sum(0)]),
        "hidden": create_curve(
            [0, *perturbations.OCCLUSION_FRACTIONS], [len(correct), *outputs["occluded"].sum(0)]
        ),
    }
    return results, fgsm_noise.to_arrays("fgsm") | pgd_noise.to_arrays("pgd")


def _count_pgd_hits(
    run_attack: Callable[..., np.ndarray],
    indices: np.ndarray,
    noise: NoiseSummary,
    epsilons: Sequence[float],
    step_count: int,
) -> Iterator[int]:
    """Yields the number of correct images without an attack, and then at each epsilon.

    The epsilon balls are nested, so each attack runs only on the images that are still correct.
    """
    yield len(indices)
    for epsilon in epsilons:
        if len(indices):
            log_info(f"Running PGD with epsilon {epsilon:g} on {len(indices):,} images.")
            summary = noise if epsilon == epsilons[0] else None
            arguments = np.float32(epsilon), np.int32(step_count)
            indices = indices[run_attack(indices, summary, attacks.run_pgd, *arguments)]
        yield len(indices)


def _run_attack(
    model: Model,
    split: Split,
    indices: np.ndarray,
    summary: NoiseSummary | None,
    attack_fn: Callable[..., Any],
    *arguments: Any,
    batch_size: int | None,
) -> np.ndarray:
    """Returns whether each example at `indices` is still classified correctly."""
    if not len(indices):
        return np.zeros(0, bool)
    correct, subset = [], split.take(indices)
    for outputs in Runner(model, batch_size).iterate_outputs(subset, attack_fn, *arguments):
        correct.append(outputs["correct"])
        if summary:
            summary.add_batch(outputs["image"], outputs["noise"])
    return np.concatenate(correct)


def measure_shape_bias(
    model: Model, paths: Sequence[str], category_matrix: np.ndarray, batch_size: int | None
) -> dict[str, Any]:
    """Measures the fraction of shape predictions among those that match the shape or texture.

    Args:
      model: A classifier.
      paths: Cue-conflict image files.
      category_matrix: From `shape_bias.create_category_matrix`.
      batch_size: Images per step.

    Returns:
      The prediction counts under `cues`, and `shape_bias`, which is None if no cue was matched.
    """
    log_info(f"Measuring shape bias on {len(paths):,} images.")
    split = Split(len(paths), lambda index: {"image": paths[index], "label": 0})
    predictions = Runner(model, batch_size)(split, _predict_category, category_matrix)
    cues = np.array([shape_bias.parse_cues(path) for path in paths])
    shape_count, texture_count = (predictions[:, None] == cues).sum(0).tolist()
    cue_count = shape_count + texture_count
    return {
        "cues": {"shape": shape_count, "texture": texture_count, "neither": len(paths) - cue_count},
        "shape_bias": estimate_proportion(shape_count, cue_count) if cue_count else None,
    }


def _predict_category(
    model: Model, pixels: jax.Array, _: Any, category_matrix: jax.Array
) -> jax.Array:
    activation = _OUTPUT_ACTIVATIONS[model.description.output_activation]
    probabilities = activation(model(pixels).astype(np.float32))
    return jnp.dot(probabilities, category_matrix, precision="highest").argmax(-1)
