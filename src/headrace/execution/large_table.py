"""The LargeTable: fitted statistics that outgrow the memory budget, and so lie in spill files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.execution.exchange import Exchange, exchanged_on_disk
from headrace.execution.partitions import taken
from headrace.execution.passes import Pass
from headrace.execution.row_keys import ROW_KEY, WithRowKey
from headrace.execution.spill import Spilled, spill_table
from headrace.execution.stores import Counts, Provenance
from headrace.io.source import Source
from headrace.io.views import Computed, RowRange
from headrace.kernels.buffers import download
from headrace.kernels.cpu.searching import matching_rows
from headrace.kernels.sorting import order_of_integers
from headrace.runtime.allocators import Sweeper
from headrace.runtime.device import CPU
from headrace.runtime.mapped_files import drop_pages
from headrace.runtime.memory import Budget
from headrace.runtime.prepared import Prepared
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import ThreadPool, spread
from headrace.schema import ColumnSchema, Schema
from headrace.table import Numbers, Table
from headrace.table.ordering import order_by, sort_fields

_BLOCKS_AT_ONCE = 4

Result = TypeVar("Result")

PLACE = ROW_KEY.name
"""The column of an index that has each row's place in the table."""

_RANK = ColumnSchema("\0rank", pa.int64())
_WINDOWS_PER_BUDGET, _MAX_WINDOW_BYTES = 4 * _BLOCKS_AT_ONCE, 64 << 20


@dataclass(frozen=True)
class LargeTable:
    """A table on disk: the `rows` of a store. Work on all of them runs on `device`, within `budget`.

    `folders` gains the spill folders of all the tables that are made from this one.
    """

    label: str
    store: Spilled
    rows: range
    device: torch.device
    budget: Budget
    folders: WeakSet[Scratch] = field(default_factory=WeakSet)

    @classmethod
    def of(
        cls,
        label: str,
        tables: Sequence[pa.Table],
        device: torch.device,
        budget: Budget,
        convert: Callable[[pa.Table, int], pa.Table] = lambda rows, first_row: rows,
    ) -> LargeTable:
        """Tables end to end, which may be mapped from files. They are copied a window at a time.

        `convert` is given each window and the number of its first row, and must give all the same types.
        """
        scratch, sweeper, blocks, done = Scratch(), Sweeper(CPU, budget), [], 0
        schema = Schema.from_arrow(convert(tables[0].slice(0, 0), 0).schema)
        with scratch.removed_on_error():
            for rows in (window for table in tables for window in _windows(table, budget)):
                blocks += spill_table(scratch, schema, Table.from_arrow(convert(rows, done), CPU))
                done += len(rows)
                sweeper.note(rows.nbytes)
        sweeper.finish()
        return cls(label, Spilled(schema, Provenance(), blocks, scratch), range(done), device, budget)

    def __reduce__(self) -> tuple[Any, ...]:
        return LargeTable, (self.label, self.store, self.rows, CPU, self.budget)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def schema(self) -> Schema:
        return self.store.schema

    @property
    def nbytes(self) -> int:
        return sum(self.store.decoded_bytes(self.store.spans(self.rows), self.schema.names))

    def slice(self, start: int, stop: int | None = None) -> LargeTable:
        return replace(self, rows=self.rows[start:stop])

    def to_arrow(self) -> pa.Table:
        """It stays in the files, so it can be saved or hashed within the budget."""
        return self.store.mapped([self.rows], self.schema.names, lightly=len(self) > 0)

    def loaded(self) -> Table:
        with ThreadPool(self.device) as pool:
            (table,) = pool.map(
                lambda rows: self.store.read_runs([rows], self.schema.names, self.device), [self.rows], 1
            )
        return table

    def each_part(self, work: Callable[[Table], Result], names: Sequence[str]) -> list[Result]:
        with Pass.over(self._source, names, self.device, self.budget) as scan:
            return list(scan.map("Fitting", lambda table, _: work(table)))

    def merged(self, keys: Sequence[str], merge: Callable[[Table], Table]) -> LargeTable:
        """`merge` is shown all the rows of some keys at a time, in ascending order of key."""
        return self._exchanged(self._source, keys, merge, self.schema)

    def sorted_by(
        self, rank: Callable[[Table], Tensor], then_by: Sequence[str], *, without: Sequence[str] = ()
    ) -> LargeTable:
        """In ascending order of an int64 that each row gives, and then of some columns."""
        keys, kept = [_RANK.name, *then_by], self.schema.excluding_by_name(without)
        return self._exchanged(_ranked(self._source, rank), keys, partial(_sorted, keys), kept)

    def index(self, words: Callable[[Table], Tensor], names: Sequence[str]) -> WordIndex:
        """Finds the columns `names`, and PLACE, by an int64 that those give for each row."""
        source = _ranked(WithRowKey(self._source, self.schema.select(names)), words)
        keys = [_RANK.name]
        table = self._exchanged(source, keys, partial(_sorted, keys), source.schema)
        return WordIndex(table.store, _RANK.name, table._window_rows)

    def take(self, places: Counts) -> pa.Table:
        wanted, back = np.unique(places + self.rows.start, return_inverse=True)
        found, rows = [], self._window_rows
        for window in (self.rows[first : first + rows] for first in range(0, len(self), rows)):
            if len(own := wanted[slice(*wanted.searchsorted([window.start, window.stop]))]):
                found.append(self.store.mapped([window], self.schema.names).take(own - window.start))
        return pa.concat_tables([self.slice(0, 0).to_arrow(), *found]).take(back)

    @property
    def _window_rows(self) -> int:
        """So many are small enough to be mapped at once."""
        return _rows_in_window(len(self), self.nbytes, self.budget)

    @property
    def _source(self) -> Source:
        return RowRange(self.store, self.rows)

    def _exchanged(
        self, source: Source, keys: Sequence[str], work: Callable[[Table], Table], schema: Schema
    ) -> LargeTable:
        exchange = Exchange(self.label, keys, len(keys), False, schema, work, takes_parts=False)
        where = self.device, self.budget, self.store.scratch.within
        store = exchanged_on_disk(exchange, source, source.schema, Provenance(), *where)
        self.folders.add(store.scratch)
        return replace(self, store=store, rows=range(store.num_rows))


