"""A graph resolved against a schema: a step for each unit of each op, joined column by column."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.errors import HeadraceError, unknown_column
from headrace.ops.base import FittedOp, Op, Unit
from headrace.ops.graph import Apply, Choice, Drop, Join, Node, Select, in_order
from headrace.schema import ColumnSchema, Schema, Tags

StateKey = tuple[int, Unit]
"""A node's place in the graph, and the columns of one of its units."""


@dataclass(frozen=True, eq=False)
class Value:
    """A column at one point of the graph. `step` is None for a column of the input."""

    schema: ColumnSchema
    step: Step | None

    @property
    def name(self) -> str:
        return self.schema.name


@dataclass(frozen=True, eq=False)
class Step:
    key: StateKey
    op: Op
    inputs: tuple[Value, ...]
    state: Any = field(repr=False)

    @property
    def needs_fit(self) -> bool:
        return isinstance(self.op, FittedOp) and self.state is None

    @property
    def input_schema(self) -> Schema:
        return Schema(value.schema for value in self.inputs)


Group = tuple[Value, ...]


class Plan:
    def __init__(self, graph: Node, inputs: Schema, states: Mapping[StateKey, Any]) -> None:
        self._states = states
        self._inputs = [(Value(column, None),) for column in inputs]
        self._groups: dict[Node, list[Group]] = {}
        for place, node in enumerate(in_order(graph)):
            self._groups[node] = self._resolve(place, node)
        self.outputs = _by_name(self._groups[graph])
        if not self.outputs:
            raise HeadraceError(
                "The workflow has no output columns. Check the names and tags that it selects."
            )
        self.output_schema = Schema(value.schema for value in self.outputs.values())
        self.steps = steps_behind(self.outputs.values())
        selections = (groups for node, groups in self._groups.items() if isinstance(node, Select))
        selected = {
            value.name for groups in selections for group in groups for value in group if not value.step
        }
        self.selected_inputs = Schema(column for column in inputs if column.name in selected)

    def needs(self, names: Sequence[str]) -> list[str]:
        """The input columns behind some outputs."""
        return inputs_behind([self.outputs[name] for name in names])

    def _resolve(self, place: int, node: Node) -> list[Group]:
        if isinstance(node, Select):
            where = "the data" if node.parent is None else "that part of the workflow"
            available = _by_name(self._inputs if node.parent is None else self._groups[node.parent])
            return [group for choice in node.choices for group in _choose(choice, available, where)]
        if isinstance(node, Join):
            return list(dict.fromkeys(group for branch in node.branches for group in self._groups[branch]))
        if isinstance(node, Drop):
            dropped = _by_name(self._groups[node.dropped])
            groups = (
                tuple(value for value in group if value.name not in dropped)
                for group in self._groups[node.parent]
            )
            return [group for group in groups if group]
        assert isinstance(node, Apply)
        return self._apply(place, node.op, self._groups[node.parent])

    def _apply(self, place: int, op: Op, groups: list[Group]) -> list[Group]:
        available, made = _by_name(groups), []
        for unit in dict.fromkeys(op.units([tuple(value.name for value in group) for group in groups])):
            step = Step(
                (place, unit), op, tuple(available[name] for name in unit), self._states.get((place, unit))
            )
            made += [Value(column, step) for column in op.describe(step.input_schema, step.state)]
        outputs = _by_name([(value,) for value in made])
        # A group stays one for as long as its columns keep their names.
        kept = [
            tuple(outputs[value.name] for value in group)
            for group in groups
            if all(v.name in outputs for v in group)
        ]
        grouped = {value for group in kept for value in group}
        return kept + [(value,) for value in made if value not in grouped]


def _by_name(groups: Iterable[Group]) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for value in (value for group in groups for value in group):
        if found.setdefault(value.name, value) is not value:
            raise HeadraceError(
                f"Two branches of the workflow both give a column {value.name!r}. "
                f"Drop it from one of them with `- [{value.name!r}]`."
            )
    return found


def _choose(choice: Choice, available: dict[str, Value], where: str) -> list[Group]:
    if isinstance(choice, Tags):
        return [(value,) for value in available.values() if choice in value.schema.tags]
    names = (choice,) if isinstance(choice, str) else choice
    for name in names:
        if name not in available:
            raise unknown_column(name, available, where)
    return [tuple(available[name] for name in dict.fromkeys(names))]


def steps_behind(values: Iterable[Value]) -> list[Step]:
    """The steps that the values depend on, each after those that it depends on."""
    ordered: dict[Step, None] = {}

    def visit(step: Step | None) -> None:
        if step is not None and step not in ordered:
            for value in step.inputs:
                visit(value.step)
            ordered[step] = None

    for value in values:
        visit(value.step)
    return list(ordered)


def inputs_behind(values: Sequence[Value]) -> list[str]:
    reached = [*values, *(value for step in steps_behind(values) for value in step.inputs)]
    return list(dict.fromkeys(value.name for value in reached if value.step is None))
