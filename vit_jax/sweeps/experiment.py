"""Experiment definitions, and loading them from a Python file."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax.errors import UserError, format_suggestion
from vit_jax.reports.views import View
from vit_jax.sweeps import actions
from vit_jax.sweeps.axes import Axis
from vit_jax.user_modules import find_script, import_file

SCALES = ("smoke", "small", "paper")


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A set of trials.

    Attributes:
      name: The stage's name and subdirectory.
      settings: Config fields by their dotted names. "config" names the config that they change.
        It may be a function of a trial's labels.
      axes: There is a trial for every combination of their points.
      after: The stage is repeated for each trial of this one, from its weights.
      best_of: The stage is repeated with the settings that scored best in this one: of those
        that differ only in `choosing`, by the mean of `by` over their seeds.
      by: A validation metric. By default it is the first score of the trials' task.
      higher_is_better: The direction of `by`. By default the trials' task declares it.
      budgets: The label of the training length, such as "total_flops". Trials that differ only in
        it share their steps: each continues from before the cooldown of the next shorter one.
      halving: With `budgets`, only the best 1 / `halving` of the values of `choosing` continue
        from one budget to the next.
      only: A predicate on a trial's labels that selects the trials to run.
      action: Takes a trial's `TrainConfig` and directory, and returns its results.
    """

    name: str
    settings: Mapping[str, Any] | Callable[..., Mapping[str, Any]] = dataclasses.field(
        default_factory=dict
    )
    axes: Sequence[Axis] = ()
    _: dataclasses.KW_ONLY
    after: "Stage | None" = None
    best_of: "Stage | None" = None
    choosing: Sequence[str] = ("base_lr",)
    by: str | None = None
    higher_is_better: bool | None = None
    budgets: str | None = None
    halving: float | None = None
    only: Callable[[Mapping[str, Any]], bool] | None = None
    action: actions.Action = actions.train

    def __post_init__(self) -> None:
        if self.by is not None and not self.by.startswith("val/"):
            raise UserError(f"Only the validation split may select, so `by` cannot be {self.by}.")
        if self.after and self.best_of:
            raise UserError(f"The stage '{self.name}' takes `after` or `best_of`, but not both.")
        if self.halving is not None and not (self.budgets and self.halving > 1):
            raise UserError(
                f"In the stage '{self.name}', halving needs budgets, and must exceed 1."
            )
        if self.budgets and self.action is not actions.train:
            raise UserError(f"The stage '{self.name}' takes `budgets` or `action`, but not both.")
        if self.halving and self.best_of:
            raise UserError(f"The stage '{self.name}' takes `halving` or `best_of`, but not both.")
        if not all(isinstance(axis, list) for axis in self.axes):
            raise UserError(f"The stage '{self.name}' needs a list of axes, such as [grid(...)].")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The stages of a sweep, and the views of its report."""

    title: str
    stages: Sequence[Stage]
    views: Sequence[View] = ()
    finding: str = ""  # The result that the paper reports.


@dataclasses.dataclass(frozen=True)
class Source:
    """The file and options from which a worker process loads the same experiment."""

    file: Path
    scale: str
    options: tuple[tuple[str, Any], ...] = ()
    imports: tuple[Path, ...] = ()

    @classmethod
    def create(
        cls, name: Any, scale: str, options: Mapping[str, Any] | None, imports: Sequence[Any] = ()
    ) -> "Source":
        if scale not in SCALES:
            raise UserError(f"There is no scale '{scale}'. {format_suggestion(scale, SCALES)}")
        file = find_script(str(name), "experiment").resolve()
        pairs = tuple((name, str(x)) for name, x in (options or {}).items())
        return cls(file, scale, pairs, tuple(Path(x).resolve() for x in imports))

    def read(self) -> Experiment:
        for file in self.imports:
            import_file(file)
        build = import_file(self.file).get("get_experiment") if self.file.suffix == ".py" else None
        if not (callable(build) and (parameter_names := list(inspect.signature(build).parameters))):
            raise UserError(f"{self.file} is not a Python file with get_experiment(scale).")
        for name in (name for name, _ in self.options if name not in parameter_names[1:]):
            hint = (
                format_suggestion(name, parameter_names[1:])
                if parameter_names[1:]
                else "It has none."
            )
            raise UserError(f"The experiment has no option '{name}'. {hint}")
        if not isinstance(experiment := build(self.scale, **dict(self.options)), Experiment):
            raise UserError(f"get_experiment() in {self.file} must return an Experiment.")
        return experiment
