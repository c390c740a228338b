"""Passes: reading some rows of a source chunk by chunk, on a pool of threads in this process.

A chunk may prove larger than its metadata said, or an allocation may fail. The chunk is then split, its
pieces take its place in the queue, and the chunks behind it are cut to what has been learnt.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar

import torch

from headrace.distributed.ranks import check_same_on_every_rank
from headrace.errors import HeadraceError
from headrace.execution.chunks import (
    Chunk,
    ChunkCache,
    ChunkLimits,
    plan_chunks,
    row_bytes,
    rows_of,
    split_chunk,
)
from headrace.io.source import Source
from headrace.runtime.allocators import Sweeper, unless_out_of_memory
from headrace.runtime.device import synchronize
from headrace.runtime.memory import Budget, format_size, work_within
from headrace.runtime.progress import progress
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema
from headrace.table import Table

Result = TypeVar("Result")

_SHARE_FOR_KEPT_CHUNKS = 0.4


class WorkerContext(NamedTuple):
    """A process that works on rows, with its device and its budget. A Dask worker's name is its address."""

    name: str
    device: torch.device
    budget: Budget
    may_repeat: bool = False
    """Whether a task that has ended here may be run again, so that its inputs must stay."""


@dataclass(frozen=True)
class SourceColumns:
    """Some columns of a source, which any worker can read. `kept` is the source's cache, if it has one."""

    source: Source
    names: Sequence[str]
    kept: ChunkCache | None = None

    @property
    def rows(self) -> range:
        return range(self.source.num_rows)

    @property
    def schema(self) -> Schema:
        return self.source.schema.select(self.names)

    def start_pass(
        self, worker: WorkerContext, rows: range, *, keep: bool = False, max_rows: int | None = None
    ) -> Pass:
        source, kept = self.source, self.kept or ChunkCache(self.source)
        return Pass(
            source, kept, self.names, rows, worker.device, worker.budget, keep=keep, max_rows=max_rows
        )

    def estimated_bytes(self, rows: range) -> int:
        return sum(self.source.decoded_bytes(self.source.spans(rows), self.names)) if rows else 0

    def check_same_on_every_rank(self) -> None:
        check_same_on_every_rank("datasets", lambda: (list(self.names), self.source.fingerprint()))


