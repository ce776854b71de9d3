"""Every config field, with its type and default. docs/configs.md explains them.

Keys are flat for users. `TrainConfig` inherits one dataclass per group, so that a function can
declare which group it reads.
"""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import Any, Literal

from vit_jax import fields
from vit_jax.data.split_selection import AUTO
from vit_jax.data.transforms.augmentation import RandomCrop
from vit_jax.data.transforms.preprocessing import Filter, Resize, validate_value_range
from vit_jax.data.transforms.randaugment import POLICIES, AugmentationConfig, Policy
from vit_jax.errors import UserError, create_conflict_error
from vit_jax.fields import Size, require_at_least
from vit_jax.runtime import hardware
from vit_jax.tasks import registry
from vit_jax.tasks.classification import LossName
from vit_jax.tasks.distillation import DistillationConfig
from vit_jax.tasks.masked_patches import MaskingConfig
from vit_jax.workdir import WeightsChoice

DecayType = Literal["cosine", "linear", "constant", "rsqrt", "step"]

MAX_BATCH_SIZE = 2**20
MUTUALLY_EXCLUSIVE_FIELDS = (
    ("total_steps", "total_epochs", "total_flops"),
    ("warmup_steps", "warmup_epochs"),
    ("cooldown_steps", "cooldown_fraction"),
)


def _declare(default: Any, *, resumable: bool = False, compiled: bool = True) -> Any:
    """Declares a field with metadata.

    Args:
      default: The default value.
      resumable: If true, the field does not affect the result, so it may change on resumption.
      compiled: If false, runs that differ in this field share a compiled step.
    """
    return dataclasses.field(
        default=default, metadata={"resumable": resumable, "compiled": compiled}
    )


@dataclasses.dataclass(frozen=True)
class PreprocessingConfig:
    train: str = "train"
    val: str | None = AUTO
    test: str | None = AUTO
    random_crop: RandomCrop = "inception"
    flip: bool = True
    upright: bool | None = None  # Whether to apply EXIF orientation. None depends on the dataset.
    augment: Policy = "none"
    # None takes the value from `augment`.
    mixup: float | None = None
    cutmix: float | None = None
    erase: float | None = None
    repeats: int | None = None
    # None takes the value from the pretrained weights or the model.
    crop: Size | None = None
    resize: Resize | None = None
    crop_fraction: float | None = None
    filter: Filter | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    value_range: tuple[float, ...] | None = None  # None detects it from the data.

    def __post_init__(self) -> None:
        validate_value_range(self.value_range)
        for name, values in (("mean", self.mean), ("std", self.std)):
            if not all(0 <= value <= 1 for value in values or ()):
                raise UserError(
                    f"pp.{name} is for pixels from 0 to 1, so it cannot be {values}. "
                    "Divide values on the 8-bit scale by 255."
                )
        require_at_least(0, mixup=self.mixup, cutmix=self.cutmix, erase=self.erase)
        require_at_least(1, repeats=self.repeats)
        if (self.erase or 0) > 1:
            raise UserError(f"pp.erase is a probability, so it cannot be {self.erase}.")

    @property
    def policy(self) -> AugmentationConfig:
        values = {name: getattr(self, name) for name in ("mixup", "cutmix", "erase", "repeats")}
        return POLICIES[self.augment]._replace(**{k: x for k, x in values.items() if x is not None})


