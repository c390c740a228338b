"""An op saved as JSON: its name, its plain "arguments", and "references" for what JSON cannot hold.

Code is saved as the name by which to import it, or else a function as its source. Loading imports and
compiles nothing unless it is allowed to.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from importlib import import_module
from typing import Any

import pyarrow as pa

from headrace import ops
from headrace.errors import HeadraceError
from headrace.ops.base import Op
from headrace.ops.expressions import Expression
from headrace.ops.graph import Node
from headrace.ops.temporal.versions import LargeVersions, SavedVersions
from headrace.schema import as_dtype, dtype_from_json, dtype_to_json
from headrace.workflow.saved_functions import UnsavedError, function_from_json, function_to_json, import_name

_ALTERNATIVES = {
    "Rename": "give Rename a dict, postfix or name",
    "Filter": "give Filter an expression such as hr.col('x') > 0",
}


class OpWriter:
    """Turns ops into JSON. `tables` collects the arguments that go in files of their own."""

    def __init__(self, places: Mapping[Node, int]) -> None:
        self._places = places
        self.tables: list[pa.Table] = []
        self.format = 1
        """The first version of the workflow's format that can hold these ops."""

    def to_json(self, op: Op) -> dict[str, Any]:
        name = type(op).__name__
        if not dataclasses.is_dataclass(op) and vars(op):
            raise HeadraceError(f"The op {name} cannot be saved. Make it a dataclass of its arguments.")
        arguments, references = {}, {}
        for field in op.arguments():
            value = getattr(op, field.name)
            if reference := self._reference(value, name):
                references[field.name] = reference
            else:
                arguments[field.name] = _plain(value, f"{name}'s {field.name}")
        saved_name = name if getattr(ops, name, None) is type(op) else import_name(type(op))
        if saved_name is None:
            raise _refusal(name, "its class cannot be imported by name")
        return {"op": saved_name, "arguments": arguments} | ({"references": references} if references else {})

    def _reference(self, value: object, op_name: str) -> dict[str, Any] | None:
        if isinstance(value, Node):
            return {"node": self._places[value]}
        if isinstance(value, pa.Table | LargeVersions):
            self.tables.append(value.to_arrow() if isinstance(value, LargeVersions) else value)
            return {"table": len(self.tables) - 1}
        if isinstance(value, dict) and any(isinstance(each, pa.Table) for each in value.values()):
            first = len(self.tables)
            self.tables += value.values()
            return {"tables": {name: number for number, name in enumerate(value, first)}}
        if isinstance(value, Expression):
            return {"expression": value.to_json()}
        if isinstance(value, dict) and any(isinstance(each, Expression) for each in value.values()):
            return {"expressions": {name: each.to_json() for name, each in value.items()}}
        if isinstance(value, dict) and any(isinstance(each, pa.DataType) for each in value.values()):
            self.format = 3
            return {"dtypes": {name: dtype_to_json(each) for name, each in value.items()}}
        if isinstance(value, pa.DataType) and not _has_name(value):
            self.format = 3
            return {"dtype": dtype_to_json(value)}
        return self._code(value, op_name) if callable(value) else None

    def _code(self, function: Callable[..., Any], op_name: str) -> dict[str, Any]:
        if name := import_name(function):
            return {"import": name}
        self.format = 3
        try:
            return {"function": function_to_json(function)}
        except UnsavedError as error:
            raise _refusal(op_name, str(error)) from None


@dataclasses.dataclass(frozen=True)
class OpReader:
    """Rebuilds ops from JSON. `nodes` are those read so far, and `table` reads a table by its number."""

    nodes: Sequence[Node]
    table: Callable[[int], pa.Table | SavedVersions]
    allow_imports: bool

    def node(self, place: int) -> Node:
        if place not in range(len(self.nodes)):
            raise ValueError(f"no node {place!r} comes before its use")
        return self.nodes[place]

    def from_json(self, saved: Mapping[str, Any]) -> Op:
        name = saved["op"]
        if ":" not in name and name not in ops.__all__:
            raise HeadraceError(
                f"The workflow uses the op {name!r}, which is unknown here. Upgrade Headrace."
            )
        kind = self._imported(name) if ":" in name else getattr(ops, name)
        if not (isinstance(kind, type) and issubclass(kind, Op)):
            raise TypeError(f"{name} is not an op")
        references = {
            argument: self._resolved(**each) for argument, each in saved.get("references", {}).items()
        }
        return kind(**saved["arguments"], **references)

    def _resolved(self, **reference: Any) -> Any:
        ((kind, saved),) = reference.items()
        readers: dict[str, Callable[[Any], Any]] = {
            "node": self.node,
            "table": self.table,
            "tables": lambda named: {name: self.table(number) for name, number in named.items()},
            "expression": Expression.from_json,
            "expressions": lambda named: {name: Expression.from_json(each) for name, each in named.items()},
            "dtype": dtype_from_json,
            "dtypes": lambda named: {name: dtype_from_json(each) for name, each in named.items()},
            "import": self._imported,
            "function": self._function,
        }
        return readers[kind](saved)

    def _function(self, saved: Mapping[str, Any]) -> Any:
        self._require_consent("holds a Python function, and using that runs its code")
        return function_from_json(saved, self._imported)

    def _require_consent(self, reason: str) -> None:
        if not self.allow_imports:
            raise HeadraceError(
                f"The workflow {reason}. "
                "If you trust where the workflow came from, load it with allow_imports=True "
                "(--allow-imports on the command line)."
            )

    def _imported(self, name: str) -> Any:
        self._require_consent(f"uses {name}, and importing that runs its code")
        module, _, path = name.partition(":")
        try:
            return reduce(getattr, path.split(".") if path else (), import_module(module))
        except (ImportError, AttributeError) as error:
            raise HeadraceError(
                f"The workflow uses {name}, which cannot be imported: {error}. "
                "Put its module on Python's path."
            ) from error


def _refusal(op_name: str, reason: str) -> HeadraceError:
    alternative = _ALTERNATIVES.get(op_name, "use an expression such as ops.Derive(y=hr.col('x') + 1)")
    return HeadraceError(
        f"The workflow's {op_name} cannot be saved: {reason}. You can always define it at the top level of a "
        f"module other than the script itself, or {alternative}."
    )


def _has_name(dtype: pa.DataType) -> bool:
    with suppress(HeadraceError):
        return bool(as_dtype(_plain(dtype, "dtype"), "dtype") == dtype)
    return False


def _plain(value: object, argument: str) -> object:
    if isinstance(value, pa.DataType):
        return f"float{value.bit_width}" if pa.types.is_floating(value) else str(value)
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        raise HeadraceError(
            f"{argument} is {value!r}, which cannot be saved. Use numbers, text, lists and dicts."
        ) from None
    return value
