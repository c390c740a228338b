"""An exchange by key as tasks for several processes, which hand each other rows in spill files.

Each process partitions its rows by ranges of the key. Each range is then an ordinary exchange in one process.
A task writes only files of its own, so a repeat of it changes nothing that another reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from headrace.execution.chunks import ChunkCache, ChunkLimits
from headrace.execution.exchange import Exchange, exchanged, room_for_range, with_row_key
from headrace.execution.partitions import RangeBounds, choose_bounds, sample_keys, spill_by_range
from headrace.execution.passes import Pass, SourceColumns, WorkerContext
from headrace.execution.row_keys import ROW_KEY, WithRowKey, in_row_key_order
from headrace.execution.spill import SpillBlock, Spilled, discard, spill_table
from headrace.execution.stores import Provenance
from headrace.io.source import Source
from headrace.runtime.allocators import Sweeper, unless_out_of_memory
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema
from headrace.table import Table


def exchanged_in_tasks(
    run: Callable[[ExchangeTasks], list[SpillBlock]],
    exchange: Exchange,
    source: Source,
    columns: Schema,
    scratch: Scratch,
) -> Source:
    """The result over the `columns` of `source`. `run` divides the tasks, and gives the answers in order."""
    with scratch.removed_on_error():
        if exchange.keeps_rows:
            # Each answer takes its row's number along, and a second exchange puts it back in its place.
            numbered = WithRowKey(source, columns)
            by_key = ExchangeTasks(exchange, numbered, numbered.schema, scratch)
            answers = Spilled(by_key.answer_schema, Provenance(), run(by_key), scratch)
            by_row = Exchange(exchange.label, [ROW_KEY.name], 1, False, exchange.schema, in_row_key_order)
            blocks = run(ExchangeTasks(replace(by_row, takes_parts=False), answers, answers.schema, scratch))
            discard(answers.blocks)
        else:
            blocks = run(ExchangeTasks(exchange, source, columns, scratch))
    return Spilled(exchange.schema, Provenance(source, exchange.label, exchange.keeps_rows), blocks, scratch)


@dataclass(frozen=True)
class ExchangeTasks:
    """The steps of one exchange over the columns `schema` of `source`. Any process can run any of them."""

    exchange: Exchange
    source: Source
    schema: Schema
    scratch: Scratch
    kept: ChunkCache | None = None
    """Where `sample` leaves the keys that it has decoded, if `partition` follows in the same process."""

    @property
    def answer_schema(self) -> Schema:
        return Schema([*self.exchange.schema, *([ROW_KEY] if self.exchange.keeps_rows else [])])

    def sample(self, worker: WorkerContext, rows: range, share: float) -> list[pa.RecordBatch]:
        self.scratch.check_visible(f"{self.exchange.label} exchanges rows", worker.name)
        keys = self.schema.select(self.exchange.keys)
        with self._columns(keys.names).start_pass(worker, rows, keep=self.kept is not None) as scan:
            return list(
                scan.map("Sampling keys", lambda table, first: sample_keys(keys, share, table, first))
            )

    def bounds(self, worker: WorkerContext, ranges: int, samples: Sequence[pa.RecordBatch]) -> RangeBounds:
        with ThreadPool(worker.device) as pool:
            (bounds,) = pool.map(lambda found: choose_bounds(ranges, worker.device, found), [samples], 1)
        return bounds

    def partition(self, worker: WorkerContext, rows: range, bounds: RangeBounds) -> list[list[SpillBlock]]:
        with self._columns(self.schema.names).start_pass(worker, rows) as scan:
            return spill_by_range(scan, bounds, self.scratch)

    def answers(
        self, worker: WorkerContext, ranges: Sequence[Sequence[SpillBlock]]
    ) -> list[list[SpillBlock]]:
        """The `answer` for each range. Those that are small enough are worked on side by side."""
        in_flight = ChunkLimits.within(worker.budget, worker.device).in_flight
        room, sweeper = room_for_range(worker.budget, in_flight), Sweeper(worker.device, worker.budget)

        def whole(store: Spilled) -> list[SpillBlock]:
            table = store.read_runs([range(store.num_rows)], self.schema.names, worker.device)
            work = self.exchange.work
            made = with_row_key(work, table) if self.exchange.keeps_rows else work(table)
            return spill_table(self.scratch, self.answer_schema, made)

        def attempt(blocks: Sequence[SpillBlock]) -> list[SpillBlock] | None:
            store = self._stored(blocks)
            if (needed := self.exchange.memory_needed(store.num_rows, store.nbytes)) > room:
                return None
            found = unless_out_of_memory(partial(whole, store))
            sweeper.note(needed)
            return found

        with ThreadPool(worker.device) as pool:
            attempts = list(pool.map(attempt, ranges, in_flight))
        sweeper.finish()
        return [
            self.answer(worker, blocks) if found is None else found
            for blocks, found in zip(ranges, attempts, strict=True)
        ]

    def answer(self, worker: WorkerContext, blocks: Sequence[SpillBlock]) -> list[SpillBlock]:
        store, schema, keeps_rows = self._stored(blocks), self.answer_schema, self.exchange.keeps_rows
        names = [name for name in self.schema.names if not (keeps_rows and name == ROW_KEY.name)]
        made = exchanged(self.exchange, store, Pass.over(store, names, worker.device, worker.budget))

        def spilled(table: Table, first_row: int) -> list[SpillBlock]:
            rows = [range(first_row, first_row + table.num_rows)]
            numbers = store.read_runs(rows, [ROW_KEY.name] if keeps_rows else [], table.device)
            numbered = Table(table.columns | numbers.columns, table.num_rows, table.device)
            return spill_table(self.scratch, schema, numbered)

        with Pass.over(made, made.schema.names, worker.device, worker.budget) as scan:
            return [block for blocks in scan.map("Grouping", spilled) for block in blocks]

    def _columns(self, names: Sequence[str]) -> SourceColumns:
        return SourceColumns(self.source if self.kept is None else self.kept, names, self.kept)

    def _stored(self, blocks: Sequence[SpillBlock]) -> Spilled:
        return Spilled(self.schema, Provenance(), blocks, self.scratch)
