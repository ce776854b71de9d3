"""Masked patch prediction, the ViT paper's self-supervised task (Sections 4.6 and B.1.2)."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.nn.initializers import zeros
from jaxtyping import Float, Int

from vit_jax.errors import UserError, create_conflict_error
from vit_jax.evaluation.evaluator import Batch, Evaluator, MeanEvaluator
from vit_jax.evaluation.step import normalize_images
from vit_jax.layers.dense import Dense
from vit_jax.layers.patches import patchify
from vit_jax.models.backbones.hybrid import HybridSpec
from vit_jax.models.description import Model
from vit_jax.models.spec import Pixels
from vit_jax.models.vit_spec import StemmedSpec, ViTSpec
from vit_jax.tasks.task import Metrics, Task

if TYPE_CHECKING:
    from vit_jax.training.config import TrainConfig

_COLOR_LEVELS = 8  # Three bits per channel.
# Fractions of the selected patches. The remainder is unchanged.
_MASKED_FRACTION, _SWAPPED_FRACTION = 0.8, 0.1
_CELLS_PER_AXIS = {"colour": 1, "colours-4x4": 4}


@dataclasses.dataclass(frozen=True)
class MaskingConfig:
    target: Literal["colour", "colours-4x4", "pixels"] = "colour"
    rate: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.rate < 1:
            raise UserError(f"masking.rate must lie between 0 and 1, not {self.rate}.")


class Corruption(NamedTuple):
    selected: Int[Array, "batch selected"]  # The patches to predict.
    sources: Int[Array, "batch patches"]  # The patch at each position, or -1 for the mask token.

    def apply(self, patches: Float[Array, "batch patches width"], mask_token: Any) -> Array:
        sources = self.sources[..., None]
        return jnp.where(sources < 0, mask_token, jnp.take_along_axis(patches, sources, axis=1))

    def gather(self, patches: Float[Array, "batch patches width"]) -> Array:
        return jnp.take_along_axis(patches, self.selected[..., None], axis=1)


def sample_corruption(batch_size: int, patch_count: int, rate: float, key: Array) -> Corruption:
    """Selects the same number of patches in each image, and swaps patches within an image."""
    priorities, actions, offsets = jax.random.uniform(key, (3, batch_size, patch_count))
    count, order = max(1, round(rate * patch_count)), jnp.argsort(priorities)
    indices = jnp.arange(patch_count)
    swapped = (indices + 1 + (offsets * (patch_count - 1)).astype(int)) % patch_count
    conditions = [actions < _MASKED_FRACTION, actions < _MASKED_FRACTION + _SWAPPED_FRACTION]
    corrupted = jnp.select(conditions, [-1, swapped], indices)
    return Corruption(order[:, :count], jnp.where(jnp.argsort(order) < count, corrupted, indices))


class PatchPredictor(nnx.Module):
    def __init__(self, spec: Any, masking: MaskingConfig, rngs: nnx.Rngs):
        self.masking = masking
        output_count = spec.patch_size**2 * spec.channels
        if masking.target in _CELLS_PER_AXIS:
            output_count = _CELLS_PER_AXIS[masking.target] ** 2 * _COLOR_LEVELS**spec.channels
        self.mask_token = nnx.Param(jnp.zeros(spec.width, jnp.float32))
        self.output = Dense(
            spec.width, output_count, rngs=rngs, dtype=spec.dtype, kernel_init=zeros
        )


@dataclasses.dataclass(frozen=True)
class MaskedPatchEvaluator(MeanEvaluator):
    """An example's corruption depends only on its index, so results are comparable."""

    def compute_examples(self, model: Model, batch: Batch) -> Metrics:
        def sample_by_index(index: Array) -> Corruption:
            key = jax.random.fold_in(jax.random.key(0), index)
            rate = model.task_head.masking.rate
            corruption = sample_corruption(1, _count_patches(model.spec), rate, key)
            return jax.tree.map(lambda x: x[0], corruption)

        corruption = jax.vmap(sample_by_index)(batch["example_index"])
        return _compute_example_metrics(model, normalize_images(model, batch), corruption, None)


