"""Sorted events, which are held in memory or, if they outgrow the budget, stored in spill files.

Stored events are read in blocks, and only the blocks that hold the wanted keys. A key may span many blocks.
One that lies wholly inside or outside each window is replaced by a few rows that stand for it, so a query
reads only the blocks at the edges of its windows, however many events its key has.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.execution.dask.tasks import SentOnce
from headrace.execution.exchange import Exchange
from headrace.execution.executor import Executor
from headrace.execution.passes import SourceColumns
from headrace.execution.row_keys import ROW_KEY, WithRowKey
from headrace.execution.spill import PackedRows, Spilled
from headrace.execution.stores import Counts, Provenance, Store
from headrace.kernels.buffers import download
from headrace.kernels.cpu.searching import matching_rows
from headrace.kernels.sorting import order_of_integers
from headrace.runtime.allocators import Sweeper
from headrace.runtime.device import CPU
from headrace.runtime.memory import Budget
from headrace.runtime.prepared import Prepared
from headrace.runtime.threads import ThreadPool
from headrace.table import Table
from headrace.table.events import (
    IS_EVENT,
    TIME,
    WORD,
    Events,
    Queries,
    checksum,
    earlier_by,
    in_event_order,
    key_names,
    only_events,
)
from headrace.table.words import key_words

# With its index and its totals a row takes many times its own size, and several threads each read a block.
_COPIES_OF_BLOCK, _WORK_BYTES_PER_ROW = 12, 128
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 256, 1 << 22
_SHARE_FOR_HELD = 1 / 16
# An exchange allows for this much in each row, and as much again twice over, and frees it after its sort.
_BYTES_PER_SORT_COLUMN = 32


class Asker(Protocol):
    """What the op that reads the events must tell of itself."""

    def shifts(self) -> Sequence[float]:
        """How far before a query's time the edges of its windows lie, in ascending order."""

    def stand_in(self, events: Events) -> Table:
        """A few rows that give the same answers as these events of one key, if no edge falls among them."""

    @property
    def identity(self) -> Hashable:
        """Equal for askers whose stand-ins are."""


class _Block(NamedTuple):
    """Some consecutive rows, with the word and time of their first and last event."""

    rows: range
    words: tuple[int, int]
    times: tuple[float, float]
    first_key_ends: float
    """The time of the first key's last event in the block."""
    is_one_key: bool
    continues: bool
    """Whether its first key is the last one of the block before."""


class HeldEvents(SentOnce):
    """Sorted events in memory. They stay on the device that made them, and are copied to others on use."""

    def __init__(self, rows: Events | Table | pa.Table) -> None:
        self._rows, self._prepared = Events(rows) if isinstance(rows, Table) else rows, Prepared()
        own = self._rows.table.slice(0, 0).to_arrow() if isinstance(self._rows, Events) else self._rows
        self.schema: pa.Schema = own.schema

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldEvents, (self.to_arrow(),)

    def __len__(self) -> int:
        return len(self._rows)

    def to_arrow(self) -> pa.Table:
        rows = self._rows
        return self._prepared.get("rows", CPU, rows.table.to_arrow) if isinstance(rows, Events) else rows

    def on(self, device: torch.device) -> Events:
        if isinstance(self._rows, Events) and self._rows.device == device:
            return self._rows
        return self._prepared.get("events", device, lambda: Events(Table.from_arrow(self.to_arrow(), device)))

    def renamed(self, names: Mapping[str, str]) -> HeldEvents:
        """The same events with only some of their values, under other names."""
        events = self._rows if isinstance(self._rows, Events) else self.on(CPU)
        return HeldEvents(events.with_columns({new: events.table[old] for old, new in names.items()}))

    def checksum(self) -> int:
        return checksum(self.on(self._rows.device if isinstance(self._rows, Events) else CPU).table, 0)

    def each_block(self, device: torch.device) -> Iterator[tuple[Events, float | None]]:
        yield self.on(device), None

    def parts(self, queries: Queries, asker: Asker) -> Iterator[Events]:
        yield self.on(queries.times.device)


