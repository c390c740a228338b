"""The exchange by key on a cluster, through spill files in a folder that every worker sees."""

from collections.abc import Callable
from functools import partial
from typing import Any

from headrace.execution.dask.jobs import DaskJob
from headrace.execution.dask.tasks import WorkerTask
from headrace.execution.exchange import Exchange
from headrace.execution.exchange_tasks import ExchangeTasks, exchanged_in_tasks
from headrace.execution.partitions import by_range
from headrace.execution.passes import SourceColumns
from headrace.execution.spill import SpillBlock, discard
from headrace.io.source import Source
from headrace.runtime.scratch import Scratch
from headrace.schema import Schema

_RANGES_PER_WORKER, _MAX_RANGES = 2, 1024
_SAMPLES_PER_RANGE = 64
# Ranges come from a sample, so they are planned short of what fits.
_FILL = 0.7


def exchange_on_workers(
    start_job: Callable[[str, Any], DaskJob], exchange: Exchange, source: Source, columns: Schema
) -> Source:
    """The result over the `columns` of `source`, in spill files that last as long as it does."""
    return exchanged_in_tasks(partial(_answers, start_job), exchange, source, columns, Scratch())


def _answers(start_job: Callable[[str, Any], DaskJob], tasks: ExchangeTasks) -> list[SpillBlock]:
    rows, columns = range(tasks.source.num_rows), SourceColumns(tasks.source, tasks.schema.names)
    if not rows:
        return []
    with start_job("Grouping", tasks) as job:
        workers = job.workers()
        needed = tasks.exchange.memory_needed(len(rows), columns.estimated_bytes(rows))
        fitting = int(needed / (workers[-1].budget.smallest * _FILL)) + 1
        ranges = min(_MAX_RANGES, max(fitting, _RANGES_PER_WORKER * len(workers)))
        share = min(1.0, ranges * _SAMPLES_PER_RANGE / len(rows))
        found = job.over_rows(
            SourceColumns(tasks.source, tasks.exchange.keys), rows, ExchangeTasks.sample, share
        )
        (bounds,) = job.run(
            [WorkerTask(ExchangeTasks.bounds, (ranges, [each for some in found for each in some]))]
        )
        partitions = by_range(job.over_rows(columns, rows, ExchangeTasks.partition, bounds))
        answers = job.run(
            WorkerTask(ExchangeTasks.answer, (blocks,), rows=sum(block.rows for block in blocks))
            for blocks in filter(None, partitions)
        )
    discard(block for blocks in partitions for block in blocks)
    return [block for blocks in answers for block in blocks]
