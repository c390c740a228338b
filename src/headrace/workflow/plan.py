"""A plan: a graph resolved against a schema.

It has a `Step` for each unit of each op, and a `Value` for each column that a step reads or writes. A stage
is a run of steps that need only their own chunk. A step that needs more, such as Groupby, ends its stage.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

from headrace.errors import HeadraceError, unknown_column
from headrace.ops import AddMetadata, ListSlice, ReduceDtypeSize
from headrace.ops.base import (
    ROW_NUMBER,
    AddsColumns,
    Binding,
    KeyedOp,
    NumberedOp,
    Op,
    Producer,
    RowNumbers,
    StatefulOp,
    Unit,
    bound,
)
from headrace.ops.graph import Apply, Choice, Drop, Join, Node, Select, Tagged, in_order
from headrace.ops.mixins.given_state import MayBeGiven
from headrace.ops.mixins.ids import KeepsIds, ReadsIds
from headrace.ops.mixins.numbers import AsNumbers, ReadsNumbers
from headrace.ops.mixins.user_code import RunsUserCode
from headrace.ops.temporal import TemporalOp
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table.keys import key_type
from headrace.table.numbers import number_schema

StateKey = tuple[int, Unit]
"""A node's place in the graph, and the columns of one of its units."""

States = Mapping[StateKey, Any]
NO_STATES: States = MappingProxyType({})

IMPORTED = -1
"""The place in the key of a vocabulary from Merlin, which goes by name to whichever step needs it."""

_ACROSS_CHUNKS = (KeyedOp, RowNumbers, TemporalOp)


@dataclass(frozen=True, eq=False)
class Value:
    """A column at one point of the graph. `step` is None for a column of the input."""

    schema: ColumnSchema
    step: Step | None = None
    sources: Group = ()

    @property
    def name(self) -> str:
        return self.schema.name

    @property
    def is_read(self) -> bool:
        """Whether a chunk arrives with this column, from the input or from an earlier stage."""
        return self.step is None or self.step.ends_stage

    @property
    def origin(self) -> Value:
        """The earliest column whose values it holds unchanged."""
        earlier = self.step and self.step.origin_of(self)
        return earlier.origin if earlier else self

    @property
    def original(self) -> Value:
        """The earliest column that it equals in every row, whatever its name and tags."""
        step = self.step
        if step is None or step.op.changes_rows or isinstance(step.op, ListSlice | ReduceDtypeSize):
            return self
        earlier = step.origin_of(self)
        return earlier.original if earlier else self

    @property
    def slot(self) -> str:
        """Its name in a chunk. It is unique, although two columns of the graph may share a name."""
        return self.name if self.step is None else f"\0{self.step.key[0]} {self.name}"


@dataclass(frozen=True, eq=False)
class Step:
    """One unit of one op, with its inputs and, once it is fitted, its state."""

    key: StateKey
    op: Op
    inputs: Group
    state: Any = field(default=None, repr=False)
    rows_from: Node | None = None
    """The node that made the rows of its inputs, or None for the workflow's input."""

    @property
    def needs_fit(self) -> bool:
        return isinstance(self.op, StatefulOp) and self.state is None

    @cached_property
    def ends_stage(self) -> bool:
        """Whether a chunk of its output takes more than the same rows of its input."""
        return self.op.changes_rows or isinstance(self.op, _ACROSS_CHUNKS)

    @property
    def input_schema(self) -> Schema:
        return Schema(value.schema for value in self.inputs)

    def origin_of(self, output: Value) -> Value | None:
        """The input whose values an output holds unchanged."""
        name = self.op.origin(output.name)
        return next((value for value in self.inputs if value.name == name), None)


Group = tuple[Value, ...]