def _rows_in_window(rows: int, nbytes: int, budget: Budget) -> int:
    return max(1, rows * min(budget.host // _WINDOWS_PER_BUDGET, _MAX_WINDOW_BYTES) // max(1, nbytes))


def _windows(table: pa.Table, budget: Budget) -> Iterator[pa.Table]:
    rows = _rows_in_window(len(table), table.nbytes, budget)
    return (table.slice(first, rows) for first in range(0, len(table), rows))


def _ranked(source: Source, rank: Callable[[Table], Tensor]) -> Source:
    def compute(table: Table, names: Sequence[str]) -> Table:
        columns = table.columns | {_RANK.name: Numbers(_RANK.dtype, rank(table))}
        return Table(columns, table.num_rows, table.device).select(names)

    return Computed(source, Schema([*source.schema, _RANK]), lambda names: source.schema.names, compute)


def _sorted(keys: Sequence[str], table: Table) -> Table:
    return taken(table, order_by([field for name in keys for field in sort_fields(table[name])]))


class _MappedBlock(NamedTuple):
    words: Counts
    rows: pa.RecordBatch
    file: pa.Buffer


class WordIndex:
    """Finds rows by a 64-bit word, in a store sorted by it. The files stay mapped, but no pages do."""

    def __init__(self, store: Spilled, word: str, block_rows: int) -> None:
        self._store, self._word, self._block_rows = store, word, block_rows
        self._names, self._prepared = [name for name in store.schema.names if name != word], Prepared()

    def matching(self, words: Tensor) -> pa.Table:
        """Every row that has one of the words. Other keys may share a word, so the caller must compare."""
        wanted = download(words.index_select(0, order_of_integers(words)).unique_consecutive())
        blocks, ends = self._prepared.get("blocks", CPU, self._mapped)
        starts, stops = wanted.searchsorted(ends[:, 0]), wanted.searchsorted(ends[:, 1], "right")

        def search(number: int) -> pa.RecordBatch:
            block = blocks[number]
            rows = block.rows.take(matching_rows(block.words, wanted[starts[number] : stops[number]]))
            drop_pages(block.file)
            return rows

        shares = np.array_split(np.flatnonzero(starts < stops), _BLOCKS_AT_ONCE)
        found = list(chain.from_iterable(spread(lambda share: list(map(search, share)), shares)))
        return pa.Table.from_batches(found) if found else self._store.mapped([], self._names)

    def _mapped(self) -> tuple[list[_MappedBlock], Counts]:
        """The blocks, and the first and last word of each."""
        blocks, ends = [], []
        for batch, file in self._store.mapped_blocks():
            for first in range(0, batch.num_rows, self._block_rows):
                rows = batch.slice(first, self._block_rows)
                blocks.append(
                    _MappedBlock(words := rows[self._word].to_numpy(), rows.select(self._names), file)
                )
                ends.append((words[0], words[-1]))
                drop_pages(file)
        return blocks, np.array(ends, np.int64).reshape(-1, 2)
