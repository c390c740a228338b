"""One pass over some rows of a source, on a crew of local threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import torch

from headrace.execution.chunks import Chunk, ChunkLimits, plan_chunks
from headrace.execution.kept import KeptChunks
from headrace.execution.pacing import Pacer
from headrace.formats.source import Source
from headrace.runtime.allocators import Sweeper
from headrace.runtime.memory import Budget, work_within
from headrace.runtime.progress import progress
from headrace.runtime.threads import Crew
from headrace.schema import Schema
from headrace.table import Table

Result = TypeVar("Result")

_SHARE_FOR_KEPT_CHUNKS = 0.4


class Pass:
    """Reads `names` of `source`, which is `kept` or a view of it with the same rows.

    With `keep`, the decoded chunks stay for the next pass if all of them fit. Otherwise this pass uses
    what is kept, and releases it. `most_rows` caps the length of the chunks that it plans.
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
        most_rows: int | None = None,
    ) -> None:
        self._source, self._kept, self._names, self.rows, self._keep = source, kept, names, rows, keep
        self.budget, self._limits = budget, ChunkLimits.within(budget, device)
        if most_rows:
            self._limits = replace(self._limits, rows=min(self._limits.rows, most_rows))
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
        self.crew, self._sweeper = Crew(device), Sweeper(device, budget)

    @staticmethod
    def over(source: Source, names: Sequence[str], device: torch.device, budget: Budget) -> Pass:
        """A pass over all of a source that keeps no chunks."""
        return Pass(source, KeptChunks(source), names, range(source.num_rows), device, budget)

    def of_view(self, view: Source) -> Pass:
        """A pass like this one over all the columns of a view of its source."""
        return Pass(view, self._kept, view.schema.names, self.rows, self.crew.device, self.budget)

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
            return self._source.read(chunk, wanted, self.crew.device)

        pacer = Pacer(self.crew, self._limits, self._sweeper, read, self._size, self.stop_keeping)
        with progress(description, len(self.rows)) as advance:
            for length, result in pacer.run(work, self._chunks, self.rows.start):
                advance(length)
                yield result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        self.crew.close()
        if error_type or not self._keep:
            self._kept.release()
        self._sweeper.finish()

    def _size(self, chunk: Chunk) -> int:
        return sum(self._source.decoded_bytes(chunk, self._names))
