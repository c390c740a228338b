"""Fingerprints, which answer "is this the same job?" for checkpoints, predictions and interrupted writes.

A fingerprint is JSON: the facts that a result depends on, under keys that never change. No class of
Headrace's is named in it. A fact that is too large to keep is a digest, under a key that has "digest" in it.
A user's model has a name and a `code_digest`, and either may change if the other does not.

A later release may add a fact, such as a model's new argument. While that is at its default, it matches
a saved fingerprint that lacks it:

>>> saved = {"model": {"width": 8}}
>>> changes(saved, {"model": with_defaults({"width": 8, "heads": 1}, {"heads": 1})})
[]
>>> changes(saved, {"model": with_defaults({"width": 8, "heads": 2}, {"heads": 1})})
[Change(path=('model', 'heads'), then=None, now=2)]

`fingerprint_v1` has the forms in which the first release stored the same facts.
"""

from __future__ import annotations

import dataclasses
import dis
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import pyarrow as pa

Fingerprint = dict[str, Any]

Step = str | Callable[[], str | None] | None
"""A description, or a function that makes one when it is needed. None where there can be none."""

CODE = "code_digest"

_LIBRARIES = ("builtins", "torch", "headrace")
_BATCH_ROWS = 1 << 17
# Sums that were computed on another device or number of ranks differ in their last bits.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Default:
    """A fact that has its default value, which it is taken to have had before it was recorded."""

    value: Any


class Change(NamedTuple):
    """A fact that differs between two fingerprints. `path` is the keys that lead to it."""

    path: tuple[str, ...]
    then: Any
    now: Any

    @property
    def is_digest(self) -> bool:
        return _is_digest(self.path)

    @property
    def text(self) -> str:
        return "has changed" if self.is_digest else f"was {self.then!r}, and is now {self.now!r}"


def changes(saved: Any, fingerprint: Any, path: tuple[str, ...] = ()) -> list[Change]:
    """How `fingerprint` differs from one that was `saved` as JSON."""
    now = value_of(fingerprint)
    if isinstance(saved, dict) and isinstance(now, Mapping):
        now = {str(key): fact for key, fact in now.items()}
        keys = [key for key in {**saved, **now} if key in saved or not isinstance(now[key], Default)]
        if path == ("model",):
            is_same_code = CODE in saved and saved[CODE] == now.get(CODE)
            keys = [key for key in keys if key != CODE and not (is_same_code and key == "name")]
        found = []
        for key in keys:
            if key in saved and key in now:
                found += changes(saved[key], now[key], (*path, key))
            else:
                found.append(Change((*path, key), saved.get(key), to_json(now.get(key))))
        return found
    if isinstance(saved, list) and isinstance(now, list | tuple) and len(saved) == len(now):
        is_same = not any(changes(*pair, path) for pair in zip(saved, now, strict=True))
    elif isinstance(saved, float) and isinstance(now, float):
        is_same = repr(saved) == repr(now) or math.isclose(saved, now, rel_tol=_TOLERANCE * _is_digest(path))
    else:
        is_same = saved == to_json(now)
    return [] if is_same else [Change(path, saved, to_json(now))]


def to_json(fingerprint: Any) -> Any:
    """As it is saved."""
    return json.loads(json.dumps(fingerprint, default=_as_json))


def value_of(fact: Any) -> Any:
    return fact.value if isinstance(fact, Default) else fact


def with_defaults(facts: Mapping[str, Any], defaults: Mapping[str, Any]) -> Fingerprint:
    """The facts, with those marked that equal their entry in `defaults`."""
    return {
        name: Default(fact) if name in defaults and _is_same(fact, defaults[name]) else fact
        for name, fact in facts.items()
    }


def field_defaults(options: Any) -> dict[str, Any]:
    """The defaults of those fields of a dataclass that have one."""
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(options)
        if not (field.default is field.default_factory is dataclasses.MISSING)
    }


def fields_of(options: Any) -> Fingerprint:
    """The fingerprint of a dataclass of options."""
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    return with_defaults(values, field_defaults(options))


def _is_same(fact: Any, default: Any) -> bool:
    """By their JSON, in which a tuple is a list. A type stands for the name that it was given by."""
    if isinstance(fact, pa.DataType) and isinstance(default, str):
        return bool(fact == pa.type_for_alias(default))
    return fact is None if default is None else bool(to_json(fact) == to_json(default))


def _as_json(fact: object) -> Any:
    return fact.value if isinstance(fact, Default) else repr(fact)


def _is_digest(path: tuple[str, ...]) -> bool:
    return any("digest" in key for key in path[:2])


def code_digest(classes: Iterable[type]) -> str:
    """Covers the methods and constants of a user's classes, but not their names, comments or place."""
    described = []
    for kind in dict.fromkeys(classes):
        own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
        names = {base.__name__ for base in own}
        members = [
            (name, _code_of(member, names))
            for base in own
            for name, member in sorted(vars(base).items())
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        ]
        described.append((members, [base.__name__ for base in kind.__mro__ if base not in own]))
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _code_of(member: Any, class_names: set[str]) -> object:
    """What a member of a class does, as nested lists."""
    if isinstance(member, FunctionType):
        wrapped = vars(member).get("__wrapped__")
        member = [member.__code__, member.__defaults__, member.__kwdefaults__, wrapped]
    elif isinstance(member, CodeType):
        member = [(each.opname, each.argval) for each in dis.get_instructions(member)]
    elif isinstance(member, staticmethod | classmethod):
        member = [member.__func__]
    elif isinstance(member, property):
        member = [member.fget]
    elif isinstance(member, dict):
        member = list(member.items())
    elif isinstance(member, set | frozenset):
        member = sorted(member, key=repr)
    if isinstance(member, list | tuple):
        return [_code_of(part, class_names) for part in member]
    return None if isinstance(member, str) and member in class_names else repr(member)


@dataclass(frozen=True)
class Lineage:
    """All that a dataset's values depend on, so that a rerun can tell whether it would write the same.

    `Source.fingerprint` says only which rows there are, and survives a copy of the files. This is stricter.
    """

    steps: tuple[Step, ...]

    def then(self, step: Step) -> Lineage:
        return Lineage((*self.steps, step))

    def digest(self) -> str | None:
        """None if some step cannot be described, as a model or a user's function cannot."""
        if None in self.steps:
            return None
        described = []
        for step in reversed(self.steps):
            described.append(step() if callable(step) else step)
            if described[-1] is None:
                return None
        return hashlib.sha256(repr(described).encode()).hexdigest()


UNKNOWN = Lineage((None,))


def table_digest(table: pa.Table) -> str:
    """Covers the types, the metadata, and every value."""
    sink = _HashingFile()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table, _BATCH_ROWS)
    return sink.hash.hexdigest()


class _HashingFile:
    closed = False

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update
