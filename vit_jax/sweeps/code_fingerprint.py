"""Fingerprints a user's function or class, with the user code and constants that it references.

Comments, formatting and unrelated parts of the same file have no effect, so an experiment can gain
values on an axis. Installed libraries, vit-jax included, count by name only.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import site
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

_LIBRARY_DIRECTORIES = [
    Path(directory).resolve()
    for directory in (
        str(Path(__file__).parents[1]),
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
]


def fingerprint_code(value: Any) -> str:
    return hashlib.sha256(ascii(_describe(value, {})).encode()).hexdigest()


def _describe(value: Any, visited: dict[int, Any]) -> Any:
    """Returns nested lists of strings that are equal in every process for equal code."""

    def describe_all(*values: Any) -> list[Any]:
        return [_describe(item, visited) for item in values]

    if isinstance(value, str | bytes | int | float | complex | range | PurePath | None):
        return repr(value)
    if isinstance(value, tuple):
        return describe_all(*value)
    if id(value) in visited:
        return "visited"
    visited[id(value)] = value  # The reference prevents reuse of the id.
    if isinstance(value, list):
        return describe_all(*value)
    if isinstance(value, set | frozenset):
        return describe_all(*sorted(value, key=repr))
    if isinstance(value, Mapping):
        return describe_all(*value.items())
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, functools.partial):
        return describe_all(value.func, value.args, value.keywords)
    if isinstance(value, types.MethodType):
        return describe_all(value.__func__, value.__self__)
    if isinstance(value, property):
        return describe_all(value.fget)
    if isinstance(value, type):
        if not _is_user_class(value):
            return value.__name__
        members = {
            name: member
            for name, member in vars(value).items()
            if _is_user_function(member) or not ("__" in name or name == "_abc_impl")
        }
        return describe_all(value.__name__, value.__bases__, members)
    if isinstance(value, types.FunctionType) and _is_user_file(value.__code__.co_filename):
        return describe_all(*_get_function_parts(value))
    if hasattr(value, "__wrapped__"):  # As from jax.jit or staticmethod.
        return describe_all(value.__wrapped__)
    if inspect.isroutine(value):
        return value.__name__
    if dataclasses.is_dataclass(value):  # A field that a library adds later has its default.
        fields = {
            field.name: field_value
            for field in dataclasses.fields(value)
            if repr(field_value := getattr(value, field.name, None)) != repr(field.default)
        }
        return describe_all(type(value), fields)
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    attributes = getattr(value, "__dict__", None) if _is_user_class(type(value)) else None
    return describe_all(type(value), attributes)


def _get_function_parts(function: types.FunctionType) -> list[Any]:
    """Returns the normalized source, the defaults, and the nonlocal values that it references."""
    code = function.__code__
    nodes = [
        node
        for node in _list_nodes(Path(code.co_filename).read_bytes())
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(x.lineno for x in [node, *getattr(node, "decorator_list", [])])
        == code.co_firstlineno
    ]
    names = sorted(_list_referenced_names(code))
    references = {
        name: function.__globals__[name] for name in names if name in function.__globals__
    }
    references |= inspect.getclosurevars(function).nonlocals
    pending = list(references.values())
    for module in pending:  # Follows `module.attribute` through the user's packages.
        if isinstance(module, types.ModuleType) and _is_user_file(vars(module).get("__file__")):
            for name in (name for name in names if name in vars(module)):
                if (key := f"{module.__name__}.{name}") not in references:
                    references[key] = vars(module)[name]
                    pending.append(references[key])
    sources = tuple(map(ast.unparse, nodes))
    return [sources, function.__defaults__, function.__kwdefaults__, references]


@functools.lru_cache(maxsize=64)
def _list_nodes(source: bytes) -> list[ast.AST]:
    return list(ast.walk(ast.parse(source)))


def _list_referenced_names(code: types.CodeType) -> set[str]:
    nested = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*map(_list_referenced_names, nested))


def _is_user_class(cls: type) -> bool:
    """A class from a script has no module to inspect, so its methods decide."""
    return any(_is_user_function(x) for base in cls.__mro__ for x in vars(base).values())


def _is_user_function(member: Any) -> bool:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if not inspect.isfunction(function):
        return False
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return _is_user_file(code.co_filename)


@functools.cache
def _is_user_file(name: str | None) -> bool:
    if not (name and name.endswith(".py") and (file := Path(name).resolve()).is_file()):
        return False
    return not any(map(file.is_relative_to, _LIBRARY_DIRECTORIES))