class Pass:
    """One pass over `rows`, in chunks that fit the budget.

    It reads `names` of `source`, which is `kept` or a view of it with the same rows.

    With `keep`, the decoded chunks stay for the next pass if all of them fit. Otherwise this pass uses
    what is kept, and releases it. `max_rows` caps the length of the chunks that it plans.
    """

    def __init__(
        self,
        source: Source,
        kept: ChunkCache,
        names: Sequence[str],
        rows: range,
        device: torch.device,
        budget: Budget,
        *,
        keep: bool = False,
        max_rows: int | None = None,
    ) -> None:
        self._source, self._kept, self._names, self.rows, self._keep = source, kept, names, rows, keep
        self.budget, self._limits = budget, ChunkLimits.within(budget, device)
        if max_rows:
            self._limits = replace(self._limits, rows=min(self._limits.rows, max_rows))
        plan = partial(plan_chunks, source, names, limits=self._limits)
        held = {} if keep and not kept.holds(rows, device) else kept.chunks_in(rows, device)
        if held and max(map(self._size, held.values())) <= 2 * self._limits.nbytes:
            # A rank writes whole files, so its rows are only about those that it has fitted.
            start, stop = min(each.start for each in held), max(each.stop for each in held)
            before, after = (
                plan(each) if each else [] for each in (range(rows.start, start), range(stop, rows.stop))
            )
            chunks = [*before, *held.values(), *after]
        else:
            kept.release()
            chunks = plan(rows)
            if keep and sum(map(self._size, chunks)) <= budget.device * _SHARE_FOR_KEPT_CHUNKS:
                kept.keep(rows, chunks, device)
        self._chunks = chunks
        if any(span.rows < source.segment_rows[span.segment] for chunk in chunks for span in chunk):
            self._limits = self._limits.with_cut_segments(len(names))
        self._keeps_what_it_reads = keep and source is kept and kept.holds(rows, device)
        self.pool, self._sweeper = ThreadPool(device), Sweeper(device, budget)

    @staticmethod
    def over(source: Source, names: Sequence[str], device: torch.device, budget: Budget) -> Pass:
        """A pass over all of a source that keeps no chunks."""
        return Pass(source, ChunkCache(source), names, range(source.num_rows), device, budget)

    @property
    def schema(self) -> Schema:
        return self._source.schema.select(self._names)

    @property
    def chunk_count(self) -> int:
        return len(self._chunks)

    def estimated_bytes(self) -> int:
        return sum(map(self._size, self._chunks))

    def largest_chunk_bytes(self, among_first: int) -> int:
        return max(map(self._size, self._chunks[:among_first]), default=0)

    def stop_keeping(self) -> None:
        """Give up the kept chunks, for their memory. No chunk may be in flight."""
        self._kept.release()
        self._keeps_what_it_reads = False

    def map(
        self, description: str, work: Callable[[Table, int], Result], names: Sequence[str] | None = None
    ) -> Iterator[Result]:
        """Yield `work(table, first_row)` for each chunk, in order. It may need only `names`.

        Work that runs out of memory is done again on shorter chunks, so it must be safe to repeat.
        """

        def read(chunk: Chunk) -> Table:
            work_within(self.budget)
            # Going back to the files for the other columns would mean splitting text files a second time.
            wanted = self._names if names is None or self._keeps_what_it_reads else names
            return self._source.read(chunk, wanted, self.pool.device)

        pacer = _ChunkRunner(self.pool, self._limits, self._sweeper, read, self._size, self.stop_keeping)
        with progress(description, len(self.rows)) as advance:
            for length, result in pacer.run(work, self._chunks, self.rows.start):
                advance(length)
                yield result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        self.pool.close()
        if error_type or not self._keep:
            self._kept.release()
        self._sweeper.finish()

    def _size(self, chunk: Chunk) -> int:
        return sum(self._source.decoded_bytes(chunk, self._names))


_TOLERANCE = 1.5
# Below this a chunk is mostly whole pages, which cutting does not shrink.
_NEGLIGIBLE_BYTES = 1 << 20


@dataclass
class _Task:
    chunk: Chunk
    first_row: int
    whole_weight: int | None = None
    """That of the chunk that it was cut from, for being too large."""
    future: Future[Any] | None = None


class _Outcome(NamedTuple):
    weight: int
    results: tuple[Any, ...]
    """The result, or nothing if the chunk was too large to work on."""


