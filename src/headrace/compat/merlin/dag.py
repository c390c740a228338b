"""Merlin's graph: ColumnSelector, Node, Subgraph, and the base classes of a script's own operators.

Each Node holds a node of Headrace's graph. What depends on the data is settled when a Workflow is fitted.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import headrace.schema as core
from headrace.compat.merlin.drawing import Drawing
from headrace.compat.merlin.schema import ColumnSchema, Schema, listed
from headrace.compat.names import Advising, complete
from headrace.errors import HeadraceError
from headrace.ops import AddProperties, graph
from headrace.ops.arguments import columns_in
from headrace.ops.base import JointOp, Unit
from headrace.schema import Tags
from headrace.workflow.graph_edits import reading_from
from headrace.workflow.plan import Value

__all__ = ["BaseOperator", "ColumnSelector", "Node", "Operator", "StatOperator", "Subgraph"]

ALL = "*"
SUBGRAPH = "subgraph"
"""The property that marks the end of a Subgraph, so that a saved workflow keeps its name."""


class Node(graph.Standalone, Advising):
    """Some columns, and how they are computed. A fit gives it its `output_schema`."""

    def __init__(self, node: graph.Node, parents: Sequence[Node] = (), op: Any = None) -> None:
        self._node, self.parents, self.op = node, list(parents), op
        self._schema: Schema | None = None

    def as_node(self) -> graph.Node:
        return self._node

    @property
    def output_schema(self) -> Schema | None:
        if self._schema is None and isinstance(self._node, graph.Join) and self.parents:
            # A sum that was added to is no node of the fitted graph.
            schemas = [parent.output_schema for parent in self.parents]
            return None if None in schemas else sum(filter(None, schemas), Schema())
        return self._schema

    @property
    def input_schema(self) -> Schema | None:
        """What its op is applied to, without the dependencies. A node with no op has its own columns."""
        return self.output_schema if self.op is None else self.parents[0].output_schema

    @property
    def input_columns(self) -> ColumnSelector:
        return _fitted_columns(self.input_schema)

    @property
    def output_columns(self) -> ColumnSelector:
        return _fitted_columns(self.output_schema)

    @property
    def graph(self) -> Drawing:
        return Drawing(self._node)

    def __rshift__(self, op: Any) -> Node:  # type: ignore[override]
        op = op() if isinstance(op, type) and issubclass(op, Operator | graph.Applicable) else op
        if isinstance(op, Operator):
            return op.applied_to(self)
        return Node(op.after(self._node) if isinstance(op, Subgraph) else self._node >> op, [self], op)

    def __add__(self, other: Any) -> Node:  # type: ignore[override]
        return self if not other else Node(self._node + (added := node_of(other))._node, [self, added])

    def __radd__(self, other: Any) -> Node:  # type: ignore[override]
        return self if not other else node_of(other) + self

    def __sub__(self, other: Any) -> Node:
        if isinstance(other, Node):
            return Node(self._node - other._node, [self, other])
        return Node(graph.Drop(self._node, graph.Select(self._node, _selector_of(other).choices)), [self])

    def __rsub__(self, other: Any) -> Node:
        return node_of(other) - self

    def __getitem__(self, columns: Any) -> Node:
        return Node(graph.Select(self._node, _selector_of(columns).choices), [self])

    def __iter__(self) -> NoReturn:
        raise TypeError("A node cannot be iterated. After a fit, its names are `node.output_columns.names`.")

    def __repr__(self) -> str:
        return f"<Node\n{self.graph}>"

    def learn(self, fitted: Mapping[Any, Sequence[Value]]) -> None:
        """Give this node and those before it the columns that a fit found for them."""
        waiting, seen = [self], {self}
        for node in waiting:
            waiting += [parent for parent in dict.fromkeys(node.parents) if parent not in seen]
            seen.update(node.parents)
            if (values := fitted.get(node._node)) is not None:
                node._schema = Schema(value.schema for value in values)
                if isinstance(node.op, Operator):
                    node.op.learn(values)


class Subgraph(Node):
    """A named part of a graph, which `workflow.get_subworkflow(name)` gives as a workflow of its own."""

    def __init__(self, name: str, output_node: Any) -> None:
        inner = node_of(output_node)
        super().__init__(inner.as_node() >> AddProperties({SUBGRAPH: name}), [inner])
        self.name = name

    def after(self, source: graph.Node) -> graph.Node:
        """After other ops it is no workflow of its own, and so loses its name."""
        is_input = isinstance(source, graph.Select) and source.parent is None
        return reading_from(source, (self if is_input else self.parents[0]).as_node())


class ColumnSelector(Advising):
    """Columns by name, in groups, or by tag. "*" is all of them."""

    def __init__(self, names: Any = None, subgroups: Any = None, tags: Any = None) -> None:
        self.all = isinstance(names, str) and names == ALL
        subgroups = [subgroups] if isinstance(subgroups, ColumnSelector) else listed(subgroups)
        given = [*([] if self.all else listed(names)), *subgroups]
        self.tags = list(dict.fromkeys([*listed(tags), *(each for each in given if isinstance(each, Tags))]))
        chosen = (_name_or_group(each) for each in given if not isinstance(each, Tags))
        self.grouped_names = list(dict.fromkeys(chosen))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.grouped_names for name in listed(each)))

    @property
    def subgroups(self) -> list[ColumnSelector]:
        return [ColumnSelector(each) for each in self.grouped_names if isinstance(each, tuple)]

    @property
    def choices(self) -> tuple[graph.Choice, ...]:
        return (ALL,) if self.all else (*self.grouped_names, *(graph.Tagged(str(tag)) for tag in self.tags))

    def __rshift__(self, op: Any) -> Node:
        return node_of(self).__rshift__(op)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Node):
            return other + self  # Merlin's order.
        added = _selector_of(other)
        if self.all or added.all:
            return ColumnSelector(ALL)
        return ColumnSelector(self.grouped_names + added.grouped_names, tags=self.tags + added.tags)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Node:
        return node_of(self).__sub__(other)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __bool__(self) -> bool:
        return bool(self.choices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ColumnSelector) and self.choices == other.choices

    def __repr__(self) -> str:
        return f"ColumnSelector({ALL if self.all else self.grouped_names!r}, tags={self.tags!r})"


class _Instantiating(type):
    """Lets an operator's class stand after `>>`, without parentheses."""

    def __rrshift__(cls, columns: Any) -> Node:
        return node_of(columns) >> cls


