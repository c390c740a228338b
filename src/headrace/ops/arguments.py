"""Checks of the arguments that several ops take. Each returns a form that can be saved as JSON."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

import pyarrow as pa

from headrace.errors import HeadraceError, unknown_column
from headrace.ops.graph import Node, as_node
from headrace.schema import as_dtype

Setting = TypeVar("Setting")


def names_in(argument: str, given: object, *, required: bool = False) -> tuple[str, ...]:
    """One name or several, as a tuple without repeats."""
    several = isinstance(given, list | tuple | set | frozenset)
    names: list[Any] = [] if given is None else list(given) if several else [given]  # type: ignore[call-overload]
    if not all(isinstance(name, str) for name in names) or (required and not names):
        raise HeadraceError(f"{argument} must be a name or a list of names, not {given!r}.")
    return tuple(dict.fromkeys(map(str, names)))


def columns_in(argument: str, given: Any, *, required: bool = False) -> Node | tuple[str, ...]:
    """An argument that gives columns: their names, or a node of the graph."""
    if any(isinstance(item, Node) for item in (given if isinstance(given, list | tuple) else [given])):
        return as_node(given)
    return names_in(argument, given, required=required)


def one_of(argument: str, given: object, choices: Collection[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise HeadraceError(f"{argument} is {given!r}. Use one of {', '.join(map(repr, choices))}.")
    return given


def integer(argument: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or abs(int(given)) >= 2**62:
        raise HeadraceError(f"{argument} must be a whole number, not {given!r}.")
    return int(given)


def plain_number(argument: str, value: object) -> int | float:
    """`value` as a Python number, which can be saved as JSON."""
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise HeadraceError(f"{argument} must be a finite number, not {value!r}.")


def float_type(argument: str, given: object) -> pa.DataType:
    dtype = as_dtype("float32" if given is None else given, argument)
    if not pa.types.is_floating(dtype):
        raise HeadraceError(f"{argument} is {dtype}. Use a float type, such as 'float32'.")
    return dtype


def dtypes_in(argument: str, given: object) -> dict[str, pa.DataType]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
        raise HeadraceError(f"{argument} must be a dict of types by column, not {given!r}.")
    return {name: as_dtype(each, f"{argument}[{name!r}]") for name, each in given.items()}


def properties_in(argument: str, given: object) -> dict[str, Any]:
    try:
        properties = json.loads(json.dumps(given or {}))
    except (TypeError, ValueError):
        properties = None
    if not isinstance(properties, dict):
        raise HeadraceError(f"{argument} must be a dict of numbers, text, lists and dicts, not {given!r}.")
    return properties


def by_column(given: Any, check: Callable[[Any], Setting]) -> Setting | dict[str, Setting]:
    """One setting for all columns, or a dict of them."""
    return {name: check(each) for name, each in given.items()} if isinstance(given, Mapping) else check(given)


def setting_for(given: Any, name: str) -> Any:
    return given[name] if isinstance(given, dict) else given


def require_each_column(argument: str, given: object, names: Iterable[str]) -> None:
    if isinstance(given, dict):
        known = list(names)
        if strangers := [name for name in given if name not in known]:
            raise unknown_column(strangers[0], known, f"the op's input, for {argument}")
        if missing := [name for name in known if name not in given]:
            raise HeadraceError(f"{argument} has nothing for column {missing[0]!r}. Add it to the dict.")
