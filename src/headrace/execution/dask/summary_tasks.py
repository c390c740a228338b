"""What workers do in an aggregation: summarise rows, and split, merge, spill and finish the summaries."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from headrace.execution.aggregation import Aggregation
from headrace.execution.dask.packing import Label
from headrace.execution.dask.tasks import Parts, SentOnce
from headrace.execution.dask.worker import hold
from headrace.execution.key_ranges import key_sample, range_bounds, split_by_range
from headrace.execution.large_table import LargeTable
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.execution.spill import SpillBlock, Spilled, spill_table
from headrace.execution.stores import Provenance
from headrace.execution.summary_buffer import SummaryBuffer
from headrace.runtime.device import CPU
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema
from headrace.table import Table

Result = TypeVar("Result")

COPIES = 5
"""Summaries exist as received, end to end, hashed and merged."""

SAMPLED_KEYS = 128
_MIN_SHARE_TO_SAMPLE = 1 / 64


class Part(NamedTuple):
    """The name of a summary. Where a statistic is cut by ranges of keys, those ascend with the group."""

    statistic: int
    group: int = 0


Summaries = dict[Part, pa.Table]


class SummaryNote(NamedTuple):
    """The bytes of some summaries. For the larger ones, `samples` has some keys and the number of rows."""

    sizes: dict[Part, int]
    samples: dict[int, tuple[pa.Table, int]]


@dataclass(frozen=True)
class SummaryTasks:
    """The subject of an aggregation's job, whose methods are the tasks."""

    aggregation: Aggregation
    columns: SourceColumns

    def summarise(self, worker: WorkerContext, rows: range) -> Parts:
        with SummaryBuffer(self.aggregation, worker.device, worker.budget) as buffer:
            buffer.add_pass(self.columns.start_pass(worker, rows))
            return self._sampled({Part(number): summary for number, summary in buffer.to_arrow().items()})

    def bounds(
        self, worker: WorkerContext, samples: Mapping[int, Sequence[pa.Table]], ranges: int
    ) -> dict[int, pa.Table]:
        def choose(own: Sequence[pa.Table]) -> pa.Table:
            return range_bounds(own, ranges, worker.device).to_arrow()

        with ThreadPool(worker.device) as pool:
            return dict(zip(samples, pool.map(choose, samples.values(), len(samples)), strict=True))

    def split(
        self,
        worker: WorkerContext,
        bounds: Mapping[int, pa.Table],
        groups: Mapping[int, int],
        *inputs: Summaries,
    ) -> Parts:
        """Cut the statistics that have `bounds`. Each of the others goes whole to the group given for it."""

        def cut(number: int, summary: Table) -> Summaries:
            if number in groups:
                return {
                    Part(number, groups[number]): self.aggregation.combiners[number].merge(summary).to_arrow()
                }
            ranges = split_by_range(summary, Table.from_arrow(bounds[number], worker.device))
            return {Part(number, group): each.to_arrow() for group, each in enumerate(ranges)}

        parts = {part: each for own in _for_each(worker, inputs, cut).values() for part, each in own.items()}
        return Parts(parts, SummaryNote(_sizes(parts), {}))

    def merge(self, worker: WorkerContext, group: int, *inputs: Summaries) -> Parts:
        def merged(number: int, summaries: Table) -> pa.Table:
            combiner = self.aggregation.combiners[number]
            return (combiner.merge_sorted if self._keys(number, summaries) else combiner.merge)(
                summaries
            ).to_arrow()

        found = _for_each(worker, inputs, merged)
        return self._sampled({Part(number, group): summary for number, summary in found.items()})

    def finish(
        self, worker: WorkerContext, labels: Mapping[int, Label], *inputs: Summaries
    ) -> dict[int, Any]:
        def finished(number: int, summary: Table) -> Any:
            combiner = self.aggregation.combiners[number]
            return (combiner.finish_sorted if self._keys(number, summary) else combiner.finish)(summary)

        return {
            number: _kept(labels[number], each)
            for number, each in _for_each(worker, inputs, finished).items()
        }

    def spill(
        self, worker: WorkerContext, numbers: Collection[int], scratch: Scratch, summaries: Summaries
    ) -> dict[int, tuple[Schema, list[SpillBlock]]]:
        scratch.check_visible("Statistics that fit no worker are merged", worker.name)
        written = {}
        for (number, _), summary in summaries.items():
            if number in numbers and len(summary):
                schema = Schema.from_arrow(summary.schema)
                written[number] = schema, spill_table(scratch, schema, Table.from_arrow(summary, CPU))
        return written

    def finish_large(
        self, worker: WorkerContext, number: int, label: Label, store: Spilled, room: int
    ) -> dict[int, Any]:
        combiner = self.aggregation.combiners[number]
        own = Spilled(store.schema, Provenance(), store.blocks, Scratch(store.scratch))
        parts = LargeTable(combiner.label, own, range(own.num_rows), worker.device, worker.budget)
        summary = parts.merged(combiner.keys(parts.slice(0, 0).loaded()), combiner.merge)
        if summary.nbytes <= min(room, worker.budget.smallest // (2 * COPIES)):
            with ThreadPool(worker.device) as pool:
                (state,) = pool.map(combiner.finish, [summary.loaded()], 1)
            return {number: _kept(label, state)}
        state = combiner.finish_large(summary, min(room, worker.budget.smallest // COPIES))
        del summary
        for folder in parts.folders:
            folder.hand_over()
        return {number: _kept(label, state)}

    def _keys(self, number: int, summary: Table) -> Sequence[str]:
        combiner = self.aggregation.combiners[number]
        return combiner.keys(summary) if combiner.can_spill else ()

    def _sampled(self, summaries: Summaries) -> Parts:
        sizes, samples = _sizes(summaries), {}
        least = sum(sizes.values()) * _MIN_SHARE_TO_SAMPLE
        for part, summary in summaries.items():
            if sizes[part] > least and (
                keys := self._keys(part.statistic, Table.from_arrow(summary[:0], CPU))
            ):
                samples[part.statistic] = key_sample(summary, keys, SAMPLED_KEYS), len(summary)
        return Parts(summaries, SummaryNote(sizes, samples))


def _for_each(
    worker: WorkerContext, inputs: Sequence[Summaries], work: Callable[[int, Table], Result]
) -> dict[int, Result]:
    """`work(number, its summaries end to end in the order of their groups)` for each statistic."""
    by_number = defaultdict(list)
    for part, summary in sorted((each for own in inputs for each in own.items()), key=lambda each: each[0]):
        by_number[part.statistic].append(summary)

    def run(number: int) -> Result:
        return work(
            number, Table.concat([Table.from_arrow(each, worker.device) for each in by_number[number]])
        )

    # The largest go first, so that no thread is left with a long one at the end.
    order = sorted(by_number, key=lambda number: -sum(map(len, by_number[number])))
    with ThreadPool(worker.device) as pool:
        return dict(zip(order, pool.map(run, order, len(order)), strict=True))


def _sizes(summaries: Summaries) -> dict[Part, int]:
    return {part: summary.nbytes if len(summary) else 0 for part, summary in summaries.items()}


def _kept(label: Label, result: object) -> object:
    return hold(label, result) if isinstance(result, SentOnce) else result
