"""The Timeline: one sort of a dataset by key and time, for all the temporal steps that share those.

If the sorted events fit in memory, each chunk of the dataset looks up its own rows in them. Otherwise the
sorted rows are answered chunk by chunk, and a second exchange puts the answers back in the dataset's order.
The sort is by time as well as by key, so a key that has most of the rows is cut up like any others.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

from headrace.dataset import LazyTable
from headrace.execution.exchange import Exchange
from headrace.execution.passes import SourceColumns
from headrace.execution.row_keys import ROW_KEY, in_row_key_order
from headrace.execution.stored_events import HeldEvents, SortedEvents, sorted_events
from headrace.execution.stores import Store
from headrace.io.source import ReadPath, Source, SourceView, Span
from headrace.ops.temporal import TemporalOp
from headrace.ops.temporal.past import Past
from headrace.ops.temporal.saving import advanced_past, fitted_past
from headrace.runtime.device import CPU
from headrace.runtime.threads import spread_on
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.table.events import TIME, Events, Queries, key_name
from headrace.table.runs import joined_ranges
from headrace.workflow.evaluation import computed, slots_behind
from headrace.workflow.graph_text import op_text
from headrace.workflow.plan import StateKey, Step, Value


def temporal_op(step: Step) -> TemporalOp:
    assert isinstance(step.op, TemporalOp)
    return step.op


def sort_identity(step: Step) -> Hashable:
    """Equal for the steps that have the same events in the same order."""
    op, inputs = temporal_op(step), {value.name: value for value in step.inputs}
    return tuple(inputs[name] for name in op.also_reads()), len(op.keys), op.has_events


class Timeline:
    """The rows of `table`, sorted on first use for `steps`, which have one `sort_identity`."""

    def __init__(self, steps: Sequence[Step], table: LazyTable) -> None:
        self.keys = [step.key for step in steps]
        self._label = " and ".join(op_text(step.op) for step in steps)
        self._rows = _EventRows(steps).of(table)
        self._sort = _Sort(self._label, self._rows)
        self._names = {step.key: _stored_names(step) for step in steps}
        self._fitted_after: dict[StateKey, Past | None] = {}
        self._answers: LazyTable | None = None

    def fit(self, steps: Sequence[Step], earlier: Sequence[Past | None]) -> list[Past]:
        """The state of each step. From now on the rows are answered as those that it was fitted on."""
        self._rows.check_same_on_every_rank()
        self._fitted_after = {
            step.key: past if past is None else past.taking("new")
            for step, past in zip(steps, earlier, strict=True)
        }
        executor, states = self._rows.executor, []
        for step, past in zip(steps, earlier, strict=True):
            op, events = temporal_op(step), self._sort.result()[1].renamed(self._names[step.key])
            states.append(
                fitted_past(op, events, executor)
                if past is None
                else advanced_past(op, past, events, executor)
            )
        return states

    def answers(self, outputs: Sequence[Value]) -> LazyTable:
        """Some outputs of the steps, under their slots."""
        if self._answers is None or any(value.slot not in self._answers.schema for value in outputs):
            members = [
                _Member(
                    temporal_op(step),
                    self._fitted_after.get(step.key, step.state),
                    self._names[step.key],
                    {value.slot: value.name for value in outputs if value.step is step},
                )
                for step in dict.fromkeys(value.step for value in outputs if value.step)
            ]
            schema = Schema(replace(value.schema, name=value.slot) for value in outputs)
            self._answers = self._rows.with_source(schema, partial(_answered, self._sort, members, schema))
        return self._answers


class _Sort:
    """The sort of some event rows, which runs once, when it is first needed."""

    def __init__(self, label: str, rows: LazyTable) -> None:
        self.label, self.rows = label, rows
        self._result: tuple[Store, SortedEvents] | None = None

    def result(self) -> tuple[Store, SortedEvents]:
        """All the rows with their ROW_KEY, and the events among them."""
        if self._result is None:
            self._result = sorted_events(self.label, self.rows.executor, self.rows.columns())
        return self._result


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


class _Member(NamedTuple):
    """A step that is to be answered. `outputs` gives the name behind each slot."""

    op: TemporalOp
    past: Past | None
    names: dict[str, str]
    outputs: dict[str, str]

    @property
    def reads_given_events(self) -> bool:
        return self.op.has_events and (self.past is None or self.past.given != "queries")


def _answered(sort: _Sort, members: Sequence[_Member], schema: Schema) -> Source:
    rows = sort.rows.source
    are_pasts_held = all(each.past is None or isinstance(each.past.saved, HeldEvents) for each in members)
    if are_pasts_held and not any(member.reads_given_events for member in members):
        return _Answers(sort.label, rows, schema, members, None)
    store, events = sort.result()
    if are_pasts_held and isinstance(events, HeldEvents):
        return _Answers(sort.label, rows, schema, members, events)
    answers = _Answers(sort.label, store, Schema([*schema, ROW_KEY]), members, events)
    back = Exchange(sort.label, [ROW_KEY.name], 1, False, schema, in_row_key_order, takes_parts=False)
    return _InSegments(rows, sort.rows.executor.exchange(back, SourceColumns(answers, answers.schema.names)))


class _Answers(SourceView):
    """A source of the members' outputs for the keys and times of `parent`, and of its ROW_KEY."""

    def __init__(
        self,
        label: str,
        parent: Source,
        schema: Schema,
        members: Sequence[_Member],
        events: SortedEvents | None,
    ) -> None:
        super().__init__(parent)
        self.schema, self._label, self._members = schema, label, members
        self._events = [events if events is None else events.renamed(member.names) for member in members]
        self._keys = [key_name(number) for number in range(len(members[0].op.keys))]

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        rows = self.parent.read(spans, self._needs(names), device)
        columns = dict(rows.columns)
        if wanted := self._wanted(names):
            queries = Queries.of([rows[name] for name in self._keys], rows[TIME])
            for found in spread_on(device, partial(self._outputs, queries), wanted):
                columns |= found
        return Table(columns, rows.num_rows, device).select(names)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        row_bytes = sum(self._members[number].op.answer_bytes for number in self._wanted(names))
        inputs = self.parent.decoded_bytes(spans, self._needs(names))
        return [nbytes + span.rows * row_bytes for nbytes, span in zip(inputs, spans, strict=True)]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return self.parent.read_paths(self._needs(names), device)

    def fingerprint(self) -> str:
        return f"{self.parent.fingerprint()} >> {self._label}"

    def _wanted(self, names: Iterable[str]) -> list[int]:
        return [number for number, member in enumerate(self._members) if member.outputs.keys() & names]

    def _needs(self, names: Sequence[str]) -> list[str]:
        queries = [*self._keys, TIME] if self._wanted(names) else []
        return queries + [name for name in names if name == ROW_KEY.name]

    def _outputs(self, queries: Queries, number: int) -> dict[str, Column]:
        member, events = self._members[number], self._events[number]
        given: Iterator[Events] = iter(()) if events is None else events.parts(queries, member.op)
        found = member.op.answered(queries, given, member.past)
        return {slot: found[name] for slot, name in member.outputs.items()}


class _InSegments(SourceView):
    """A source of the rows of `store`, in the segments of `parent`, which has as many."""

    def __init__(self, parent: Source, store: Source) -> None:
        super().__init__(parent)
        assert isinstance(store, Store)
        self.schema, self._store = store.schema, store
        self._firsts = list(accumulate(parent.segment_rows, initial=0))
        # The store's provenance would keep the sorted rows alive.
        self._fingerprint, store.provenance = store.fingerprint(), replace(store.provenance, source=None)

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        runs = joined_ranges((self._firsts[span.segment] + span.start, span.rows) for span in spans)
        return self._store.read_runs(runs, names, device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        runs = (
            range(self._firsts[each.segment] + each.start, self._firsts[each.segment] + each.stop)
            for each in spans
        )
        return [sum(self._store.decoded_bytes(self._store.spans(run), names)) for run in runs]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return self.parent.read_paths(self.parent.schema.names, device)

    def fingerprint(self) -> str:
        return self._fingerprint
