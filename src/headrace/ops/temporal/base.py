"""The base class of the ops that give each row something of its key's past.

Each row is a query: a key and a moment. Most rows are events too. The events may come in parts, such as the
saved ones and then the given ones. An op answers the queries from each part, and combines the answers in
order of time. So the same code serves one row and a dataset that is larger than memory.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.execution.large_table import LargeTable
from headrace.execution.stored_events import HeldEvents, StoredEvents
from headrace.ops.arguments import names_in
from headrace.ops.base import JointOp, StatefulOp, Unit
from headrace.ops.by_key import require_comparable
from headrace.ops.conversion import both, numbers_of
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.temporal.durations import require_times, seconds_per_unit
from headrace.ops.temporal.past import DROPPED_SINCE, Past, dropped_since
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.dtypes import is_numeric
from headrace.table.events import (
    TIME,
    Events,
    Queries,
    Ranges,
    comparable_to,
    earlier_by,
    event_table,
    in_event_order,
    key_name,
    only_events,
)

Answers = dict[str, Any]
"""What some events say to some queries, in a form that `combine` can add to."""

_FORMAT_KEY, _FORMAT_VERSION = b"headrace.events", 1


class TemporalOp(StatefulOp[Past], JointOp, ReadsIds):
    """An op over the earlier events of each row's key. Its state is a `Past`.

    A row is an event if it has a key and a time, and `where`, if that names a column, is true of it.
    """

    by: str | Sequence[str]
    time: str
    where: str | None
    keep_all: bool

    absent: Unit = ()
    """The inputs that the rows lack."""

    @abstractmethod
    def outputs(self, inputs: Schema, state: Past | None) -> Schema:
        """`describe`, once the key and the time have been checked."""

    @abstractmethod
    def shifts(self) -> Sequence[float]:
        """How far before a query's time the edges of its windows lie, in ascending order."""

    @abstractmethod
    def found(self, events: Events, queries: Queries, ranges: Ranges) -> dict[str, Tensor]:
        """The part of the answers that has a fixed size: tensors of [any, queries]."""

    @abstractmethod
    def combine(self, earlier: Answers, later: Answers) -> Answers: ...

    @abstractmethod
    def columns_of(self, answers: Answers) -> dict[str, Column]: ...

    @abstractmethod
    def first_needed(self, events: Events, ranges: Ranges, latest: Tensor) -> Tensor:
        """For each key, the first event to keep for queries from the time `latest` on."""

    @abstractmethod
    def looks_before(self, answers: Answers, queries: Queries, times: Tensor) -> Tensor:
        """Whether each query needs events that may lie before the one at `times`, the first that was kept."""

    @abstractmethod
    def stand_in(self, events: Events) -> Table:
        """A few rows that give the same answers as these events of one key, if no edge falls among them."""

    def completed(self, events: Events, found: dict[str, Tensor]) -> Answers:
        return found

    def answer(self, events: Events, queries: Queries, ranges: Ranges) -> Answers:
        return self.completed(events, self.found(events, queries, ranges))

    def answer_in_any_order(self, events: Events, queries: Queries, ranges: Ranges) -> Answers:
        """An `answer` that can be combined with another whose events lie among these, as late ones do."""
        return self.answer(events, queries, ranges)

    def stored_value(self, name: str, column: Column) -> Column:
        """One of the `values` in the form that `answer` reads, and that is saved."""
        return column

    def totals_to_keep(self, events: Events, rows: Tensor, stands_for_more: Tensor) -> dict[str, Column]:
        """Further columns of the kept `rows`, by which some of them stand for the events before them."""
        return {}

    def without_unreachable(self, events: Events) -> Events:
        """The events less any that no query can see, whatever its time."""
        return events

    @property
    def keys(self) -> Unit:
        return tuple(self.by)

    @property
    def values(self) -> Unit:
        """The columns whose past is wanted."""
        return self.binding.columns

    @property
    def stored_names(self) -> Unit:
        return tuple(map(value_name, self.values))

    def lack(self, names: Iterable[str]) -> None:
        """Do without these inputs, unless they are the key or the time."""
        self._settle("absent", tuple(name for name in names if name not in (*self.keys, self.time)))

    @property
    def has_events(self) -> bool:
        """Whether the given rows can be events, with the columns that they have."""
        optional = set(self.values) - {*self.keys, self.time}
        return self.where not in self.absent and not (optional and optional <= set(self.absent))

    @cached_property
    def identity(self) -> Hashable:
        return repr(self), self.values

    @property
    def rows_to_carry(self) -> int:
        """How many of the last kept rows of a block must be pruned again with the next block."""
        return 1

    @property
    def found_bytes(self) -> int:
        """About what `found` and its indexes take for each row."""
        return 8

    @property
    def answer_bytes(self) -> int:
        """About what the answers to one query take, with its outputs."""
        return 16

    def id_columns(self) -> Unit:
        return self.keys

    def also_reads(self) -> Unit:
        return (*self.keys, self.time, *([self.where] if self.where else []))

    def sources(self, output: str, inputs: Unit) -> Unit:
        return tuple(name for name in inputs if name not in self.absent)

    def describe(self, inputs: Schema, state: Past | None) -> Schema:
        name, time = type(self).__name__, inputs[self.time]
        require_times(name, time)
        if self.where and not is_numeric(inputs[self.where].dtype):
            raise HeadraceError(
                f"{name}'s where must name a column of booleans or numbers, but {self.where!r} is "
                f"{inputs[self.where].dtype}. Make one with ops.Derive."
            )
        for column in (*self.keys, *self.values):
            self._require_readable(inputs[column], lists=False)
        if state is not None and (saved := state.schema.field(TIME).type) != pa.null():
            for number, key in enumerate(self.keys):
                require_comparable(
                    inputs[key], state.schema.field(key_name(number)).type, f"{name} has saved"
                )
            if time.dtype != pa.null() and seconds_per_unit(time.dtype) != seconds_per_unit(saved):
                raise HeadraceError(
                    f"Column {time.name!r} is {time.dtype}, but the times that {name} has saved are {saved}. "
                    "Give them one type with Dataset(..., dtypes=...)."
                )
            time = ColumnSchema(time.name, saved)
        self._settle("_time", time)
        self._settle("_inputs", inputs)
        return self.outputs(inputs, state)

    @property
    def time_column(self) -> ColumnSchema:
        """In the type that lengths of time are counted in."""
        column: ColumnSchema = vars(self)["_time"]
        return column

    def apply(self, inputs: Table, state: Past | None) -> dict[str, Column]:
        """For a table that holds all the given rows."""
        queries, given = self.queries(inputs), []
        # Rows of one moment are not in each other's past.
        is_one_moment = inputs.num_rows < 2 or bool((queries.times == queries.times[0]).all())
        if state is None or (self.has_events and state.given != "queries" and not is_one_moment):
            given = [self.events(inputs)]
        return self.answered(queries, given, state)

    def queries(self, inputs: Table) -> Queries:
        return Queries.of([inputs[name] for name in self.keys], inputs[self.time])

    def events(self, inputs: Table) -> Events:
        """Those among some rows."""
        return Events(in_event_order(only_events(self.event_rows(inputs, self.stored_values(inputs)))))

    def event_rows(self, inputs: Table, others: dict[str, Column]) -> Table:
        """All the rows as an `event_table`."""
        counted = None
        if not self.has_events:
            counted = torch.zeros(inputs.num_rows, dtype=torch.bool, device=inputs.device)
        elif self.where:
            flags = numbers_of(inputs[self.where])
            counted = both(flags.values != 0, flags.present())
        return event_table([inputs[name] for name in self.keys], inputs[self.time], counted, others)

    def stored_values(self, inputs: Table) -> dict[str, Column]:
        """The `values` under their names among the events. One that the rows lack is null."""
        found = {}
        for name in self.values:
            if name in self.absent:
                column = from_arrow(
                    pa.nulls(inputs.num_rows, vars(self)["_inputs"][name].dtype), inputs.device
                )
            else:
                column = inputs[name]
            found[value_name(name)] = self.stored_value(name, column)
        return found

    def answered(self, queries: Queries, given: Iterable[Events], past: Past | None) -> dict[str, Column]:
        """The outputs, from the saved events and then the `given` ones, whose parts are in order."""
        later, until = None, None
        answer = self.answer_in_any_order if past is not None and past.recent else self.answer
        for events in given if past is None or past.given != "queries" else ():
            ranges = events.ranges(queries)
            later = self._added(later, answer(events, queries, ranges))
            if past is not None and past.given == "any":
                until = hidden_from(events, queries.times if until is None else until, ranges)
        return self.after_past(queries._replace(until=until), later, past)

    def after_past(self, queries: Queries, later: Answers | None, past: Past | None) -> dict[str, Column]:
        """The outputs, from the saved events and from what the given ones have answered."""
        earlier, gaps, is_whole = None, [], past is not None and isinstance(past.saved, HeldEvents)
        queries = queries.as_floats() if pa.types.is_floating(self.time_column.dtype) else queries
        answer = self.answer_in_any_order if past is not None and past.recent else self.answer
        for events in past.parts(queries, self) if past is not None else ():
            ranges = events.ranges(queries)
            has_gaps = DROPPED_SINCE in events.table.columns
            if (has_gaps or later is not None) and not (is_whole and _all_follow(events, queries, ranges)):
                since, has_gap = dropped_since(events, ranges.starts)
                is_seen = (ranges.numbers > 0) & (since < _latest_seen(queries, self.shifts()[0]))
                if later is not None and not is_seen.any():
                    continue
                gaps += [(has_gap & is_seen, events.time_at(ranges.starts))] if has_gaps else []
            earlier = self._added(earlier, answer(events, queries, ranges))
        answers = earlier if later is None else self._added(earlier, later)
        if answers is None:
            events = self.events(Table.from_arrow(vars(self)["_inputs"].empty_table(), queries.times.device))
            answers = self.answer(events, queries, events.ranges(queries))
        for has_gap, kept_from in gaps:
            is_stale = self.looks_before(answers, queries, kept_from)
            is_stale |= (queries.times if queries.until is None else queries.until) <= kept_from
            if (is_stale := is_stale & has_gap).any():
                raise self._too_old(queries, int(is_stale.nonzero()[0]))
        return self.columns_of(answers)

    def save_state(self, state: Past) -> pa.Table:
        """The saved events, without any recent ones."""
        return state.saved.to_arrow().replace_schema_metadata({_FORMAT_KEY: str(_FORMAT_VERSION)})

    def load_state(self, saved: pa.Table) -> Past:
        _check_format(saved.schema)
        return Past(HeldEvents(saved.replace_schema_metadata()))

    def load_large(self, saved: LargeTable, described: pa.Schema, room: int) -> Past:
        _check_format(described)
        return Past(StoredEvents(saved.store, saved.budget))

    def _check_arguments(self) -> None:
        name = type(self).__name__
        self._settle("keep_all", bool(self.keep_all))
        self._settle("by", names_in(f"{name}'s by", self.by, required=True))
        if not isinstance(self.time, str) or not isinstance(self.where, str | None):
            argument = "where" if isinstance(self.time, str) else "time"
            raise HeadraceError(
                f"{name}'s {argument} must be the name of one column, not {getattr(self, argument)!r}."
            )

    def _added(self, earlier: Answers | None, later: Answers) -> Answers:
        return later if earlier is None else self.combine(earlier, later)

    def _too_old(self, queries: Queries, row: int) -> HeadraceError:
        key, time = self.describe_row(queries, row)
        return HeadraceError(
            f"{type(self).__name__} cannot give the row of {key} at {time} its value: the row is older than "
            "the saved state, which keeps only what rows from each key's latest fitted event on need. Give "
            "the key's rows from its very first on, or fit on the events before this row, or give the op "
            "keep_all=True and fit again."
        )

    def describe_row(self, queries: Queries, row: int) -> tuple[str, str]:
        """A query's key and time, for a message."""
        values = (to_arrow(key.slice(row, row + 1))[0].as_py() for key in queries.keys)
        key = ", ".join(f"{name}={value!r}" for name, value in zip(self.keys, values, strict=True))
        return key, f"{self.time}={time_in_python(queries.times[row].item(), self.time_column.dtype)}"


