"""The interface between the trainer and an objective."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array

from vit_jax.checkpoints.resizing import resize_position_tables
from vit_jax.data.dataset import FeatureType, Split
from vit_jax.data.transforms.randaugment import AugmentationConfig
from vit_jax.data.transforms.transform import Transform
from vit_jax.evaluation.evaluator import Batch, Evaluator
from vit_jax.evaluation.step import normalize_images
from vit_jax.models import weights
from vit_jax.models.cost import TRAINING_FLOPS_FACTOR, estimate_cost
from vit_jax.models.description import Description, Model
from vit_jax.models.weights import Weights
from vit_jax.tasks import mixing

if TYPE_CHECKING:
    from vit_jax.evaluation.runner import Runner
    from vit_jax.training.config import TrainConfig
    from vit_jax.training.initialization import CheckpointLoader

TASK_HEAD_PREFIX = "task_head."

type Metrics = dict[str, Array]
type LossOutput = tuple[Array, Metrics] | tuple[Array, Metrics, Array]


class ParameterScale(NamedTuple):
    """The optimizer updates `x`, where the parameter is `offset + scale * x`."""

    offset: Any
    scale: Any


@dataclasses.dataclass(frozen=True)
class NoOptions:
    """The options of a task that has none."""


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """An objective, with its data, state, metrics and predictions. Only `loss` is required.

    Attributes:
      description: The model's family, spec, preprocessing and output names.
      policy: The augmentation settings.
      options: An instance of `options_type`.
      options_type: A frozen dataclass of the task's config fields.
      options_group: The config group that holds them. By default it is the task's registered
        name, with underscores for hyphens. An empty string is the top level.
      needs_labels: If true, batches have a `label`, and the head has one output per class.
      scores: The metrics of `evaluate`. The first selects the best checkpoint.
      higher_is_better: The direction of each score. Accuracies and `*loss` need no entry.
      allows_micro_batches: True if `loss` is a mean of independent terms, so that accumulating
        over micro-batches is exact. It is not inherited, because a subclass may change the loss.
      depends_on_total_steps: True if the task has a schedule over the run's length. Such a run
        cannot be extended in place.
    """

    description: Description
    policy: AugmentationConfig = AugmentationConfig()
    options: Any = NoOptions()

    options_type: ClassVar[type] = NoOptions
    options_group: ClassVar[str | None] = None
    needs_labels: ClassVar[bool] = True
    scores: ClassVar[tuple[str, ...]] = ("loss",)
    higher_is_better: ClassVar[Mapping[str, bool]] = {}
    allows_micro_batches: ClassVar[bool] = False
    depends_on_total_steps: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.allows_micro_batches = vars(cls).get("allows_micro_batches", False)

    # Configuration.

    @classmethod
    def validate_config(cls, config: "TrainConfig") -> None:
        """Raises UserError for settings that the task would ignore or cannot follow."""
        return None

    @classmethod
    def get_features(cls, options: Any) -> Mapping[str, FeatureType]:
        """Returns the features to read from the dataset, in addition to `image` and `label`."""
        return {}

    @classmethod
    def get_output_names(cls, options: Any) -> tuple[str, ...]:
        """Returns the outputs of the model's head, for a task without labels. () is no head."""
        return ()

    @classmethod
    def resolve_options(cls, options: Any, train: Split) -> Any:
        """Returns `options` with values computed from the training split, once per run."""
        return options

    @classmethod
    def create(
        cls,
        description: Description,
        options: Any,
        config: "TrainConfig",
        loader: "CheckpointLoader",
    ) -> "Task":
        """Returns the task of a training run. `loader` reads other models, such as a teacher."""
        return cls(description, config.pp.policy, options)

    @classmethod
    def count_example_flops(cls, description: Description, options: Any) -> int:
        """Returns the FLOPs of the forward and backward passes over one training example."""
        return TRAINING_FLOPS_FACTOR * estimate_cost(description).flops

    # Data.

    def create_transform(self, augmentation: Transform) -> Transform:
        """Returns the training transform, given the one that the config's `pp` describes."""
        return augmentation

    def create_eval_transform(self, preprocessing: Transform) -> Transform:
        """Returns the evaluation transform. In `predict`, its examples have only an `image`."""
        return preprocessing

    def pixels(self, batch: Batch, key: Array) -> Array:
        """Returns `batch["image"]`, normalized and with random erasing applied."""
        pixels = self.description.preprocessing.normalize(batch["image"])
        return (
            mixing.erase_randomly(pixels, self.policy.erase, key) if self.policy.erase else pixels
        )

    def show(self, batch: Batch) -> tuple[np.ndarray, list[str]]:
        """Returns the uint8 images and the captions of batch.png."""
        pixels = np.asarray(self.pixels(batch, jax.random.key(0)))
        pixels = pixels.reshape(-1, *pixels.shape[-3:])  # An example may have several views.
        return self.description.preprocessing.to_image(pixels), [""] * len(pixels)

    # Training.

    @abc.abstractmethod
    def loss(self, model: Model, batch: Batch, key: Array) -> LossOutput:
        """Computes the loss of a batch, under `jax.jit`.

        An override also receives each of `constants()` as a keyword argument, and `state` (see
        `init_state`) and `step` if it has parameters with those names.

        Args:
          model: The model, with the layers of `head` as `model.task_head`.
          batch: The stacked outputs of the training transform.
          key: A random key, which depends on the seed, the step and the micro-batch.

        Returns:
          The mean loss and a dictionary of scalar metrics. An optional third value is the number
          of terms in the mean, such as boxes, by which micro-batches are weighted.
        """

    @property
    def has_output_loss(self) -> bool:
        """If true, `loss` without augmentation equals `compute_output_loss` of the outputs."""
        return False

    def compute_output_loss(self, outputs: Array, batch: Batch) -> LossOutput:
        """Computes the loss from the head's `outputs`, for a probe on cached features."""
        raise NotImplementedError

    def _overrides_inputs_or_loss(self, base: type) -> bool:
        names = ("loss", "pixels", "prepare_inputs", "create_transform")
        return any(getattr(type(self), x, None) is not getattr(base, x, None) for x in names)

    def head(self, rngs: nnx.Rngs) -> nnx.Module | None:
        """Returns training-only layers, which a run saves and a loaded model omits."""
        return None

    def constants(self) -> dict[str, Weights]:
        """Returns weights that are neither trained nor saved, by keyword argument of `loss`."""
        return {}

    def get_parameter_scales(self) -> dict[str, ParameterScale]:
        """Returns the parameters that are initialized and optimized in other units, by name."""
        return {}

    def init_state(self, parameters: Weights) -> Weights:
        """Returns a flat dictionary of arrays that is checkpointed and has no gradient."""
        return {}

    def update_state(self, state: Weights, parameters: Weights, step: Array) -> Weights:
        """Returns the next state, given the `parameters` after the update of `step`.

        An override with a parameter named `metrics` also receives the metrics of `loss`, averaged
        over micro-batches. They may then include non-scalar arrays, which are not logged.
        """
        return state

    def get_average_weights(self, state: Weights) -> Weights | None:
        """Returns weights that replace the EMA of `average_decay`, such as a teacher's."""
        return None

    def bind_weights(self, parameters: Weights, description: Description | None = None) -> Model:
        """Builds a model from flat parameters, such as an EMA teacher's.

        Args:
          parameters: The weights of the model at its full resolution, and of the task's head.
          description: The model to build, such as `model.description` in `loss`, whose
            resolution may be lower. By default it is the task's.

        Returns:
          The model, with its `task_head` if `parameters` has one.
        """
        description = description or self.description
        resized = resize_position_tables(parameters, self.description.spec, description)
        model = weights.get_abstract_model(description)[0](resized)
        head_parameters = {
            name.removeprefix(TASK_HEAD_PREFIX): array
            for name, array in parameters.items()
            if name.startswith(TASK_HEAD_PREFIX)
        }
        if (structure := self.abstract_head[0]) and head_parameters:
            model.task_head = structure(head_parameters)
        return model

    @functools.cached_property
    def abstract_head(self) -> tuple[weights.ModelStructure | None, Weights]:
        """The structure and the parameter shapes of `head`."""
        head = nnx.eval_shape(lambda: self.head(nnx.Rngs(0)))
        return weights.split_model(head) if head else (None, {})

    @property
    def abstract_weights(self) -> Weights:
        """The parameter shapes of the model and of `head`."""
        head = {TASK_HEAD_PREFIX + name: x for name, x in self.abstract_head[1].items()}
        return weights.get_abstract_model(self.description)[1] | head

    # Evaluation and prediction.

    def create_evaluator(self) -> Evaluator | None:
        """Returns the evaluator that computes `scores`."""
        return None

    def evaluate(self, split: Split, infer: "Runner") -> dict[str, float]:
        """Returns the metrics of a split. Override it for metrics that need several passes."""
        return infer.evaluate(split, self._evaluator) if self._evaluator else {}

    @functools.cached_property
    def _evaluator(self) -> Evaluator | None:
        return self.create_evaluator()  # Reusing the instance reuses its compiled program.

    def predict_batch(self, model: Model, batch: Batch) -> dict[str, Array]:
        """Returns arrays with a row for each example, under `jax.jit`."""
        pixels = normalize_images(model, batch)
        if self.description.spec.num_classes:
            return {"values": model(pixels).astype(np.float32)}
        return {"features": model.features(pixels).astype(np.float32)}

    def predict(self, split: Split, infer: "Runner") -> list[Any]:
        """Returns a JSON-serializable prediction for each example."""
        outputs = infer.collect_outputs(split, self.predict_batch)
        return [{name: x[i].tolist() for name, x in outputs.items()} for i in range(len(split))]
