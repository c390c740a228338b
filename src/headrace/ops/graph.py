"""The syntax of a workflow: `columns >> op`, `a + b`, `a - columns` and `node[columns]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from headrace.errors import HeadraceError
from headrace.schema import Tags

if TYPE_CHECKING:
    from headrace.ops.base import Op


@dataclass(frozen=True)
class Tagged:
    tag: str


Choice: TypeAlias = str | Tagged | tuple[str, ...]
"""A column's name, every column with a tag, or a group of columns."""
Columns: TypeAlias = "Node | str | Sequence[Node | str | Sequence[str]]"


class Node:
    """Some columns, and how they are computed. Nodes are compared by identity."""

    @property
    def parents(self) -> tuple[Node, ...]:
        raise NotImplementedError

    @cached_property
    def rows_from(self) -> Apply | None:
        """The last op on the way here that changed the rows, or None if they are the input's."""
        return self.parents[0].rows_from if self.parents else None

    def __rshift__(self, op: Op | Callable[..., Any]) -> Node:
        # Ops are built on this module.
        from headrace.ops.base import Op
        from headrace.ops.functions import LambdaOp

        if isinstance(op, type):
            raise HeadraceError(f"The right side of >> is the class {op.__name__}. Call it: {op.__name__}().")
        if not isinstance(op, Op) and not callable(op):
            raise HeadraceError(
                f"The right side of >> must be an op or a function, not {op!r}. Use one from headrace.ops; "
                "an expression goes in ops.Derive or ops.Filter."
            )
        return Apply(self, op if isinstance(op, Op) else LambdaOp(op))

    def __add__(self, other: Columns) -> Node:
        return Join((*_joined(self), *_joined(as_node(other))))

    def __radd__(self, other: Columns) -> Node:
        return as_node(other) + self

    def __sub__(self, columns: Columns) -> Node:
        return Drop(self, columns if isinstance(columns, Node) else Select(self, _choices(columns)))

    def __rsub__(self, columns: Columns) -> Node:
        return as_node(columns) - self

    def __getitem__(self, columns: str | Sequence[str | Sequence[str]]) -> Node:
        return Select(self, _choices(columns))


@dataclass(frozen=True, eq=False)
class Select(Node):
    parent: Node | None
    """None for the workflow's input."""
    choices: tuple[Choice, ...]

    @property
    def parents(self) -> tuple[Node, ...]:
        return () if self.parent is None else (self.parent,)


@dataclass(frozen=True, eq=False)
class Apply(Node):
    parent: Node
    op: Op

    def __post_init__(self) -> None:
        _require_same_rows(self.parents)

    @property
    def parents(self) -> tuple[Node, ...]:
        others = self.op.also_reads()
        return (self.parent, others) if isinstance(others, Node) else (self.parent,)

    @cached_property
    def rows_from(self) -> Apply | None:
        return self if self.op.changes_rows else self.parent.rows_from


@dataclass(frozen=True, eq=False)
class Join(Node):
    branches: tuple[Node, ...]

    def __post_init__(self) -> None:
        _require_same_rows(self.branches)

    @property
    def parents(self) -> tuple[Node, ...]:
        return self.branches


@dataclass(frozen=True, eq=False)
class Drop(Node):
    parent: Node
    dropped: Node

    @property
    def parents(self) -> tuple[Node, ...]:
        return (self.parent, self.dropped)


def ColumnSelector(
    names: str | Sequence[str | Sequence[str]] = (), *, tags: str | Sequence[str] = ()
) -> Node:
    """The input columns with these names, and those with any of these tags."""
    tagged = (Tagged(str(tag)) for tag in ([tags] if isinstance(tags, str) else tags))
    return Select(None, (*_choices(names), *tagged))


def as_node(columns: Columns) -> Node:
    if isinstance(columns, list | tuple) and any(isinstance(item, Node) for item in columns):
        return Join(tuple(item if isinstance(item, Node) else as_node([item]) for item in columns))
    return columns if isinstance(columns, Node) else Select(None, _choices(columns))


def in_order(last: Node) -> list[Node]:
    """Every node that `last` depends on, parents first. Saved statistics refer to this order."""
    ordered: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in ordered:
            for parent in node.parents:
                visit(parent)
            ordered[node] = None

    visit(last)
    return list(ordered)


def _require_same_rows(branches: Sequence[Node]) -> None:
    origins = list(dict.fromkeys(branch.rows_from for branch in branches))
    if len(origins) > 1:
        first, second = (f"of a {type(each.op).__name__}" if each else "of the input" for each in origins[:2])
        raise HeadraceError(
            f"Two branches with different rows cannot be joined: one has the rows {first}, and the other "
            f"those {second}. Join the columns first, and change the rows after: (a + b) >> op."
        )


def _joined(node: Node) -> tuple[Node, ...]:
    return node.branches if isinstance(node, Join) else (node,)


def _choices(columns: object) -> tuple[Choice, ...]:
    choices: list[Choice] = []
    for item in columns if isinstance(columns, list | tuple) else [columns]:
        if isinstance(item, str):
            choices.append(Tagged(str(item)) if isinstance(item, Tags) else item)
        elif isinstance(item, list | tuple) and item and all(isinstance(name, str) for name in item):
            choices.append(tuple(item))
        else:
            raise HeadraceError(f"{item!r} does not name columns. Give a name, a tag, or a list of them.")
    return tuple(choices)
