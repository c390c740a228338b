"""An aggregation on a cluster. Summaries stay on the workers and merge in trees, and only results come back.

Those that outgrow the largest worker go to spill files in the client's folder. One worker then merges a
statistic's files as a single process would, and the state that it makes refers to them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from headrace.execution.aggregation import Aggregation
from headrace.execution.dask.cutting import RowCutter
from headrace.execution.dask.jobs import DaskJob
from headrace.execution.dask.merge_tree import (
    COPIES,
    Branch,
    Sizes,
    held_bytes,
    needs,
    taken_batches,
    teams,
    total_sizes,
)
from headrace.execution.dask.tasks import RemoteResult, WorkerTask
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


def aggregate_on_workers(
    start_job: Callable[[str, Any], DaskJob], aggregation: Aggregation, columns: SourceColumns
) -> list[Any]:
    with start_job("Fitting", _Work(aggregation, columns)) as job, ExitStack() as cleanup:
        forest = _Forest(job, aggregation, cleanup)
        forest.grow(columns)
        results = forest.finished()
    return [results[number] for number in range(len(aggregation.combiners))]


class _Forest:
    """The client's account of the summaries."""

    def __init__(self, job: DaskJob, aggregation: Aggregation, cleanup: ExitStack) -> None:
        self._job, self._combiners, self._cleanup = job, aggregation.combiners, cleanup
        self._trees: dict[tuple[int, ...], list[Branch]] = {}
        self._pieces: dict[int, list[SpillBlock]] = defaultdict(list)
        self._schemas: dict[int, Schema] = {}

    def grow(self, columns: SourceColumns) -> None:
        job, rows = self._job, range(columns.source.num_rows)
        cutter = RowCutter(columns, rows, len(job.workers()))
        with progress("Fitting", len(rows)) as advance:
            while cutter.left or not self._trees:
                workers = job.workers()
                found = job.over_next_rows(
                    cutter, advance, _Work.summarise, leave=_WAVE_PER_WORKER * len(workers)
                )
                leaves = self._branches(found or job.run([WorkerTask(_Work.summarise, (rows,), stays=True)]))
                if not self._trees:
                    growth = max(1, len(rows)) / max(1, len(rows) - len(cutter.left))
                    self._trees = {
                        team: [] for team in teams([leaf.sizes for leaf in leaves], growth, workers)
                    }
                for team, tree in self._trees.items():
                    tree += [
                        Branch(job.beside(leaf.summaries, partial(_picked, team)), _picked(team, leaf.sizes))
                        for leaf in leaves
                    ]
                del found, leaves
                self._merge_while_tall()

    def finished(self) -> dict[int, Any]:
        room, trees = int(self._job.workers()[0].budget.host * _SHARE_FOR_STATES), self._trees.values()
        sizes = total_sizes(branch.sizes for tree in trees for branch in tree)
        self._spill({*self._pieces, *self._largest(sizes, room)})
        room -= sum(size for number, size in sizes.items() if number not in self._pieces)
        tasks = [
            WorkerTask(_Work.finish_large, (number, self._spilled(number), room // len(self._pieces)))
            for number in self._pieces
        ]
        tasks += [_task(_Work.finish, tree, set(self._pieces)) for tree in trees]
        found = self._job.run(tasks, held_bytes(trees))
        states = {number: state for some in found for number, state in some.items()}
        discard(piece for pieces in self._pieces.values() for piece in pieces)
        return states

    def _merge_while_tall(self) -> None:
        room, trees = self._job.workers()[0].budget.smallest, self._trees.values()
        while True:
            held = held_bytes(trees)
            if merges := [(tree, batch) for tree in trees for batch in taken_batches(tree, room)]:
                merged = self._job.run((_task(_Work.merge, batch, stays=True) for _, batch in merges), held)
                for (tree, _), branch in zip(merges, self._branches(merged), strict=True):
                    tree.append(branch)
                continue
            sizes = (total_sizes(branch.sizes for branch in tree) for tree in trees)
            if not (large := {number for each in sizes for number in self._largest(each, room // COPIES)}):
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
            WorkerTask(_Work.spill, (own, self._scratch), [tree[at].summaries]) for tree, at, own in workers
        ]
        for (tree, at, own), written in zip(workers, self._job.run(tasks), strict=True):
            emptied = self._job.beside(tree[at].summaries, partial(_emptied, own))
            tree[at] = Branch(emptied, tree[at].sizes | dict.fromkeys(own, 0))
            for number, (self._schemas[number], pieces) in written.items():
                self._pieces[number] += pieces

    @cached_property
    def _scratch(self) -> Scratch:
        scratch = Scratch()
        self._cleanup.enter_context(scratch.removed_on_error())
        return scratch

    def _spilled(self, number: int) -> Spilled:
        return Spilled(self._schemas[number], Provenance(), self._pieces[number], self._scratch)

    def _branches(self, results: Sequence[RemoteResult]) -> list[Branch]:
        return list(
            map(Branch, results, self._job.fetch([self._job.beside(each, _sizes) for each in results]))
        )


def _task(work: Any, branches: Sequence[Branch], *arguments: Any, stays: bool = False) -> WorkerTask:
    return WorkerTask(
        work, arguments, [branch.summaries for branch in branches], needs(branches), stays=stays
    )


def _sizes(summaries: Summaries) -> Sizes:
    return {number: summary.nbytes if len(summary) else 0 for number, summary in summaries.items()}


def _picked(team: Sequence[int], by_step: dict[int, Any]) -> dict[int, Any]:
    return {number: by_step[number] for number in team}


def _emptied(numbers: Sequence[int], summaries: Summaries) -> Summaries:
    return summaries | {number: summaries[number].schema.empty_table() for number in numbers}


@dataclass(frozen=True)
class _Work:
    """Its methods are the tasks."""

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
        own = Spilled(store.schema, Provenance(), store.pieces, Scratch(store.scratch))
        parts = LargeTable(combiner.label, own, range(own.num_rows), worker.device, worker.budget)
        summary = parts.merged(combiner.keys(parts.slice(0, 0).loaded()), combiner.merge)
        if summary.nbytes <= min(room, worker.budget.smallest // (2 * COPIES)):
            with ThreadPool(worker.device) as pool:
                return dict(pool.map(lambda table: (number, combiner.finish(table)), [summary.loaded()], 1))
        state = combiner.finish_large(summary, min(room, worker.budget.smallest // COPIES))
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