@dataclasses.dataclass(frozen=True)
class FewShotConfig:
    shots: tuple[int, ...] = ()
    dataset: str | None = None
    knn: int | None = None  # The number of neighbors.

    def __post_init__(self) -> None:
        require_at_least(1, **{"fewshot.knn": self.knn})


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    dataset: str | None = _declare(None, compiled=False)
    tfds_data_dir: str | None = _declare(None, resumable=True)
    tfds_manual_dir: str | None = _declare(None, resumable=True)
    pp: PreprocessingConfig = PreprocessingConfig()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    pretrained: str | None = _declare(None, compiled=False)
    pretrained_dir: str | None = _declare(None, compiled=False)
    keep_head: bool = _declare(False, compiled=False)
    fork_from: str | None = _declare(None, compiled=False)  # A run, or one of its checkpoints.
    # Overrides for a first run, whose result this run fine-tunes.
    first_stage: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: int = _declare(0, compiled=False)

    @property
    def is_transfer(self) -> bool:
        return bool(self.pretrained or self.first_stage)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskConfig:
    task: str = "classification"
    loss: LossName = "auto"
    label_smoothing: float = 0.0
    class_balance: Literal["none", "weights", "sampling"] = "none"
    distill: DistillationConfig = DistillationConfig()
    masking: MaskingConfig = MaskingConfig()
    # The options of any other task, by group name. To users, each group is a top-level key.
    option_groups: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def task_options(self) -> Any:
        return registry.parse_options(self.task, vars(self) | self.option_groups)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    batch: int = 512
    total_steps: int | None = _declare(None, compiled=False)
    total_epochs: float | None = None
    total_flops: float | None = None
    scales: tuple[float, ...] = (1.0,)
    patch_dropout: tuple[float, ...] = (0.0,)
    base_lr: float = _declare(1e-3, compiled=False)
    final_lr: float | None = _declare(None, compiled=False)
    warmup_steps: int | None = _declare(None, compiled=False)
    warmup_epochs: float | None = None
    decay_type: DecayType = _declare("cosine", compiled=False)
    drops: tuple[float, ...] = _declare((1 / 3, 2 / 3, 8 / 9), compiled=False)
    rsqrt_timescale: int | None = _declare(None, compiled=False)
    cooldown_steps: int | None = _declare(0, compiled=False)
    cooldown_fraction: float | None = None

    @property
    def steps(self) -> int:
        assert self.total_steps is not None, "Call resolve_schedule first."
        return self.total_steps

    @property
    def cooldown_start(self) -> int:
        return self.steps - (self.cooldown_steps or 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    optimizer: Literal["adamw", "sgd", "muon", "lamb"] = "adamw"
    momentum: float = 0.9
    adam_beta2: float = 0.999
    weight_decay: float = 0.0
    final_weight_decay: float | None = _declare(None, compiled=False)  # Follows a cosine to it.
    decayed: tuple[str, ...] = ("*.kernel",)
    layer_decay: float = 1.0
    head_lr_factor: float = 1.0
    mup_base_width: int | None = None
    frozen: tuple[str, ...] = ()
    linear_probe: bool = False
    lora_rank: int = 0  # 0 disables LoRA.
    lora_alpha: float | None = _declare(None, compiled=False)  # None is `lora_rank`.
    lora_targets: tuple[str, ...] = ()  # Empty selects the kernels inside blocks.
    grad_norm_clip: float | None = 1.0
    clip_per_parameter: bool = False
    average_decay: float | None = None
    optim_dtype: Literal["float32", "bfloat16"] = "float32"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    @property
    def compute_dtype(self) -> str:
        return hardware.get_fastest_dtype() if self.dtype == "auto" else self.dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    weights: WeightsChoice = "last"
    best_by: str | None = None
    fewshot: FewShotConfig = _declare(FewShotConfig(), resumable=True)
    batch_eval: int | None = _declare(None, resumable=True)
    eval_every: int | None = _declare(None, resumable=True, compiled=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    fsdp: int = _declare(1, resumable=True)
    accum_steps: int | None = _declare(None, resumable=True)
    remat: bool | None = _declare(None, resumable=True)
    scan: bool | None = _declare(None, resumable=True)
    device_memory_gb: float | None = _declare(None, resumable=True)
    workers: int | None = _declare(None, resumable=True)
    cache_mb: int = _declare(2048, resumable=True)
    progress_every: int = _declare(10, resumable=True, compiled=False)
    checkpoint_every: int | None = _declare(None, resumable=True, compiled=False)
    checkpoint_minutes: float | None = _declare(10.0, resumable=True)
    keep_steps: tuple[int, ...] = _declare((), resumable=True, compiled=False)
    tracker: Literal["wandb", "mlflow"] | None = _declare(None, resumable=True, compiled=False)
    profile_steps: int = _declare(0, resumable=True)
    report: bool = _declare(True, resumable=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(
    RuntimeConfig,
    EvaluationConfig,
    OptimizerConfig,
    ScheduleConfig,
    TaskConfig,
    ModelConfig,
    DataConfig,
):
    """A validated config."""

    def __post_init__(self) -> None:
        self._validate_ranges()
        self._validate_option_combinations()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "TrainConfig":
        """Parses a user's nested values, which may be strings from the command line."""
        values, task, groups = dict(values), str(values.get("task", cls.task)), {}
        known_keys = {field.name for field in dataclasses.fields(cls)} - {"option_groups"}
        for key in sorted(values.keys() - known_keys):
            group = key.replace("-", "_")
            if group == registry.get_options_group(task):
                groups[group] = values.pop(key)
            elif owner := registry.find_task_by_group(group):
                raise create_conflict_error(
                    key, f"task={task}", f"it holds the options of task={owner}"
                )
        if registry.is_registered(task):
            group = registry.get_options_group(task)
            if group and group not in known_keys:
                groups = {group: dataclasses.asdict(registry.parse_options(task, groups))}
            elif registry.has_custom_options(task):
                raise UserError(
                    f"The options of task={task} need a group that is not a config field. "
                    "Set options_group in its class."
                )
        return dataclasses.replace(fields.parse_dataclass(cls, values), option_groups=groups)

    def to_dict(self) -> dict[str, Any]:
        """The inverse of `from_dict`."""
        values = dataclasses.asdict(self)
        groups = values.pop("option_groups")
        return values | groups

    def to_json(self) -> dict[str, Any]:
        """Returns the values as config.json stores them."""
        return json.loads(json.dumps(self.to_dict()))

    def _validate_ranges(self) -> None:
        counts = (
            "batch total_steps accum_steps batch_eval workers progress_every fsdp mup_base_width"
        )
        require_at_least(1, **{name: getattr(self, name) for name in counts.split()})
        if self.batch > MAX_BATCH_SIZE:
            raise UserError(f"batch must be at most {MAX_BATCH_SIZE}, not {self.batch}.")
        numbers = {name: x for name, x in vars(self).items() if isinstance(x, int | float)}
        require_at_least(0, **numbers)
        for name in ("momentum", "adam_beta2", "label_smoothing", "average_decay"):
            if numbers.get(name, 0) >= 1:
                raise UserError(f"{name} must be less than 1, not {numbers[name]}.")
        require_at_least(1, keep_steps=min(self.keep_steps, default=None))
        if (self.cooldown_fraction or 0) > 1:
            raise UserError(f"cooldown_fraction must be at most 1, not {self.cooldown_fraction}.")
        if self.lora_alpha == 0:
            raise UserError("lora_alpha must be greater than 0. To disable LoRA, set lora_rank=0.")
        if self.seed >= 2**31 or not 0 < self.layer_decay <= 1:
            raise UserError("seed must be less than 2**31, and layer_decay above 0 and at most 1.")
        if self.scales[-1:] != (1,) or not all(0 < scale <= 1 for scale in self.scales):
            raise UserError(
                f"scales must be fractions of pp.crop that end with 1, not {self.scales}."
            )
        if not all(0 < fraction < 1 for fraction in self.drops):
            raise UserError(f"drops must be fractions of the run, between 0 and 1: {self.drops}.")
        if not self.patch_dropout or not all(0 <= rate < 1 for rate in self.patch_dropout):
            raise UserError(f"patch_dropout must be rates from 0 to below 1: {self.patch_dropout}.")

    def _validate_option_combinations(self) -> None:
        """Also rejects options that the run would ignore."""
        changed = {x.name for x in dataclasses.fields(self) if getattr(self, x.name) != x.default}
        changed -= {"cooldown_steps"} if self.cooldown_steps is None else set()
        distill, decay_type = self.distill, f"decay_type={self.decay_type}"
        conflicts = {
            **{
                pair: changed.issuperset(pair)
                for names in MUTUALLY_EXCLUSIVE_FIELDS
                for pair in itertools.combinations(names, 2)
            },
            ("final_lr", "a lower base_lr"): (self.final_lr or 0) > self.base_lr,
            ("rsqrt_timescale", decay_type): (
                "rsqrt_timescale" in changed and self.decay_type != "rsqrt"
            ),
            ("final_lr", f"{decay_type} without a cooldown"): (
                self.decay_type == "constant"
                and "final_lr" in changed
                and not (self.cooldown_steps or self.cooldown_fraction)
            ),
            ("mup_base_width", f"optimizer={self.optimizer}"): (
                "mup_base_width" in changed and self.optimizer not in ("adamw", "muon")
            ),
            ("keep_head", "pretrained=none"): self.keep_head and not self.is_transfer,
            ("drops", decay_type): "drops" in changed and self.decay_type != "step",
            ("adam_beta2", "optimizer=sgd"): "adam_beta2" in changed and self.optimizer == "sgd",
            ("final_weight_decay", "weight_decay=0"): (
                "final_weight_decay" in changed and not self.weight_decay
            ),
            ("clip_per_parameter", "grad_norm_clip=none"): (
                self.clip_per_parameter and not self.grad_norm_clip
            ),
            ("weights=average", "average_decay=none"): (
                self.weights == "average" and not self.average_decay
            ),
            ("linear_probe", "pretrained=none"): self.linear_probe and not self.is_transfer,
            ("lora_rank", "pretrained=none"): "lora_rank" in changed and not self.is_transfer,
            **{
                ("lora_rank", name): changed.issuperset(("lora_rank", name))
                for name in ("linear_probe", "frozen", "mup_base_width")
            },
            **{
                (name, "lora_rank=0"): name in changed and not self.lora_rank
                for name in ("lora_alpha", "lora_targets")
            },
            ("fewshot.dataset", "fewshot.shots=none and fewshot.knn=none"): (
                "fewshot" in changed and not (self.fewshot.shots or self.fewshot.knn)
            ),
            ("distill", "distill.teacher=none"): "distill" in changed and not distill.teacher,
            ("distill.temperature", "distill.kind=hard"): (
                distill.temperature != 1 and distill.kind == "hard"
            ),
        }
        for names in filter(conflicts.get, conflicts):
            raise create_conflict_error(*names)
        registry.reject_unused_options(self.task, changed)
        if registry.is_registered(self.task):
            registry.get_task_type(self.task).validate_config(self)


def list_fields(flag: Literal["resumable", "compiled"], value: bool) -> set[str]:
    """Returns the names of the fields whose metadata `flag` has the non-default `value`."""
    return {x.name for x in dataclasses.fields(TrainConfig) if x.metadata.get(flag) == value}
