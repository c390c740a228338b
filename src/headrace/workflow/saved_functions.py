"""A user's function saved as JSON: its source text, and the values that it captures.

What can be imported is saved by its name instead. The JSON has the `callable` itself, and a list of `objects`
to which it refers by number: the functions, and the variables' values that several of those could share.
"""

import builtins
import dis
import enum
import hashlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import reduce
from itertools import zip_longest
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import HeadraceError
from headrace.ops.base import Op
from headrace.ops.expressions import Expression
from headrace.ops.graph import Apply, Node, in_order
from headrace.workflow.function_source import Source, compiled, nested_code, source_of
from headrace.workflow.saved_values import KINDS, kind_name

MAX_ITEMS = 1_000_000

_PLAIN = frozenset({type(None), bool, int, str})
# Another program has another script.
_SCRIPTS = ("__main__", "__mp_main__")
# Code tests for these with `is`.
_SINGLETONS = (("numpy", "nan"), ("pandas", "NA"), ("pandas", "NaT"))
_DYNAMIC = ("eval", "exec", "globals")

Digests = list[tuple[str, str]]
"""For each function and captured value: how a message names it, and a digest of it."""


class UnsavedError(Exception):
    """Why a function cannot be saved, and what to do about it."""


def import_name(value: Any) -> str | None:
    """`module:name`, if another program can import the value by it."""
    # A method of a built-in type, such as str.upper, knows only its class.
    module = getattr(getattr(value, "__objclass__", value), "__module__", None)
    places = [(module, getattr(value, "__qualname__", "")), *_SINGLETONS]
    if isinstance(value, np.ufunc):  # Few of them know their module.
        loaded = sorted(sys.modules.copy().items(), key=lambda each: (len(each[0]), each[0]))
        packages = (name for name, each in loaded if value.__name__ in getattr(each, "__dict__", ()))
        places += [(name, value.__name__) for name in packages if name.startswith(("numpy", "scipy"))]
    for module, path in places:
        if isinstance(module, str) and module in sys.modules and module not in _SCRIPTS:
            found: object = sys.modules[module]
            if reduce(lambda owner, name: getattr(owner, name, None), str(path).split("."), found) is value:
                return f"{module}:{path}"
    return None


def functions_of(op: Op) -> list[Callable[..., Any]]:
    arguments = (getattr(op, field.name) for field in op.arguments())
    return [each for each in arguments if callable(each) and not isinstance(each, Expression)]


def function_to_json(function: Callable[..., Any]) -> dict[str, Any]:
    return _Writer().write(function)


def function_from_json(saved: Mapping[str, Any], imported: Callable[[str], Any]) -> Any:
    return _Reader(saved["objects"], imported).read(saved["callable"])


def digests_of(function: Callable[..., Any]) -> Digests:
    """Empty for a function that can be imported. They stop short at anything that cannot be saved."""
    writer = _Writer()
    if import_name(function) is None:
        with suppress(UnsavedError):
            writer.write(function)
    return writer.digests


class Captured(NamedTuple):
    """What a graph's functions were when it was fitted. A script may rebind their variables afterwards."""

    functions: tuple[tuple[Callable[..., Any], Digests], ...]

    @classmethod
    def by(cls, graph: Node) -> "Captured":
        ops = (node.op for node in in_order(graph) if isinstance(node, Apply))
        return cls(tuple((function, digests_of(function)) for op in ops for function in functions_of(op)))

    def check(self) -> None:
        for function, earlier in self.functions:
            for then, now in zip_longest(earlier, digests_of(function)):
                if then != now:
                    raise HeadraceError(
                        f"The workflow cannot be saved: {(now or then)[0]} has changed since the fit, so the "
                        "function is no longer the one that was fitted. Restore the value, or fit again. "
                        "To keep a variable's value, make it a default, as in `lambda c, k=k: c * k`."
                    )


