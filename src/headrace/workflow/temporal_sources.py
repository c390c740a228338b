"""The sources that give the outputs of temporal ops for a whole dataset, in the dataset's order.

Queries are answered in the sorted order, in which each one reads what the one before it has just read. If
the rows fit in memory, a chunk then gathers its own rows' answers. Otherwise a second exchange puts them
back in order. The sort is by time as well as by key, so one very large key is cut up like any other rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.dataset import LazyTable
from headrace.execution.exchange import Exchange
from headrace.execution.passes import SourceColumns
from headrace.execution.row_keys import ROW_KEY, in_row_key_order
from headrace.execution.stored_events import HeldEvents, SortedEvents, StoredEvents, sorted_events
from headrace.execution.stores import Store
from headrace.io.source import ReadPath, Source, SourceView, Span
from headrace.kernels.buffers import empty
from headrace.kernels.gather import Values, gather_block
from headrace.ops.temporal import TemporalOp
from headrace.ops.temporal.base import hidden_from
from headrace.ops.temporal.past import Past
from headrace.runtime.allocators import LeanAllocators
from headrace.runtime.device import CPU
from headrace.runtime.memory import budget_for
from headrace.runtime.threads import ThreadPool, parallel_chunks, spread_on
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.table.events import TIME, Queries, key_name
from headrace.table.runs import joined_ranges

# On the CPU a slice's tensors stay in the cache. A GPU needs long ones to hide the cost of its calls.
_SLICE_ROWS = {"cpu": 1 << 15, "cuda": 1 << 24}
_UNTIL = "\0until"


class Sort:
    """The sort of some event rows, which runs once, when it is first needed."""

    def __init__(self, label: str, rows: LazyTable, spare_bytes: int) -> None:
        self.label, self.rows, self._spare_bytes = label, rows, spare_bytes
        self._result: tuple[Store, SortedEvents] | None = None
        self.lean: LeanAllocators | None = None

    def result(self) -> tuple[Store, SortedEvents]:
        """All the rows with their ROW_KEY, and the events among them."""
        if self._result is None:
            self.lean = LeanAllocators.under(budget_for(CPU, self.rows.placement.memory_limit))
            self._result = sorted_events(
                self.label, self.rows.executor, self.rows.columns(), spare_bytes=self._spare_bytes
            )
            if isinstance(self._result[1], HeldEvents):
                self.lean = None
        return self._result


class Member(NamedTuple):
    """A step that is to be answered. `outputs` gives the name behind each slot."""

    op: TemporalOp
    past: Past | None
    names: dict[str, str]
    outputs: dict[str, str]

    @property
    def reads_given_events(self) -> bool:
        return self.op.has_events and (self.past is None or self.past.given != "queries")


def answered(sort: Sort, members: Sequence[Member], schema: Schema) -> Source:
    rows = sort.rows.source
    are_pasts_held = all(each.past is None or isinstance(each.past.saved, HeldEvents) for each in members)
    if are_pasts_held and not any(member.reads_given_events for member in members):
        return _Answers(sort.label, rows, schema, members, None)
    store, events = sort.result()
    if are_pasts_held and isinstance(events, HeldEvents):
        return _Gathered(sort, schema, members, store, events)
    answers = _Answers(sort.label, store, Schema([*schema, ROW_KEY]), members, events)
    back = Exchange(sort.label, [ROW_KEY.name], 1, False, schema, in_row_key_order, takes_parts=False)
    in_order = sort.rows.executor.exchange(back, SourceColumns(answers, answers.schema.names))
    return _InSegments(rows, in_order, sort.lean)


class _Answers(SourceView):
    """A source of the members' outputs for the keys and times of `parent`, and of its ROW_KEY."""

    def __init__(
        self,
        label: str,
        parent: Source,
        schema: Schema,
        members: Sequence[Member],
        events: SortedEvents | None,
    ) -> None:
        super().__init__(parent)
        self.schema, self._label, self._members = schema, label, members
        self._events = [events if events is None else events.renamed(member.names) for member in members]
        self._keys = [key_name(number) for number in range(len(members[0].op.keys))]

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        rows = self.parent.read(spans, self._needs(names), device)
        columns, wanted = dict(rows.columns), self._wanted(names)
        work = partial(self._outputs, rows)
        # Each thread that reads stored blocks keeps their memory in its own pool, beyond the chunk's share.
        is_stored = any(isinstance(events, StoredEvents) for events in self._events)
        outputs = map(work, wanted) if is_stored else spread_on(device, work, wanted)
        for number, found in zip(wanted, outputs, strict=True):
            columns |= {slot: found[name] for slot, name in self._members[number].outputs.items()}
        return Table(columns, rows.num_rows, device).select(names)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        row_bytes = sum(self._members[number].op.answer_bytes for number in self._wanted(names))
        needs = self._needs(names)
        inputs = self.parent.decoded_bytes(spans, needs) if needs else [0] * len(spans)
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

    def _queries(self, rows: Table, *, in_order: bool) -> Queries:
        return Queries.of([rows[name] for name in self._keys], rows[TIME], in_order=in_order)

    def _outputs(self, rows: Table, number: int) -> dict[str, Column]:
        member, events = self._members[number], self._events[number]
        queries = self._queries(rows, in_order=events is not None)
        return member.op.answered(
            queries, () if events is None else events.parts(queries, member.op), member.past
        )


