"""Events: rows that are sorted by key and time, so that any key's past at any moment is quick to find."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count, takewhile
from typing import NamedTuple, TypeVar

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels import windows
from headrace.kernels.hashing import HashIndex, Keys
from headrace.kernels.sorting import order_of_integers
from headrace.runtime.prepared import Prepared
from headrace.runtime.threads import spread_on
from headrace.table.column import Column, Flat, Numbers
from headrace.table.keys import ODD_MULTIPLIER, SIGN_BIT, buckets, hash_keys
from headrace.table.lookup import RowIndex
from headrace.table.ordering import order_by, ordered_words, present_rows, sort_fields
from headrace.table.table import Table
from headrace.table.words import key_words

Built = TypeVar("Built")

WORD, TIME, IS_EVENT = "word", "time", "is event"
"""A table of events has the columns `key_name(i)`, their hash WORD, TIME, and any others."""

_LATEST = (1 << 63) - 1


def key_name(number: int) -> str:
    return f"key {number}"


def key_names(table: Table | pa.Schema) -> list[str]:
    names = table.columns if isinstance(table, Table) else table.names
    return list(takewhile(names.__contains__, map(key_name, count())))


class Queries(NamedTuple):
    """Keys, and the moments at which their past is wanted. Those that are not `valid` have no past.

    `times` are int64 or float64. Events from `until` on do not count, whatever the time.
    """

    keys: Sequence[Column]
    times: Tensor
    valid: Tensor | None = None
    until: Tensor | None = None
    in_order: bool = False
    """Whether they are sorted as events are, which makes searching quicker."""

    @staticmethod
    def of(keys: Sequence[Column], time: Column, *, in_order: bool = False) -> Queries:
        numbers = time.expanded()
        assert isinstance(numbers, Numbers)
        times, valid = wide_times(numbers), _has_time(numbers)
        return Queries(keys, times if valid is None else times.masked_fill(~valid, 0), valid, None, in_order)

    def as_floats(self) -> Queries:
        return self._replace(
            times=self.times.double(), until=None if self.until is None else self.until.double()
        )


class Ranges(NamedTuple):
    """For each query, where its key's events start and stop (int32), and that key's number from 1, or 0."""

    starts: Tensor
    stops: Tensor
    numbers: Tensor


class _Index(NamedTuple):
    keys: RowIndex
    starts: Tensor
    stops: Tensor


class Events:
    """A table in which each key's rows stand together, in order of time, and no key or time is null.

    It never changes, and threads may share it. `with_columns` gives other values over the same index.
    """

    def __init__(self, table: Table, shared: Prepared | None = None) -> None:
        self.table, self.device = table, table.device
        self._shared, self._own = shared or Prepared(), Prepared()

    def __len__(self) -> int:
        return self.table.num_rows

    def with_columns(self, columns: dict[str, Column]) -> Events:
        kept = self.table.select([WORD, *key_names(self.table), TIME])
        return Events(Table(kept.columns | columns, len(self), self.device), self._shared)

    def prepared(self, name: str, build: Callable[[], Built]) -> Built:
        """Something that is worked out from the values, once."""
        return self._own.get(name, self.device, build)

    @property
    def times(self) -> Tensor:
        """As int64 or float64."""
        return self._shared.get("times", self.device, lambda: wide_times(self.table[TIME]))

    @property
    def offsets(self) -> Tensor:
        """Key i has the rows from `offsets[i]` to `offsets[i + 1]`."""
        return self._shared.get("offsets", self.device, lambda: _key_offsets(self.table))

    def ranges(self, queries: Queries) -> Ranges:
        offsets = self.offsets
        index = self._shared.get("index", self.device, lambda: _index(self.table, offsets))
        numbers = index.keys.find(queries.keys).add_(1)
        if queries.valid is not None:
            numbers.masked_fill_(~queries.valid, 0)
        return Ranges(index.starts.index_select(0, numbers), index.stops.index_select(0, numbers), numbers)

    def edges(self, queries: Queries, ranges: Ranges, shifts: Sequence[float]) -> Tensor:
        """For each of the ascending `shifts`, where each query's events with t' < t - shift stop."""
        times = self.times
        queries = queries.as_floats() if times.is_floating_point() else queries
        moments = earlier_by(queries.times, tuple(shifts))
        moments = moments if queries.until is None else torch.minimum(moments, queries.until)
        targets = _ordered(comparable_to(times, moments))
        if times.is_floating_point():
            times = self._shared.get("ordered times", self.device, lambda: _ordered(times))
        return windows.positions(times, ranges.starts, ranges.stops, targets, in_order=queries.in_order)

    def time_at(self, places: Tensor) -> Tensor:
        """The times of some rows. A place that is out of range gives any time."""
        return value_at(self.times, places)


def checksum(events: Table, first_row: int) -> int:
    """It adds up over the parts of a table, and is quick to work out on the device that holds them."""
    rows = torch.arange(first_row, first_row + events.num_rows, device=events.device)
    weights, total = buckets(Keys(rows * ODD_MULTIPLIER), 1 << 62) | 1, 0
    for column in events.columns.values():
        assert isinstance(column, Flat)
        words = key_words([column], [column.dtype])
        if column.valid is not None:
            words = torch.where(column.valid, words, ODD_MULTIPLIER)
        # A product would push out the high bits, in which floats differ.
        total = total * ODD_MULTIPLIER + int(((words ^ (words >> 32)) * weights).sum())
    return total % (1 << 64)


def value_at(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, with any value for a place that is out of range."""
    if not (size := values.shape[0]):
        return values.new_zeros(places.shape)
    return values.index_select(0, places.clamp(0, size - 1))


