"""JoinAsOf, which joins each row to the state that a table had at the row's time."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.ops.arguments import names_in
from headrace.ops.base import AddsColumns, Unit
from headrace.ops.by_key import require_comparable
from headrace.ops.given_keys import check_precision
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.temporal.durations import require_times, seconds_per_unit
from headrace.runtime.device import CPU
from headrace.runtime.prepared import Prepared
from headrace.schema import Schema
from headrace.table import Column, Numbers, Table
from headrace.table.events import TIME, Events, Queries, event_table, in_event_order, only_events

# The table carries its tags and cardinalities with it when it is saved.
_SCHEMA = b"headrace.external"
_ROW = "row"
_LATEST = (1 << 63) - 1


class _Side(NamedTuple):
    """The table's keys and times, sorted. Event i is row `rows[i + 1]` of `columns`, whose row 0 is null."""

    events: Events
    rows: Tensor
    columns: dict[str, Column]


@dataclass(frozen=True, eq=False)
class JoinAsOf(AddsColumns, ReadsIds):
    """Add the columns of a table's latest row for each row's key with t' <= t, or nulls if it has none.

    Of rows with the same key and time, the last one counts. A null key or time matches nothing. The table
    is read at once, and saved with the workflow.

    Args:
        table: A Dataset, or anything that one can be made from.
        on: The key's columns, in the rows and in the table.
        time: The column of times, in both.

    >>> from headrace import Workflow
    >>> prices = pa.table({"item": [7, 7], "time": [2, 6], "price": [1.5, 2.5]})
    >>> graph = ["item", "time"] >> JoinAsOf(prices, on="item", time="time")
    >>> Workflow(graph).transform(pa.table({"item": [7, 7, 7], "time": [1, 5, 6]}))["price"].to_pylist()
    [None, 1.5, 2.5]
    """

    table: Any
    _: KW_ONLY
    on: str | Sequence[str]
    time: str

    def __post_init__(self) -> None:
        self._settle("on", names_in("JoinAsOf's on", self.on, required=True))
        if not isinstance(self.time, str):
            raise HeadraceError(f"JoinAsOf's time must be the name of one column, not {self.time!r}.")
        self._settle("table", self._read_table())
        self._settle("_prepared", Prepared())

    def id_columns(self) -> Unit:
        return tuple(self.on)

    def also_reads(self) -> Unit:
        return (*self.on, self.time)

    def sources(self, output: str, inputs: Unit) -> Unit:
        return self.also_reads()

    def describe(self, inputs: Schema, state: None) -> Schema:
        for name in self.on:
            self._require_readable(inputs[name], lists=False)
            require_comparable(inputs[name], self.table[name].type, "JoinAsOf's table has")
            check_precision(inputs[name], self.table[name], "JoinAsOf's table")
        require_times("JoinAsOf", inputs[self.time])
        given, own = inputs[self.time].dtype, self.table[self.time].type
        if pa.null() not in (given, own) and _kind_of_time(given) != _kind_of_time(own):
            raise HeadraceError(
                f"Column {self.time!r} is {given}, but in JoinAsOf's table it is {own}. "
                "Give them one type with Dataset(..., dtypes=...)."
            )
        added = self._added
        if clashes := [name for name in added.names if name in inputs]:
            raise HeadraceError(
                f"JoinAsOf's table and its input both have a column {clashes[0]!r}. Rename one, or drop it."
            )
        return added

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        prepared: Prepared = vars(self)["_prepared"]
        side = prepared.get("side", inputs.device, lambda: self._build_side(inputs.device))
        time = inputs[self.time].expanded()
        assert isinstance(time, Numbers)
        queries = Queries.of([inputs[name] for name in self.on], time)
        queries = queries._replace(times=_just_after(queries.times, time.dtype, side.events))
        ranges = side.events.ranges(queries)
        (stops,) = side.events.edges(queries, ranges, (0,))
        rows = side.rows.index_select(0, stops.masked_fill_(stops == ranges.starts, 0))
        return {name: column.take(rows) for name, column in side.columns.items()}

    @property
    def _added(self) -> Schema:
        schema = Schema.from_json(json.loads(self.table.schema.metadata[_SCHEMA]))
        return Schema(column for column in schema if column.name not in self.also_reads())

    def _read_table(self) -> pa.Table:
        given = self.table
        dataset = given if isinstance(given, Dataset) else Dataset(given, device=CPU)
        schema = dataset.schema
        if isinstance(given, pa.Table) and _SCHEMA in (given.schema.metadata or {}):
            schema = Schema.from_json(json.loads(given.schema.metadata[_SCHEMA]))
        for name in self.also_reads():
            if name not in schema:
                raise unknown_column(name, schema.names, "JoinAsOf's table")
            self._require_readable(schema[name], lists=False)
        require_times("JoinAsOf", schema[self.time])
        return dataset.to_arrow().replace_schema_metadata({_SCHEMA: json.dumps(schema.to_json())})

    def _build_side(self, device: torch.device) -> _Side:
        own = Table.from_arrow(self.table.select(list(dict.fromkeys(self.also_reads()))), device)
        numbers = Numbers(pa.int32(), torch.arange(1, own.num_rows + 1, dtype=torch.int32, device=device))
        rows = event_table([own[name] for name in self.on], own[self.time], None, {_ROW: numbers})
        events, added = in_event_order(only_events(rows)), self.table.select(self._added.names)
        nulls = pa.table([pa.nulls(1, dtype) for dtype in added.schema.types], schema=added.schema)
        columns = Table.from_arrow(pa.concat_tables([nulls, added]), device).columns
        return _Side(Events(events), torch.cat([numbers.values.new_zeros(1), events.tensor(_ROW)]), columns)


def _kind_of_time(dtype: pa.DataType) -> tuple[bool, bool, bool]:
    """Equal for types whose values can be compared."""
    return seconds_per_unit(dtype) is None, pa.types.is_duration(dtype), bool(getattr(dtype, "tz", None))


def _just_after(times: Tensor, dtype: pa.DataType, events: Events) -> Tensor:
    """The next moment after each time, in the units of the events."""
    if events.times.is_floating_point():
        return times.double().nextafter(events.times.new_full((), torch.inf))
    if times.is_floating_point():
        return times.floor() + 1
    given, own = seconds_per_unit(dtype), seconds_per_unit(events.table[TIME].dtype)  # type: ignore[attr-defined]
    if given and own and given > own:
        limit = _LATEST // (factor := int(given / own))
        times = times.clamp(-limit, limit) * factor
    elif given and own and given < own:
        times = times // int(own / given)
    return times.clamp(max=_LATEST - 1) + 1
