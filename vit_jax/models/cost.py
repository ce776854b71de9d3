"""Parameter, FLOP and activation counts, from the matmuls in a model's traced forward pass."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from vit_jax.models import registry, weights
from vit_jax.models.description import Description

TRAINING_FLOPS_FACTOR = 3  # The backward pass has twice the matmuls of the forward pass.


@dataclasses.dataclass(frozen=True)
class Cost:
    """The cost of a forward pass over one image."""

    parameter_count: int
    multiply_adds: int
    activation_count: int  # Output elements of all matmuls and convolutions.
    attention_activation_count: int  # The subset that comes from matmuls batched over examples.

    @property
    def flops(self) -> int:
        return 2 * self.multiply_adds


class _Contraction(NamedTuple):
    output_size: int
    reduction_size: int  # Multiply-adds for each output element.
    is_batched: bool


def estimate_cost(description: Description) -> Cost:
    """Estimates a model's cost by tracing it, without allocating its weights.

    Args:
      description: The model to trace.

    Returns:
      The cost, including outputs that the last block can skip, and excluding dropped patches.
    """
    return _estimate_cost_cached(
        description.with_spec(dtype="float32"), registry.get_family(description.family).build
    )


def count_flops(function: Callable[..., Any], *arguments: Any) -> int:
    """Returns the FLOPs of the matmuls and convolutions that `function(*arguments)` traces."""
    contractions = _find_contractions(jax.make_jaxpr(function)(*arguments).jaxpr)
    return 2 * sum(x.output_size * x.reduction_size for x in contractions)


@functools.lru_cache(maxsize=256)
def _estimate_cost_cached(description: Description, _build: registry.BuildFn) -> Cost:
    structure, shapes = weights.get_abstract_model(description)

    def run_forward_pass(arrays: weights.Weights, pixels: jax.Array) -> jax.Array:
        model = structure(arrays)
        if encode_pixels := getattr(model, "encode_pixels", None):
            # Ignores `output_token_count`, so that the last block computes every token.
            model.encode_pixels = lambda pixels, key=None, _=None: encode_pixels(pixels, key)
        forward: Any = model if description.spec.num_classes else model.features
        drops_patches = getattr(description.spec, "patch_dropout", 0)
        return forward(pixels, jax.random.key(0)) if drops_patches else forward(pixels)

    jaxpr = jax.make_jaxpr(run_forward_pass)(shapes, description.spec.get_input_spec(1)).jaxpr
    contractions = list(_find_contractions(jaxpr))
    return Cost(
        parameter_count=sum(x.size for name, x in shapes.items() if not weights.is_statistic(name)),
        multiply_adds=sum(x.output_size * x.reduction_size for x in contractions),
        activation_count=sum(x.output_size for x in contractions),
        attention_activation_count=sum(x.output_size for x in contractions if x.is_batched),
    )


def _find_contractions(jaxpr: Jaxpr, repeat_count: int = 1) -> Iterator[_Contraction]:
    """Yields the matmuls and convolutions of `jaxpr` and of its nested jaxprs."""
    equation: Any
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            (contracting_axes, _), (batch_axes, _) = params["dimension_numbers"]
            output_size = repeat_count * equation.outvars[0].aval.size
            reduction_size = math.prod(equation.invars[0].aval.shape[i] for i in contracting_axes)
            yield _Contraction(output_size, reduction_size, bool(batch_axes))
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            output_size = repeat_count * equation.outvars[0].aval.size
            filter_count = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            yield _Contraction(output_size, kernel.size // filter_count, False)
        elif name == "jit" and params["name"] == "multiply":
            yield _Contraction(repeat_count, equation.outvars[0].aval.size, False)
        for nested_jaxpr in jaxprs_in_params(params):
            iteration_count = params["length"] if name == "scan" else 1
            yield from _find_contractions(nested_jaxpr, repeat_count * iteration_count)
