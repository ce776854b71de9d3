"""The masked autoencoder (MAE) of He et al. (2022)."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from vit_jax.data.transforms.augmentation import RandomFlip
from vit_jax.data.transforms.multi_crop import DecodeImage, RandomAreaCrop, validate_area_range
from vit_jax.data.transforms.randaugment import RandAugment
from vit_jax.data.transforms.transform import Compose, Transform
from vit_jax.errors import UserError, create_conflict_error
from vit_jax.evaluation.evaluator import Batch, Evaluator, MeanEvaluator
from vit_jax.evaluation.step import normalize_images
from vit_jax.fields import require_at_least
from vit_jax.layers.attention import SelfAttention
from vit_jax.layers.block import Block
from vit_jax.layers.dense import Dense
from vit_jax.layers.mlp import Mlp
from vit_jax.layers.norms import LayerNorm
from vit_jax.layers.parameters import SMALL_NORMAL, create_parameter
from vit_jax.layers.patches import patchify
from vit_jax.layers.positions import pad_prefix_embeddings
from vit_jax.layers.stack import run_layers
from vit_jax.models.backbone import Tokens
from vit_jax.models.backbones.axial import AxialSpec
from vit_jax.models.backbones.hybrid import HybridSpec
from vit_jax.models.cost import TRAINING_FLOPS_FACTOR, count_flops
from vit_jax.models.description import Description, Model
from vit_jax.models.spec import Pixels
from vit_jax.models.vit_spec import AttentionFreeSpec, StemmedSpec, ViTSpec
from vit_jax.tasks.task import Metrics, Task

if TYPE_CHECKING:
    from vit_jax.training.config import TrainConfig

PatchIndices = Int[Array, "batch visible"]
PatchPixels = Float[Array, "batch patches values"]

_DECODER_MLP_RATIO = 4
_VARIANCE_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class MaeOptions:
    mask_ratio: float = 0.75
    normalize_targets: bool = True
    decoder_depth: int = 8
    decoder_width: int = 512
    decoder_heads: int = 16
    crop_area: tuple[float, ...] = ()  # If set, the area range of `pp.random_crop=inception`.

    def __post_init__(self) -> None:
        if not 0 < self.mask_ratio < 1:
            raise UserError(f"mae.mask_ratio must be between 0 and 1, not {self.mask_ratio}.")
        sizes = ("decoder_depth", "decoder_width", "decoder_heads")
        require_at_least(1, **{f"mae.{name}": getattr(self, name) for name in sizes})
        if self.decoder_width % math.lcm(4, self.decoder_heads):
            raise UserError(
                f"mae.decoder_width={self.decoder_width} must be divisible by 4 and by "
                f"mae.decoder_heads={self.decoder_heads}."
            )
        if self.crop_area:
            validate_area_range("mae.crop_area", self.crop_area)


class MaeDecoder(nnx.Module):
    """Predicts the pixels of every patch from the encoder's output tokens."""

    def __init__(self, spec: Any, options: MaeOptions, rngs: nnx.Rngs):
        width, dtype, epsilon = options.decoder_width, spec.dtype, spec.norm_epsilon

        def create_block() -> Block:
            attention = SelfAttention(width, options.decoder_heads, rngs=rngs, dtype=dtype)
            mlp = Mlp(width, _DECODER_MLP_RATIO * width, rngs=rngs, dtype=dtype, gelu=spec.gelu)
            return Block(width, attention, mlp, epsilon=epsilon)

        self.projection = Dense(spec.width, width, rngs=rngs, dtype=dtype)
        self.mask_token = create_parameter(SMALL_NORMAL, (width,), rngs)
        self.blocks = nnx.List([create_block() for _ in range(options.decoder_depth)])
        self.norm = LayerNorm(width, epsilon=epsilon)
        self.output = Dense(width, spec.patch_size**2 * spec.channels, rngs=rngs, dtype=dtype)

    def __call__(self, tokens: Tokens, visible: PatchIndices, spec: ViTSpec) -> PatchPixels:
        """`spec` is the encoder's, and supplies the current grid, `scan` and `remat`."""
        prefix_count, x = spec.prefix_token_count, self.projection(tokens).astype(jnp.float32)
        masked = jnp.broadcast_to(self.mask_token[...], (math.prod(spec.grid), x.shape[-1]))
        patches = jax.vmap(lambda indices, rows: masked.at[indices].set(rows))(
            visible, x[:, prefix_count:]
        )
        positions = pad_prefix_embeddings(
            compute_decoder_positions(spec, x.shape[-1]), prefix_count
        )
        x = jnp.concatenate([x[:, :prefix_count], patches], axis=1) + positions
        x = run_layers(
            lambda x, block: block(x), x, list(self.blocks), scan=spec.scan, remat=spec.remat
        )
        return self.output(self.norm(x[:, prefix_count:])).astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class MaeEvaluator(MeanEvaluator):
    """Seeds each mask with the example's index, so it is independent of the step and batch size."""

    options: MaeOptions

    def compute_examples(self, model: Model, batch: Batch) -> Metrics:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), batch["example_index"])
        visible = sample_visible_patches(keys, model.spec, self.options.mask_ratio)
        pixels = normalize_images(model, batch)
        return {"loss": compute_example_losses(model, pixels, visible, self.options)}


