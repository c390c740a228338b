"""JoinAsOf, which joins each row to the state that a table had at the row's time."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError, unknown_column
from headrace.execution.local import LocalExecutor
from headrace.execution.passes import SourceColumns
from headrace.io.frames import is_frame
from headrace.ops.arguments import names_in
from headrace.ops.base import AddsColumns, Unit
from headrace.ops.by_key import require_comparable
from headrace.ops.given_keys import check_precision
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.temporal.durations import require_times, seconds_per_unit
from headrace.ops.temporal.versions import (
    SCHEMA_KEY,
    HeldVersions,
    LargeVersions,
    SavedVersions,
    VersionColumns,
)
from headrace.runtime.device import CPU
from headrace.runtime.prepared import Prepared
from headrace.schema import Schema
from headrace.table import Column, Numbers, Table
from headrace.table.events import Queries

_LATEST = (1 << 63) - 1
# With its index and its sorted copy, a table takes about three times its size.
_SHARE_FOR_TABLE = 1 / 8


@dataclass(frozen=True, eq=False)
class JoinAsOf(AddsColumns, ReadsIds):
    """Add the columns of a table's latest row for each row's key with t' <= t, or nulls if it has none.

    Of rows with the same key and time, the last one counts. A null key or time matches nothing. The table
    is read at once, and saved with the workflow. One that is too large for its own budget stays on disk.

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
            require_comparable(inputs[name], self._roles.schema[name].dtype, "JoinAsOf's table has")
            if isinstance(self.table, pa.Table):
                check_precision(inputs[name], self.table[name], "JoinAsOf's table")
        require_times("JoinAsOf", inputs[self.time])
        given, own = inputs[self.time].dtype, self._roles.schema[self.time].dtype
        if pa.null() not in (given, own) and _kind_of_time(given) != _kind_of_time(own):
            raise HeadraceError(
                f"Column {self.time!r} is {given}, but in JoinAsOf's table it is {own}. "
                "Give them one type with Dataset(..., dtypes=...)."
            )
        added = self._roles.values
        if clashes := [name for name in added.names if name in inputs]:
            raise HeadraceError(
                f"JoinAsOf's table and its input both have a column {clashes[0]!r}. Rename one, or drop it."
            )
        return added

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        time, versions = inputs[self.time].expanded(), self.table
        assert isinstance(time, Numbers)
        if isinstance(versions, pa.Table):
            build = partial(HeldVersions, self._roles, versions, inputs.device)
            versions = vars(self)["_prepared"].get("versions", inputs.device, build)
        queries = Queries.of([inputs[name] for name in self.on], time)
        times = _just_after(queries.times, time.dtype, self._roles.schema[self.time].dtype)
        columns: dict[str, Column] = versions.before(queries._replace(times=times))
        return columns

    @property
    def _roles(self) -> VersionColumns:
        roles: VersionColumns = vars(self)["_columns"]
        return roles

    def _read_table(self) -> pa.Table | LargeVersions:
        given = self.table
        if isinstance(given, LargeVersions):
            self._check_columns(given.roles.schema)
            return given
        if isinstance(given, SavedVersions):
            self._check_columns(_saved_schema(given.described))
            columns = SourceColumns(given.rows.store, self._roles.schema.names)
            return LargeVersions(self._roles, columns, LocalExecutor(CPU, given.rows.budget.host))
        dataset = given if isinstance(given, Dataset) else Dataset(given, device=CPU)
        is_saved = isinstance(given, pa.Table) and SCHEMA_KEY in (given.schema.metadata or {})
        self._check_columns(_saved_schema(given.schema) if is_saved else dataset.schema)
        if not is_frame(given):
            rows = lazy_table_of(dataset)
            columns, room = rows.columns(), min(worker.budget.smallest for worker in rows.executor.workers())
            if columns.estimated_bytes(columns.rows) > room * _SHARE_FOR_TABLE:
                return LargeVersions(self._roles, columns, rows.executor)
        return dataset.to_arrow().replace_schema_metadata(self._roles.metadata)

    def _check_columns(self, schema: Schema) -> None:
        for name in self.also_reads():
            if name not in schema:
                raise unknown_column(name, schema.names, "JoinAsOf's table")
            self._require_readable(schema[name], lists=False)
        require_times("JoinAsOf", schema[self.time])
        self._settle("_columns", VersionColumns(schema, self.on, self.time))


def _saved_schema(described: pa.Schema) -> Schema:
    return Schema.from_json(json.loads(described.metadata[SCHEMA_KEY]))


def _kind_of_time(dtype: pa.DataType) -> tuple[bool, bool, bool]:
    """Equal for types whose values can be compared."""
    return seconds_per_unit(dtype) is None, pa.types.is_duration(dtype), bool(getattr(dtype, "tz", None))


def _just_after(times: Tensor, dtype: pa.DataType, wanted: pa.DataType) -> Tensor:
    """The next moment after each time, in the units of the type `wanted`."""
    if pa.types.is_floating(wanted):
        return times.double().nextafter(times.new_full((), torch.inf, dtype=torch.float64))
    if times.is_floating_point():
        return times.floor() + 1
    given, own = seconds_per_unit(dtype), seconds_per_unit(wanted)
    if given and own and given > own:
        limit = _LATEST // (factor := int(given / own))
        times = times.clamp(-limit, limit) * factor
    elif given and own and given < own:
        times = times // int(own / given)
    return times.clamp(max=_LATEST - 1) + 1
