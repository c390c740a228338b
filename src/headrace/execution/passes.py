"""One pass over some rows of a source, on a pool of local threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import torch

from headrace.distributed.ranks import check_same_on_every_rank
from headrace.execution.chunks import Chunk, ChunkLimits, plan_chunks
from headrace.execution.kept import KeptChunks
from headrace.execution.pacing import Pacer
from headrace.io.source import Source
from headrace.runtime.allocators import Sweeper
from headrace.runtime.memory import Budget, work_within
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
    kept: KeptChunks | None = None

    @property
    def rows(self) -> range:
        return range(self.source.num_rows)

    @property
    def schema(self) -> Schema:
        return self.source.schema.select(self.names)

    def start_pass(
        self, worker: WorkerContext, rows: range, *, keep: bool = False, max_rows: int | None = None
    ) -> Pass:
        source, kept = self.source, self.kept or KeptChunks(self.source)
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
        kept: KeptChunks,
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
        chunks = kept.chunks(rows, device)
        if chunks is None or max(map(self._size, chunks)) > 2 * self._limits.nbytes:
            kept.release()
            chunks = plan_chunks(source, names, rows, self._limits)
            if keep and sum(map(self._size, chunks)) <= budget.device * _SHARE_FOR_KEPT_CHUNKS:
                kept.keep(rows, chunks, device)
        self._chunks = chunks
        if any(span.rows < source.segment_rows[span.segment] for chunk in chunks for span in chunk):
            self._limits = self._limits.with_cut_segments(len(names))
        self._keeps_what_it_reads = keep and source is kept and kept.chunks(rows, device) is not None
        self.pool, self._sweeper = ThreadPool(device), Sweeper(device, budget)

    @staticmethod
    def over(source: Source, names: Sequence[str], device: torch.device, budget: Budget) -> Pass:
        """A pass over all of a source that keeps no chunks."""
        return Pass(source, KeptChunks(source), names, range(source.num_rows), device, budget)

    @property
    def schema(self) -> Schema:
        return self._source.schema.select(self._names)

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

        pacer = Pacer(self.pool, self._limits, self._sweeper, read, self._size, self.stop_keeping)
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