def wide_times(column: Column) -> Tensor:
    assert isinstance(column, Numbers)
    if (
        column.dtype == pa.uint64()
        and (column.values < 0)[... if column.valid is None else column.valid].any()
    ):
        raise HeadraceError(
            "A time column has values of 2^63 or more. Subtract the earliest with ops.Derive."
        )
    return column.values.double() if column.values.is_floating_point() else column.values.long()


def earlier_by(times: Tensor, shifts: tuple[float, ...]) -> Tensor:
    """A row of `times - shift` for each shift. Integers are rounded up, so the same ones lie below."""
    if shifts == (0,):
        return times[None]
    if times.is_floating_point():
        return times - as_column(shifts, times.dtype, times.device)
    return times.clamp(min=SIGN_BIT + math.floor(shifts[-1])) - as_column(shifts, times.dtype, times.device)


@lru_cache(maxsize=256)
def as_column(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A few constants as a tensor of [values, 1], which is shared. Integer types round them down."""
    numbers = values if dtype.is_floating_point else tuple(map(math.floor, values))
    return torch.tensor(numbers, dtype=dtype, device=device).view(-1, 1)


def comparable_to(times: Tensor, moments: Tensor) -> Tensor:
    """The moments in the type of `times`, such that the same times lie before each."""
    if times.is_floating_point() or not moments.is_floating_point():
        return moments.to(times.dtype)
    return moments.ceil().clamp_(SIGN_BIT, math.nextafter(_LATEST, 0)).long()


def event_table(
    keys: Sequence[Column], time: Column, counted: Tensor | None, others: dict[str, Column]
) -> Table:
    """Rows under the names that `Events` takes, not yet sorted. IS_EVENT is true of those that count."""
    time, is_event = time.expanded(), torch.ones(len(time), dtype=torch.bool, device=time.device)
    for present in (counted, _has_time(time), *map(present_rows, keys)):
        if present is not None:
            is_event &= present
    columns = {key_name(number): key.expanded() for number, key in enumerate(keys)}
    words = key_words(keys, [key.dtype for key in columns.values()])  # type: ignore[attr-defined]
    columns = {WORD: Numbers(pa.int64(), words), **columns, TIME: time}
    columns |= {name: column.expanded() for name, column in others.items()}
    return Table(columns | {IS_EVENT: Numbers(pa.bool_(), is_event)}, len(time), time.device)


def in_event_order(table: Table) -> Table:
    """The rows by WORD, key and TIME. Rows that tie keep their order."""
    times, words = sort_fields(table[TIME]), table.tensor(WORD)
    is_by_time = len(times) == 1 and bool((times[0][1:] >= times[0][:-1]).all())
    arranged = taken(table, order_of_integers(words) if is_by_time else order_by([words, *times]))
    # Sorting by the keys themselves is slower, and matters only if two of them share a word.
    words = arranged.tensor(WORD)
    if (_key_changes(arranged) & (words[1:] == words[:-1])).any():
        keys = [field for name in key_names(table) for field in sort_fields(table[name])]
        return taken(table, order_by([table.tensor(WORD), *keys, *times]))
    return arranged


def only_events(table: Table) -> Table:
    """The rows that IS_EVENT marks, without that column."""
    others = table.select(name for name in table.columns if name != IS_EVENT)
    return kept_rows(others, table.tensor(IS_EVENT)) if IS_EVENT in table.columns else table


def kept_rows(table: Table, kept: Tensor) -> Table:
    return table if kept.all() else taken(table, kept.nonzero().view(-1))


def taken(table: Table, rows: Tensor) -> Table:
    columns = spread_on(table.device, lambda column: column.take(rows), list(table.columns.values()))
    return Table(dict(zip(table.columns, columns, strict=True)), len(rows), table.device)


def _has_time(column: Column) -> Tensor | None:
    """Which rows have a time, or None if all do. An infinity is none."""
    assert isinstance(column, Numbers)
    if not column.values.is_floating_point():
        return column.valid
    return column.values.isfinite() if column.valid is None else column.values.isfinite() & column.valid


def _ordered(times: Tensor) -> Tensor:
    return ordered_words(Numbers(pa.float64(), times)) if times.is_floating_point() else times


def _key_changes(table: Table) -> Tensor:
    """Whether each row but the first has another key than the row before it."""
    changes = torch.zeros(max(0, table.num_rows - 1), dtype=torch.bool, device=table.device)
    for column in (table[name] for name in key_names(table)):
        assert isinstance(column, Flat)
        codes = column.values if isinstance(column, Numbers) else HashIndex(hash_keys(column)).representatives
        differs = codes[1:] != codes[:-1]
        if (present := present_rows(column)) is not None:
            differs = differs & present[1:] | (present[1:] != present[:-1])
        changes |= differs
    return changes


def _key_offsets(table: Table) -> Tensor:
    is_start = torch.ones(table.num_rows + 1, dtype=torch.bool, device=table.device)
    is_start[1:-1] = _key_changes(table)
    return is_start.nonzero().view(-1)


def _index(table: Table, offsets: Tensor) -> _Index:
    keys = RowIndex([table[name].take(offsets[:-1]) for name in key_names(table)])
    stops = offsets.int()
    return _Index(keys, torch.cat([stops[:1], stops[:-1]]), stops)
