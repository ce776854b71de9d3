"""The interface of per-example transforms."""

import dataclasses
from collections.abc import Callable

import numpy as np

from vit_jax.data.dataset import Example

# A transform never mutates its input, and passes through the keys that it does not use.
type Transform = Callable[[Example, np.random.Generator], Example]


@dataclasses.dataclass(frozen=True)
class Compose:
    """Applies `transforms` in order, with one generator."""

    transforms: tuple[Transform, ...]

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        for transform in self.transforms:
            example = transform(example, rng)
        return example
