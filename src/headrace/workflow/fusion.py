"""A plan for a few rows, where the time goes on the number of calls and not on the values.

Steps that do the same to many columns are fused. Their columns are concatenated into one, a stack, which is
converted from Arrow once and passes through each op's own `apply` once. The other steps run one by one, in an
order that is worked out beforehand.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from headrace.ops.base import Op
from headrace.ops.mixins.fusion import Fusable
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.concat import concat
from headrace.table.dtypes import is_opaque
from headrace.table.wide_batch import WideBatch
from headrace.workflow.evaluation import inputs_in_use
from headrace.workflow.plan import Group, Plan, StateKey, States, Step, Value, steps_behind, values_behind

MAX_FUSED_ROWS = 1 << 13


class _FusedCall(NamedTuple):
    """One `apply`. Each input and output is a stack's number, by the name under which the op knows it."""

    op: Op
    key: StateKey | None
    """None if it stands for several steps."""
    state: Any
    columns: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    changes_rows: bool


class Place(NamedTuple):
    """Where a column lies: it is number `column` of the `columns` in a stack."""

    stack: int
    column: int
    columns: int

    def cut_from(self, stacks: Mapping[int, Column], rows: int) -> Column:
        whole = stacks[self.stack]
        return whole if self.columns == 1 else whole.slice(self.column * rows, (self.column + 1) * rows)


class FusedPlan:
    """The fused form of a plan, for a table that has all the rows. It never changes, so threads may share it.

    `places` says where `stacks` leaves each of the `outputs`.
    """

    def __init__(self, plan: Plan, outputs: Schema) -> None:
        self._outputs = [plan.outputs[name] for name in outputs.names]
        self.schema, in_use = outputs.to_arrow(), values_behind(self._outputs)
        alike: dict[Hashable, list[Step]] = {}
        for step in sorted(steps_behind(self._outputs, in_use), key=lambda step: step.key[0]):
            alike.setdefault(_fusion_group(step), []).append(step)
        made: dict[Step | None, list[Value]] = {}
        for value in in_use:
            made.setdefault(value.step, []).append(value)
        self._numbers: dict[Group, int] = {}
        self._places: dict[Value, Place] = {}
        self._calls = [self._call(steps, made, in_use) for steps in alike.values()]
        self.places = {name: self._place(plan.outputs[name]) for name in outputs.names}
        self._given = list({place.stack: None for place in self.places.values()})
        self._groups = list(self._numbers)
        self._raw_names = [
            [value.name for value in group] if all(value.step is None for value in group) else None
            for group in self._groups
        ]

    def stacks(
        self, arrays: Mapping[str, pa.Array], rows: int, device: torch.device, states: States
    ) -> tuple[dict[int, Column], int]:
        """The stacks by number, and the output's rows. The input has at least one row.

        `states` take the place of the plan's own, for steps that are not fused.
        """
        stacks, rows = self._computed(arrays, rows, device, states)
        for number in self._given:
            if number not in stacks:
                stacks[number] = self._joined(number, stacks, arrays, rows, device)
        return stacks, rows

    def run(
        self, arrays: Mapping[str, pa.Array], rows: int, device: torch.device, states: States
    ) -> list[pa.Array]:
        """The output's columns in Arrow."""
        stacks, rows = self._computed(arrays, rows, device, states)
        converted: dict[int, pa.Array] = {}

        def output(value: Value) -> pa.Array:
            dtype = value.schema.dtype
            if value.step is None:
                array = arrays[value.name]
                return array if array.type == dtype else to_arrow(from_arrow(array, device), dtype)
            stack, column, _ = self._places[value]
            if stack not in converted:
                converted[stack] = to_arrow(stacks[stack], dtype)
            return converted[stack].slice(column * rows, rows)

        return [output(value) for value in self._outputs]

    def _computed(
        self, arrays: Mapping[str, pa.Array], rows: int, device: torch.device, states: States
    ) -> tuple[dict[int, Column], int]:
        stacks: dict[int, Column] = {}
        for op, key, state, columns, inputs, outputs, changes_rows in self._calls:
            given = {}
            for name, number in inputs.items():
                if number not in stacks:
                    stacks[number] = self._joined(number, stacks, arrays, rows, device)
                given[name] = stacks[number]
            own = state if key is None else states.get(key, state)
            results = op.apply(Table(given, rows * columns, device), own)
            for name, number in outputs.items():
                stacks[number] = results[name]
            # No later step reads a column from before such a step.
            if changes_rows:
                rows = len(next(iter(results.values())))
        return stacks, rows

    def _joined(
        self,
        number: int,
        stacks: Mapping[int, Column],
        arrays: Mapping[str, pa.Array],
        rows: int,
        device: torch.device,
    ) -> Column:
        """A stack that no call has made as it is."""
        if names := self._raw_names[number]:
            if type(arrays) is WideBatch and device.type == "cpu" and (stack := arrays.stacked(names)):
                return stack
            read = [arrays[name] for name in names]
            # A fused state goes by position, which a dictionary would hide.
            if len(read) == 1 or pa.DictionaryArray not in map(type, read):
                return from_arrow(pa.concat_arrays(read) if len(read) > 1 else read[0], device)
        parts = [
            self._places[value].cut_from(stacks, rows)
            if value.step
            else from_arrow(arrays[value.name], device)
            for value in self._groups[number]
        ]
        return parts[0] if len(parts) == 1 else concat([part.expanded() for part in parts])

    def _number(self, stack: Group) -> int:
        return self._numbers.setdefault(stack, len(self._numbers))

    def _place(self, value: Value) -> Place:
        return self._places[value] if value.step else Place(self._number((value,)), 0, 1)

    def _call(
        self, steps: Sequence[Step], made: Mapping[Step | None, list[Value]], in_use: Mapping[Value, None]
    ) -> _FusedCall:
        first = steps[0]
        op, state = first.op, first.state
        inputs: dict[str, Group] = {name: (value,) for name, value in inputs_in_use(first, in_use).items()}
        outputs: dict[str, Group] = {value.name: (value,) for value in made[first]}
        if len(steps) > 1:
            assert isinstance(op, Fusable)
            state = op.fused_state([step.state for step in steps])
            op = op.fused(tuple(step.inputs[0].name for step in steps))
            inputs = {first.inputs[0].name: tuple(step.inputs[0] for step in steps)}
            outputs = {made[first][0].name: tuple(made[step][0] for step in steps)}
        for stack in outputs.values():
            for column, value in enumerate(stack):
                self._places[value] = Place(self._number(stack), column, len(stack))
        return _FusedCall(
            op,
            first.key if len(steps) == 1 else None,
            state,
            len(steps),
            {name: self._number(stack) for name, stack in inputs.items()},
            {name: self._number(stack) for name, stack in outputs.items()},
            op.changes_rows,
        )


def _fusion_group(step: Step) -> Hashable:
    """Equal for the steps that can run as one. After a filter there may be no rows to tell columns by."""
    first = step.inputs[0].schema if len(step.inputs) == 1 and step.rows_from is None else None
    if not isinstance(step.op, Fusable) or first is None or first.is_list or is_opaque(first.dtype):
        return step
    fusion_key = step.op.fusion_key(step.state)
    return step if fusion_key is None else (step.key[0], first.dtype, fusion_key)
