"""An aggregation on Dask. Summaries go from worker to worker, and only results come back.

After each wave of rows, the summaries are divided into groups of about equal size: a large statistic has a
range of its keys in every group, and a small one is whole in one. The groups merge side by side. Summaries
that outgrow the largest worker go to spill files in the client's folder, which one worker then merges as a
single process would.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.execution.aggregation import Aggregation
from headrace.execution.balancing import balanced
from headrace.execution.dask.jobs import DaskJob
from headrace.execution.dask.summary_tasks import COPIES, SAMPLED_KEYS, Part, SummaryNote, SummaryTasks
from headrace.execution.dask.tasks import RemoteResult, RowSplitter, WorkerTask
from headrace.execution.dask.worker import Held
from headrace.execution.executor import Item
from headrace.execution.key_ranges import key_sample
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.execution.spill import SpillBlock, Spilled, discard
from headrace.execution.stores import Provenance
from headrace.execution.summary_buffer import SHARE_FOR_MERGED
from headrace.runtime.progress import progress
from headrace.runtime.scratch import Scratch
from headrace.schema import Schema

# A worker's wave ends after so many tasks, or once their summaries take this share of its budget.
_TASKS_PER_WAVE, _SHARE_FOR_WAVE = 16, 1 / 8
# The least that a summary takes for a row with a new key.
_BYTES_PER_KEY = 16
# A task that splits or merges leaves the rest to the summaries that its worker holds.
_SHARE_FOR_TASK = 0.5
# A worker applies statistics of up to a third of its budget.
_SHARE_FOR_STATES = 0.3
# Less takes longer to send to another worker than to merge.
_MIN_GROUP_BYTES = 32 << 20
_WHOLE_PER_GROUP = 4


class _Remote(NamedTuple):
    """Summaries on one worker, with the bytes of each."""

    result: RemoteResult
    sizes: Mapping[Part, int]

    @classmethod
    def of(cls, result: RemoteResult) -> "_Remote":
        return cls(result, result.note.sizes)

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


class _Waves(RowSplitter):
    """Splits rows into tasks whose summaries stay on the workers, and stops before those pile up."""

    stays = True

    def __init__(self, columns: SourceColumns, workers: int, keyed_statistics: int) -> None:
        super().__init__(columns, columns.rows, workers)
        self._guess, self._measured = max(self._row_bytes, _BYTES_PER_KEY * keyed_statistics), 0
        self._notes: dict[str, list[SummaryNote]] = defaultdict(list)

    def next_wave(self) -> None:
        self._notes.clear()

    def cut(self, worker: WorkerContext, speed: float) -> range:
        sizes = [sum(note.sizes.values()) for note in self._notes[worker.name]]
        is_full = len(sizes) >= _TASKS_PER_WAVE or sum(sizes) > worker.budget.smallest * _SHARE_FOR_WAVE
        return range(0) if is_full else super().cut(worker, speed)

    def note(self, rows: int, result: RemoteResult) -> None:
        self._notes[result.address].append(result.note)
        self._measured = max(self._measured, sum(result.note.sizes.values()) // rows + 1)

    def _affordable_rows(self, worker: WorkerContext) -> int:
        # A task with larger summaries would spill them, and read them back.
        by_summary = int(worker.budget.smallest * SHARE_FOR_MERGED) // (self._measured or self._guess)
        return min(by_summary, super()._affordable_rows(worker))


def aggregate_on_workers(
    start_job: Callable[[str, Any], DaskJob], aggregation: Aggregation, columns: SourceColumns
) -> list[Any]:
    with start_job("Fitting", SummaryTasks(aggregation, columns)) as job, ExitStack() as cleanup:
        summaries = _Summaries(job, aggregation, cleanup)
        summaries.add_rows(columns)
        results = summaries.finished()
    return [results[number] for number in range(len(aggregation.combiners))]


class _Summaries:
    """The client's account of the summaries on the workers."""

    def __init__(self, job: DaskJob, aggregation: Aggregation, cleanup: ExitStack) -> None:
        self._job, self._combiners, self._cleanup = job, aggregation.combiners, cleanup
        self._remote: list[_Remote] = []
        self._blocks: dict[int, list[SpillBlock]] = defaultdict(list)
        self._schemas: dict[int, Schema] = {}

    def add_rows(self, columns: SourceColumns) -> None:
        job = self._job
        waves = _Waves(columns, len(job.workers()), sum(each.can_spill for each in self._combiners))
        if not columns.rows:
            (nothing,) = job.run([WorkerTask(SummaryTasks.summarise, (columns.rows,), stays=True)])
            self._remote.append(_Remote.of(nothing))
            self._merge()
        with progress("Fitting", len(columns.rows)) as advance:
            while waves.left:
                waves.next_wave()
                self._remote += map(_Remote.of, job.over_next_rows(waves, advance, SummaryTasks.summarise))
                self._merge()
                self._spill_largest()

    def finished(self) -> dict[int, Any]:
        job, workers, sizes = self._job, self._job.workers(), _totals(self._remote)
        room = int(workers[0].budget.host * _SHARE_FOR_STATES) - sum(sizes.values())
        tasks = [
            WorkerTask(
                SummaryTasks.finish_large,
                (number, job.new_label(), self._spilled(number), room // len(self._blocks)),
            )
            for number in self._blocks
        ]
        held, groups = _held_bytes(self._remote), balanced(sizes, _group_count(sizes, workers))
        for own in self._regrouped(lambda part: groups[part.statistic]).values():
            labels = {number: job.new_label() for number in _totals(own)}
            tasks.append(_task(SummaryTasks.finish, own, labels))
        results = {number: result for some in job.run(tasks, held) for number, result in some.items()}
        discard(block for blocks in self._blocks.values() for block in blocks)
        return {
            number: job.adopted(each) if isinstance(each, Held) else each for number, each in results.items()
        }

    def _merge(self) -> None:
        """Afterwards each key of each statistic is in one place, and its ranges ascend."""
        sizes, workers = _totals(self._remote), self._job.workers()
        if is_split := (count := _group_count(sizes, workers)) > 1:
            self._split(sizes, count, workers)
        held, groups = _held_bytes(self._remote), self._regrouped(lambda part: part.group if is_split else 0)
        while groups:
            # A group that is too large for one task takes several rounds.
            batches = {
                group: _batches(groups.pop(group), workers[0].budget.smallest, fewest=2)
                for group in list(groups)
            }
            counts = {group: len(own) for group, own in batches.items()}
            tasks = (
                _task(SummaryTasks.merge, batch, group, stays=True)
                for group in counts
                for batch in batches.pop(group)
            )
            merged = _popped(self._job.run(tasks, held))
            groups = {
                group: [_Remote.of(next(merged)) for _ in range(count)] for group, count in counts.items()
            }
            self._remote += [groups.pop(group)[0] for group, count in counts.items() if count == 1]

    def _split(self, sizes: Mapping[int, int], count: int, workers: Sequence[WorkerContext]) -> None:
        """Each worker cuts the summaries that it holds into the parts of `count` groups."""
        least = sum(sizes.values()) // (count * _WHOLE_PER_GROUP)
        samples = {number: self._samples(number) for number, size in sizes.items() if size > least}
        samples = {number: each for number, each in samples.items() if each}
        bounds = self._job.run([WorkerTask(SummaryTasks.bounds, (samples, count))])[0] if samples else {}
        groups = balanced({number: size for number, size in sizes.items() if number not in bounds}, count)
        by_worker, rooms = defaultdict(list), {each.name: each.budget.smallest for each in workers}
        while self._remote:
            by_worker[self._remote[-1].result.address].append(self._remote.pop())
        tasks = (
            _task(SummaryTasks.split, batch, bounds, groups, stays=True)._replace(needs=0, at=address)
            for address in list(by_worker)
            for batch in _batches(by_worker.pop(address), rooms.get(address, 0) * _SHARE_FOR_TASK, fewest=1)
        )
        self._remote += map(_Remote.of, self._job.run(tasks))

    def _samples(self, number: int) -> list[pa.Table]:
        """Samples of a statistic's keys, in which each summary weighs as much as its rows."""
        notes = [each.result.note for each in self._remote]
        found = [note.samples[number] for note in notes if number in note.samples]
        most = max((rows for _, rows in found), default=0)
        return [key_sample(keys, keys.column_names, SAMPLED_KEYS * rows // most + 1) for keys, rows in found]

    def _regrouped(self, group_of: Callable[[Part], int | None]) -> dict[int, list[_Remote]]:
        """Take all the summaries, and give those of each group, largest first. The group None is dropped."""
        groups = defaultdict(list)
        for each in _popped(self._remote):
            sizes: dict[int, dict[Part, int]] = defaultdict(dict)
            for part, size in each.sizes.items():
                if (group := group_of(part)) is not None:
                    sizes[group][part] = size
            is_whole = list(sizes.values()) == [each.sizes]
            results = [each.result] if is_whole else self._job.pick(each.result, list(sizes.values()))
            for group, result in zip(sizes, results, strict=True):
                groups[group].append(_Remote(result._replace(note=each.result.note), sizes[group]))
        return dict(sorted(groups.items(), key=lambda each: -_needs(each[1])))

    def _spill_largest(self) -> None:
        """Spill the statistics that must go for the others to fit, and any that have gone before."""
        sizes, budget = _totals(self._remote), self._job.workers()[0].budget
        chosen = set(self._blocks)
        excess = sum(sizes[number] for number in sizes.keys() - chosen) - budget.host * _SHARE_FOR_STATES
        for number in sorted(sizes.keys() - chosen, key=sizes.__getitem__, reverse=True):
            is_too_large = excess > 0 or sizes[number] * COPIES > budget.smallest
            if is_too_large and sizes[number] and self._combiners[number].can_spill:
                chosen.add(number)
                excess -= sizes[number]
        if not chosen:
            return
        for written in self._job.run(
            _task(SummaryTasks.spill, [each], chosen, self._scratch)._replace(needs=0, at=each.result.address)
            for each in self._remote
        ):
            for number, (self._schemas[number], blocks) in written.items():
                self._blocks[number] += blocks
        self._remote = self._regrouped(lambda part: None if part.statistic in chosen else 0).get(0, [])

    @cached_property
    def _scratch(self) -> Scratch:
        scratch = Scratch()
        self._cleanup.enter_context(scratch.removed_on_error())
        return scratch

    def _spilled(self, number: int) -> Spilled:
        return Spilled(self._schemas[number], Provenance(), self._blocks[number], self._scratch)


def _totals(summaries: Iterable[_Remote]) -> Counter[int]:
    """The bytes of each statistic."""
    totals = Counter[int]()
    for each in summaries:
        for part, size in each.sizes.items():
            totals[part.statistic] += size
    return totals


def _held_bytes(summaries: Iterable[_Remote]) -> Counter[str]:
    """By the worker's address."""
    held = Counter[str]()
    for each in summaries:
        held[each.result.address] += each.nbytes
    return held


def _group_count(sizes: Mapping[int, int], workers: Sequence[WorkerContext]) -> int:
    """One for each worker that it is worth sending to, or more if a group would outgrow the largest."""
    total = sum(sizes.values())
    fitting = int(total * COPIES / (workers[0].budget.smallest * _SHARE_FOR_TASK))
    return 1 + max(fitting, min(len(workers) - 1, total // _MIN_GROUP_BYTES))


def _batches(summaries: Sequence[_Remote], room: float, *, fewest: int) -> list[list[_Remote]]:
    """Each has the `fewest` summaries, if so many are left, and any more that one task can take in `room`."""
    batches: list[list[_Remote]] = [[]]
    for each in sorted(summaries, key=lambda each: each.nbytes):
        if len(batches[-1]) >= fewest and _needs([*batches[-1], each]) > room:
            batches.append([])
        batches[-1].append(each)
    return batches


def _needs(summaries: Collection[_Remote]) -> int:
    return COPIES * sum(each.nbytes for each in summaries)


def _task(work: Any, inputs: Sequence[_Remote], *arguments: Any, stays: bool = False) -> WorkerTask:
    return WorkerTask(work, arguments, [each.result for each in inputs], _needs(inputs), stays=stays)


def _popped(items: list[Item]) -> Iterator[Item]:
    """Empty the list. A worker frees a summary only once the client has no handle on it."""
    while items:
        yield items.pop(0)
