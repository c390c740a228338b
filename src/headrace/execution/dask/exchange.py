"""The exchange by key on a cluster, through spill files in a folder that every worker sees.

Workers partition their rows by ranges of the key. Each range is then an ordinary exchange on one worker.
A task writes only files of its own, so a repeat of it changes nothing that another reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from headrace.execution.dask.jobs import DaskJob
from headrace.execution.dask.tasks import WorkerTask
from headrace.execution.exchange import Exchange, exchanged
from headrace.execution.partitions import RangeBounds, by_range, choose_bounds, sample_keys, spill_by_range
from headrace.execution.passes import Pass, SourceColumns, WorkerContext
from headrace.execution.row_keys import ROW_KEY, WithRowKey, in_row_key_order
from headrace.execution.spill import SpillBlock, Spilled, discard, spill_table
from headrace.execution.stores import Provenance
from headrace.io.source import Source
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema
from headrace.table import Table

_RANGES_PER_WORKER, _MAX_RANGES = 2, 1024
_SAMPLES_PER_RANGE = 64
# Ranges come from a sample, so they are planned short of what fits.
_FILL = 0.7


def exchange_on_workers(
    start_job: Callable[[str, Any], DaskJob], exchange: Exchange, source: Source, columns: Schema
) -> Source:
    """The result over the `columns` of `source`, in spill files that last as long as it does."""
    scratch = Scratch()
    with scratch.removed_on_error():
        if exchange.keeps_rows:
            # Each answer takes its row's number along, and a second exchange puts it back in its place.
            numbered = WithRowKey(source, columns)
            by_key = _ExchangeTasks(exchange, numbered, numbered.schema, scratch)
            answers = Spilled(by_key.answer_schema, Provenance(), by_key.results(start_job), scratch)
            by_row = Exchange(exchange.label, [ROW_KEY.name], 1, False, exchange.schema, in_row_key_order)
            blocks = _ExchangeTasks(
                replace(by_row, takes_parts=False), answers, answers.schema, scratch
            ).results(start_job)
            discard(answers.blocks)
        else:
            blocks = _ExchangeTasks(exchange, source, columns, scratch).results(start_job)
    return Spilled(exchange.schema, Provenance(source, exchange.label, exchange.keeps_rows), blocks, scratch)


@dataclass(frozen=True)
class _ExchangeTasks:
    """The subject of an exchange's job. `results` runs in the client, and the other methods are tasks."""

    exchange: Exchange
    source: Source
    schema: Schema
    scratch: Scratch

    @property
    def answer_schema(self) -> Schema:
        return Schema([*self.exchange.schema, *([ROW_KEY] if self.exchange.keeps_rows else [])])

    def results(self, start_job: Callable[[str, Any], DaskJob]) -> list[SpillBlock]:
        rows, columns = range(self.source.num_rows), SourceColumns(self.source, self.schema.names)
        if not rows:
            return []
        with start_job("Grouping", self) as job:
            workers = job.workers()
            needed = self.exchange.memory_needed(len(rows), columns.estimated_bytes(rows))
            fitting = int(needed / (workers[-1].budget.smallest * _FILL)) + 1
            ranges = min(_MAX_RANGES, max(fitting, _RANGES_PER_WORKER * len(workers)))
            share = min(1.0, ranges * _SAMPLES_PER_RANGE / len(rows))
            found = job.over_rows(
                SourceColumns(self.source, self.exchange.keys), rows, _ExchangeTasks.sample, share
            )
            (bounds,) = job.run(
                [WorkerTask(_ExchangeTasks.bounds, (ranges, [each for some in found for each in some]))]
            )
            partitions = by_range(job.over_rows(columns, rows, _ExchangeTasks.partition, bounds))
            answers = job.run(
                WorkerTask(_ExchangeTasks.answer, (blocks,), rows=sum(block.rows for block in blocks))
                for blocks in filter(None, partitions)
            )
        discard(block for blocks in partitions for block in blocks)
        return [block for blocks in answers for block in blocks]

    def sample(self, worker: WorkerContext, rows: range, share: float) -> list[pa.RecordBatch]:
        self.scratch.check_visible(f"{self.exchange.label} exchanges rows", worker.name)
        keys = self.schema.select(self.exchange.keys)
        with SourceColumns(self.source, keys.names).start_pass(worker, rows) as scan:
            return list(
                scan.map("Sampling keys", lambda table, first: sample_keys(keys, share, table, first))
            )

    def bounds(self, worker: WorkerContext, ranges: int, samples: Sequence[pa.RecordBatch]) -> RangeBounds:
        with ThreadPool(worker.device) as pool:
            (bounds,) = pool.map(lambda found: choose_bounds(ranges, worker.device, found), [samples], 1)
        return bounds

    def partition(self, worker: WorkerContext, rows: range, bounds: RangeBounds) -> list[list[SpillBlock]]:
        with SourceColumns(self.source, self.schema.names).start_pass(worker, rows) as scan:
            return spill_by_range(scan, bounds, self.scratch)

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

    def _stored(self, blocks: Sequence[SpillBlock]) -> Spilled:
        return Spilled(self.schema, Provenance(), blocks, self.scratch)
