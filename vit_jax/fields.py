"""Parses config, command-line and JSON values into frozen dataclasses, with type checks."""

import ast
import contextlib
import dataclasses
import math
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, NewType

from vit_jax.errors import UserError, format_suggestion

Size = NewType("Size", tuple[int, int])
SizeLike = int | str | tuple[int, int]

_EXPECTED_TYPE_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
}


def parse_dataclass[T](cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Creates a dataclass, converting strings such as "1e3" or "false" to each field's type.

    Args:
        cls: The dataclass type.
        values: Values by field name. A mapping is parsed into a nested dataclass.
        prefix: The dotted path that precedes field names in error messages.

    Returns:
        An instance of `cls`.
    """
    type_hints = typing.get_type_hints(cls)
    for name in values:
        if name not in type_hints:
            field_names = (prefix + field for field in type_hints)
            raise UserError(
                f"There is no field '{prefix}{name}'. "
                f"{format_suggestion(prefix + name, field_names)}"
            )
    return cls(
        **{name: _parse_value(type_hints[name], values[name], prefix + name) for name in values}
    )


def replace_fields[T](instance: T, overrides: Mapping[str, Any], prefix: str = "") -> T:
    """Copies a dataclass with overrides, which are parsed and type-checked.

    Args:
        instance: The dataclass to copy.
        overrides: New values by field name.
        prefix: The dotted path that precedes field names in error messages.

    Returns:
        The updated copy.
    """
    return parse_dataclass(type(instance), {**vars(instance), **overrides}, prefix)


def flatten_fields(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested mappings.

    Args:
        tree: The nested mappings.
        prefix: A string to prepend to each key.

    Returns:
        The leaf values by dotted name.
    """
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        is_nested = isinstance(value, Mapping)
        flat |= flatten_fields(value, f"{prefix}{name}.") if is_nested else {prefix + name: value}
    return flat


def is_set(value: Any) -> bool:
    """Checks whether an optional field has a value.

    Args:
        value: The unparsed value.

    Returns:
        False for None, "" and "none" in any letter case.
    """
    return not (value is None or (isinstance(value, str) and value.lower() in ("", "none")))


def require_at_least(minimum: float, **values: float | None) -> None:
    """Raises a `UserError` if any value is below a minimum.

    Args:
        minimum: The inclusive lower bound.
        **values: Values by field name. None is skipped.
    """
    for name, value in values.items():
        if value is not None and value < minimum:
            raise UserError(f"{name} must be at least {minimum}, not {value}.")


def parse_size(value: Any, name: str = "image_size") -> Size:
    """Parses an image size.

    Args:
        value: A size such as 224, "224", "224x320" or a pair.
        name: The field name for error messages.

    Returns:
        (height, width).
    """
    dimensions = (
        value.lower().strip("()[]").replace(",", "x").split("x")
        if isinstance(value, str)
        else value
    )
    dimensions = list(dimensions) if isinstance(dimensions, list | tuple) else [dimensions]
    if len(dimensions) not in (1, 2) or not all(
        str(s).strip().isdecimal() and int(s) for s in dimensions
    ):
        raise UserError(f"{name} must be a size in pixels such as 224 or 224x320, not {value!r}.")
    return Size((int(dimensions[0]), int(dimensions[-1])))


def _parse_value(type_hint: Any, value: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(type_hint), typing.get_args(type_hint)
    if origin in (typing.Union, types.UnionType):  # The only unions are `X | None`.
        return _parse_value(arguments[0], value, name) if is_set(value) else None
    if type_hint is Size:
        return parse_size(value, name)
    if origin is Literal:
        if (choice := str(value).lower()) not in arguments:
            raise UserError(f"{name} cannot be '{value}'. Choose from {', '.join(arguments)}.")
        return choice
    if origin is dict or (isinstance(type_hint, type) and dataclasses.is_dataclass(type_hint)):
        if isinstance(value, origin or type_hint):
            return value
        if not isinstance(value, Mapping):
            raise UserError(f"{name} is a group of fields; set one of them, as {name}.FIELD.")
        return parse_dataclass(type_hint, value, f"{name}.")
    if origin is tuple:
        items = parse_literal(value) if is_set(value) else ()
        if isinstance(items, str):
            items = [item.strip() for item in items.strip("()").split(",") if item.strip()]
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_parse_value(arguments[0], item, name) for item in items)
    return _parse_scalar(type_hint, value, name) if type_hint in _EXPECTED_TYPE_NAMES else value


def _parse_scalar(scalar_type: type, value: Any, name: str) -> Any:
    if scalar_type is str:
        if isinstance(value, str | os.PathLike):
            return os.path.expanduser(value) if isinstance(value, os.PathLike) else value
    elif scalar_type is bool:
        if (text := str(value).lower()) in ("true", "1", "false", "0"):
            return text in ("true", "1")
    elif not isinstance(value, bool):
        with contextlib.suppress(TypeError, ValueError):
            number = float(value)
            if math.isfinite(number) and (scalar_type is float or number.is_integer()):
                return scalar_type(number)
    raise UserError(f"{name} must be {_EXPECTED_TYPE_NAMES[scalar_type]}, not {value!r}.")


def parse_literal(value: Any) -> Any:
    """Parses a Python literal.

    Args:
        value: A string such as a number or a tuple.

    Returns:
        The parsed value, or `value` unchanged if it is not a literal.
    """
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(value)
    return value
