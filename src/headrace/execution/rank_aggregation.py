"""An aggregation between ranks: each summarises its share of the rows, and all end with every result.

A long summary is merged by ranges of its keys, one range on each rank. If the summaries together would not
fit every rank's budget, each rank gets the others' a piece at a time instead, and spills as one process does.
"""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from headrace.distributed.ranks import all_to_all_bytes, on_every_rank
from headrace.distributed.world import World
from headrace.execution.aggregation import Aggregation
from headrace.execution.key_ranges import key_sample, range_bounds, split_by_range
from headrace.execution.large_table import LargeTable
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.execution.summary_buffer import SHARE_FOR_STATES, SummaryBuffer
from headrace.runtime.device import CPU
from headrace.runtime.threads import ThreadPool
from headrace.table import Table

Result = TypeVar("Result")

MIN_DIVIDED_ROWS = 1 << 16
_SAMPLES_PER_RANK = 256
# A piece exists as received, as unpickled and on the device, beside the summaries that wait for a merge.
_SHARE_FOR_ROUND, _MIN_ROUND_BYTES = 1 / 32, 1 << 16


class _Outline(NamedTuple):
    """What a rank tells the others of one summary. It has a `sample` if it can be divided by key."""

    rows: int
    nbytes: int
    sample: pa.Table | None


class _Offer(NamedTuple):
    budget: int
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
    if nbytes > budget * SHARE_FOR_STATES or any(offer.has_spilled for offer in offers):
        rounds = -(-nbytes // max(int(budget * _SHARE_FOR_ROUND), _MIN_ROUND_BYTES))
        return run.merged_in_rounds(list(keyed), max(1, rounds))
    samples = {
        number: [outline.sample for outline in outlines]
        for number, outlines in keyed.items()
        if sum(outline.rows for outline in outlines) >= MIN_DIVIDED_ROWS
    }
    return run.merged_by_ranges(samples)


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
        return _Offer(scan.budget.smallest, has_spilled, list(map(self._outline, range(len(self.own)))))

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

    def merged_by_ranges(self, samples: Mapping[int, Sequence[pa.Table]]) -> list[Any]:
        """The statistics that have `samples` are divided. Each rank merges all of the others."""
        combiners, device, sent = self.aggregation.combiners, self.worker.device, list[bytes]()

        def split(number: int) -> list[pa.Table]:
            bounds = range_bounds(samples[number], self.world.size, device)
            return [each.to_arrow() for each in split_by_range(self._uploaded(self.own.pop(number)), bounds)]

        def packed_sizes() -> list[int]:
            ranges = self._for_each(split, samples)
            for rank in range(self.world.size):
                sent.append(pickle.dumps({number: each[rank] for number, each in ranges.items()}))
            return list(map(len, sent))

        def merge(number: int) -> pa.Table:
            return combiners[number].merge_sorted(self._joined(received, number)).to_arrow()

        def finish(number: int) -> Any:
            combiner, summary = combiners[number], self._joined(by_rank, number)
            return (
                combiner.finish_sorted(summary)
                if number in samples
                else combiner.finish(combiner.merge(summary))
            )

        expected = [sizes[self.world.rank] for sizes in on_every_rank(packed_sizes)]
        received = list(map(pickle.loads, all_to_all_bytes(sent, expected)))
        sent.clear()
        by_rank = on_every_rank(lambda: self.own | self._for_each(merge, samples))
        self.own.clear()
        # The longest go first, so that no thread is left with a long one at the end.
        results = self._for_each(finish, sorted(by_rank[0], key=lambda number: -len(by_rank[0][number])))
        return [results[number] for number in range(len(combiners))]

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

    def _joined(self, by_rank: Sequence[dict[int, pa.Table]], number: int) -> Table:
        return Table.concat([self._uploaded(summaries.pop(number)) for summaries in by_rank])
