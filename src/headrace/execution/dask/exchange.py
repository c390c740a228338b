"""The exchange by key on a cluster, through spill files in a folder that every worker sees."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from headrace.execution.dask.jobs import DaskJob
from headrace.execution.dask.tasks import WorkerTask
from headrace.execution.exchange import Exchange, range_count
from headrace.execution.exchange_tasks import ExchangeTasks, exchanged_in_tasks
from headrace.execution.executor import Item
from headrace.execution.partitions import by_range
from headrace.execution.passes import SourceColumns
from headrace.execution.spill import SpillBlock, discard
from headrace.io.source import Source
from headrace.runtime.scratch import Scratch
from headrace.schema import Schema

_RANGES_PER_WORKER, _MAX_RANGES = 6, 1024
_TASKS_PER_WORKER = 2
# So short a range sorts within the CPU's cache.
_ROWS_PER_RANGE = 1 << 18
_SAMPLES_PER_RANGE = 128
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
        on_cpu = all(worker.device.type == "cpu" for worker in workers)
        short = range_count(len(rows) // _ROWS_PER_RANGE * on_cpu, workers[-1].budget, len(rows) >> 20)
        ranges = min(_MAX_RANGES, max(fitting, short, _RANGES_PER_WORKER * len(workers)))
        share = min(1.0, ranges * _SAMPLES_PER_RANGE / len(rows))
        found = job.over_rows(
            SourceColumns(tasks.source, tasks.exchange.keys), rows, ExchangeTasks.sample, share
        )
        (bounds,) = job.run(
            [WorkerTask(ExchangeTasks.bounds, (ranges, [each for some in found for each in some]))]
        )
        partitions = list(
            filter(None, by_range(job.over_rows(columns, rows, ExchangeTasks.partition, bounds)))
        )
        answers = job.run(
            WorkerTask(ExchangeTasks.answers, (own,), rows=sum(block.rows for each in own for block in each))
            for own in _runs(partitions, _TASKS_PER_WORKER * len(workers))
        )
    discard(block for blocks in partitions for block in blocks)
    return [block for own in answers for blocks in own for block in blocks]


def _runs(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    """At most `count` runs of about equal length."""
    starts = sorted({len(items) * number // count for number in range(count + 1)})
    return [items[start:stop] for start, stop in pairwise(starts)]
