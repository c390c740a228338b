"""The functions of a frame that run a script's operators and lambdas.

Saved workflows import these by name, so none may be renamed or change its arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.compat.merlin.dag import ColumnSelector, Operator

ONE_KEY = "all rows"
"""A constant column. With it as their key, all the rows are brought together."""

Members = Mapping[str, tuple[Callable[[Any], Any] | None, Any]]
"""A class's members by name, each after what wraps it, such as `property`."""


def one_key(frame: Any) -> dict[str, Any]:
    return {ONE_KEY: np.zeros(len(frame), np.int8)}


def each_column(f: Callable[..., Any], takes_frame: bool, names: Sequence[str], frame: Any) -> dict[str, Any]:
    frame = frame.drop(columns=ONE_KEY, errors="ignore")
    return {
        name: f(frame[name].copy(), frame.copy()) if takes_frame else f(frame[name].copy()) for name in names
    }


def with_frame(f: Callable[[Any, Any], Any], column: Any, frame: Any) -> Any:
    return f(column, frame)


def transformed(operator: Operator, selected: Sequence[Any], frame: Any) -> Any:
    return operator.transform(ColumnSelector(selected), frame.drop(columns=ONE_KEY, errors="ignore"))


def transformed_by_parts(
    name: str,
    base: type[Operator],
    members: Members,
    attributes: Mapping[str, Any],
    selected: Sequence[Any],
    frame: Any,
) -> Any:
    """`transformed`, with an operator that is put together from what was saved of it."""
    namespace = {member: wrap(each) if wrap else each for member, (wrap, each) in members.items()}
    operator: Operator = object.__new__(type(name, (base,), namespace))
    vars(operator).update(attributes)
    return transformed(operator, selected, frame)
