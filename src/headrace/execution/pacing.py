"""Running chunks in order, and cutting those that prove larger than their metadata said.

A chunk is set back if it is found too large once it is read, or if an allocation fails. Its pieces then
take its place in the line, and the chunks behind it are cut to what has been learnt.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from headrace.errors import HeadraceError
from headrace.execution.chunks import Chunk, ChunkLimits, row_bytes, rows_of, split_chunk
from headrace.runtime.allocators import Sweeper, unless_out_of_memory
from headrace.runtime.device import synchronize
from headrace.runtime.memory import format_size
from headrace.runtime.threads import ThreadPool
from headrace.table import Table

Result = TypeVar("Result")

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


class Pacer:
    """`size` estimates a chunk's bytes. `make_room` is called after a setback, with nothing in flight."""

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
        line = deque(_tasks(chunks, first_row))
        while line:
            self._start(line, work)
            task = line.popleft()
            assert task.future is not None
            outcome, rows = task.future.result(), rows_of(task.chunk)
            if outcome and (self._rows_by_weight or not outcome.results):
                self._rows_by_weight = max(1, rows * self._target // max(1, outcome.weight))
            if outcome and outcome.results:
                yield rows, outcome.results[0]
            else:
                wait([each.future for each in line if each.future])
                self._make_room()
                line.extendleft(reversed(self._after_setback(task, outcome)))
            del task, outcome

    def _start(self, line: deque[_Task], work: Callable[[Table, int], Any]) -> None:
        max_rows = min(filter(None, (self._rows_by_weight, self._rows_by_failure)), default=None)
        place = 0
        while place < min(len(line), self._in_flight):
            task = line[place]
            if task.future is None:
                if max_rows and rows_of(task.chunk) > max_rows * _TOLERANCE:
                    # Only the first piece is cut off, since the rows behind it may be lighter again.
                    first, *rest = split_chunk(task.chunk, -(-rows_of(task.chunk) // max_rows))
                    line.insert(place + 1, _Task(_joined(rest), task.first_row + rows_of(first)))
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

    def _after_setback(self, task: _Task, outcome: _Outcome | None) -> list[_Task]:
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
