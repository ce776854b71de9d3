"""Regression of one or several float targets."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vit_jax.data.dataset import Example, FeatureType, Split
from vit_jax.data.transforms.transform import Compose, Transform
from vit_jax.errors import UserError, create_conflict_error
from vit_jax.evaluation.evaluator import Batch, Evaluator
from vit_jax.evaluation.regression import RegressionEvaluator
from vit_jax.models import weights
from vit_jax.models.description import Model
from vit_jax.tasks.task import Metrics, ParameterScale, Task

if TYPE_CHECKING:
    from vit_jax.evaluation.runner import Runner
    from vit_jax.training.config import TrainConfig

_LOSSES = {"mse": jnp.square, "mae": jnp.abs, "huber": optax.huber_loss}
_MAX_STATISTICS_EXAMPLES = 10_000


@dataclasses.dataclass(frozen=True)
class RegressionOptions:
    targets: tuple[str, ...] = ()
    loss: Literal["mse", "mae", "huber"] = "mse"
    # Of each target. By default they are computed from the training split.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if len({name.casefold() for name in self.targets}) < len(self.targets):
            raise UserError(f"regression.targets has a duplicate: {', '.join(self.targets)}.")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (0, len(self.targets)):
                raise UserError(f"regression.{name} needs one value per target, not {values}.")
        if not all(value > 0 for value in self.std):
            raise UserError(f"regression.std must be greater than 0, not {self.std}.")


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """The head predicts targets in their own units, and is optimized in standardized units.

    A saved or exported model therefore needs no post-processing, and the learning rate does not
    depend on the targets' scale.
    """

    options: RegressionOptions = RegressionOptions()

    options_type: ClassVar[type] = RegressionOptions
    options_group: ClassVar[str | None] = "regression"
    needs_labels: ClassVar[bool] = False
    # R² comes first, because it weights targets with different units equally.
    scores: ClassVar[tuple[str, ...]] = ("r2", "rmse", "mae")
    higher_is_better: ClassVar[Mapping[str, bool]] = {"r2": True, "rmse": False, "mae": False}
    allows_micro_batches: ClassVar[bool] = True

    @classmethod
    def validate_config(cls, config: "TrainConfig") -> None:
        if config.pp.policy.mixup or config.pp.policy.cutmix:
            raise create_conflict_error("pp.mixup or pp.cutmix", f"task={config.task}")

    @classmethod
    def get_features(cls, options: Any) -> Mapping[str, FeatureType]:
        return dict.fromkeys(cls.get_output_names(options), "float")

    @classmethod
    def get_output_names(cls, options: Any) -> tuple[str, ...]:
        if not options.targets:
            raise UserError("Name the columns to predict: --config.regression.targets=A,B.")
        return options.targets

    @classmethod
    def resolve_options(cls, options: Any, train: Split) -> Any:
        count = min(len(train), _MAX_STATISTICS_EXAMPLES)
        sample = train.take(np.linspace(0, len(train) - 1, count).astype(int))
        values = np.stack([_stack_targets(options.targets, sample[i]) for i in range(count)])
        mean, std = values.mean(0, np.float64), values.std(0, np.float64)
        for name, value in zip(options.targets, options.std or std, strict=True):
            if not value:
                raise UserError(f"The target '{name}' is constant in the training split.")
        return dataclasses.replace(
            options,
            mean=options.mean or tuple(mean.tolist()),
            std=options.std or tuple(std.tolist()),
        )

    @property
    def _std(self) -> np.ndarray:
        return np.array(self.options.std or 1, np.float32)  # It is unresolved in a dry run.

    def create_transform(self, augmentation: Transform) -> Transform:
        return Compose((functools.partial(_select_targets, self.options.targets), augmentation))

    def create_eval_transform(self, preprocessing: Transform) -> Transform:
        return self.create_transform(preprocessing)

    def get_parameter_scales(self) -> dict[str, ParameterScale]:
        names = weights.get_abstract_model(self.description)[1]
        if "head.bias" not in names:
            raise UserError("task=regression needs a model whose head is one Dense layer.")
        mean, std = np.array(self.options.mean or 0, np.float32), self._std
        scales = {}
        for head in ("head", "distillation_head"):
            if f"{head}.bias" in names:
                scales[f"{head}.kernel"] = ParameterScale(0, std)
                scales[f"{head}.bias"] = ParameterScale(mean, std)
        return scales

    def loss(self, model: Model, batch: Batch, key: Array) -> tuple[Array, Metrics]:
        input_key, model_key = jax.random.split(key)
        return self.compute_output_loss(model(self.pixels(batch, input_key), model_key), batch)

    @property
    def has_output_loss(self) -> bool:
        return not self._overrides_inputs_or_loss(Regression)

    def compute_output_loss(self, outputs: Array, batch: Batch) -> tuple[Array, Metrics]:
        errors = outputs.astype(jnp.float32) - batch["targets"]
        losses = _LOSSES[self.options.loss](errors / self._std)
        return losses.mean(), {"mae": jnp.abs(errors).mean()}

    def create_evaluator(self) -> Evaluator:
        return RegressionEvaluator(self.options.targets)

    def predict(self, split: Split, infer: "Runner") -> list[dict[str, dict[str, float]]]:
        rows = infer.collect_outputs(split, self.predict_batch)["values"].tolist()
        return [{"values": dict(zip(self.options.targets, row, strict=True))} for row in rows]

    def show(self, batch: Batch) -> tuple[np.ndarray, list[str]]:
        captions = [", ".join(f"{value:.6g}" for value in row) for row in batch["targets"]]
        return super().show(batch)[0], captions


def _stack_targets(names: tuple[str, ...], example: Example) -> np.ndarray:
    for name in names:
        if shape := np.shape(example[name]):
            raise UserError(f"The target '{name}' must be one number, but has shape {shape}.")
    return np.array([example[name] for name in names], np.float32)


def _select_targets(names: tuple[str, ...], example: Example, _: Any) -> Example:
    """Runs before geometric transforms, which would treat a column named `depth` as a map."""
    if names[0] not in example:
        return {"image": example["image"]}
    return {"image": example["image"], "targets": _stack_targets(names, example)}