def value_name(column: str) -> str:
    """The name that an op's input has among its events."""
    return f"value of {column}"


def hidden_from(given: Events, times: Tensor, ranges: Ranges) -> Tensor:
    """From when on the saved events do not count: each key's earliest given event, or the earlier `times`."""
    firsts = comparable_to(times, given.time_at(ranges.starts))
    return torch.minimum(times, torch.where(ranges.numbers > 0, firsts, times))


def _all_follow(events: Events, queries: Queries, ranges: Ranges) -> bool:
    """Whether no query is older than its key's latest event, which is all that serving needs to check."""

    def latest_by_number() -> Tensor:
        latest = events.time_at(events.offsets - 1)
        latest[0] = -torch.inf if latest.is_floating_point() else torch.iinfo(torch.int64).min
        return latest

    latest = events.prepared("latest times", latest_by_number).index_select(0, ranges.numbers)
    return not ((queries.times if queries.until is None else queries.until) < latest).any()


def _latest_seen(queries: Queries, delay: float) -> Tensor:
    moments = earlier_by(queries.times, (delay,))[0]
    return moments if queries.until is None else torch.minimum(moments, queries.until)


def time_in_python(time: float, dtype: pa.DataType) -> Any:
    if seconds_per_unit(dtype) is None:
        return time
    return pa.scalar(int(time), pa.int32() if dtype.bit_width == 32 else pa.int64()).cast(dtype).as_py()


def _check_format(schema: pa.Schema) -> None:
    if int((schema.metadata or {})[_FORMAT_KEY]) > _FORMAT_VERSION:
        raise HeadraceError("The workflow's events were saved in a newer format. Upgrade Headrace.")
