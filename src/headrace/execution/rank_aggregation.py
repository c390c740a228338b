"""An aggregation between ranks: each summarises its share of the rows, and all end with every result.

A long summary is merged by ranges of its keys, one range on each rank. One rank then finishes and indexes it,
and the ranks on a machine share that result as one mapped file. If the results would not fit every rank's
budget, each rank gets the others' summaries a piece at a time instead, and spills as one process does.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import World
from headrace.execution.aggregation import Aggregation
from headrace.execution.balancing import balanced
from headrace.execution.dask.tasks import SentOnce
from headrace.execution.key_ranges import key_sample, range_bounds, split_by_range
from headrace.execution.large_table import LargeTable
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.execution.rank_files import RankFiles
from headrace.execution.spill import SpillBlock
from headrace.execution.spilled_objects import mapped_object, spill_object
from headrace.execution.summary_buffer import SHARE_FOR_MERGED, SHARE_FOR_STATES, SummaryBuffer
from headrace.runtime.device import CPU
from headrace.runtime.scratch import Scratch, free_disk_bytes
from headrace.runtime.threads import ThreadPool
from headrace.table import Table

Result = TypeVar("Result")

MIN_DIVIDED_ROWS = 1 << 16
_SAMPLES_PER_RANK = 256
# As split, as merged, and as finished with an index.
_COPIES_ON_DISK = 6
# A piece exists as received, as unpickled and on the device, beside the summaries that wait for a merge.
_SHARE_FOR_ROUND, _MIN_ROUND_BYTES = 1 / 32, 1 << 16


class _Outline(NamedTuple):
    """What a rank tells the others of one summary. It has a `sample` if it can be divided by key."""

    rows: int
    nbytes: int
    sample: pa.Table | None


class _Offer(NamedTuple):
    budget: int
    free_disk: int
    has_spilled: bool
    outlines: list[_Outline]


def aggregated_between_ranks(
    aggregation: Aggregation, columns: SourceColumns, worker: WorkerContext, world: World
) -> list[Any]:
    """Every rank calls it. If one fails before the last step, all raise."""
    run = _Run(aggregation, worker, world, {})
    offers = on_every_rank(partial(run.summarise, columns))
    by_statistic = list(zip(*(offer.outlines for offer in offers), strict=True))
    keyed = {number: each for number, each in enumerate(by_statistic) if each[0].sample is not None}
    nbytes = sum(outline.nbytes for outlines in keyed.values() for outline in outlines)
    budget = min(offer.budget for offer in offers)
    samples = {
        number: [outline.sample for outline in outlines]
        for number, outlines in keyed.items()
        if sum(outline.rows for outline in outlines) >= MIN_DIVIDED_ROWS
    }
    is_in_memory = not any(offer.has_spilled for offer in offers)
    has_room = all(offer.free_disk > _COPIES_ON_DISK * nbytes for offer in offers)
    if is_in_memory and samples and has_room and nbytes / world.size <= budget * SHARE_FOR_MERGED:
        with ExitStack() as cleanup:
            cleanup.callback((scratch := Scratch()).remove)
            files = RankFiles(scratch, world.rank, budget, on_every_rank)
            run.merge_ranges(samples, files)
            sizes = on_every_rank(lambda: Counter({number: run.own[number].nbytes for number in keyed}))
            totals = sum(sizes, Counter[int]())
            if (nbytes := totals.total()) <= budget * SHARE_FOR_STATES:
                finished = run.finished_ranges({number: totals[number] for number in samples}, files)
                return _in_order(finished | run.finished_whole())
    elif is_in_memory and nbytes <= budget * SHARE_FOR_STATES:
        return _in_order(run.finished_whole())
    rounds = -(-nbytes // max(int(budget * _SHARE_FOR_ROUND), _MIN_ROUND_BYTES))
    return run.merged_in_rounds(list(keyed), max(1, rounds))


def _in_order(results: Mapping[int, Any]) -> list[Any]:
    return [results[number] for number in range(len(results))]


@dataclass(frozen=True)
class _Run:
    """This rank's part. `own` holds its summary of each statistic, for as long as that is needed."""

    aggregation: Aggregation
    worker: WorkerContext
    world: World
    own: dict[int, pa.Table | LargeTable]

    def summarise(self, columns: SourceColumns) -> _Offer:
        scan = columns.start_pass(self.worker, self.world.share_of(len(columns.rows)), keep=True)
        with SummaryBuffer(self.aggregation, self.worker.device, scan.budget) as buffer:
            buffer.add_pass(scan)
            self.own.update(buffer.settled())
        has_spilled = any(isinstance(each, LargeTable) for each in self.own.values())
        outlines = list(map(self._outline, range(len(self.own))))
        return _Offer(scan.budget.smallest, free_disk_bytes(), has_spilled, outlines)

    def merged_in_rounds(self, keyed: Sequence[int], rounds: int) -> list[Any]:
        def pieces(done: int) -> list[pa.Table]:
            def piece(number: int) -> pa.Table:
                summary = self.own[number]
                start, stop = (
                    (len(summary) * each // rounds if number in keyed else len(summary) * (each > 0))
                    for each in (done, done + 1)
                )
                if isinstance(summary, LargeTable):
                    return summary.slice(start, stop).loaded().to_arrow()
                return summary.take(np.arange(start, stop))  # A slice would be pickled with all the rows.

            return list(map(piece, range(len(self.own))))

        def add(by_rank: list[list[pa.Table]]) -> None:
            while by_rank:
                tables = by_rank.pop(0)
                buffer.add(pool, list(pool.map(self._uploaded, tables, len(tables))))

        with SummaryBuffer(self.aggregation, self.worker.device, self.worker.budget) as buffer:
            with ThreadPool(self.worker.device) as pool:
                for done in range(rounds):
                    on_every_rank(partial(add, on_every_rank(partial(pieces, done))))
            self.own.clear()
            return buffer.finished()

    def merge_ranges(self, samples: Mapping[int, Sequence[pa.Table]], files: RankFiles) -> None:
        """Afterwards this rank holds one merged range of each statistic that has `samples`."""

        def split(number: int) -> list[SpillBlock]:
            bounds = range_bounds(samples[number], self.world.size, self.worker.device)
            ranges = split_by_range(self._uploaded(self.own.pop(number)), bounds)
            return [spill_object(files.scratch, each.to_arrow()) for each in ranges]

        def merge(number: int) -> pa.Table:
            return self.aggregation.combiners[number].merge_sorted(self._joined(received[number])).to_arrow()

        by_rank = on_every_rank(lambda: self._for_each(split, self._longest_first(samples)))
        received = files.fetched_by_number(
            {n: [each[n][self.world.rank] for each in by_rank] for n in samples}
        )
        order = sorted(received, key=lambda number: -sum(block.nbytes for block in received[number]))
        on_every_rank(lambda: self.own.update(self._for_each(merge, order)))

    def finished_ranges(self, sizes: Mapping[int, int], files: RankFiles) -> dict[int, Any]:
        """The results of the statistics whose ranges are merged, and take `sizes` on all the ranks."""
        combiners, on_cpu = self.aggregation.combiners, self.worker.device == CPU
        numbers = sorted(sizes, key=lambda number: -sizes[number])
        shared = [number for number in numbers if combiners[number].is_same_on_every_rank]
        owners = balanced({number: sizes[number] for number in shared}, self.world.size)
        owned = [number for number in shared if owners[number] == self.world.rank]

        def spill_range(number: int) -> SpillBlock:
            return spill_object(files.scratch, self.own.pop(number))

        def finish(number: int) -> Any:
            result = combiners[number].finish_sorted(self._joined(ranges[number]))
            if number not in owned:
                return result
            index = result.host_index() if on_cpu and isinstance(result, SentOnce) else None
            return spill_object(files.scratch, (result, index))

        def finish_own() -> dict[int, SpillBlock]:
            results.update(self._for_each(finish, ranges))
            return {number: results.pop(number) for number in owned}

        by_rank, results = on_every_rank(lambda: self._for_each(spill_range, numbers)), dict[int, Any]()
        own = [number for number in numbers if number in owned or number not in shared]
        ranges = files.fetched_by_number({number: [each[number] for each in by_rank] for number in own})
        blocks = {number: block for each in on_every_rank(finish_own) for number, block in each.items()}
        for number, block in zip(shared, files.replicated([[blocks[each]] for each in shared]), strict=True):
            results[number], index = mapped_object(block)
            if on_cpu and index is not None:
                results[number].use_host_index(index)
        return results

    def finished_whole(self) -> dict[int, Any]:
        """The results of the statistics that are left. Each rank merges all of their summaries."""

        def finish(number: int) -> Any:
            combiner = self.aggregation.combiners[number]
            summaries = Table.concat([self._uploaded(each.pop(number)) for each in by_rank])
            return combiner.finish(combiner.merge(summaries))

        by_rank, numbers = on_every_rank(lambda: self.own), self._longest_first(self.own)
        self.own.clear()
        return self._for_each(finish, numbers)

    def _longest_first(self, numbers: Iterable[int]) -> list[int]:
        """So that no thread is left with a long one at the end."""
        return sorted(numbers, key=lambda number: -len(self.own[number]))

    def _outline(self, number: int) -> _Outline:
        summary, combiner = self.own[number], self.aggregation.combiners[number]
        # Of a summary on disk, only the columns are needed.
        rows = summary.slice(0, 0).to_arrow() if isinstance(summary, LargeTable) else summary
        keys = combiner.keys(Table.from_arrow(rows.slice(0, 0), CPU)) if combiner.can_spill else ()
        sample = key_sample(rows, keys, _SAMPLES_PER_RANK) if keys else None
        return _Outline(len(summary), summary.nbytes, sample)

    def _for_each(self, work: Callable[[int], Result], numbers: Iterable[int]) -> dict[int, Result]:
        numbers = list(numbers)
        with ThreadPool(self.worker.device) as pool:
            return dict(zip(numbers, pool.map(work, numbers, len(numbers)), strict=True))

    def _uploaded(self, rows: pa.Table) -> Table:
        return Table.from_arrow(rows, self.worker.device)

    def _joined(self, blocks: Sequence[SpillBlock]) -> Table:
        return Table.concat([self._uploaded(mapped_object(block)) for block in blocks])
