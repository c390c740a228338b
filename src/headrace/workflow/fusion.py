"""A plan for a few rows, where the time goes on the number of calls and not on the values.

Steps that do the same to many columns are fused. Their columns are concatenated into one, a stack, which is
converted from Arrow once, passes through each op's own `apply` once, and is converted back once.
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
from headrace.workflow.evaluation import inputs_in_use
from headrace.workflow.plan import (
    NO_STATES,
    Group,
    Plan,
    StateKey,
    States,
    Step,
    Value,
    steps_behind,
    values_behind,
)

MAX_FUSED_ROWS = 1 << 10


class _FusedCall(NamedTuple):
    """One `apply`. Each input and output is a stack, by the name under which the op knows it."""

    key: StateKey
    op: Op
    state: Any
    inputs: dict[str, Group]
    outputs: dict[str, Group]


class FusedPlan:
    """The fused form of a plan that `can_fuse`. It never changes, so threads may share it."""

    def __init__(self, plan: Plan, outputs: Schema) -> None:
        self._outputs = [plan.outputs[name] for name in outputs.names]
        self.schema, in_use = outputs.to_arrow(), values_behind(self._outputs)
        alike: dict[Hashable, list[Step]] = {}
        for step in sorted(steps_behind(self._outputs, in_use), key=lambda step: step.key[0]):
            alike.setdefault(_fusion_group(step), []).append(step)
        made: dict[Step | None, list[Value]] = {}
        for value in in_use:
            made.setdefault(value.step, []).append(value)
        self._calls = [_call(steps, made, in_use) for steps in alike.values()]
        self._places = {
            value: (stack, number)
            for call in self._calls
            for stack in call.outputs.values()
            for number, value in enumerate(stack)
        }

    def run(
        self, arrays: Mapping[str, pa.Array], rows: int, device: torch.device, states: States = NO_STATES
    ) -> list[pa.Array]:
        """The output's columns from those of the input, which has at least one row."""
        stacks: dict[Group, Column] = {}

        def single(value: Value) -> Column:
            if value.step is None:
                return from_arrow(arrays[value.name], device)
            stack, number = self._places[value]
            return (
                stacks[stack] if len(stack) == 1 else stacks[stack].slice(number * rows, (number + 1) * rows)
            )

        def stacked(stack: Group) -> Column:
            if stack not in stacks:
                read = [arrays[value.name] for value in stack if value.step is None]
                # A fused state goes by position, which a dictionary would hide.
                if len(read) == len(stack) > 1 and pa.DictionaryArray not in map(type, read):
                    stacks[stack] = from_arrow(pa.concat_arrays(read), device)
                else:
                    stacks[stack] = concat([single(value).expanded() for value in stack])
            return stacks[stack]

        for key, op, state, inputs, outputs in self._calls:
            columns = {name: stacked(stack) for name, stack in inputs.items()}
            length = rows * max(map(len, outputs.values()))
            results = op.apply(Table(columns, length, device), states.get(key, state))
            stacks |= {stack: results[name] for name, stack in outputs.items()}

        converted: dict[int, pa.Array] = {}

        def output(value: Value) -> pa.Array:
            if value.step is None:
                array = arrays[value.name]
                is_as_declared = array.type == value.schema.dtype
                return array if is_as_declared else to_arrow(single(value), value.schema.dtype)
            stack, number = self._places[value]
            if id(stack) not in converted:
                converted[id(stack)] = to_arrow(stacks[stack], value.schema.dtype)
            return converted[id(stack)].slice(number * rows, rows)

        return [output(value) for value in self._outputs]


def _fusion_group(step: Step) -> Hashable:
    """Equal for the steps that can run as one."""
    first = step.inputs[0].schema if len(step.inputs) == 1 else None
    if not isinstance(step.op, Fusable) or first is None or first.is_list or is_opaque(first.dtype):
        return step
    fusion_key = step.op.fusion_key(step.state)
    return step if fusion_key is None else (step.key[0], first.dtype, fusion_key)


def _call(
    steps: Sequence[Step], made: Mapping[Step | None, list[Value]], in_use: Mapping[Value, None]
) -> _FusedCall:
    first = steps[0]
    if len(steps) == 1:
        inputs: dict[str, Group] = {name: (value,) for name, value in inputs_in_use(first, in_use).items()}
        return _FusedCall(
            first.key, first.op, first.state, inputs, {value.name: (value,) for value in made[first]}
        )
    assert isinstance(first.op, Fusable)
    return _FusedCall(
        first.key,
        first.op.fused(tuple(step.inputs[0].name for step in steps)),
        first.op.fused_state([step.state for step in steps]),
        {first.inputs[0].name: tuple(step.inputs[0] for step in steps)},
        {made[first][0].name: tuple(made[step][0] for step in steps)},
    )