class StoredEvents(SentOnce):
    """The events among the rows of a store, which are in the order of `in_event_order`."""

    def __init__(self, store: Spilled, budget: Budget) -> None:
        self.store, self._budget, self._block_rows = store, budget, _block_rows(store, budget.smallest)
        self._keys = key_names(store.schema.to_arrow())
        self._names = {name: name for name in store.schema.names if name != ROW_KEY.name}
        # In a thread of the passes' kind, whose memory they reuse. The caller's pools would keep their own.
        with ThreadPool(CPU) as pool:
            (self._blocks,) = pool.map(list, [self._described()], 1)
        self._words = np.array([block.words for block in self._blocks], np.int64).reshape(-1, 2)
        self._stand_ins = Prepared()

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldEvents, (self.to_arrow(),)

    def by_reference(self) -> tuple[Any, ...]:
        return object.__new__, (StoredEvents,), vars(self)

    def __len__(self) -> int:
        return self.store.num_rows

    @property
    def schema(self) -> pa.Schema:
        names = [name for name in self._names if name != IS_EVENT]
        return self.store.mapped([], names).rename_columns([self._names[name] for name in names]).schema

    def to_arrow(self) -> pa.Table:
        """It stays in the files, so it can be saved or hashed within the budget."""
        rows = self.store.mapped([range(len(self))], list(self._names), lightly=len(self) > 0)
        return rows.rename_columns(list(self._names.values()))

    def renamed(self, names: Mapping[str, str]) -> StoredEvents:
        """The same events with only some of their values, under other names."""
        events = object.__new__(StoredEvents)
        vars(events).update(vars(self), _names={name: name for name in self._own_names} | dict(names))
        events._stand_ins = Prepared()
        return events

    def checksum(self) -> int:
        parts = (checksum(self._read(block, CPU).table, block.rows.start) for block in self._blocks)
        return sum(parts) % (1 << 64)

    def each_block(self, device: torch.device) -> Iterator[tuple[Events, float | None]]:
        """Each block, with the time of the very last event of its last key."""
        ends = [block.times[1] for block in self._blocks]
        for number in reversed(range(1, len(ends))):
            if (block := self._blocks[number]).continues:
                ends[number - 1] = ends[number] if block.is_one_key else block.first_key_ends
        sweeper = Sweeper(device, self._budget)
        for block, end in zip(self._blocks, ends, strict=True):
            yield self._read(block, device), end
            sweeper.note(self._budget.smallest // _COPIES_OF_BLOCK)
        sweeper.finish()

    def parts(self, queries: Queries, asker: Asker) -> Iterator[Events]:
        """All that the queries need, in order."""
        device, waiting, size = queries.times.device, list[pa.Table](), 0
        for rows in self._needed(queries, asker):
            if waiting and (size + len(rows) > self._block_rows or rows.schema != waiting[0].schema):
                yield Events(only_events(Table.from_arrow(pa.concat_tables(waiting), device)))
                waiting, size = [], 0
            waiting.append(rows)
            size += len(rows)
        if waiting:
            yield Events(only_events(Table.from_arrow(pa.concat_tables(waiting), device)))

    @property
    def _own_names(self) -> list[str]:
        return [name for name in (WORD, *self._keys, TIME, IS_EVENT) if name in self.store.schema]

    def _needed(self, queries: Queries, asker: Asker) -> Iterator[pa.Table]:
        words = key_words(queries.keys, [self.store.schema[name].dtype for name in self._keys])
        wanted = download(words.index_select(0, order_of_integers(words)).unique_consecutive())
        starts, stops = (
            wanted.searchsorted(self._words[:, 0]),
            wanted.searchsorted(self._words[:, 1], "right"),
        )
        edges: dict[int, list[list[float]]] = {}
        for number in np.flatnonzero(starts < stops).tolist():
            block = self._blocks[number]
            # A key's first block is always read, since it says when the key's events begin.
            if block.continues and block.is_one_key:
                word, (first, last) = block.words[0], block.times
                if word not in edges:
                    edges[word] = _edges(queries, words == word, asker.shifts())
                if first >= edges[word][0][1]:
                    continue
                if not any(lowest <= last and first < highest for lowest, highest in edges[word]):
                    yield self._stand_in(block, asker, words.device)
                    continue
            yield self._matching(block, wanted[starts[number] : stops[number]])

    def _stand_in(self, block: _Block, asker: Asker, device: torch.device) -> pa.Table:
        name = f"{block.rows} {asker.identity}"
        rows = self._stand_ins.get(name, CPU, lambda: PackedRows(asker.stand_in(self._read(block, device))))
        return rows.to_arrow()

    def _read(self, block: _Block, device: torch.device) -> Events:
        rows = self.store.read_runs([block.rows], list(self._names), device)
        return Events(
            only_events(Table({new: rows[old] for old, new in self._names.items()}, rows.num_rows, device))
        )

    def _matching(self, block: _Block, wanted: Counts) -> pa.Table:
        rows = self.store.mapped([block.rows], list(self._names)).rename_columns(list(self._names.values()))
        found = [batch.take(matching_rows(batch[WORD].to_numpy(), wanted)) for batch in rows.to_batches()]
        return pa.Table.from_batches(found, rows.schema)

    def _described(self) -> Iterator[_Block]:
        """The blocks that hold events. They keep no key, as each would pin a page of Arrow's pool."""
        rows, sweeper, key_before = range(len(self)), Sweeper(CPU, self._budget), None
        for start in rows[:: self._block_rows]:
            run = rows[start : start + self._block_rows]
            events = Events(only_events(self.store.read_runs([run], self._own_names, CPU)))
            if not len(events):
                continue
            ends, times = torch.tensor([0, len(events) - 1]), events.times
            keys = Table({name: events.table[name].take(ends) for name in self._keys}, 2, CPU).to_arrow()
            first, last = (tuple(column[end] for column in keys.columns) for end in (0, 1))
            yield _Block(
                run,
                words=tuple(events.table.tensor(WORD)[ends].tolist()),
                times=tuple(times[ends].tolist()),
                first_key_ends=times[events.offsets[1] - 1].item(),
                is_one_key=first == last,
                continues=first == key_before,
            )
            key_before = last
        sweeper.finish()


SortedEvents: TypeAlias = HeldEvents | StoredEvents


def sorted_events(
    label: str, executor: Executor, columns: SourceColumns, *, numbered: bool = True, spare_bytes: int = 0
) -> tuple[Store, SortedEvents]:
    """The rows of an `event_table` in order, with their ROW_KEY if `numbered`, and the events among them.

    They are held in memory only if that leaves `spare_bytes` for each row.
    """
    rows = WithRowKey(columns.source, columns.schema)
    # With the row's number in the key, the exchange can cut anywhere, even between events that tie.
    keys = [WORD, *key_names(columns.schema.to_arrow()), TIME, ROW_KEY.name]
    schema = rows.schema if numbered else columns.schema
    sort_columns = max(2, spare_bytes // _BYTES_PER_SORT_COLUMN - 2)
    work = partial(_sorted, schema.names)
    exchange = Exchange(label, keys, sort_columns, False, schema, work, takes_parts=False, is_best_held=True)
    store = executor.exchange(exchange, SourceColumns(rows, rows.schema.names, columns.kept))
    assert isinstance(store, Store)
    if isinstance(store, Spilled):
        return store, StoredEvents(store, _budget(executor))
    with ThreadPool(executor.driver_device) as pool:
        whole = partial(store.read_runs, [range(store.num_rows)], columns.names)
        (events,) = pool.map(lambda device: HeldEvents(only_events(whole(device))), [pool.device], 1)
    return store, events


def settled(store: Spilled, executor: Executor, sharers: int) -> SortedEvents:
    """Sorted events that are to be kept: in memory if so many like them take little of the budget."""
    budget = _budget(executor)
    if store.nbytes * sharers > budget.smallest * _SHARE_FOR_HELD:
        # Its provenance would keep the files of the unsorted rows alive.
        alone = Spilled(store.schema, Provenance(), store.blocks, store.scratch)
        return StoredEvents(alone, budget)
    return HeldEvents(store.read_runs([range(store.num_rows)], store.schema.names, CPU))


def _block_rows(store: Spilled, budget: int) -> int:
    """How many of the store's rows to work on at once."""
    rows = budget // (_COPIES_OF_BLOCK * (store.nbytes // max(1, store.num_rows) + _WORK_BYTES_PER_ROW))
    # Ranks whose budgets differ a little must still round their saved totals alike.
    return 1 << min(max(rows, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS).bit_length() - 1


def _budget(executor: Executor) -> Budget:
    return min((worker.budget for worker in executor.workers()), key=lambda budget: budget.smallest)


def _sorted(names: Sequence[str], table: Table) -> Table:
    return in_event_order(table.select(names))


def _edges(queries: Queries, chosen: Tensor, shifts: Sequence[float]) -> list[list[float]]:
    """The lowest and highest place of each edge among some queries. The first is the latest edge."""
    span = torch.stack(torch.aminmax(queries.times[chosen]))
    edges = list(earlier_by(span, tuple(shifts)))
    if queries.until is not None:
        edges.append(torch.stack(torch.aminmax(queries.until[chosen])))
    return torch.stack(edges).tolist()
