"""An aggregation on Dask. Summaries stay on the workers and merge in trees, and only results come back.

The statistics are divided into groups with about equal summaries. Each group has its own tree, so that large
vocabularies are merged and sorted side by side. Summaries that outgrow the largest worker go to spill files
in the client's folder, which one worker then merges as a single process would.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.execution.aggregation import Aggregation
from headrace.execution.dask.jobs import DaskJob
from headrace.execution.dask.tasks import RemoteResult, RowSplitter, WorkerTask
from headrace.execution.large_table import LargeTable
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.execution.spill import SpillBlock, Spilled, discard, spill_table
from headrace.execution.stores import Provenance
from headrace.execution.summary_buffer import SummaryBuffer
from headrace.runtime.device import CPU
from headrace.runtime.progress import progress
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema
from headrace.table import Table

Summaries = dict[int, pa.Table]
"""By the number of the statistic."""

# Summaries are merged after every wave of tasks, so that they do not pile up.
_WAVE_PER_WORKER = 8
# A worker applies statistics of up to a third of its budget.
_SHARE_FOR_STATES = 0.3


Sizes = dict[int, int]
"""Bytes, by the number of the statistic."""

_COPIES = 5
"""Summaries exist as received, end to end, hashed and merged."""

_FAN_IN = 8


class _Branch(NamedTuple):
    """The summaries of one group of statistics over some rows."""

    summaries: RemoteResult
    sizes: Sizes

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


def _total_sizes(sizes: Iterable[Sizes]) -> Sizes:
    totals = Counter[int]()
    for each in sizes:
        totals.update(each)
    return totals


def _held_bytes(trees: Iterable[Sequence[_Branch]]) -> Counter[str]:
    """By the worker's address."""
    held = Counter[str]()
    for branch in chain.from_iterable(trees):
        held[branch.summaries.address] += branch.nbytes
    return held


def _statistic_groups(
    sizes: Sequence[Sizes], growth: float, workers: Sequence[WorkerContext]
) -> list[tuple[int, ...]]:
    """One for each worker, or more if a group might outgrow the smallest. The largest come first."""
    totals = _total_sizes(sizes)
    fitting = int(sum(totals.values()) * growth * _COPIES / workers[-1].budget.smallest) + 1
    found: list[list[int]] = [[] for _ in range(max(len(workers), min(len(totals), fitting)))]
    for number in sorted(totals, key=totals.__getitem__, reverse=True):
        min(found, key=lambda group: sum(totals[member] for member in group)).append(number)
    return [tuple(group) for group in found if group]


def _take_merge_batches(tree: list[_Branch], room: int) -> list[list[_Branch]]:
    """Remove the smallest branches in batches to merge, until one task can take all, or no two fit `room`."""
    tree.sort(key=attrgetter("nbytes"))
    batches: list[list[_Branch]] = []
    while len(tree) + len(batches) > _FAN_IN or needs(tree) > room:
        counts = range(min(_FAN_IN, len(tree)), 1, -1)
        if not (count := next((count for count in counts if needs(tree[:count]) <= room), 0)):
            break
        batches.append(tree[:count])
        del tree[:count]
    return batches


def needs(branches: Sequence[_Branch]) -> int:
    return _COPIES * sum(branch.nbytes for branch in branches)


def aggregate_on_workers(
    start_job: Callable[[str, Any], DaskJob], aggregation: Aggregation, columns: SourceColumns
) -> list[Any]:
    with start_job("Fitting", _AggregationTasks(aggregation, columns)) as job, ExitStack() as cleanup:
        forest = _MergeTrees(job, aggregation, cleanup)
        forest.grow(columns)
        results = forest.finished()
    return [results[number] for number in range(len(aggregation.combiners))]


