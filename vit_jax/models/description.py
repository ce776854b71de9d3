"""The metadata that is needed to rebuild and run a model from its weights."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from vit_jax import fields
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import registry
from vit_jax.models.backbone import BackboneFeatures
from vit_jax.models.spec import RUN_TIME_FIELDS, Spec

MAX_WIDTH = 2**24  # Far larger widths overflow the byte count of a kernel's shape.


class Model(Protocol):
    """An NNX module that `Description.build` created. `Backbone` documents the methods.

    The fields of `spec` and of `description.spec`, and all other attributes, depend on the family.
    """

    description: Any
    spec: Any

    def __call__(self, pixels: ArrayLike, key: Array | None = None) -> Array: ...

    def features(self, pixels: ArrayLike, key: Array | None = None) -> Array: ...

    def extract_features(
        self, pixels: ArrayLike, key: Array | None = None, layers: Sequence[int] = ()
    ) -> BackboneFeatures: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None: ...


@dataclasses.dataclass(frozen=True)
class Description:
    """A model's architecture, preprocessing, class names and task. It is hashable."""

    family: str
    spec: Spec
    preprocessing: Preprocessing = Preprocessing()
    class_names: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    multi_label: bool = False  # If true, scores are per-class sigmoids instead of a softmax.
    regression: bool = False  # If true, the outputs are predicted values instead of logits.
    task: str = "classification"  # The name of the task that trained the model.
    task_options: str = "{}"  # That task's options as canonical JSON text, which is hashable.

    def __post_init__(self) -> None:
        # Equal options must compare and hash equal, whatever their key order and spacing.
        options = json.dumps(json.loads(self.task_options), sort_keys=True)
        object.__setattr__(self, "task_options", options)
        for name, value in vars(self.spec).items():
            for width in value if isinstance(value, tuple) else (value,):
                if name.endswith(("width", "widths")) and type(width) is int and width > MAX_WIDTH:
                    raise UserError(f"A model's {name} is limited to {MAX_WIDTH:,}, not {width:,}.")
        if len(self.class_names) not in (0, self.spec.num_classes):
            raise UserError(
                f"There are {len(self.class_names)} class names for the model's "
                f"{self.spec.num_classes} classes."
            )
        for values in (self.preprocessing.mean, self.preprocessing.std):
            if len(values) not in (1, self.spec.channels):
                raise UserError(
                    f"The pixel mean and std need one value, or one for each of the "
                    f"model's {self.spec.channels} channels, not {len(values)}."
                )

    @classmethod
    def from_name(cls, name: str, **overrides: Any) -> "Description":
        """Creates the description of a registered model.

        Args:
          name: The model name, such as "ViT-B/16".
          **overrides: Spec fields to replace.

        Returns:
          A description with default preprocessing and no class names.
        """
        return cls(*registry.resolve_model_name(name)).with_spec(**overrides)

    def with_spec(self, **overrides: Any) -> "Description":
        """Returns a copy in which the spec fields in `overrides` are validated and replaced."""
        return dataclasses.replace(self, spec=fields.replace_fields(self.spec, overrides, "model."))

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names, or their indices where there are none."""
        return self.class_names or tuple(map(str, range(self.spec.num_classes)))

    @property
    def output_activation(self) -> Literal["softmax", "sigmoid", "identity"]:
        """The function from outputs to scores. A softmax of one logit would always be 1."""
        if self.regression:
            return "identity"
        return "sigmoid" if self.multi_label or self.spec.num_classes == 1 else "softmax"

    def build(self, seed: int = 0) -> Model:
        """Creates the model.

        Args:
          seed: The seed for parameter initialization.

        Returns:
          A randomly initialized model whose `description` is this object.
        """
        model: Any = registry.get_family(self.family).build(self.spec, nnx.Rngs(seed))
        model.description = self
        return model

    def to_json(self) -> dict[str, Any]:
        """Returns the fields as JSON-serializable values, without the run-time spec fields."""
        values = dataclasses.asdict(self)
        spec = {name: x for name, x in values["spec"].items() if name not in RUN_TIME_FIELDS}
        return values | {"spec": spec, "task_options": json.loads(self.task_options)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Description":
        """Parses the output of `to_json`.

        Args:
          values: The stored fields. "regression", "task" and "task_options" are optional.

        Returns:
          The description.
        """
        return cls(
            values["family"],
            fields.parse_dataclass(registry.get_family(values["family"]).spec_type, values["spec"]),
            fields.parse_dataclass(Preprocessing, values["preprocessing"]),
            tuple(values["class_names"]),
            values["multi_label"],
            values.get("regression", False),
            values.get("task", "regression" if values.get("regression") else cls.task),
            json.dumps(values.get("task_options", {})),
        )