class _Gathered(_Answers):
    """The same for rows that are sorted in memory, whose own events are asked once for all of them."""

    def __init__(
        self, sort: Sort, schema: Schema, members: Sequence[Member], store: Store, events: HeldEvents
    ) -> None:
        super().__init__(sort.label, sort.rows.source, schema, members, events)
        self._device, self._firsts = (
            sort.rows.executor.driver_device,
            list(accumulate(self.segment_rows, initial=0)),
        )
        self._given = [each.on(self._device) for each in self._events if isinstance(each, HeldEvents)]
        self._found: list[dict[str, Tensor]] = [{} for _ in members]
        step = _SLICE_ROWS[self._device.type]
        first, *rest = (range(store.num_rows)[at : at + step] for at in range(0, store.num_rows or 1, step))
        with ThreadPool(self._device) as pool:
            # The first slice shows the shapes, and makes room for all the others.
            for slices in ([first], rest):
                list(
                    pool.map(
                        partial(self._find, store),
                        slices,
                        2 * parallel_chunks(CPU) if self._device == CPU else 1,
                    )
                )

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        runs = joined_ranges((self._firsts[span.segment] + span.start, span.rows) for span in spans)
        places = torch.cat([self._places[run.start : run.stop] for run in runs])
        rows = self.parent.read(spans, needs, device) if (needs := self._needs(names)) else None
        columns: dict[str, Column] = {}
        for found in spread_on(device, partial(self._gathered, places, rows, device), self._wanted(names)):
            columns |= found
        return Table(columns, len(places), device).select(names)

    def _needs(self, names: Sequence[str]) -> list[str]:
        has_past = any(self._members[number].past is not None for number in self._wanted(names))
        return super()._needs(names) if has_past else []

    def _find(self, store: Store, rows: range) -> None:
        table = store.read_runs([rows], [*self._keys, TIME, ROW_KEY.name], self._device)
        numbers = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=self._device)
        if not rows.start:
            self._places = empty(store.num_rows, torch.int32, self._device)
        self._places.index_copy_(0, table.tensor(ROW_KEY.name), numbers)
        queries = self._queries(table, in_order=True)
        ranges = self._given[0].ranges(queries)
        for member, events, kept in zip(self._members, self._given, self._found, strict=True):
            found = member.op.found(events, queries, ranges) if member.reads_given_events else {}
            if found and member.past is not None and member.past.given == "any":
                found[_UNTIL] = hidden_from(events, queries.times, ranges)[None]
            for name, values in found.items():
                if not rows.start:
                    kept[name] = empty((len(values), store.num_rows), values.dtype, self._device)
                kept[name][:, rows.start : rows.stop] = values

    def _gathered(
        self, places: Tensor, rows: Table | None, device: torch.device, number: int
    ) -> dict[str, Column]:
        member, events = self._members[number], self._events[number]
        assert isinstance(events, HeldEvents)
        found = {
            name: gather_block([Values(each) for each in values], places).to(device)
            for name, values in self._found[number].items()
        }
        until = found.pop(_UNTIL)[0] if _UNTIL in found else None
        later = member.op.completed(events.on(device), found) if found else None
        if member.past is None or rows is None:
            assert later is not None
            outputs = member.op.columns_of(later)
        else:
            queries = self._queries(rows, in_order=False)._replace(until=until)
            outputs = member.op.after_past(queries, later, member.past)
        return {slot: outputs[name] for slot, name in member.outputs.items()}


class _InSegments(SourceView):
    """A source of the rows of `store`, in the segments of `parent`, which has as many."""

    def __init__(self, parent: Source, store: Source, lean: LeanAllocators | None) -> None:
        super().__init__(parent)
        self._lean = lean  # Reading the rows is part of the same job.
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
