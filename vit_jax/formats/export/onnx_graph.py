"""Translates a jaxpr into ONNX nodes.

It supports the primitives that the built-in models use. Only the batch size may be symbolic.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal
from onnx import NodeProto, TensorProto, helper

from vit_jax.errors import UserError

OPSET = 20  # The first version with Gelu.

_ELEMENTWISE_OPERATORS = {
    **{name: name.capitalize() for name in "add sub mul div max min neg abs".split()},
    **{name: name.capitalize() for name in "exp log tanh erf sqrt".split()},
    "logistic": "Sigmoid",
}
_REDUCTION_OPERATORS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax"}
_SLICE_END = np.iinfo(np.int64).max
_CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


class GraphBuilder:
    """Accumulates the nodes and constants of an ONNX graph. Values are referenced by name."""

    def __init__(self, batched_input: str) -> None:
        self._batched_input = batched_input
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self._name_counter = itertools.count()

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}_{next(self._name_counter)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def add_constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"constant_{next(self._name_counter)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_jaxpr(self, closed_jaxpr: Any, inputs: Sequence[str]) -> list[str]:
        """Adds the nodes of `closed_jaxpr`, and returns the names of its outputs."""
        jaxpr = closed_jaxpr.jaxpr
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
            names[variable] = self.add_constant(value, variable.aval.dtype)

        def resolve_name(atom: Any) -> str:
            is_literal = isinstance(atom, Literal)
            return self.add_constant(atom.val, atom.aval.dtype) if is_literal else names[atom]

        for equation in jaxpr.eqns:
            outputs = self._translate_equation(
                equation, [resolve_name(atom) for atom in equation.invars]
            )
            outputs = [outputs] if isinstance(outputs, str) else outputs
            names.update(zip(equation.outvars, outputs, strict=True))
        return [resolve_name(atom) for atom in jaxpr.outvars]

    def _translate_equation(self, equation: Any, inputs: list[str]) -> str | list[str]:
        name, params, x = equation.primitive.name, equation.params, (*inputs, "")[0]
        shapes = [atom.aval.shape for atom in equation.invars]
        result = equation.outvars[0].aval
        match f"jit {params['name']}" if name == "jit" else name:
            case "jit layer_norm" if isinstance(equation.invars[3], Literal):
                epsilon = float(equation.invars[3].val)
                return self.add_node("LayerNormalization", *inputs[:3], epsilon=epsilon)
            case "jit softmax":
                return self.add_node("Softmax", x)
            case "jit exact_gelu":
                return self.add_node("Gelu", x)
            case "jit tanh_gelu":
                return self.add_node("Gelu", x, approximate="tanh")
            case _ if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
                return self.add_jaxpr(params.get("jaxpr") or params["call_jaxpr"], inputs)
            case _ if name in _ELEMENTWISE_OPERATORS:
                return self.add_node(_ELEMENTWISE_OPERATORS[name], *inputs)
            case _ if name in _REDUCTION_OPERATORS:
                return self.add_node(
                    _REDUCTION_OPERATORS[name], x, self.add_constant(params["axes"]), keepdims=0
                )
            case "stop_gradient" | "optimization_barrier":
                return x
            case "square":
                return self.add_node("Mul", x, x)
            case "rsqrt":
                return self.add_node("Reciprocal", self.add_node("Sqrt", x))
            case "convert_element_type":
                return self.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(result.dtype))
            case "reshape" | "squeeze":
                return self._add_reshape(x, result.shape)
            case "transpose":
                return self._add_transpose(x, params["permutation"])
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], shapes[0], strict=True))
                aligned_shape = [sizes.get(axis, 1) for axis in range(result.ndim)]
                expansion = [
                    1 if old == new else new
                    for old, new in zip(aligned_shape, result.shape, strict=True)
                ]
                if all(isinstance(size, int) for size in expansion):
                    x = self._add_reshape(x, aligned_shape)
                    return (
                        self.add_node("Expand", x, self.add_constant(expansion))
                        if max(expansion) > 1
                        else x
                    )
                if str(expansion[0]) == "batch" and all(
                    isinstance(size, int) for size in expansion[1:]
                ):
                    batch = self.add_node("Shape", self._batched_input, end=1)
                    shape = self.add_node("Concat", batch, self.add_constant(expansion[1:]), axis=0)
                    return self.add_node("Expand", self._add_reshape(x, aligned_shape), shape)
            case "slice":
                strides = params["strides"] or [1] * result.ndim
                return self._add_slice(x, params["start_indices"], params["limit_indices"], strides)
            case "split":
                offsets = [0, *itertools.accumulate(int(size) for size in params["sizes"])]
                axis = self.add_constant([params["axis"]])
                bounds = (
                    [self.add_constant([offset]) for offset in pair]
                    for pair in itertools.pairwise(offsets)
                )
                return [self.add_node("Slice", x, *pair, axis) for pair in bounds]
            case "gather" if len(shapes[1]) == 1:  # `x[:, :1]` with a symbolic dimension.
                axes = params["dimension_numbers"].start_index_map
                starts = self.add_node("Cast", inputs[1], to=TensorProto.INT64)
                lengths = self.add_constant([params["slice_sizes"][axis] for axis in axes])
                x = self.add_node(
                    "Slice",
                    x,
                    starts,
                    self.add_node("Add", starts, lengths),
                    self.add_constant(axes),
                )
                return self._add_reshape(x, result.shape)
            case "gather" if _is_row_gather(params, shapes):
                return self.add_node("Gather", x, self._add_reshape(inputs[1], shapes[1][:-1]))
            case "concatenate":
                return self.add_node("Concat", *inputs, axis=params["dimension"])
            case "stack":
                axis = self.add_constant([params["axis"]])
                parts = (self.add_node("Unsqueeze", part, axis) for part in inputs)
                return self.add_node("Concat", *parts, axis=params["axis"])
            case "pad" if not any(interior for *_, interior in params["padding_config"]):
                before, after, _ = zip(*params["padding_config"], strict=True)
                return self.add_node("Pad", x, self.add_constant(before + after), inputs[1])
            case "dot_general":
                return self._add_matmul(inputs, shapes, params["dimension_numbers"], result.shape)
            case "conv_general_dilated" if _is_plain_convolution(params):
                kernel = self._add_transpose(inputs[1], (3, 2, 0, 1))
                return self._add_window_operator(
                    "Conv", x, params["window_strides"], params["padding"], kernel
                )
            case "reduce_window_max" if result.ndim == 4:
                strides, padding, window = (
                    params[key][1:3] for key in ("window_strides", "padding", "window_dimensions")
                )
                return self._add_window_operator(
                    "MaxPool", x, strides, padding, kernel_shape=window
                )
        raise UserError(f"The model uses '{name}' in a way that vit-jax cannot write as ONNX.")

    def _add_reshape(self, x: str, shape: Sequence[Any]) -> str:
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        return self.add_node("Reshape", x, self.add_constant(sizes))

    def _add_transpose(self, x: str, axes: Sequence[int]) -> str:
        return x if list(axes) == sorted(axes) else self.add_node("Transpose", x, perm=list(axes))

    def _add_slice(self, x: str, starts: Any, stops: Any, strides: Any) -> str:
        stops = [stop if isinstance(stop, int) else _SLICE_END for stop in stops]
        return self.add_node(
            "Slice", x, *map(self.add_constant, (starts, stops, range(len(stops)), strides))
        )

    def _add_matmul(
        self, inputs: list[str], shapes: Any, dimension_numbers: Any, output_shape: Any
    ) -> str:
        """Reshapes both operands to (batch..., rows, columns), and adds a MatMul."""
        operands = []
        for operand_index, (x, shape, contracted, batch) in enumerate(
            zip(inputs, shapes, *dimension_numbers, strict=True)
        ):
            free = [axis for axis in range(len(shape)) if axis not in (*contracted, *batch)]
            groups = [[axis] for axis in batch] + (
                [contracted, free] if operand_index else [free, contracted]
            )
            x = self._add_transpose(x, [axis for group in groups for axis in group])
            if any(len(group) != 1 for group in groups):
                x = self._add_reshape(
                    x, [math.prod(shape[axis] for axis in group) for group in groups]
                )
            operands.append(x)
        output = self.add_node("MatMul", *operands)
        has_output_shape = all(
            len(shape) == len(dimension_numbers[1][0]) + 2 == len(output_shape) for shape in shapes
        )
        return output if has_output_shape else self._add_reshape(output, output_shape)

    def _add_window_operator(
        self, operator: str, x: str, strides: Any, padding: Any, *inputs: str, **attributes: Any
    ) -> str:
        pads = [int(pair[end]) for end in (0, 1) for pair in padding]
        x = self._add_transpose(x, _CHANNELS_FIRST)
        y = self.add_node(operator, x, *inputs, strides=strides, pads=pads, **attributes)
        return self._add_transpose(y, _CHANNELS_LAST)


def _is_row_gather(params: Any, shapes: Any) -> bool:
    """Returns whether the gather is equivalent to `table[indices]`."""
    dimension_numbers, (table, indices) = params["dimension_numbers"], shapes
    trailing = tuple(range(len(indices) - 1, len(indices) + len(table) - 2))
    layout = (
        dimension_numbers.offset_dims,
        dimension_numbers.collapsed_slice_dims,
        dimension_numbers.start_index_map,
    )
    return layout == (trailing, (0,), (0,)) and params["slice_sizes"] == (1, *table[1:])


def _is_plain_convolution(params: Any) -> bool:
    """Returns whether the convolution is NHWC with an HWIO kernel, undilated and ungrouped."""
    layouts = (_CHANNELS_FIRST, (3, 2, 0, 1), _CHANNELS_FIRST)
    factors = {
        *params["lhs_dilation"],
        *params["rhs_dilation"],
        params["feature_group_count"],
    }
    return tuple(params["dimension_numbers"]) == layouts and factors == {1}