class Operator(Advising, metaclass=_Instantiating):
    """The base class of a script's own operator, whose `transform` gets a pandas frame.

    Its outputs are named by `column_mapping`, `output_column_names` or `compute_output_schema`, and are by
    default its inputs. `dependencies` are further columns for the frame.
    """

    def transform(self, col_selector: ColumnSelector, df: Any) -> Any:
        return df

    def column_mapping(self, col_selector: ColumnSelector) -> dict[str, list[str]]:
        """The inputs behind each output. It takes its tags from the first."""
        if type(self).output_column_names is Operator.output_column_names:
            return {name: [name] for name in col_selector.names}
        names = listed(self.output_column_names(col_selector))
        return {name: [name] if name in col_selector.names else [] for name in names}

    def output_column_names(self, col_selector: ColumnSelector) -> ColumnSelector:
        has_mapping = type(self).column_mapping is not Operator.column_mapping
        return ColumnSelector(list(self.column_mapping(col_selector))) if has_mapping else col_selector

    def compute_selector(
        self,
        input_schema: Schema,
        selector: ColumnSelector,
        parents_selector: Any,
        dependencies_selector: Any,
    ) -> ColumnSelector:
        return selector

    def compute_output_schema(
        self, input_schema: Schema, col_selector: ColumnSelector, prev_output_schema: Schema | None = None
    ) -> Schema:
        mapping = self.column_mapping(col_selector)
        return Schema(self.compute_column_schema(name, input_schema[list(mapping[name])]) for name in mapping)

    def compute_column_schema(self, col_name: str, input_schema: Schema) -> ColumnSchema:
        column = ColumnSchema(col_name)
        for step in (self._compute_dtype, self._compute_tags, self._compute_properties):
            column = step(column, input_schema)
        return column

    @property
    def dependencies(self) -> Any:
        return []

    @property
    def output_dtype(self) -> Any:
        return None

    @property
    def output_tags(self) -> Any:
        return []

    @property
    def output_properties(self) -> Mapping[str, Any]:
        return {}

    @property
    def label(self) -> str:
        return type(self).__name__

    def __rrshift__(self, columns: Any) -> Node:
        return node_of(columns) >> self

    def applied_to(self, node: Node) -> Node:
        wanted = self.dependencies() if inspect.ismethod(self.dependencies) else self.dependencies
        pending = PendingOperator(self, columns_in(f"{self.label}'s dependencies", core_columns(wanted)))
        return Node(node.as_node() >> pending, [node, *nodes_in(wanted)], self)

    def learn(self, outputs: Sequence[Value]) -> None:
        """It is called after each fit, with the operator's outputs."""

    # Scripts override these, and call the last.

    def _compute_dtype(self, col_schema: ColumnSchema, input_schema: Schema) -> ColumnSchema:
        return col_schema if self.output_dtype is None else col_schema.with_dtype(self.output_dtype)

    def _compute_tags(self, col_schema: ColumnSchema, input_schema: Schema) -> ColumnSchema:
        return col_schema.with_tags(input_schema.first.tags if input_schema else ()).with_tags(
            self.output_tags
        )

    def _compute_properties(self, col_schema: ColumnSchema, input_schema: Schema) -> ColumnSchema:
        return col_schema.with_properties(self.output_properties)

    def _validate_matching_cols(self, schema: Schema, selector: ColumnSelector, method_name: str) -> None:
        schema.select(selector.names)


