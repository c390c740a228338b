"""The Timeline: one sort of a dataset by key and time, for all the temporal steps that share those.

Both the steps' states and their outputs come from that sort. `temporal_sources` works out the outputs.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from headrace.dataset import LazyTable
from headrace.distributed.lockstep import in_lockstep
from headrace.ops.temporal import TemporalOp
from headrace.ops.temporal.past import Past
from headrace.ops.temporal.saving import advanced_past, fitted_past
from headrace.runtime.device import CPU
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.table.dtypes import bytes_per_value
from headrace.table.events import TIME, key_name
from headrace.workflow.evaluation import computed, slots_behind
from headrace.workflow.graph_text import op_text
from headrace.workflow.plan import StateKey, Step, Value
from headrace.workflow.temporal_sources import Member, Sort, answered


def temporal_op(step: Step) -> TemporalOp:
    assert isinstance(step.op, TemporalOp)
    return step.op


def sort_identity(step: Step) -> Hashable:
    """Equal for the steps that have the same events in the same order."""
    op, inputs = temporal_op(step), {value.name: value for value in step.inputs}
    return tuple(inputs[name] for name in op.also_reads()), len(op.keys), op.has_events


class Timeline:
    """The rows of `table`, sorted on first use for `steps`, which have one `sort_identity`."""

    def __init__(self, steps: Sequence[Step], table: LazyTable, sharers: int) -> None:
        """`sharers` is the number of timelines that are held at once."""
        self._sharers = sharers
        self.keys = [step.key for step in steps]
        self._label = " and ".join(op_text(step.op) for step in steps)
        self._rows = _EventRows(steps).of(table)
        row_bytes = sum(bytes_per_value(column.dtype) for column in self._rows.schema)
        row_bytes += sum(temporal_op(step).found_bytes for step in steps)
        self._sort = Sort(self._label, self._rows, sharers * row_bytes)
        self._names = {step.key: _stored_names(step) for step in steps}
        self._fitted_after: dict[StateKey, Past | None] = {}
        self._answers: LazyTable | None = None

    def fit(self, steps: Sequence[Step], earlier: Sequence[Past | None]) -> list[Past]:
        """The state of each step. From now on the rows are answered as those that it was fitted on."""
        self._rows.check_same_on_every_rank()
        _, in_order = in_lockstep(self._sort.result)
        self._fitted_after = {
            step.key: past if past is None else past.taking("new")
            for step, past in zip(steps, earlier, strict=True)
        }
        executor, sharers, states = self._rows.executor, len(steps) * self._sharers, []
        for step, past in zip(steps, earlier, strict=True):
            op, events = temporal_op(step), in_order.renamed(self._names[step.key])
            if past is None:
                states.append(fitted_past(op, events, executor, sharers))
            else:
                states.append(advanced_past(op, past, events, executor, sharers))
        return states

    def answers(self, outputs: Sequence[Value]) -> LazyTable:
        """Some outputs of the steps, under their slots."""
        if self._answers is None or any(value.slot not in self._answers.schema for value in outputs):
            members = [
                Member(
                    temporal_op(step),
                    self._fitted_after.get(step.key, step.state),
                    self._names[step.key],
                    {value.slot: value.name for value in outputs if value.step is step},
                )
                for step in dict.fromkeys(value.step for value in outputs if value.step)
            ]
            schema = Schema(replace(value.schema, name=value.slot) for value in outputs)
            self._answers = self._rows.with_source(schema, partial(answered, self._sort, members, schema))
        return self._answers


class _EventRows:
    """Makes an `event_table` with the values of several steps, from a chunk of their stage."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._values = {value.slot: value for step in steps for value in _given_inputs(step)}
        op, slots = temporal_op(steps[0]), {value.name: value.slot for value in steps[0].inputs}
        self._of_queries = {key_name(number): slots[name] for number, name in enumerate(op.keys)}
        self._of_queries[TIME] = slots[op.time]

    def of(self, table: LazyTable) -> LazyTable:
        inputs = Schema(replace(value.schema, name=slot) for slot, value in self._values.items())
        no_rows = self._events(Table.from_arrow(inputs.empty_table(), CPU))
        return table.derive(Schema.from_arrow(no_rows.to_arrow().schema), self._needs, self._compute)

    def _slots(self, names: Sequence[str]) -> list[str]:
        if all(name in self._of_queries for name in names):
            return list(dict.fromkeys(self._of_queries[name] for name in names))
        return list(self._values)

    def _needs(self, names: Sequence[str]) -> list[str]:
        return slots_behind(self._values, self._slots(names))

    def _compute(self, chunk: Table, names: Sequence[str]) -> Table:
        inputs = computed(self._values, chunk, self._slots(names))
        if all(name in self._of_queries for name in names):
            return Table(
                {name: inputs[self._of_queries[name]] for name in names}, chunk.num_rows, chunk.device
            )
        return self._events(inputs).select(names)

    def _events(self, inputs: Table) -> Table:
        tables = [
            Table(
                {value.name: inputs[value.slot] for value in _given_inputs(step)},
                inputs.num_rows,
                inputs.device,
            )
            for step in self._steps
        ]
        values: dict[str, Column] = {}
        for step, table in zip(self._steps, tables, strict=True):
            stored = temporal_op(step).stored_values(table)
            values |= {shared: stored[own] for shared, own in _stored_names(step).items()}
        return temporal_op(self._steps[0]).event_rows(tables[0], values)


def _given_inputs(step: Step) -> list[Value]:
    read = step.op.sources("", tuple(value.name for value in step.inputs))
    return [value for value in step.inputs if value.name in read]


def _stored_names(step: Step) -> dict[str, str]:
    """For each of a step's values, its name among those of all the steps, and the step's own name for it."""
    return {f"{step.key[0]} {name}": name for name in temporal_op(step).stored_names}