class _Writer:
    """Turns one callable into JSON. `what` is always how a message names the value at hand."""

    def __init__(self) -> None:
        self.digests: Digests = []
        self._objects: list[Any] = []
        # Holding the object keeps its id from being used again.
        self._numbers: dict[int, tuple[int, object]] = {}

    def write(self, function: Callable[..., Any]) -> dict[str, Any]:
        try:
            return {"callable": self._noted(function, "its function"), "objects": self._objects}
        except RecursionError:
            raise UnsavedError("its function uses a collection that contains itself. Flatten it") from None

    def _noted(self, value: object, what: str) -> Any:
        saved = self._value(value, what)
        self.digests.append((what, hashlib.sha256(json.dumps(saved).encode()).hexdigest()))
        return saved

    def _variable(self, value: object, what: str) -> Any:
        if isinstance(value, list | dict | set | np.ndarray):
            return self._shared(value, lambda: self._noted(value, what))
        return self._noted(value, what)

    def _shared(self, value: object, content: Callable[[], Any]) -> dict[str, int]:
        if id(value) not in self._numbers:
            number = len(self._objects)
            self._numbers[id(value)] = number, value
            self._objects.append(None)
            self._objects[number] = content()
        return {"object": self._numbers[id(value)][0]}

    def _value(self, value: Any, what: str) -> Any:
        if type(value) in _PLAIN or (type(value) is float and math.isfinite(value)):
            return value
        kind = kind_name(value)
        if (kind == "list" or kind in KINDS) and isinstance(value, Sized) and kind != "range":
            size = value.size if isinstance(value, np.ndarray) else len(value)
            if size > MAX_ITEMS:
                raise UnsavedError(
                    f"{what} has {size:,} items, and a function may capture {MAX_ITEMS:,}. "
                    "Join a table with ops.JoinExternal"
                )
        if kind == "list":
            types = set(map(type, value))
            is_plain = types <= _PLAIN or (types == {float} and all(map(math.isfinite, value)))
            return value if is_plain else [self._value(each, what) for each in value]
        if isinstance(value, ModuleType):
            if sys.modules.get(value.__name__) is value and value.__name__ not in _SCRIPTS:
                return {"import": value.__name__}
        elif name := import_name(value):
            return {"import": name}
        elif isinstance(value, FunctionType):
            return self._shared(value, lambda: {"function": self._function(value)})
        elif kind in KINDS and (parts := KINDS[kind].parts(value)) is not None:
            return {kind: [self._value(part, what) for part in parts]}
        elif member := _as_member(value):
            return {"member": [self._value(member[0], what), member[1]]}
        found = f"the class {value.__name__}" if isinstance(value, type) else f"an instance of {kind}"
        raise UnsavedError(
            f"{what} holds {found}, which is not plain data and cannot be imported by name. Capture only the "
            "values that are needed, as in `lambda c, limit=settings.limit: c > limit`"
        )

    def _function(self, function: FunctionType) -> dict[str, Any]:
        code = function.__code__
        if (source := source_of(function)) is None:
            raise UnsavedError(
                f"the source of {code.co_name} (line {code.co_firstlineno} of {code.co_filename}) is not to "
                "be found. If its file was edited since Python read it, undo the edit or run it again. "
                "Python keeps no source for `exec`, `python -c` or its prompt: use a file or a notebook"
            )
        title = f"`{' '.join(source.text.split())[:80]}`" if code.co_name == "<lambda>" else code.co_name
        self._noted(source.text, f"the function {title}")

        def variables(values: Mapping[str, object]) -> dict[str, Any]:
            return {name: self._variable(each, f"{name!r} in {title}") for name, each in values.items()}

        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        own_globals, closure = _globals_of(function, title), _closure_of(function, title)
        return {
            "source": source.text,
            "name": function.__name__,
            "defaults": variables(defaults),
            "globals": variables(own_globals),
            "closure": variables(closure),
            "attributes": variables(vars(function)),
            "submodules": sorted(set(_submodules(function, [*(defaults | own_globals | closure).values()]))),
            "imported": source.imported,
            "lazy_annotations": source.lazy_annotations,
        }


def _as_member(value: object) -> tuple[object, str] | None:
    """The owner and the name of a bound method, such as `prices.get`, or of an enumeration's member."""
    if isinstance(value, enum.Enum):
        owner, name = type(value), value.name
    elif isinstance(value, MethodType | BuiltinMethodType):
        owner, name = value.__self__, value.__name__  # type: ignore[assignment]
    else:
        return None
    return (owner, name) if getattr(owner, str(name), None) == value else None


