"""The files that a piece is filling, whose bytes its crew writes in the background."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import Any

from headrace.dataset.shelf import Part, Receipt, Shelf
from headrace.execution.passes import Pass
from headrace.formats.parquet.writer import FileWriter, ParquetWriter, RowGroup
from headrace.formats.sinks import Sink, sink_at

# Enough files in flight to keep many cores writing. One file takes only one writer at a time.
_MOST_UNWRITTEN_BYTES = 2 << 30


@dataclass
class _OpenFile:
    name: str
    writer: FileWriter[Any]
    sink: Sink
    size: int = 0
    writes: list[Future[None]] = field(default_factory=list)

    @property
    def held_bytes(self) -> int:
        return self.writer.held_bytes + min(self.size, self.sink.most_buffered)


class PartFiles:
    """One open file for each folder. If they hold too much memory, the longest unused is finished."""

    def __init__(self, writer: ParquetWriter[Any], shelf: Shelf, first_row: int, scan: Pass) -> None:
        self._writer, self._shelf, self._settled_row, self._crew = writer, shelf, first_row, scan.crew
        self._most_unwritten = min(_MOST_UNWRITTEN_BYTES, scan.budget.host // 8)
        self._most_held = scan.budget.host // 8
        self._unwritten = self._held = 0
        self._tasks: deque[tuple[Future[None], int]] = deque()
        self._open: dict[str, _OpenFile] = {}
        self._unclosed: set[Sink] = set()
        self._unsettled: list[tuple[Part, Future[None]]] = []
        self._receipts: list[Receipt] = []

    def size(self, folder: str) -> int:
        return self._open[folder].size if folder in self._open else 0

    def add(self, folder: str, groups: Sequence[RowGroup]) -> None:
        if file := self._open.pop(folder, None):
            self._held -= file.held_bytes
        else:
            name = self._shelf.new_name()
            file = _OpenFile(name, self._writer.start_file(), sink_at(self._shelf.folder / name))
            self._unclosed.add(file.sink)
        self._append(file, file.writer.add(groups))
        self._open[folder] = file
        self._held += file.held_bytes
        while self._held > self._most_held and len(self._open) > 1:
            self.finish(next(iter(self._open)))

    def finish(self, folder: str) -> None:
        if file := self._open.pop(folder, None):
            self._held -= file.held_bytes
            self._append(file, file.writer.finish())
            closed = self._queue(partial(_after, file.writes, partial(self._close, file.sink)))
            self._unsettled.append((Part(file.name, folder, file.size), closed))

    def settle(self, row: int) -> None:
        """Finish every file. A receipt for the rows up to `row` follows when all of them are written."""
        for folder in list(self._open):
            self.finish(folder)
        if self._unsettled:
            parts, closings = zip(*self._unsettled, strict=True)
            self._receipts.append(Receipt(self._settled_row, row, list(parts)))
            self._queue(partial(_after, closings, partial(self._shelf.add, self._receipts[-1])))
            self._settled_row, self._unsettled = row, []

    def receipts(self) -> list[Receipt]:
        for task, _ in self._tasks:
            task.result()
        return self._receipts

    def close(self) -> None:
        """Call it once the crew has stopped. An upload left open would end whenever it was collected."""
        for sink in self._unclosed:
            with suppress(OSError):
                sink.close()

    def _close(self, sink: Sink) -> None:
        sink.close()
        self._unclosed.remove(sink)

    def _append(self, file: _OpenFile, buffers: list[memoryview]) -> None:
        if nbytes := sum(buffer.nbytes for buffer in buffers):
            file.writes.append(self._queue(partial(file.sink.write, file.size, buffers), nbytes))
            file.size += nbytes

    def _queue(self, work: Callable[[], None], nbytes: int = 0) -> Future[None]:
        task: Future[None] = self._crew.submit_host(call, work)
        self._tasks.append((task, nbytes))
        self._unwritten += nbytes
        while self._tasks and (self._unwritten > self._most_unwritten or self._tasks[0][0].done()):
            oldest, written = self._tasks.popleft()
            oldest.result()
            self._unwritten -= written
        return task


def _after(earlier: Sequence[Future[None]], work: Callable[[], None]) -> None:
    # The crew starts tasks in order, so these are running or done.
    for task in earlier:
        task.result()
    work()
