"""An op saved as JSON: its name, its plain "arguments", and "references" for what JSON cannot hold.

Code is never saved, only the name by which to import it. Loading imports nothing unless it is allowed to.
"""

import dataclasses
import json
import sys
from collections.abc import Callable, Mapping, Sequence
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


class OpWriter:
    """Turns ops into JSON. `tables` collects the arguments that go in files of their own."""

    def __init__(self, places: Mapping[Node, int]) -> None:
        self._places = places
        self.tables: list[pa.Table] = []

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
        saved_name = name if getattr(ops, name, None) is type(op) else _import_name(type(op), name)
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
        return {"import": _import_name(value, op_name)} if callable(value) else None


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
            "import": self._imported,
        }
        return readers[kind](saved)

    def _imported(self, name: str) -> Any:
        if not self.allow_imports:
            raise HeadraceError(
                f"The workflow uses {name}, and importing that runs its code. "
                "If you trust where the workflow came from, load it with allow_imports=True "
                "(--allow-imports on the command line)."
            )
        module, _, path = name.partition(":")
        try:
            return reduce(getattr, path.split("."), import_module(module))
        except (ImportError, AttributeError) as error:
            raise HeadraceError(
                f"The workflow uses {name}, which cannot be imported: {error}. "
                "Put its module on Python's path."
            ) from error


def _import_name(code: Any, op_name: str) -> str:
    # A method of a built-in type, such as str.upper, knows only its class.
    module = getattr(getattr(code, "__objclass__", code), "__module__", "")
    path = getattr(code, "__qualname__", "")
    found = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), sys.modules.get(module))
    # Another program has another __main__.
    if found is code and module != "__main__":
        return f"{module}:{path}"
    alternatives = {
        "Rename": "give Rename a dict, postfix or name",
        "Filter": "give Filter an expression such as hr.col('x') > 0",
    }
    alternative = alternatives.get(op_name, "use an expression such as ops.Derive(y=hr.col('x') + 1)")
    raise HeadraceError(
        f"The workflow cannot be saved: {op_name} uses {path or code!r}, which cannot be imported by name. "
        f"Define it at the top level of a module other than the script itself, or {alternative}."
    )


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
