"""The PartWriter: the open files of a write, whose bytes a thread pool writes in the background."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from headrace.execution.passes import Pass
from headrace.io.commit.staging import Manifest, PartFile, StagingFolder
from headrace.io.parquet.writer import FileWriter, ParquetWriter, RowGroup
from headrace.io.sinks import Sink, sink_at

# Enough files in flight to keep many cores writing. One file takes only one writer at a time.
_MAX_UNWRITTEN_BYTES = 2 << 30


class _Countdown:
    """The thread that ends the last of some tasks does what follows them, so that no thread waits."""

    def __init__(self, then: Callable[[], None]) -> None:
        # The first task stands for the adding of the others.
        self._then, self._left, self._counting = then, 1, threading.Lock()

    def add_task(self) -> None:
        with self._counting:
            self._left += 1

    def end_task(self) -> None:
        with self._counting:
            self._left -= 1
            is_last = not self._left
        if is_last:
            self._then()


@dataclass
class _OpenFile:
    name: str
    writer: FileWriter[Any]
    sink: Sink
    writes: _Countdown
    size: int = 0

    @property
    def held_bytes(self) -> int:
        return self.writer.held_bytes + min(self.size, self.sink.max_buffered)


class PartWriter:
    """Fills one part file for each folder. If they hold too much memory, the longest unused is finished.

    `record` gets each manifest once its parts are written. `max_unwritten` bytes may wait for the disk,
    beside those added last.
    """

    def __init__(
        self,
        writer: ParquetWriter[Any],
        staging: StagingFolder,
        first_row: int,
        scan: Pass,
        *,
        record: Callable[[Manifest], None] | None = None,
        max_unwritten: int = _MAX_UNWRITTEN_BYTES,
    ) -> None:
        self._record = record or staging.add
        self._writer, self._staging, self._settled_row, self._pool = writer, staging, first_row, scan.pool
        self._max_unwritten = min(max_unwritten, scan.budget.host // 8)
        self._max_held = scan.budget.host // 8
        self._unwritten = self._held = 0
        self._tasks: deque[tuple[Future[None], int]] = deque()
        self._open: dict[str, _OpenFile] = {}
        self._unclosed: set[Sink] = set()
        self._manifests: list[Manifest] = []
        self._start_manifest()

    def size(self, folder: str) -> int:
        return self._open[folder].size if folder in self._open else 0

    def add(self, folder: str, groups: Sequence[RowGroup]) -> None:
        if not groups:
            return
        if file := self._open.pop(folder, None):
            self._held -= file.held_bytes
        else:
            name = self._staging.new_name()
            sink = sink_at(self._staging.folder / name, self._max_held // 2)
            writes = _Countdown(partial(self._close, sink, self._closings))
            file = _OpenFile(name, self._writer.start_file(), sink, writes)
            self._unclosed.add(sink)
            self._closings.add_task()
        file.writes.add_task()
        self._append(file, file.writer.add(groups))
        self._open[folder] = file
        self._held += file.held_bytes
        while self._held > self._max_held and len(self._open) > 1:
            self.finish(next(iter(self._open)))

    def finish(self, folder: str) -> None:
        if file := self._open.pop(folder, None):
            self._held -= file.held_bytes
            self._append(file, file.writer.finish())
            self._parts.append(PartFile(file.name, folder, file.size))

    def settle(self, row: int) -> None:
        """Finish every file. A manifest for the rows up to `row` follows when all of them are written."""
        for folder in list(self._open):
            self.finish(folder)
        if row > self._settled_row:
            self._manifests.append(Manifest(self._settled_row, row, self._parts))
            self._queue(self._closings, lambda: None, 0)
            self._settled_row = row
            self._start_manifest()

    def manifests(self) -> list[Manifest]:
        for task, _ in self._tasks:
            task.result()
        return self._manifests

    def close(self) -> None:
        """Call it once the pool has stopped. An upload left open would end whenever it was collected."""
        for sink in self._unclosed:
            with suppress(OSError):
                sink.close()

    def _start_manifest(self) -> None:
        number = len(self._manifests)
        self._parts: list[PartFile] = []
        self._closings = _Countdown(lambda: self._record(self._manifests[number]))

    def _close(self, sink: Sink, closings: _Countdown) -> None:
        sink.close()
        self._unclosed.remove(sink)
        closings.end_task()

    def _append(self, file: _OpenFile, buffers: list[memoryview]) -> None:
        nbytes = sum(buffer.nbytes for buffer in buffers)
        self._queue(file.writes, partial(file.sink.write, file.size, buffers), nbytes)
        file.size += nbytes

    def _queue(self, countdown: _Countdown, work: Callable[[], None], nbytes: int) -> None:
        def run(work: Callable[[], None]) -> None:
            work()
            countdown.end_task()

        self._tasks.append((self._pool.submit_host(run, work), nbytes))
        self._unwritten += nbytes
        while self._tasks and (self._unwritten - nbytes > self._max_unwritten or self._tasks[0][0].done()):
            oldest, written = self._tasks.popleft()
            oldest.result()
            self._unwritten -= written
