"""The syntax of a workflow: `columns >> op`, `a + b`, `a - columns` and `node[columns]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from headrace.errors import HeadraceError
from headrace.schema import Tags

if TYPE_CHECKING:
    from headrace.ops.base import Op

Choice: TypeAlias = str | Tags | tuple[str, ...]
"""A column's name, every column with a tag, or a group of columns."""
Columns: TypeAlias = "Node | str | Sequence[str | Sequence[str]]"


class Node:
    """Some columns, and how they are computed. Nodes are compared by identity."""

    @property
    def parents(self) -> tuple[Node, ...]:
        raise NotImplementedError

    def __rshift__(self, op: Op) -> Node:
        if isinstance(op, type) or not hasattr(op, "describe"):
            hint = f"Call it: {op.__name__}()." if isinstance(op, type) else "Use one from headrace.ops."
            raise HeadraceError(f"The right side of >> must be an op, not {op!r}. {hint}")
        return Apply(self, op)

    def __add__(self, other: Columns) -> Node:
        return Join((*_joined(self), *_joined(as_node(other))))

    def __radd__(self, other: Columns) -> Node:
        return as_node(other) + self

    def __sub__(self, columns: Columns) -> Node:
        return Drop(self, as_node(columns))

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

    @property
    def parents(self) -> tuple[Node, ...]:
        return (self.parent,)


@dataclass(frozen=True, eq=False)
class Join(Node):
    branches: tuple[Node, ...]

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


def as_node(columns: Columns) -> Node:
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


def _joined(node: Node) -> tuple[Node, ...]:
    return node.branches if isinstance(node, Join) else (node,)


def _choices(columns: object) -> tuple[Choice, ...]:
    choices: list[Choice] = []
    for item in columns if isinstance(columns, list | tuple) else [columns]:
        if isinstance(item, str):
            choices.append(item)
        elif isinstance(item, list | tuple) and item and all(isinstance(name, str) for name in item):
            choices.append(tuple(item))
        else:
            raise HeadraceError(f"{item!r} does not name columns. Give a name, a tag, or a list of them.")
    return tuple(choices)