class Resolution:
    """The columns at each node of a graph that reads the columns `inputs`, given the `states` so far."""

    def __init__(
        self,
        graph: Node,
        inputs: Schema,
        states: States = NO_STATES,
        *,
        on_fitted_rows: bool = False,
        pending: Collection[StateKey] = (),
        absent: Collection[str] = (),
    ) -> None:
        """The `pending` steps wait for a state in `states`, even if they could do with a given one.

        The data lacks the inputs `absent`. A temporal step does without those that it can.
        """
        self._absent = absent
        self._states, self._on_fitted_rows, self._pending = states, on_fitted_rows, pending
        self._imported = {unit[0]: state for (place, unit), state in states.items() if place == IMPORTED}
        self.fitted_steps: list[Step] = []
        """Every step with a state, whether or not an output depends on it."""
        self._groups: dict[Node | None, list[Group]] = {None: [(Value(column),) for column in inputs]}
        self._selected: set[Value] = set()
        for place, node in enumerate(in_order(graph)):
            self._groups[node] = self._resolve(place, node)
        self.selected_inputs = Schema(
            value.schema for (value,) in self._groups[None] if value in self._selected
        )

    def __contains__(self, node: Node) -> bool:
        return node in self._groups

    def groups_at(self, node: Node) -> list[Group]:
        return self._groups[node]

    def values_at(self, node: Node) -> list[Value]:
        """The node's columns. Two of a Join may share a name, which is an error only once they are used."""
        return list(dict.fromkeys(value for group in self._groups[node] for value in group))

    def _resolve(self, place: int, node: Node) -> list[Group]:
        if isinstance(node, Select):
            return self._select(node.parent, node.choices)
        if isinstance(node, Join):
            return self._join(place, node)
        if isinstance(node, Drop):
            dropped = _by_name(self._groups[node.dropped])
            groups = (
                tuple(value for value in group if value.name not in dropped)
                for group in self._groups[node.parent]
            )
            return [group for group in groups if group]
        assert isinstance(node, Apply)
        return self._apply(place, node)

    def _join(self, place: int, node: Join) -> list[Group]:
        """A column that several branches give unchanged comes once, with the tags and properties of all."""
        groups = [group for branch in node.branches for group in self._groups[branch]]
        copies: dict[tuple[str, Value], list[Value]] = {}
        for value in dict.fromkeys(value for group in groups for value in group):
            copies.setdefault((value.name, value.original), []).append(value)
        merged: dict[Value, Value] = {}
        for (name, _), (*earlier, last) in copies.items():
            if earlier:
                tags = sorted({tag for each in earlier for tag in each.schema.tags})
                properties = {k: v for each in (*earlier, last) for k, v in each.schema.properties.items()}
                binding = Binding((name,), (last.schema.value_dtype,))
                op = bound(AddMetadata(tags, properties), binding, Producer())
                (one,) = _outputs(Step((place, (name,)), op, (last,), None, node.rows_from))
                merged |= dict.fromkeys([*earlier, last], one)
        return list(dict.fromkeys(tuple(merged.get(value, value) for value in group) for group in groups))

    def _select(self, parent: Node | None, choices: Iterable[Choice], purpose: str = "") -> list[Group]:
        where = ("the data" if parent is None else "that part of the workflow") + purpose
        available = _by_name(self._groups[parent])
        groups = [group for choice in choices for group in _choose(choice, available, where)]
        self._selected.update(value for group in groups for value in group)
        return groups

    def _is_absent(self, value: Value) -> bool:
        return any(each.step is None and each.name in self._absent for each in values_behind([value]))

    def _others(self, node: Apply[Op]) -> Group:
        """What the op `also_reads`: from its input, or else from where its rows began."""
        wanted = node.op.also_reads()
        if isinstance(wanted, Node):
            return tuple(_by_name(self._groups[wanted]).values())
        own, purpose = _by_name(self._groups[node.parent]), f", which {type(node.op).__name__} needs"
        return tuple(
            own.get(name) or self._select(node.parent.rows_from, [name], purpose)[0][0]
            for name in dict.fromkeys(wanted)
        )

    def _apply(self, place: int, node: Apply[Op]) -> list[Group]:
        groups, others, op = self._groups[node.parent], self._others(node), node.op
        available, other_names = _by_name(groups), tuple(value.name for value in others)
        if isinstance(op, NumberedOp):
            others += tuple(_outputs(Step((place, (ROW_NUMBER,)), RowNumbers(), ())))
        units = dict.fromkeys(op.units([tuple(value.name for value in group) for group in groups]))
        converted = (
            _as_numbers(place, node, [*available.values(), *others]) if isinstance(op, ReadsNumbers) else {}
        )
        made = []
        for number, unit in enumerate(unit for unit in units if unit):
            inputs, extra = tuple(available[name] for name in unit), others
            if converted and isinstance(op, ReadsNumbers):
                names = op.number_columns(Schema(value.schema for value in inputs), other_names)
                inputs, extra = (
                    tuple(converted.get(each, each) if each.name in names else each for each in group)
                    for group in (inputs, others)
                )
            dtypes = tuple(value.schema.value_dtype for value in inputs)
            binding = Binding(unit, dtypes, other_names, number, len(units), self._on_fitted_rows)
            earlier = inputs[0].origin.step
            unit_op = bound(op, binding, Producer(earlier.op, earlier.state) if earlier else Producer())
            if isinstance(unit_op, RunsUserCode):
                unit_op.share_probe_of(node)
            inputs = tuple(_by_name([inputs, extra]).values()) if others else inputs
            if self._absent and isinstance(unit_op, TemporalOp):
                unit_op.lack([value.name for value in inputs if self._is_absent(value)])
            state = self._states.get((place, unit))
            if state is None and isinstance(unit_op, MayBeGiven) and (place, unit) not in self._pending:
                state = unit_op.given_state(self._imported)
            step = Step((place, unit), unit_op, inputs, state, node.parent.rows_from)
            self.fitted_steps += [] if state is None else [step]
            made += [available[name] for name in unit] if isinstance(op, AddsColumns) else []
            made += _outputs(step)
        outputs = _by_name([(value,) for value in made])
        # A group stays one for as long as its columns keep their names.
        kept = [
            tuple(outputs[value.name] for value in group)
            for group in groups
            if all(v.name in outputs for v in group)
        ]
        grouped = {value for group in kept for value in group}
        return kept + [(value,) for value in made if value not in grouped]


