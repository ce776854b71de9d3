"""Progressive resizing and patch dropout: ranges of steps that train a cheaper model."""

import dataclasses
import itertools
import math

from vit_jax.errors import UserError, create_conflict_error
from vit_jax.models.cost import estimate_cost
from vit_jax.models.description import Description
from vit_jax.models.vit_spec import ViTSpec
from vit_jax.training.config import ScheduleConfig

# Lower resolutions save little time and lose too much detail.
_MIN_GRID_SIZE = 6
_MIN_PYRAMID_RESOLUTION = 96  # Pyramids and ResNets downsample by 32.
# In a run below both limits, compiling a second resolution costs more than it saves.
_MIN_IMAGE_COUNT, _MIN_FORWARD_FLOPS = 2000, 5e12


@dataclasses.dataclass(frozen=True)
class Phase:
    steps: range
    description: Description

    @property
    def visible_pixel_count(self) -> float:
        spec = self.description.spec
        return math.prod(spec.image_size) * (1 - getattr(spec, "patch_dropout", 0))


def create_phases(config: ScheduleConfig, description: Description) -> list[Phase]:
    """Spreads the values of `scales` and of `patch_dropout` evenly over the run."""
    rates, steps = config.patch_dropout, config.steps
    scales = config.scales if _should_resize(config, description) else (1,)
    # Rounding down gives the last step the last value, however short the run.
    starts = [[index * steps // len(x) for index in range(len(x))] for x in (scales, rates)]
    phases: list[Phase] = []
    for start, stop in itertools.pairwise(sorted({*starts[0], *starts[1], steps})):
        scale_index, rate_index = (sum(step <= start for step in x) - 1 for x in starts)
        reduced = _reduce_resolution(description, scales[scale_index], rates[rate_index])
        if phases and phases[-1].description == reduced:
            start = phases.pop().steps.start
        phases.append(Phase(range(start, stop), reduced))
    return phases


def _should_resize(config: ScheduleConfig, description: Description) -> bool:
    if min(config.scales) == 1 or not description.spec.is_resizable:
        return False
    image_count = config.steps * config.batch
    return (
        image_count >= _MIN_IMAGE_COUNT
        or image_count * estimate_cost(description).flops >= _MIN_FORWARD_FLOPS
    )


def find_phase(phases: list[Phase], step: int) -> Phase:
    return next(phase for phase in phases if step in phase.steps)


def _reduce_resolution(description: Description, scale: float, patch_dropout: float) -> Description:
    spec, stride = description.spec, description.spec.stride
    minimum = _MIN_GRID_SIZE * stride if isinstance(spec, ViTSpec) else _MIN_PYRAMID_RESOLUTION
    size = [
        min(length, max(1, round(max(minimum, scale * length) / stride)) * stride)
        for length in spec.image_size
    ]
    is_smaller = tuple(size) != spec.image_size
    if not isinstance(spec, ViTSpec):
        if patch_dropout:
            raise UserError(f"A {description.family} cannot drop patches, so set patch_dropout=0.")
        return description.with_spec(image_size=size)
    if is_smaller and spec.positions == "relative":
        raise create_conflict_error(
            "scales below 1", "positions=relative", "its offsets fit one grid only"
        )
    full_grid = spec.grid if is_smaller else None
    return description.with_spec(image_size=size, patch_dropout=patch_dropout, full_grid=full_grid)