def _globals_of(function: FunctionType, title: str) -> dict[str, object]:
    scope, codes = function.__globals__, list(nested_code(function.__code__))
    names = []
    for step in (step for code in codes for step in dis.get_instructions(code)):
        is_enclosed = step.opname.endswith("_DEREF") and step.argval in function.__code__.co_freevars
        if step.opname.startswith(("STORE", "DELETE")) and (step.opname.endswith("_GLOBAL") or is_enclosed):
            raise UnsavedError(
                f"{title} assigns to the outer variable {step.argval!r}. Make its result depend on its "
                "arguments and on constants alone"
            )
        # A class body looks a name up among its own first.
        if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_NAME" and step.argval in scope):
            names.append(step.argval)
    for name in names:
        if name not in scope and (name in _DYNAMIC or not hasattr(builtins, name)):
            reason = "hides which variables it reads" if name in _DYNAMIC else "is not defined"
            raise UnsavedError(f"{title} uses {name!r}, which {reason}. Name only variables that exist")
    if any(name in code.co_names for code in codes for name in ("query", "eval")):
        # pandas looks up the `@limit` of a query among its caller's variables.
        texts = [each for code in codes for each in code.co_consts]
        texts += [
            *map(scope.get, names),
            *_closure_of(function, title).values(),
            *(function.__defaults__ or ()),
        ]
        names += [name for text in texts if isinstance(text, str) for name in re.findall(r"@(\w+)", text)]
    return {name: scope[name] for name in names if name in scope}


def _closure_of(function: FunctionType, title: str) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            raise UnsavedError(f"{title} uses {name!r}, which has no value. Give it one") from None
    return values


def _submodules(function: FunctionType, values: Iterable[object]) -> Iterator[str]:
    """Those that it reaches as attributes, as in `urllib.parse.quote`. They need imports of their own."""
    attributes = {name for code in nested_code(function.__code__) for name in code.co_names}
    for package in (each for each in values if isinstance(each, ModuleType)):
        for name in (f"{package.__name__}.{attribute}" for attribute in attributes):
            if sys.modules.get(name):
                yield from (name, *_submodules(function, [sys.modules[name]]))


class _Reader:
    """Rebuilds one callable. Its functions are made first and filled later, since they may use each other."""

    def __init__(self, objects: list[Any], imported: Callable[[str], Any]) -> None:
        self._objects, self._imported = objects, imported
        self._functions = {
            number: saved["function"]
            for number, saved in enumerate(objects)
            if isinstance(saved, dict) and "function" in saved
        }
        self._made: dict[int, Any] = {number: _unfilled(saved) for number, saved in self._functions.items()}

    def read(self, saved: Any) -> Any:
        for number, function in self._functions.items():
            self._fill(self._made[number], function)
        return self._value(saved)

    def _fill(self, function: FunctionType, saved: Mapping[str, Any]) -> None:
        for name in saved["submodules"]:
            self._imported(name)
        code = function.__code__
        defaults, own_globals, closure, attributes = (
            {name: self._value(each) for name, each in saved[key].items()}
            for key in ("defaults", "globals", "closure", "attributes")
        )
        positional = [name for name in code.co_varnames[: code.co_argcount] if name in defaults]
        function.__defaults__ = tuple(map(defaults.pop, positional)) or None
        function.__kwdefaults__ = defaults or None
        function.__globals__.update(own_globals)
        vars(function).update(attributes)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            cell.cell_contents = closure[name]

    def _value(self, saved: Any) -> Any:
        if isinstance(saved, list):
            return [self._value(each) for each in saved]
        if not isinstance(saved, dict):
            return saved
        ((kind, content),) = saved.items()
        if kind == "object":
            if content not in self._made:
                self._made[content] = self._value(self._objects[content])
            return self._made[content]
        if kind == "import":
            return self._imported(content)
        make: Callable[..., Any] = getattr if kind == "member" else KINDS[kind].make
        return make(*self._value(content))


def _unfilled(saved: Mapping[str, Any]) -> FunctionType:
    source = Source(
        saved["source"], tuple(saved["closure"]), tuple(saved["imported"]), saved["lazy_annotations"]
    )
    code = compiled(source)
    scope = {"__name__": "__main__", "__builtins__": builtins}
    return FunctionType(code, scope, saved["name"], None, tuple(CellType() for _ in code.co_freevars))