@dataclasses.dataclass(frozen=True)
class MaskedPatches(Task):
    options: MaskingConfig = MaskingConfig()

    options_type: ClassVar[type] = MaskingConfig
    options_group: ClassVar[str | None] = "masking"
    needs_labels: ClassVar[bool] = False
    allows_micro_batches: ClassVar[bool] = True

    @classmethod
    def validate_config(cls, config: "TrainConfig") -> None:
        if any(config.patch_dropout):
            raise create_conflict_error("patch_dropout", f"task={config.task}")
        if config.pp.policy.mixup or config.pp.policy.cutmix:
            raise create_conflict_error("pp.mixup or pp.cutmix", f"task={config.task}")

    def __post_init__(self) -> None:
        spec, task = self.description.spec, "task=masked-patches"
        if not isinstance(spec, ViTSpec) or isinstance(spec, HybridSpec | StemmedSpec):
            family = f"a {self.description.family}"
            raise create_conflict_error(task, family, "it needs patches that do not overlap")
        if spec.pre_logits:
            raise create_conflict_error(task, "model.pre_logits", "that layer would not be trained")
        if spec.channels > 3 and self.options.target != "pixels":
            raise create_conflict_error(
                f"masking.target={self.options.target}", f"{spec.channels} channels"
            )

    def head(self, rngs: nnx.Rngs) -> nnx.Module:
        return PatchPredictor(self.description.spec, self.options, rngs)

    def loss(self, model: Model, batch: Batch, key: Array) -> tuple[Array, Metrics]:
        input_key, mask_key, model_key = jax.random.split(key, 3)
        pixels, patch_count = self.pixels(batch, input_key), _count_patches(model.spec)
        corruption = sample_corruption(len(pixels), patch_count, self.options.rate, mask_key)
        metrics = _compute_example_metrics(model, pixels, corruption, model_key)
        metrics = jax.tree.map(jnp.mean, metrics)
        return metrics.pop("loss"), metrics

    def create_evaluator(self) -> Evaluator:
        return MaskedPatchEvaluator()

    def show(self, batch: Batch) -> tuple[np.ndarray, list[str]]:
        """Draws masked patches in magenta, or in gray if the images are not RGB."""
        images, captions = super().show(batch)
        spec: Any = self.description.spec
        corruption = sample_corruption(
            len(images), _count_patches(spec), self.options.rate, jax.random.key(0)
        )
        patches = patchify(images, spec.patch_size)
        mask_color = np.resize((255, 0, 255) if spec.channels == 3 else 128, patches.shape[-1])
        corrupted = np.asarray(corruption.apply(jnp.asarray(patches), mask_color), np.uint8)
        by_row = corrupted.reshape(len(images), *spec.grid, spec.patch_size, -1).swapaxes(2, 3)
        return by_row.reshape(images.shape), captions


def quantize_colors(patches: Float[Array, "*patches size size channels"], cells: int) -> Array:
    """Returns the class of the mean color of each of a patch's `cells` x `cells` cells."""
    size, channels = patches.shape[-2:]
    pooling = np.repeat(np.eye(cells), size, axis=1).reshape(cells, size, cells).sum(-1) / size
    means = jnp.einsum("yr,xc,...rcn->...yxn", pooling, pooling, patches, precision="highest")
    levels = jnp.clip(jnp.round(means), 0, 255).astype(int) // (256 // _COLOR_LEVELS)
    return (levels * _COLOR_LEVELS ** np.arange(channels)).sum(-1).reshape(*patches.shape[:-3], -1)


def _count_patches(spec: Any) -> int:
    return spec.token_count - spec.prefix_token_count


def _compute_example_metrics(
    model: Model, pixels: Pixels, corruption: Corruption, key: Array | None
) -> Metrics:
    spec, head = model.spec, model.task_head
    # Position embeddings are added after the corruption, so that mask tokens differ by position.
    tokens = model.encode_patches(
        corruption.apply(model.patches(pixels), head.mask_token[...]), key
    )
    outputs = head.output(corruption.gather(tokens[:, spec.prefix_token_count :])).astype(
        jnp.float32
    )
    targets = corruption.gather(patchify(pixels, spec.patch_size))
    if head.masking.target == "pixels":
        return {"loss": jnp.square(outputs - targets).mean((1, 2))}
    targets = targets.reshape(*targets.shape[:2], spec.patch_size, spec.patch_size, -1)
    targets = model.description.preprocessing.denormalize(targets)
    classes = quantize_colors(targets, _CELLS_PER_AXIS[head.masking.target])
    logits = outputs.reshape(*classes.shape, -1)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, classes)
    return {"loss": losses.mean((1, 2)), "colour_top1": (logits.argmax(-1) == classes).mean((1, 2))}
