"""The graph of a workflow, and the syntax that builds it.

`columns >> op` applies an op, `a + b` joins columns, `a - columns` drops some and `node[columns]` selects.
The graph only records what was written. `workflow.plan` resolves it against a schema.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import Any, Generic, TypeAlias, TypeVar

from headrace.errors import HeadraceError
from headrace.schema import Tags


@dataclass(frozen=True)
class Tagged:
    """A choice of every column that has this tag."""

    tag: str


Choice: TypeAlias = str | Tagged | tuple[str, ...]
"""A column's name, every column with a tag, or a group of columns."""
Columns: TypeAlias = "Node | Standalone | str | Sequence[Node | Standalone | str | Sequence[str]]"


class Applicable:
    """The right side of `>>`: all that the graph needs to know of an op. `base.Op` adds the rest."""

    @property
    def changes_rows(self) -> bool:
        """Whether the output has other rows than the input."""
        return False

    def also_reads(self) -> Node | tuple[str, ...]:
        """Columns that the op reads besides those on the left of `>>`, such as a key or a target."""
        return ()

    def __rrshift__(self, columns: Columns) -> Node:
        return Apply(as_node(columns), self)


class Standalone(Applicable):
    """An op that needs no columns on its left, and so can stand where a node can."""

    def as_node(self) -> Node:
        raise NotImplementedError

    def __rshift__(self, op: Applicable | Callable[..., Any]) -> Node:
        return self.as_node() >> op

    def __add__(self, other: Columns) -> Node:
        return self.as_node() + other

    def __radd__(self, other: Columns) -> Node:
        return as_node(other) + self.as_node()


AppliedOp = TypeVar("AppliedOp", bound=Applicable)


@singledispatch
def op_for(shorthand: object) -> Applicable:
    """The op that something else stands for after `>>`. An op registers its shorthand here."""
    raise HeadraceError(
        f"The right side of >> must be an op or a function, not {shorthand!r}. Use one from headrace.ops; "
        "an expression goes in ops.Derive or ops.Filter."
    )


class Node:
    """Some columns, and how they are computed. Nodes are compared by identity."""

    @property
    def parents(self) -> tuple[Node, ...]:
        raise NotImplementedError

    @cached_property
    def rows_from(self) -> Apply[Any] | None:
        """The last op on the way here that changed the rows, or None if they are the input's."""
        return self.parents[0].rows_from if self.parents else None

    def __rshift__(self, op: Applicable | Callable[..., Any]) -> Node:
        if isinstance(op, type):
            raise HeadraceError(f"The right side of >> is the class {op.__name__}. Call it: {op.__name__}().")
        return Apply(self, op if isinstance(op, Applicable) else op_for(op))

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
    """Some columns of another node, or of the input."""

    parent: Node | None
    """None for the workflow's input."""
    choices: tuple[Choice, ...]

    @property
    def parents(self) -> tuple[Node, ...]:
        return () if self.parent is None else (self.parent,)


@dataclass(frozen=True, eq=False)
class Apply(Node, Generic[AppliedOp]):
    """The outputs of an op."""

    parent: Node
    op: AppliedOp

    def __post_init__(self) -> None:
        _require_same_rows(self.parents)

    @property
    def parents(self) -> tuple[Node, ...]:
        others = self.op.also_reads()
        return (self.parent, others) if isinstance(others, Node) else (self.parent,)

    @cached_property
    def rows_from(self) -> Apply[Any] | None:
        return self if self.op.changes_rows else self.parent.rows_from


@dataclass(frozen=True, eq=False)
class Join(Node):
    """The columns of several branches that have the same rows."""

    branches: tuple[Node, ...]

    def __post_init__(self) -> None:
        _require_same_rows(self.branches)

    @property
    def parents(self) -> tuple[Node, ...]:
        return self.branches


@dataclass(frozen=True, eq=False)
class Drop(Node):
    """The columns of `parent` whose names are not among those of `dropped`."""

    parent: Node
    dropped: Node

    @property
    def parents(self) -> tuple[Node, ...]:
        return (self.parent, self.dropped)


def ColumnSelector(
    names: str | Sequence[str | Sequence[str]] = (), *, tags: str | Sequence[str] = ()
) -> Node:
    """The input columns with these names, and those with any of these tags.

    >>> import pyarrow as pa
    >>> from headrace import Workflow
    >>> Workflow(ColumnSelector(["a", "b"]) - "a").transform(pa.table({"a": [1], "b": [2]})).to_pydict()
    {'b': [2]}
    """
    tagged = (Tagged(str(tag)) for tag in ([tags] if isinstance(tags, str) else tags))
    return Select(None, (*_choices(names), *tagged))


def as_node(columns: Columns) -> Node:
    if isinstance(columns, Standalone):
        return columns.as_node()
    if isinstance(columns, list | tuple) and any(isinstance(item, Node | Standalone) for item in columns):
        return Join(
            tuple(as_node(item if isinstance(item, Node | Standalone) else [item]) for item in columns)
        )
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