BaseOperator = Operator


class StatOperator(Operator):
    """The base class of a script's own operator with statistics.

    `fit` gets a Dask frame, and `fit_finalize` what Dask computed of its result.
    """

    def fit(self, col_selector: ColumnSelector, ddf: Any) -> Any:
        raise HeadraceError(f"{self.label} has no fit. Write one, or subclass Operator.")

    def fit_finalize(self, dask_stats: Any) -> None:
        raise HeadraceError(f"{self.label} has no fit_finalize. Write one that keeps the statistics.")

    def clear(self) -> None:
        """Forget the statistics."""


@dataclass(frozen=True, eq=False)
class PendingOperator(JointOp):
    """A script's operator in Headrace's graph, until a fit has seen what it gives."""

    operator: Operator
    dependency: graph.Node | Unit

    def also_reads(self) -> graph.Node | Unit:
        return self.dependency

    def describe(self, inputs: core.Schema, state: None) -> NoReturn:
        raise HeadraceError(
            f"{self.operator.label} is an Operator of Merlin's kind, and is not fitted. "
            "Call fit on a Workflow from headrace.compat.nvtabular."
        )

    apply = describe  # type: ignore[assignment]


def node_of(columns: Any) -> Node:
    if isinstance(columns, Node):
        return columns
    if isinstance(columns, graph.Node | graph.Standalone):
        return Node(graph.as_node(columns))
    if isinstance(columns, list | tuple) and any(map(_is_node, columns)):
        parts = [node_of(each if _is_node(each) else [each]) for each in columns]
        return Node(graph.Join(tuple(part.as_node() for part in parts)), parts)
    return Node(graph.Select(None, _selector_of(columns).choices))


def core_columns(given: Any) -> Any:
    """An op's argument that gives columns, as names or as a node of Headrace's."""
    if isinstance(given, ColumnSelector):
        return node_of(given).as_node() if given.tags else given.names
    if nodes_in(given):
        return node_of(given).as_node()
    is_nested = isinstance(given, list | tuple) and any(isinstance(each, ColumnSelector) for each in given)
    return ColumnSelector(given).names if is_nested else given


def nodes_in(given: Any) -> list[Node]:
    return [
        each for each in (given if isinstance(given, list | tuple) else [given]) if isinstance(each, Node)
    ]


def _fitted_columns(schema: Schema | None) -> ColumnSelector:
    if schema is None:
        raise HeadraceError("A node's columns are not known until its workflow is fitted. Call fit first.")
    return ColumnSelector(schema.names)


def _is_node(given: object) -> bool:
    return isinstance(given, graph.Node | graph.Standalone)


def _selector_of(columns: Any) -> ColumnSelector:
    return columns if isinstance(columns, ColumnSelector) else ColumnSelector(columns)


def _name_or_group(given: object) -> str | tuple[str, ...]:
    if isinstance(given, str):
        return str(given)
    if isinstance(given, list | tuple | ColumnSelector) and all(isinstance(name, str) for name in given):
        return tuple(given)
    raise HeadraceError(f"{given!r} does not name columns. Give a name, a tag, or a list of them.")


complete(__name__)
