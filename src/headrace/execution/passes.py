"""One pass over some rows of a source, on a crew of local threads."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Self, TypeVar

import torch

from headrace.execution.chunks import Chunk, ChunkLimits, plan_chunks, rows_of
from headrace.execution.kept import KeptChunks
from headrace.formats.source import Source
from headrace.runtime.memory import Budget
from headrace.runtime.progress import progress
from headrace.runtime.threads import Crew
from headrace.table import Table

Result = TypeVar("Result")

_SHARE_FOR_KEPT_CHUNKS = 0.4


class Pass:
    """Reads `names` of `source`, which is `kept` or a view of it with the same rows.

    With `keep`, the decoded chunks stay for the next pass if all of them fit. Otherwise this pass uses
    what is kept, and releases it.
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
    ) -> None:
        self._source, self._kept, self._names, self._rows, self._keep = source, kept, names, rows, keep
        self.budget, self._limits = budget, ChunkLimits.within(budget, device)
        chunks = kept.chunks(rows, device)
        if chunks is None or max(map(self._size, chunks)) > 2 * self._limits.nbytes:
            kept.release()
            chunks = plan_chunks(source, names, rows, self._limits)
            if keep and sum(map(self._size, chunks)) <= budget.device * _SHARE_FOR_KEPT_CHUNKS:
                kept.keep(rows, chunks, device)
        self._chunks = chunks
        self._keeps_what_it_reads = keep and source is kept and kept.chunks(rows, device) is not None
        self.crew = Crew(device)

    def map(
        self, description: str, work: Callable[[Table, int], Result], names: Sequence[str] | None = None
    ) -> Iterator[Result]:
        """Yield `work(table, first_row)` for each chunk, in order. It may need only `names`."""
        # Going back to the files for the other columns would mean splitting text files a second time.
        wanted = self._names if names is None or self._keeps_what_it_reads else names

        def run(item: tuple[Chunk, int]) -> Result:
            chunk, first_row = item
            return work(self._source.read(chunk, wanted, self.crew.device), first_row)

        lengths = [rows_of(chunk) for chunk in self._chunks]
        items = zip(self._chunks, accumulate(lengths, initial=self._rows.start), strict=False)
        with progress(description, len(self._rows)) as advance:
            for length, result in zip(
                lengths, self.crew.map(run, items, self._limits.in_flight), strict=True
            ):
                advance(length)
                yield result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        self.crew.close()
        if error_type or not self._keep:
            self._kept.release()

    def _size(self, chunk: Chunk) -> int:
        return sum(self._source.decoded_bytes(chunk, self._names))