class Plan(Resolution):
    """The steps that compute a graph's `outputs`."""

    def __init__(self, graph: Node, inputs: Schema, states: Mapping[StateKey, Any], **options: Any) -> None:
        super().__init__(graph, inputs, states, **options)
        self.outputs = _by_name(self._groups[graph])
        if not self.outputs:
            raise HeadraceError(
                "The workflow has no output columns. Check the names and tags that it selects."
            )
        self.output_schema = Schema(value.schema for value in self.outputs.values())
        self.values = values_behind(self.outputs.values())
        self.steps = list(dict.fromkeys(value.step for value in self.values if value.step))
        self.has_stages = any(step.ends_stage for step in self.steps)

    def needs(self, names: Sequence[str]) -> list[str]:
        """The input columns behind some outputs."""
        return [value.name for value in values_behind(self.outputs[name] for name in names) if not value.step]

    @cached_property
    def id_inputs(self) -> frozenset[str]:
        """The input columns that are ids or keys, and so must arrive in their fitted types.

        They reach an op that looks up, groups or hashes, or a categorical output. The others are quantities.
        """
        ids = [(value, False) for value in self.outputs.values() if Tags.CATEGORICAL in value.schema.tags]
        for step in self.steps:
            if isinstance(op := step.op, ReadsIds):
                names = op.id_columns()
                ids += [(value, op.hashes_stored_bits) for value in step.inputs if value.name in names]
        return frozenset(name for value, is_hashed in ids for name in _id_inputs_behind(value, is_hashed))


def _as_numbers(place: int, node: Apply[Op], values: Iterable[Value]) -> dict[Value, Value]:
    """Each column of decimals or vectors as numbers. The steps take the place before the node's own."""
    steps = {
        value: Step(
            (place - 1, ("\0as numbers", value.name)), AsNumbers(), (value,), None, node.parent.rows_from
        )
        for value in values
        if number_schema(value.schema) is not value.schema
    }
    return {value: _outputs(step)[0] for value, step in steps.items()}


def _outputs(step: Step) -> list[Value]:
    inputs = {value.name: value for value in step.inputs}

    def sources(output: str) -> Group:
        if len(inputs) == 1 or step.needs_fit:
            return step.inputs
        return tuple(inputs[name] for name in step.op.sources(output, tuple(inputs)))

    return [Value(each, step, sources(each.name)) for each in step.op.describe(step.input_schema, step.state)]


def _id_inputs_behind(value: Value, is_hashed: bool) -> set[str]:
    """The input columns that a value holds. For a hash, also those that it may take its type from."""
    if (step := value.step) is None:
        return {value.name}
    if origin := step.origin_of(value):
        earlier = [origin]
    elif isinstance(step.op, KeepsIds):
        earlier = [each for each in step.inputs if each.name == value.name]
    elif is_hashed and value.schema.cardinality is None:
        dtype = key_type(value.schema.value_dtype)
        earlier = [each for each in value.sources if key_type(each.schema.value_dtype) == dtype]
    else:
        earlier = []
    return {name for each in earlier for name in _id_inputs_behind(each, is_hashed)}


def _by_name(groups: Iterable[Group]) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for value in (value for group in groups for value in group):
        if found.setdefault(value.name, value) is not value:
            raise HeadraceError(
                f"Two branches of the workflow both give a column {value.name!r}. "
                f"Drop it from one of them with `- [{value.name!r}]`, or rename it with ops.Rename."
            )
    return found


def _choose(choice: Choice, available: dict[str, Value], where: str) -> list[Group]:
    if isinstance(choice, Tagged):
        return [(value,) for value in available.values() if choice.tag in value.schema.tags]
    names = (choice,) if isinstance(choice, str) else choice
    for name in names:
        if name not in available:
            raise unknown_column(name, available, where)
    return [tuple(available[name] for name in dict.fromkeys(names))]


def values_behind(values: Iterable[Value], *, within_stage: bool = False) -> dict[Value, None]:
    """The values and all that they are computed from, each after its sources."""
    ordered: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in ordered:
            for source in () if within_stage and value.is_read else value.sources:
                visit(source)
            ordered[value] = None

    for value in values:
        visit(value)
    return ordered


def steps_behind(values: Iterable[Value], in_use: Collection[Value]) -> list[Step]:
    """The steps before the values, in order. A step counts whole, with all of its inputs that are in use."""
    ordered: dict[Step, None] = {}

    def visit(value: Value) -> None:
        if value.step and value.step not in ordered and value in in_use:
            for source in value.step.inputs:
                visit(source)
            ordered[value.step] = None

    for value in values:
        visit(value)
    return list(ordered)