class _ChunkRunner:
    """Runs work on chunks in order, and splits those that prove too large.

    `size` estimates a chunk's bytes. `make_room` is called before a retry, with nothing in flight.
    """

    def __init__(
        self,
        pool: ThreadPool,
        limits: ChunkLimits,
        sweeper: Sweeper,
        read: Callable[[Chunk], Table],
        size: Callable[[Chunk], int],
        make_room: Callable[[], None],
    ) -> None:
        self._pool, self._limits, self._sweeper = pool, limits, sweeper
        self._read, self._size, self._make_room = read, size, make_room
        self._in_flight, self._target = limits.in_flight, max(limits.nbytes, _NEGLIGIBLE_BYTES)
        self._rows_by_weight: int | None = None
        self._rows_by_failure: int | None = None

    def run(
        self, work: Callable[[Table, int], Result], chunks: Sequence[Chunk], first_row: int
    ) -> Iterator[tuple[int, Result]]:
        """The rows and the result of each chunk."""
        queue = deque(_tasks(chunks, first_row))
        while queue:
            self._start(queue, work)
            task = queue.popleft()
            assert task.future is not None
            outcome, rows = task.future.result(), rows_of(task.chunk)
            if outcome and (self._rows_by_weight or not outcome.results):
                self._rows_by_weight = max(1, rows * self._target // max(1, outcome.weight))
            if outcome and outcome.results:
                yield rows, outcome.results[0]
            else:
                wait([each.future for each in queue if each.future])
                self._make_room()
                queue.extendleft(reversed(self._split_for_retry(task, outcome)))
            del task, outcome

    def _start(self, queue: deque[_Task], work: Callable[[Table, int], Any]) -> None:
        max_rows = min(filter(None, (self._rows_by_weight, self._rows_by_failure)), default=None)
        place = 0
        while place < min(len(queue), self._in_flight):
            task = queue[place]
            if task.future is None:
                if max_rows and rows_of(task.chunk) > max_rows * _TOLERANCE:
                    # Only the first piece is cut off, since the rows behind it may be lighter again.
                    first, *rest = split_chunk(task.chunk, -(-rows_of(task.chunk) // max_rows))
                    queue.insert(place + 1, _Task(_joined(rest), task.first_row + rows_of(first)))
                    task.chunk = first
                task.future = self._pool.submit(partial(self._attempt, work), task)
            place += 1

    def _attempt(self, work: Callable[[Table, int], Any], task: _Task) -> _Outcome | None:
        """None if an allocation failed. The stream is done before anything is passed on."""
        try:
            outcome = unless_out_of_memory(partial(self._measured, work, task))
        finally:
            synchronize(self._pool.device)
        self._sweeper.note(outcome.weight if outcome else self._limits.budget)
        return outcome

    def _measured(self, work: Callable[[Table, int], Any], task: _Task) -> _Outcome:
        table = self._read(task.chunk)
        stored, expanded = row_bytes(table)
        # Most work leaves dictionaries as they are, and the rest expands them once.
        weight = max(stored, expanded // 2)
        is_too_large = stored > max(self._limits.budget, _NEGLIGIBLE_BYTES)
        cutting_helps = task.whole_weight is None or weight * _TOLERANCE < task.whole_weight
        if is_too_large or (weight > self._target * _TOLERANCE and cutting_helps and table.num_rows > 1):
            return _Outcome(weight, ())
        return _Outcome(weight, (work(table, task.first_row),))

    def _split_for_retry(self, task: _Task, outcome: _Outcome | None) -> list[_Task]:
        rows = rows_of(task.chunk)
        if rows == 1 and outcome:
            raise HeadraceError(
                f"Row {task.first_row:,} needs {format_size(outcome.weight)}, and the memory budget is "
                f"{format_size(self._limits.budget)}. Raise memory_limit, or read fewer columns."
            )
        if rows == 1:
            raise HeadraceError(
                f"{self._pool.device} ran out of memory even for row {task.first_row:,} alone, which takes "
                f"about {format_size(self._size(task.chunk))} to read. Free some memory there, or lower "
                "memory_limit so that less is held."
            )
        if outcome is None:
            self._in_flight, self._rows_by_failure = max(1, self._in_flight // 2), rows // 2
            return _tasks(split_chunk(task.chunk, 2), task.first_row)
        pieces = split_chunk(task.chunk, max(2, -(-outcome.weight // self._target)))
        return _tasks(pieces, task.first_row, outcome.weight)


def _tasks(chunks: Sequence[Chunk], first_row: int, whole_weight: int | None = None) -> list[_Task]:
    firsts = accumulate(map(rows_of, chunks), initial=first_row)
    return [_Task(chunk, first, whole_weight) for chunk, first in zip(chunks, firsts, strict=False)]


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    """Neighbouring chunks as one, with one span for each segment."""
    spans = [span for chunk in chunks for span in chunk]
    stops = {span.segment: span.stop for span in spans}
    firsts = {span.segment: span for span in reversed(spans)}
    return tuple(firsts[segment]._replace(stop=stop) for segment, stop in stops.items())
