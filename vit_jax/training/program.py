"""A config and its task on a mesh: the shapes of the state and batches, and the initial state."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from vit_jax.checkpoints.checkpoint import get_shapes
from vit_jax.checkpoints.resizing import resize_position_tables
from vit_jax.data.dataset import Example
from vit_jax.data.loader import stack_examples
from vit_jax.errors import UserError, format_suggestion
from vit_jax.models import weights
from vit_jax.models.description import Description
from vit_jax.models.lora import is_adapter
from vit_jax.models.weights import Weights
from vit_jax.runtime import sharding
from vit_jax.tasks.directions import find_direction
from vit_jax.tasks.task import TASK_HEAD_PREFIX, Task
from vit_jax.training import feature_cache, mup
from vit_jax.training.config import TrainConfig
from vit_jax.training.data import create_placeholder_example, create_transform
from vit_jax.training.lora import get_abstract_adapters, init_adapters
from vit_jax.training.phases import Phase, create_phases
from vit_jax.training.state import TrainState, init_state
from vit_jax.training.step import FEATURES_KEY


class SelectionMetric(NamedTuple):
    name: str
    higher_is_better: bool | None  # None only in a run without a validation split.


@dataclasses.dataclass(frozen=True)
class TrainProgram:
    """Everything that compilation needs. Construction validates it, and allocates no arrays.

    Attributes:
      config: A config whose schedule is resolved.
      task: The objective.
      mesh: The devices.
      example: A training example, whose transformed shapes are those of every example. Without
        one, each of the task's features is assumed to be a scalar.
      example_count: The size of the training split.
    """

    config: TrainConfig
    task: Task
    mesh: Mesh
    example: Example | None = None
    example_count: int = 0

    def __post_init__(self) -> None:
        config, full, scores = self.config, self.description, self.task.scores
        name = config.best_by
        if name and (name not in scores or (name == "map" and not full.multi_label)):
            raise UserError(
                f"This run does not measure best_by={name}. {format_suggestion(name, scores)}"
            )
        if config.pp.val and self.selection_metric.higher_is_better is None:
            raise UserError(
                f"task={config.task} does not declare the direction of "
                f"{self.selection_metric.name}, which selects the best checkpoint. In its class, "
                f"set higher_is_better = {{{name or scores[0]!r}: True}}, or False if lower is "
                "better."
            )
        if (config.accum_steps or 1) > 1 and not self.task.allows_micro_batches:
            raise UserError(
                f"accum_steps={config.accum_steps} could change the loss of "
                f"task={config.task}. Leave it unset, or set allows_micro_batches = True in "
                "the task's class if its loss is a mean of independent per-example terms."
            )
        mup.compute_update_factors(config, self.task)  # It rejects an unsupported model.
        arrays = self.abstract_state.to_trees()["weights"]
        arrays = {name: x for name, x in arrays.items() if not is_adapter(name)}
        for reduced in {phase.description for phase in self.phases} - {full}:
            resize = functools.partial(
                resize_position_tables, old_spec=full.spec, new_description=reduced
            )
            if get_shapes(jax.eval_shape(resize, arrays)) != get_shapes(
                weights.get_abstract_model(reduced)[1]
            ):
                raise UserError(f"A {full.family} cannot change its image size, so set scales=1.")

    @property
    def description(self) -> Description:
        return self.task.description

    @property
    def selection_metric(self) -> SelectionMetric:
        """The validation metric that selects the best checkpoint."""
        name = f"val/{self.config.best_by or self.task.scores[0]}"
        return SelectionMetric(name, find_direction(name, self.task.higher_is_better))

    @functools.cached_property
    def phases(self) -> list[Phase]:
        return create_phases(self.config, self.description)

    @functools.cached_property
    def caches_features(self) -> bool:
        """If true, the step receives the frozen backbone's features in place of images."""
        return self.config.linear_probe and not feature_cache.find_cache_obstacle(self)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The shape, dtype and sharding of each array in the state."""
        shapes = self.task.abstract_weights | get_abstract_adapters(self.config, self.description)
        return sharding.get_abstract_state(jax.eval_shape(self._init_state, shapes), self.mesh)

    def get_abstract_batch(self, phase: Phase) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shape, dtype and sharding of each array in a batch of `phase`."""
        example = self.example or create_placeholder_example(self.task)
        transform = create_transform(self.config, self.task, phase.description.spec.image_size)
        rows = stack_examples([transform(example, np.random.default_rng(0))], row_count=1)
        if self.caches_features:
            del rows["image"]
            rows[FEATURES_KEY] = feature_cache.get_abstract_features(self.description)
        batch_size, batch_sharding = self.config.batch, sharding.get_batch_sharding(self.mesh)
        return {
            name: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype, sharding=batch_sharding)
            for name, x in rows.items()
        }

    def create_state(self, pretrained: Weights) -> TrainState:
        """Returns the initial state, and empties `pretrained` to free its host memory."""
        shardings, seed = (
            sharding.get_state_shardings(self.abstract_state, self.mesh),
            self.config.seed,
        )

        adapters = init_adapters(self.config, self.description)

        def init_weights() -> Weights:
            model = {} if pretrained else weights.split_model(self.description.build(seed))[1]
            head = self.task.head(nnx.Rngs(seed + 1))
            return model | _add_head_prefix(weights.split_model(head)[1] if head else {})

        # Eager initialization compiles faster, but needs the whole model on one device.
        if self.config.fsdp > 1:
            host_names = pretrained.keys() | adapters.keys()
            new_shardings = {x: y for x, y in shardings.weights.items() if x not in host_names}
            arrays = jax.jit(init_weights, out_shardings=new_shardings)()
        else:
            arrays = init_weights()
        arrays = sharding.shard_state(arrays | pretrained | adapters, self.mesh)
        pretrained.clear()
        return jax.jit(self._init_state, out_shardings=shardings, donate_argnums=0)(arrays)

    @property
    def _init_state(self) -> Any:
        return functools.partial(init_state, config=self.config, task=self.task)


def _add_head_prefix(arrays: Weights) -> Weights:
    return {TASK_HEAD_PREFIX + name: array for name, array in arrays.items()}