class _MergeTrees:
    """The client's account of the summaries."""

    def __init__(self, job: DaskJob, aggregation: Aggregation, cleanup: ExitStack) -> None:
        self._job, self._combiners, self._cleanup = job, aggregation.combiners, cleanup
        self._trees: dict[tuple[int, ...], list[_Branch]] = {}
        self._blocks: dict[int, list[SpillBlock]] = defaultdict(list)
        self._schemas: dict[int, Schema] = {}

    def grow(self, columns: SourceColumns) -> None:
        job, rows = self._job, range(columns.source.num_rows)
        splitter = RowSplitter(columns, rows, len(job.workers()))
        with progress("Fitting", len(rows)) as advance:
            while splitter.left or not self._trees:
                workers = job.workers()
                found = job.over_next_rows(
                    splitter, advance, _AggregationTasks.summarise, leave=_WAVE_PER_WORKER * len(workers)
                )
                leaves = self._branches(
                    found or job.run([WorkerTask(_AggregationTasks.summarise, (rows,), stays=True)])
                )
                if not self._trees:
                    growth = max(1, len(rows)) / max(1, len(rows) - len(splitter.left))
                    self._trees = {
                        group: []
                        for group in _statistic_groups([leaf.sizes for leaf in leaves], growth, workers)
                    }
                for group, tree in self._trees.items():
                    tree += [
                        _Branch(
                            job.beside(leaf.summaries, partial(_picked, group)), _picked(group, leaf.sizes)
                        )
                        for leaf in leaves
                    ]
                del found, leaves
                self._merge_while_tall()

    def finished(self) -> dict[int, Any]:
        room, trees = int(self._job.workers()[0].budget.host * _SHARE_FOR_STATES), self._trees.values()
        sizes = _total_sizes(branch.sizes for tree in trees for branch in tree)
        self._spill({*self._blocks, *self._largest(sizes, room)})
        room -= sum(size for number, size in sizes.items() if number not in self._blocks)
        tasks = [
            WorkerTask(
                _AggregationTasks.finish_large, (number, self._spilled(number), room // len(self._blocks))
            )
            for number in self._blocks
        ]
        tasks += [_task(_AggregationTasks.finish, tree, set(self._blocks)) for tree in trees]
        found = self._job.run(tasks, _held_bytes(trees))
        states = {number: state for some in found for number, state in some.items()}
        discard(block for blocks in self._blocks.values() for block in blocks)
        return states

    def _merge_while_tall(self) -> None:
        room, trees = self._job.workers()[0].budget.smallest, self._trees.values()
        while True:
            held = _held_bytes(trees)
            if merges := [(tree, batch) for tree in trees for batch in _take_merge_batches(tree, room)]:
                merged = self._job.run(
                    (_task(_AggregationTasks.merge, batch, stays=True) for _, batch in merges), held
                )
                for (tree, _), branch in zip(merges, self._branches(merged), strict=True):
                    tree.append(branch)
                continue
            sizes = (_total_sizes(branch.sizes for branch in tree) for tree in trees)
            if not (large := {number for each in sizes for number in self._largest(each, room // _COPIES)}):
                return
            self._spill(large)

    def _largest(self, sizes: Sizes, room: int) -> list[int]:
        """The statistics whose summaries must go, and can, for the others to fit."""
        excess, chosen = sum(sizes.values()) - room, []
        for number in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if excess > 0 and sizes[number] and self._combiners[number].can_spill:
                chosen.append(number)
                excess -= sizes[number]
        return chosen

    def _spill(self, numbers: Collection[int]) -> None:
        workers = [
            (tree, at, own)
            for tree in self._trees.values()
            for at, branch in enumerate(tree)
            if (own := [number for number in numbers if branch.sizes.get(number)])
        ]
        tasks = [
            WorkerTask(_AggregationTasks.spill, (own, self._scratch), [tree[at].summaries])
            for tree, at, own in workers
        ]
        for (tree, at, own), written in zip(workers, self._job.run(tasks), strict=True):
            emptied = self._job.beside(tree[at].summaries, partial(_emptied, own))
            tree[at] = _Branch(emptied, tree[at].sizes | dict.fromkeys(own, 0))
            for number, (self._schemas[number], blocks) in written.items():
                self._blocks[number] += blocks

    @cached_property
    def _scratch(self) -> Scratch:
        scratch = Scratch()
        self._cleanup.enter_context(scratch.removed_on_error())
        return scratch

    def _spilled(self, number: int) -> Spilled:
        return Spilled(self._schemas[number], Provenance(), self._blocks[number], self._scratch)

    def _branches(self, results: Sequence[RemoteResult]) -> list[_Branch]:
        return list(
            map(_Branch, results, self._job.fetch([self._job.beside(each, _sizes) for each in results]))
        )


def _task(work: Any, branches: Sequence[_Branch], *arguments: Any, stays: bool = False) -> WorkerTask:
    return WorkerTask(
        work, arguments, [branch.summaries for branch in branches], needs(branches), stays=stays
    )


def _sizes(summaries: Summaries) -> Sizes:
    return {number: summary.nbytes if len(summary) else 0 for number, summary in summaries.items()}


def _picked(group: Sequence[int], by_step: dict[int, Any]) -> dict[int, Any]:
    return {number: by_step[number] for number in group}


def _emptied(numbers: Sequence[int], summaries: Summaries) -> Summaries:
    return summaries | {number: summaries[number].schema.empty_table() for number in numbers}


@dataclass(frozen=True)
class _AggregationTasks:
    """The subject of an aggregation's job, whose methods are the tasks."""

    aggregation: Aggregation
    columns: SourceColumns

    def summarise(self, worker: WorkerContext, rows: range) -> Summaries:
        with SummaryBuffer(self.aggregation, worker.device, worker.budget) as buffer:
            buffer.add_pass(self.columns.start_pass(worker, rows))
            return buffer.to_arrow()

    def merge(self, worker: WorkerContext, *branches: Summaries) -> Summaries:
        return self._merged(worker, branches[0].keys(), branches, lambda _, summary: summary.to_arrow())

    def finish(self, worker: WorkerContext, spilled: set[int], *branches: Summaries) -> dict[int, Any]:
        return self._merged(
            worker,
            branches[0].keys() - spilled,
            branches,
            lambda number, summary: self.aggregation.combiners[number].finish(summary),
        )

    def spill(
        self, worker: WorkerContext, numbers: Sequence[int], scratch: Scratch, branch: Summaries
    ) -> dict[int, tuple[Schema, list[SpillBlock]]]:
        scratch.check_visible("Statistics that fit no worker are merged", worker.name)
        schemas = {number: Schema.from_arrow(branch[number].schema) for number in numbers}
        return {
            number: (schema, spill_table(scratch, schema, Table.from_arrow(branch[number], CPU)))
            for number, schema in schemas.items()
        }

    def finish_large(self, worker: WorkerContext, number: int, store: Spilled, room: int) -> dict[int, Any]:
        combiner = self.aggregation.combiners[number]
        own = Spilled(store.schema, Provenance(), store.blocks, Scratch(store.scratch))
        parts = LargeTable(combiner.label, own, range(own.num_rows), worker.device, worker.budget)
        summary = parts.merged(combiner.keys(parts.slice(0, 0).loaded()), combiner.merge)
        if summary.nbytes <= min(room, worker.budget.smallest // (2 * _COPIES)):
            with ThreadPool(worker.device) as pool:
                return dict(pool.map(lambda table: (number, combiner.finish(table)), [summary.loaded()], 1))
        state = combiner.finish_large(summary, min(room, worker.budget.smallest // _COPIES))
        del summary
        for folder in parts.folders:
            folder.hand_over()
        return {number: state}

    def _merged(
        self, worker: WorkerContext, statistics: Collection[int], branches: Sequence[Summaries], then: Any
    ) -> dict[int, Any]:
        def run(number: int) -> Any:
            parts = [Table.from_arrow(branch[number], worker.device) for branch in branches]
            return then(number, self.aggregation.combiners[number].merge(Table.concat(parts)))

        numbers = sorted(statistics, key=lambda number: -branches[0][number].nbytes)
        with ThreadPool(worker.device) as pool:
            return dict(zip(numbers, pool.map(run, numbers, len(numbers)), strict=True))
