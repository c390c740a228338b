"""The exchange by key between ranks: each reads its share of the rows, and answers some ranges of keys.

Every rank ends with all the answers in spill files, so that it can later read any of them on its own.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from headrace.distributed.lockstep import offers_for, step
from headrace.distributed.world import World
from headrace.execution.balancing import balanced
from headrace.execution.chunks import ChunkCache
from headrace.execution.exchange import MIN_BUDGET_TO_SPILL, Exchange, range_count
from headrace.execution.exchange_tasks import ExchangeTasks, exchanged_in_tasks
from headrace.execution.partitions import by_range
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.execution.rank_files import RankFiles
from headrace.execution.spill import SpillBlock
from headrace.io.source import Source
from headrace.runtime.memory import Budget
from headrace.runtime.scratch import Scratch, free_disk_bytes

# Fewer rows take each rank less time than the ranks take to agree.
MIN_SHARED_ROWS = 1 << 18
# Several for each rank even out the work, and short ones sort within the CPU's cache.
_RANGES_PER_RANK, _ROWS_PER_RANGE = 4, 1 << 18
_SAMPLES_PER_RANGE = 256
_COPIES_ON_DISK = 4
_SHARE_FOR_KEYS = 1 / 16
# Ranges come from a sample, so they are planned short of what fits.
_FILL = 0.7


class _Offer(NamedTuple):
    """What a rank says of an exchange: whether it `must_spill` alone, or would at least be slower."""

    budget: Budget
    must_spill: bool
    gains: bool


def exchanged_between_ranks(
    exchange: Exchange, columns: SourceColumns, worker: WorkerContext, world: World
) -> Source | None:
    """None unless every rank has come to this exchange, and sharing it is worth the spill files."""
    rows, nbytes = len(columns.rows), columns.estimated_bytes(columns.rows)
    must_spill = exchange.memory_needed(rows, nbytes) > worker.budget.device
    # A GPU keeps what fits its memory there, and would wait longer for the files than for its own sort.
    gains = worker.device.type == "cpu" and rows >= MIN_SHARED_ROWS and not exchange.is_best_held
    work = (exchange.label, list(exchange.keys), exchange.schema.names, list(columns.names), rows)
    gains = gains and free_disk_bytes() > _COPIES_ON_DISK * nbytes
    offers = offers_for(work, _Offer(worker.budget, must_spill, gains))
    if not offers or not (any(each.must_spill for each in offers) or all(each.gains for each in offers)):
        return None
    least = Budget(min(each.budget.device for each in offers), min(each.budget.host for each in offers))
    if least.smallest < MIN_BUDGET_TO_SPILL or len(set(step(columns.source.fingerprint))) > 1:
        return None
    run = _Run(worker, world, least, columns)
    return exchanged_in_tasks(run.answers, exchange, columns.source, columns.schema, Scratch())


@dataclass(frozen=True)
class _Run:
    """This rank's part in an exchange of `columns`. `least` is the smallest of the ranks' budgets."""

    worker: WorkerContext
    world: World
    least: Budget
    columns: SourceColumns

    def answers(self, tasks: ExchangeTasks) -> list[SpillBlock]:
        if not tasks.source.num_rows:
            return []
        partitioning = replace(tasks, scratch=Scratch())
        try:
            partitions = self._own_partitions(partitioning)
            own = partial(tasks.answers, self.worker, list(partitions.values()))
            by_rank = step(lambda: dict(zip(partitions, own(), strict=True)))
        finally:
            partitioning.scratch.remove()
        answers = {number: blocks for found in by_rank for number, blocks in found.items()}
        files = RankFiles(tasks.scratch, self.world.rank, self.least.host, step)
        return files.replicated([answers[number] for number in sorted(answers)])

    def _own_partitions(self, tasks: ExchangeTasks) -> dict[int, list[SpillBlock]]:
        """The rows of all the ranks in the ranges that this one answers, by the range's number."""
        worker, rows = self.worker, tasks.source.num_rows
        own = self.world.share_of(rows)
        key_bytes = SourceColumns(tasks.source, tasks.exchange.keys).estimated_bytes(own)
        is_kept = self.columns.kept is not None and self.columns.kept.holds(own, worker.device)
        if not is_kept and key_bytes <= worker.budget.device * _SHARE_FOR_KEYS:
            tasks = replace(tasks, kept=ChunkCache(tasks.source, only=tasks.exchange.keys))
        ranges = max(step(lambda: self._range_count(tasks, own)))
        share = min(1.0, ranges * _SAMPLES_PER_RANGE / rows)
        samples = [each for some in step(lambda: tasks.sample(worker, own, share)) for each in some]
        # One rank chooses, so that unlike devices cannot differ.
        bounds = step(lambda: None if self.world.rank else tasks.bounds(worker, ranges, samples))[0]
        assert bounds is not None
        partitions = by_range(filter(None, step(lambda: tasks.partition(worker, own, bounds))))
        if self.columns.kept:
            self.columns.kept.release()
        sizes = {number: sum(block.rows for block in each) for number, each in enumerate(partitions)}
        owners = balanced(sizes, self.world.size)
        numbers = [number for number, rank in owners.items() if rank == self.world.rank and sizes[number]]
        files = RankFiles(tasks.scratch, self.world.rank, self.least.host, step)
        return files.fetched_by_number({number: partitions[number] for number in numbers})

    def _range_count(self, tasks: ExchangeTasks, own: range) -> int:
        rows, size = tasks.source.num_rows, self.world.size
        with SourceColumns(tasks.source, tasks.schema.names).start_pass(self.worker, own) as scan:
            needed = tasks.exchange.memory_needed(rows, scan.estimated_bytes() * size)
            for_cache = rows // _ROWS_PER_RANGE if self.worker.device.type == "cpu" else 0
            wanted = max(int(needed / (self.least.smallest * _FILL)) + 1, for_cache)
            return max(_RANGES_PER_RANK * size, range_count(wanted, self.least, scan.chunk_count * size))