@dataclasses.dataclass(frozen=True)
class Mae(Task):
    """The encoder receives only the visible patches, and a decoder reconstructs the others."""

    options: MaeOptions = MaeOptions()

    options_type: ClassVar[type] = MaeOptions
    needs_labels: ClassVar[bool] = False
    allows_micro_batches: ClassVar[bool] = True

    @classmethod
    def validate_config(cls, config: "TrainConfig") -> None:
        task, pp = f"task={config.task}", config.pp
        if any(config.patch_dropout):
            raise create_conflict_error("patch_dropout", task, "mae.mask_ratio drops the patches")
        if pp.policy.mixup or pp.policy.cutmix:
            raise create_conflict_error("pp.mixup or pp.cutmix", task)
        if config.task_options.crop_area and pp.random_crop != "inception":
            raise create_conflict_error("mae.crop_area", f"pp.random_crop={pp.random_crop}")

    @classmethod
    def count_example_flops(cls, description: Description, options: Any) -> int:
        task = cls(description.with_spec(dtype="float32"), options=options)
        spec: Any = description.spec
        visible = np.zeros((1, _count_visible_patches(spec, options.mask_ratio)), np.int32)
        return TRAINING_FLOPS_FACTOR * count_flops(
            lambda arrays, pixels: reconstruct_patches(
                task.bind_weights(arrays), pixels, jnp.asarray(visible)
            ),
            task.abstract_weights,
            spec.get_input_spec(1),
        )

    def __post_init__(self) -> None:
        spec, task = self.description.spec, "task=mae"
        unsupported = HybridSpec | StemmedSpec | AxialSpec | AttentionFreeSpec
        if not isinstance(spec, ViTSpec) or isinstance(spec, unsupported):
            family = f"a {self.description.family}"
            raise create_conflict_error(task, family, "its layers need the full patch grid")
        spec.require_unordered_patches()
        layers_after_pooling = {
            "model.pre_logits": spec.pre_logits,
            "model.pool=map": spec.pool == "map",
            "model.final_norm=pooled": spec.final_norm == "pooled",
        }
        for name in filter(layers_after_pooling.get, layers_after_pooling):
            raise create_conflict_error(task, name, "that layer would not be trained")
        if not _count_visible_patches(spec, self.options.mask_ratio):
            raise UserError(
                f"mae.mask_ratio={self.options.mask_ratio} masks all {math.prod(spec.grid)} "
                "patches. Lower it, or raise pp.crop."
            )
        if self.options.normalize_targets and spec.patch_size**2 * spec.channels == 1:
            raise create_conflict_error("mae.normalize_targets", "patches of one value")

    def create_transform(self, augmentation: Any) -> Transform:
        if not self.options.crop_area:
            return augmentation
        preprocessing = self.description.preprocessing
        crop = RandomAreaCrop(augmentation.size, self.options.crop_area, preprocessing.filter)
        transforms: list[Transform] = [DecodeImage(augmentation.reader, crop.source_length), crop]
        if augmentation.flip:
            transforms.append(RandomFlip())
        if self.policy.operations != "none":
            transforms.append(RandAugment(self.policy, preprocessing))
        return Compose(tuple(transforms))

    def head(self, rngs: nnx.Rngs) -> nnx.Module:
        return MaeDecoder(self.description.spec, self.options, rngs)

    def loss(self, model: Model, batch: Batch, key: Array) -> tuple[Array, Metrics]:
        input_key, mask_key, model_key = jax.random.split(key, 3)
        pixels = self.pixels(batch, input_key)
        keys = jax.random.split(mask_key, len(pixels))
        visible = sample_visible_patches(keys, model.spec, self.options.mask_ratio)
        return compute_example_losses(model, pixels, visible, self.options, model_key).mean(), {}

    def create_evaluator(self) -> Evaluator:
        return MaeEvaluator(self.options)

    def show(self, batch: Batch) -> tuple[np.ndarray, list[str]]:
        """Draws masked patches in gray."""
        images, captions = super().show(batch)
        spec: Any = self.description.spec
        keys = jax.random.split(jax.random.key(0), len(images))
        visible = sample_visible_patches(keys, spec, self.options.mask_ratio)
        mask = np.asarray(_compute_mask(visible, spec)).reshape(-1, *spec.grid, 1)
        mask = mask.repeat(spec.patch_size, axis=1).repeat(spec.patch_size, axis=2)
        return np.where(mask, np.uint8(128), images), captions


