"""DINO, the self-distillation of Caron et al. (2021)."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jaxtyping import Float

from vit_jax import ops
from vit_jax.data.transforms import multi_crop
from vit_jax.data.transforms.augmentation import RandomFlip
from vit_jax.data.transforms.preprocessing import resize
from vit_jax.data.transforms.transform import Compose, Transform
from vit_jax.errors import UserError, create_conflict_error
from vit_jax.evaluation.evaluator import Batch
from vit_jax.fields import require_at_least
from vit_jax.layers.dense import Dense
from vit_jax.layers.parameters import SMALL_NORMAL, create_parameter
from vit_jax.models import weights
from vit_jax.models.cost import TRAINING_FLOPS_FACTOR, count_flops
from vit_jax.models.description import Description, Model
from vit_jax.models.weights import Weights
from vit_jax.tasks.task import Metrics, Task

if TYPE_CHECKING:
    from vit_jax.training.config import TrainConfig
    from vit_jax.training.initialization import CheckpointLoader

ViewLogits = Float[Array, "batch views outputs"]

CENTER_KEY = "dino.center"  # In the task's state, whose other entries are the teacher's weights.
_PROTOTYPE_INITIALIZER = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


@dataclasses.dataclass(frozen=True)
class DinoOptions:
    output_count: int = 65_536
    hidden_width: int = 2048
    bottleneck_width: int = 256
    freeze_fraction: float = 0.01  # Of the run, during which the last layer has no gradient.
    student_temperature: float = 0.1
    teacher_temperature: float = 0.04
    # If set, the teacher's temperature starts here, and warms up over a fraction of the run.
    initial_teacher_temperature: float | None = None
    temperature_warmup_fraction: float = 0.0
    center_momentum: float = 0.9
    global_crop_area: tuple[float, ...] = (0.4, 1.0)
    local_crop_area: tuple[float, ...] = (0.05, 0.4)
    local_crop_count: int = 8
    local_crop_size: int = 96

    def __post_init__(self) -> None:
        sizes = ("output_count", "hidden_width", "bottleneck_width", "local_crop_size")
        require_at_least(1, **{f"dino.{name}": getattr(self, name) for name in sizes})
        require_at_least(0, **{"dino.local_crop_count": self.local_crop_count})
        for name in ("student_temperature", "teacher_temperature", "initial_teacher_temperature"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"dino.{name} must be greater than 0, not {value}.")
        for name in ("freeze_fraction", "temperature_warmup_fraction", "center_momentum"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise UserError(f"dino.{name} must be from 0 to 1, not {value}.")
        for name in ("global_crop_area", "local_crop_area"):
            multi_crop.validate_area_range(f"dino.{name}", getattr(self, name))
        if bool(self.initial_teacher_temperature) != bool(self.temperature_warmup_fraction):
            raise UserError(
                "Set both dino.initial_teacher_temperature and dino.temperature_warmup_fraction, "
                "or neither."
            )
        for name in ("local_crop_area", "local_crop_size"):
            if not self.local_crop_count and getattr(self, name) != getattr(DinoOptions, name):
                raise create_conflict_error(f"dino.{name}", "dino.local_crop_count=0")


class DinoHead(nnx.Module):
    """A three-layer MLP, L2 normalization, and a weight-normalized layer with a gain of 1."""

    def __init__(self, feature_width: int, options: DinoOptions, dtype: Any, rngs: nnx.Rngs):
        def create_layer(input_width: int, output_width: int) -> Dense:
            return Dense(
                input_width, output_width, rngs=rngs, dtype=dtype, kernel_init=SMALL_NORMAL
            )

        self.input = create_layer(feature_width, options.hidden_width)
        self.hidden = create_layer(options.hidden_width, options.hidden_width)
        self.bottleneck = create_layer(options.hidden_width, options.bottleneck_width)
        shape = options.bottleneck_width, options.output_count
        self.kernel = create_parameter(_PROTOTYPE_INITIALIZER, shape, rngs)

    def __call__(self, x: Array, is_last_layer_frozen: Array | bool = False) -> Array:
        """Maps (batch, features) to cosine similarities with the columns of `kernel`."""
        for layer in (self.input, self.hidden):
            x = ops.gelu(layer(x), "exact", layer.dtype)
        x, kernel = self.bottleneck(x).astype(jnp.float32), self.kernel[...]
        kernel = jnp.where(is_last_layer_frozen, jax.lax.stop_gradient(kernel), kernel)
        # This product is float32, because the temperatures amplify its rounding error.
        return ops.einsum("ni,io->no", _normalize_l2(x, 1), _normalize_l2(kernel, 0), "float32")


@dataclasses.dataclass(frozen=True)
class Dino(Task):
    """A student predicts the outputs of its EMA teacher for other crops of the same image.

    The run's `last` weights are the student's, and its `average` weights are the teacher's.

    Attributes:
      total_steps: The length of the schedules.
      initial_momentum: The teacher's EMA decay at step 0, which is the config's `average_decay`.
    """

    options: DinoOptions = DinoOptions()
    total_steps: int = 1
    initial_momentum: float = 0.996

    options_type: ClassVar[type] = DinoOptions
    needs_labels: ClassVar[bool] = False
    allows_micro_batches: ClassVar[bool] = True  # The center changes only between steps.
    depends_on_total_steps: ClassVar[bool] = True

    @classmethod
    def validate_config(cls, config: "TrainConfig") -> None:
        task, pp = f"task={config.task}", config.pp
        augmentations = {
            f"pp.random_crop={pp.random_crop}": pp.random_crop != "inception",
            f"pp.augment={pp.augment}": pp.augment != "none",
            **{f"pp.{name}": getattr(pp, name) for name in ("mixup", "cutmix", "erase")},
        }
        for name in filter(augmentations.get, augmentations):
            raise create_conflict_error(name, task, "it has its own crops and augmentation")
        if config.weights == "best" or config.best_by:
            raise create_conflict_error("weights=best or best_by", task, "it has no evaluator")
        if not config.average_decay:
            raise UserError(
                f"{task} needs average_decay, the teacher's initial EMA decay. Set it to 0.996, "
                "and set weights=average to evaluate and load the teacher."
            )

    @classmethod
    def create(
        cls,
        description: Description,
        options: Any,
        config: "TrainConfig",
        loader: "CheckpointLoader",
    ) -> Task:
        assert config.average_decay
        return cls(description, config.pp.policy, options, config.steps, config.average_decay)

    @classmethod
    def count_example_flops(cls, description: Description, options: Any) -> int:
        task, spec = cls(description.with_spec(dtype="float32"), options=options), description.spec

        def count_view_flops(height: int, width: int) -> int:
            return count_flops(
                lambda arrays, views: _compute_view_logits(task.bind_weights(arrays), views),
                task.abstract_weights,
                jax.ShapeDtypeStruct((1, 1, height, width, spec.channels), np.float32),
            )

        size, count = options.local_crop_size, options.local_crop_count
        teacher_flops = 2 * count_view_flops(*spec.image_size)
        student_flops = teacher_flops + (count and count * count_view_flops(size, size))
        return TRAINING_FLOPS_FACTOR * student_flops + teacher_flops

    def __post_init__(self) -> None:
        spec, size = self.description.spec, self.options.local_crop_size
        if not self.options.local_crop_count or (size, size) == spec.image_size:
            return
        if not spec.is_resizable or getattr(spec, "positions", None) == "relative":
            raise create_conflict_error(
                f"dino.local_crop_size={size}",
                "a model with a fixed input size",
                "it needs dino.local_crop_count=0",
            )
        if size % spec.stride or size > min(spec.image_size):
            raise UserError(
                f"dino.local_crop_size must be a multiple of the model's stride, {spec.stride}, "
                f"and at most pp.crop, {min(spec.image_size)}, not {size}."
            )

    def create_transform(self, augmentation: Any) -> Transform:
        options, filter = self.options, self.description.preprocessing.filter
        local_size = options.local_crop_size, options.local_crop_size
        global_crop = multi_crop.RandomAreaCrop(augmentation.size, options.global_crop_area, filter)
        local_crop = multi_crop.RandomAreaCrop(local_size, options.local_crop_area, filter)
        flip = (RandomFlip(),) if augmentation.flip else ()
        shared = *flip, multi_crop.ColorJitter(), multi_crop.RandomGrayscale()
        global_views = (
            Compose((global_crop, *shared, multi_crop.RandomBlur(1.0))),
            Compose(
                (global_crop, *shared, multi_crop.RandomBlur(0.1), multi_crop.RandomSolarize())
            ),
        )
        local_view = Compose((local_crop, *shared, multi_crop.RandomBlur(0.5)))
        views = multi_crop.MultiCrop(global_views, (local_view,) * options.local_crop_count)
        crops = (global_crop, local_crop) if options.local_crop_count else (global_crop,)
        min_length = max(crop.source_length for crop in crops)
        return Compose((multi_crop.DecodeImage(augmentation.reader, min_length), views))

    def show(self, batch: Batch) -> tuple[np.ndarray, list[str]]:
        """Draws both global crops and one local crop of each example."""
        size, images, captions = self.description.spec.image_size, [], []
        for index, views in enumerate(batch["image"]):
            images += list(views)
            captions += ["global crop 1", "global crop 2"]
            if self.options.local_crop_count:
                images.append(resize(batch["local_images"][index, 0], size, "bilinear"))
                captions.append("local crop")
        return super().show({"image": np.stack(images)})[0], captions

    def head(self, rngs: nnx.Rngs) -> nnx.Module:
        spec = self.description.spec
        structure, shapes = weights.get_abstract_model(self.description)
        features = jax.eval_shape(
            lambda arrays, pixels: structure(arrays).features(pixels),
            shapes,
            spec.get_input_spec(1),
        )
        return DinoHead(features.shape[-1], self.options, spec.dtype, rngs)

    def init_state(self, parameters: Weights) -> Weights:
        return parameters | {CENTER_KEY: jnp.zeros(self.options.output_count, jnp.float32)}

    def loss(  # type: ignore[override]
        self, model: Model, batch: Batch, key: Array, state: Weights, step: Array
    ) -> tuple[Array, Metrics]:
        options, normalize = self.options, self.description.preprocessing.normalize
        groups = [normalize(batch[name]) for name in ("image", "local_images") if name in batch]
        is_frozen = step < round(options.freeze_fraction * self.total_steps)
        student_logits = [
            _compute_view_logits(model, views, group_key, is_frozen)
            for views, group_key in zip(groups, jax.random.split(key, len(groups)), strict=True)
        ]
        teacher = self.bind_weights(_select_teacher_weights(state), model.description)
        teacher_logits = _compute_view_logits(teacher, groups[0])
        temperature = self.compute_teacher_temperature(step)
        targets = jax.nn.softmax((teacher_logits - state[CENTER_KEY]) / temperature)
        predictions = jnp.concatenate(student_logits, axis=1) / options.student_temperature
        return _compute_cross_view_loss(targets, jax.nn.log_softmax(predictions)), {
            "teacher_entropy": jax.scipy.special.entr(targets).sum(-1).mean(),
            "mean_teacher_logits": teacher_logits.mean((0, 1)),
        }

    def update_state(  # type: ignore[override]
        self, state: Weights, parameters: Weights, step: Array, metrics: Metrics
    ) -> Weights:
        # The momentum follows a cosine from `initial_momentum` to 1.
        cosine = jnp.cos(jnp.pi * step / self.total_steps)
        step_size = (1 - self.initial_momentum) * (1 + cosine) / 2
        teacher = {
            name: x + step_size * (parameters[name] - x)
            for name, x in _select_teacher_weights(state).items()
        }
        center = optax.incremental_update(
            metrics["mean_teacher_logits"], state[CENTER_KEY], 1 - self.options.center_momentum
        )
        return teacher | {CENTER_KEY: jnp.asarray(center)}

    def get_average_weights(self, state: Weights) -> Weights:
        return _select_teacher_weights(state)

    def compute_teacher_temperature(self, step: Array) -> Array | float:
        initial, final = self.options.initial_teacher_temperature, self.options.teacher_temperature
        if initial is None:
            return final
        progress = step / (self.options.temperature_warmup_fraction * self.total_steps)
        return initial + (final - initial) * jnp.minimum(progress, 1)


def _compute_view_logits(
    model: Model,
    views: Float[Array, "batch views height width channels"],
    key: Array | None = None,
    is_last_layer_frozen: Array | bool = False,
) -> ViewLogits:
    # The batch axis stays outermost, so that flattening preserves its sharding.
    features = model.extract_features(views.reshape(-1, *views.shape[2:]), key).pooled
    return model.task_head(features, is_last_layer_frozen).reshape(*views.shape[:2], -1)


def _compute_cross_view_loss(targets: ViewLogits, log_probabilities: ViewLogits) -> Array:
    """Averages the cross-entropy over pairs of different views. Global views come first."""
    cross_entropies = -jnp.einsum("btk,bsk->bts", targets, log_probabilities, precision="highest")
    _, target_count, view_count = cross_entropies.shape
    return cross_entropies.mean(0).mean(where=np.eye(target_count, view_count) == 0)


def _select_teacher_weights(state: Weights) -> Weights:
    return {name: array for name, array in state.items() if name != CENTER_KEY}


def _normalize_l2(x: Array, axis: int) -> Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis, keepdims=True), 1e-24))
