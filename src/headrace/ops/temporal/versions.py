"""The table of a JoinAsOf, in which each row is a version of its key. It may be larger than memory."""

import json
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from headrace.execution.executor import Executor
from headrace.execution.large_table import LargeTable
from headrace.execution.passes import SourceColumns
from headrace.execution.stored_events import StoredEvents, settled, sorted_events
from headrace.io.views import Computed
from headrace.kernels.sorting import order_of_integers
from headrace.ops.temporal.base import value_name
from headrace.runtime.device import CPU
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.table.arrow import from_arrow
from headrace.table.concat import concat
from headrace.table.events import (
    TIME,
    WORD,
    Events,
    Queries,
    event_table,
    in_event_order,
    key_name,
    only_events,
)
from headrace.table.words import key_words

SCHEMA_KEY = b"headrace.external"
"""The table carries its tags and cardinalities with it when it is saved, under this key of its metadata."""


class SavedVersions(NamedTuple):
    """A saved table that was too large to load, and its schema with the metadata."""

    rows: LargeTable
    described: pa.Schema


class VersionColumns(NamedTuple):
    """The columns of a table, and which of them are the key and the time."""

    schema: Schema
    keys: Sequence[str]
    time: str

    @property
    def values(self) -> Schema:
        return Schema(column for column in self.schema if column.name not in (*self.keys, self.time))

    @property
    def metadata(self) -> dict[bytes, str]:
        return {SCHEMA_KEY: json.dumps(self.schema.to_json())}

    def event_rows(self, table: Table) -> Table:
        values = {value_name(name): table[name] for name in self.values.names}
        return event_table([table[name] for name in self.keys], table[self.time], None, values)

    def nulls(self, device: torch.device) -> dict[str, Column]:
        """One row of them, for the queries that find no version."""
        return {column.name: from_arrow(pa.nulls(1, column.dtype), device) for column in self.values}


class HeldVersions:
    """The versions in the memory of one device."""

    def __init__(self, roles: VersionColumns, table: pa.Table, device: torch.device) -> None:
        rows = in_event_order(only_events(roles.event_rows(Table.from_arrow(table, device))))
        self._events = Events(rows).with_columns({})
        self._columns = {
            name: concat([null, rows[value_name(name)]]) for name, null in roles.nulls(device).items()
        }

    def before(self, queries: Queries) -> dict[str, Column]:
        """The values of each query's latest version with t' < t."""
        places = _latest(self._events, queries)
        return {name: column.take(places) for name, column in self._columns.items()}


class LargeVersions:
    """The versions in spill files. Each chunk fetches those of its own keys, part by part."""

    identity = "versions"

    def __init__(self, roles: VersionColumns, columns: SourceColumns, executor: Executor) -> None:
        no_rows = roles.event_rows(Table.from_arrow(roles.schema.empty_table(), CPU)).to_arrow()
        schema = Schema.from_arrow(no_rows.schema)
        rows = Computed(columns.source, schema, partial(_all_names, roles), partial(_event_rows, roles))
        events = sorted_events("JoinAsOf", executor, SourceColumns(rows, schema.names), numbered=False)[1]
        self.roles, self._given_rows = roles, len(columns.rows)
        self._events = settled(events.store, executor, 1) if isinstance(events, StoredEvents) else events
        self._key_types = [schema[key_name(number)].dtype for number in range(len(roles.keys))]

    def __repr__(self) -> str:
        return f"<{self._given_rows:,} rows>"

    def to_arrow(self) -> pa.Table:
        """The table in the order of its keys and times. It stays in the files."""
        keys, time = self.roles.keys, self.roles.time
        stored = {name: key_name(number) for number, name in enumerate(keys)} | {time: TIME}
        names = self.roles.schema.names
        rows = self._events.to_arrow().select([stored.get(name) or value_name(name) for name in names])
        return rows.rename_columns(names).replace_schema_metadata(self.roles.metadata)

    def shifts(self) -> Sequence[float]:
        return (0,)

    def stand_in(self, events: Events) -> Table:
        return events.table.slice(len(events) - 1, len(events))

    def before(self, queries: Queries) -> dict[str, Column]:
        """The values of each query's latest version with t' < t."""
        words = key_words(queries.keys, self._key_types)
        order = order_of_integers(words)
        words, places, size = words.index_select(0, order), torch.zeros_like(order), 1
        pieces = {name: [null] for name, null in self.roles.nulls(order.device).items()}
        for events in filter(len, self._events.parts(queries, self)):
            first, last = events.table.tensor(WORD)[[0, -1]]
            rows = order[
                int(torch.searchsorted(words, first)) : int(torch.searchsorted(words, last, right=True))
            ]
            valid = None if queries.valid is None else queries.valid[rows]
            found = _latest(
                events, Queries([key.take(rows) for key in queries.keys], queries.times[rows], valid)
            )
            rows, found = rows[found > 0], found[found > 0] - 1
            # A later part has later versions, which take the place of those found so far.
            places[rows] = torch.arange(size, size := size + len(rows), device=rows.device)
            for name, own in pieces.items():
                own.append(events.table[value_name(name)].take(found))
        return {name: concat(own).take(places) for name, own in pieces.items()}


def _latest(events: Events, queries: Queries) -> Tensor:
    """The place of each query's latest earlier event, counted from 1, or 0 if it has none."""
    ranges = events.ranges(queries)
    stops = events.edges(queries, ranges, (0,))[0]
    return stops.masked_fill_(stops == ranges.starts, 0)


def _all_names(roles: VersionColumns, names: Sequence[str]) -> list[str]:
    return roles.schema.names


def _event_rows(roles: VersionColumns, table: Table, names: Sequence[str]) -> Table:
    return roles.event_rows(table).select(names)