def sample_visible_patches(keys: Array, spec: ViTSpec, mask_ratio: float) -> PatchIndices:
    """Samples the same number of distinct patch indices with each of `keys`."""
    count = max(1, _count_visible_patches(spec, mask_ratio))  # `scales` may reduce the grid.
    return jax.vmap(lambda key: jax.random.permutation(key, math.prod(spec.grid)))(keys)[:, :count]


def reconstruct_patches(
    model: Model, pixels: Pixels, visible: PatchIndices, key: Array | None = None
) -> PatchPixels:
    """Returns the decoder's prediction for every patch, in raster order."""
    tokens = model.encode_patches(model.patches(pixels), key, patch_indices=visible)
    return model.task_head(tokens, visible, model.spec)


def compute_example_losses(
    model: Model,
    pixels: Pixels,
    visible: PatchIndices,
    options: MaeOptions,
    key: Array | None = None,
) -> Float[Array, " batch"]:
    """Returns each example's mean squared error over the patches that are not in `visible`."""
    targets = patchify(pixels, model.spec.patch_size)
    if options.normalize_targets:
        variance = targets.var(-1, ddof=1, keepdims=True)
        targets = (targets - targets.mean(-1, keepdims=True)) / (
            variance + _VARIANCE_EPSILON
        ) ** 0.5
    errors = jnp.square(reconstruct_patches(model, pixels, visible, key) - targets).mean(-1)
    return errors.mean(-1, where=_compute_mask(visible, model.spec))


def compute_decoder_positions(spec: ViTSpec, width: int) -> Float[np.ndarray, "patches width"]:
    """Returns MAE's sine-cosine table: the column's features, and then the row's.

    The exponents of its frequencies exclude 1, unlike those of `compute_sincos_2d_embeddings`.
    """
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4, endpoint=False)
    extents = zip(spec.grid, spec.full_grid or spec.grid, strict=True)
    rows, columns = (np.linspace(0, extent - 1, length) for length, extent in extents)
    angles = (np.outer(coordinates, frequencies) for coordinates in np.meshgrid(columns, rows))
    return np.hstack([wave(x) for x in angles for wave in (np.sin, np.cos)]).astype(np.float32)


def _count_visible_patches(spec: ViTSpec, mask_ratio: float) -> int:
    return int(math.prod(spec.grid) * (1 - mask_ratio))


def _compute_mask(visible: PatchIndices, spec: ViTSpec) -> Array:
    """Returns a boolean (batch, patches) array that is true for masked patches."""
    return (visible[..., None] != jnp.arange(math.prod(spec.grid))).all(1)
