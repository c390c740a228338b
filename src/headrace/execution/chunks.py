"""Chunks: runs of rows that are read and worked on as one table. They are cut by rows, never by files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import torch

from headrace.errors import HeadraceError
from headrace.io.source import Source, SourceView, Span
from headrace.runtime.memory import Budget, format_size
from headrace.runtime.threads import parallel_chunks
from headrace.table import Coded, Column, Lists, Table

Chunk = tuple[Span, ...]

# A GPU needs long chunks to hide Python's overhead. On the CPU a column should stay in the cache.
_MAX_ROWS = {"cuda": 1 << 23, "cpu": 1 << 20}
# Positions within a column are int32.
_MAX_BYTES = 1 << 31
# A chunk in flight is also held as stored bytes, as the output of ops, and encoded.
_COPIES = 4
# Under a small budget, fewer chunks in flight cost less than tiny ones.
_SMALL_CHUNK_BYTES = 64 << 20
_MAX_IN_FLIGHT = 8
# What the allocators hold in pages that are only partly used.
_POOL_BYTES = 32 << 20
# Hashing or sorting a column takes this much for each row, however narrow the rows are.
_WORK_BYTES_PER_ROW = 128
_MIN_ROWS = 1024
# Part of a row group brings each column's dictionary and whole pages, however few its rows. Writers keep
# each to about 1 MB, and they exist as stored, inflated and decoded.
_BYTES_PER_CUT_COLUMN = 6 * 10**6


@dataclass(frozen=True)
class ChunkLimits:
    """How large a chunk may be, and how many may be in flight.

    Half of the budget goes to chunks in flight. The rest holds statistics and cached chunks.
    """

    rows: int
    nbytes: int
    in_flight: int
    budget: int

    @classmethod
    def within(cls, budget: Budget, device: torch.device) -> Self:
        room = (budget.smallest - min(budget.smallest // 4, _POOL_BYTES)) // 2 // _COPIES
        in_flight = min(parallel_chunks(device) + 1, _MAX_IN_FLIGHT, max(1, room // _SMALL_CHUNK_BYTES))
        nbytes = min(_MAX_BYTES, max(1, room // in_flight))
        rows = min(_MAX_ROWS[device.type], max(_MIN_ROWS, nbytes * _COPIES // _WORK_BYTES_PER_ROW))
        return cls(rows, nbytes, in_flight, budget.smallest)

    def with_cut_segments(self, columns: int) -> Self:
        """Fewer chunks in flight, if what each brings beyond its own rows would overrun the budget."""
        affordable = self.budget // (_COPIES * self.nbytes + _BYTES_PER_CUT_COLUMN * columns)
        return replace(self, in_flight=max(1, min(self.in_flight, affordable)))


def rows_of(chunk: Sequence[Span]) -> int:
    return sum(span.rows for span in chunk)


def split_chunk(chunk: Chunk, count: int) -> list[Chunk]:
    """At most `count` chunks of nearly equal length."""
    rows = rows_of(chunk)
    firsts = list(accumulate((span.rows for span in chunk), initial=0))
    return [
        tuple(
            Span(span.segment, span.start + max(0, start - first), span.start + min(span.rows, stop - first))
            for span, first in zip(chunk, firsts, strict=False)
            if first < stop and start < first + span.rows
        )
        for _, start, stop in Span(0, 0, rows).split(min(count, rows))
    ]


def row_bytes(table: Table) -> tuple[int, int]:
    """What the rows take without their dictionaries, and about what they take with those expanded."""
    stored = expanded = 0
    for column in table.columns.values():
        values = column.elements if isinstance(column, Lists) else column
        nbytes = column.nbytes
        if isinstance(values, Coded):
            entry_bytes = values.entries.nbytes
            nbytes -= entry_bytes
            expanded += entry_bytes * len(values) // max(1, len(values.entries)) - values.codes.nbytes
        stored += nbytes
    return stored, stored + expanded


def plan_chunks(source: Source, names: Sequence[str], rows: range, limits: ChunkLimits) -> list[Chunk]:
    chunks: list[list[Span]] = []
    chunk_rows = chunk_bytes = 0
    for span, nbytes in _fitting(source, names, source.spans(rows), limits):
        if not chunks or chunk_rows + span.rows > limits.rows or chunk_bytes + nbytes > limits.nbytes:
            chunks.append([])
            chunk_rows = chunk_bytes = 0
        chunks[-1].append(span)
        chunk_rows, chunk_bytes = chunk_rows + span.rows, chunk_bytes + nbytes
    return [tuple(chunk) for chunk in chunks]


def _fitting(
    source: Source, names: Sequence[str], spans: list[Span], limits: ChunkLimits, shared: int = 0
) -> list[tuple[Span, int]]:
    """The spans with their sizes, each cut until it is within the limits or cutting stops helping."""
    found = []
    for span, nbytes in zip(spans, source.decoded_bytes(spans, names), strict=True):
        pieces = min(span.rows, max(-(-span.rows // limits.rows), -(-nbytes // limits.nbytes)))
        # Every piece of a row group carries its dictionaries, however few its rows.
        mostly_shared = nbytes <= 2 * shared
        if pieces > 1 and not (mostly_shared and span.rows <= limits.rows):
            parts = span.split(pieces)
            one_row = source.decoded_bytes([Span(span.segment, span.start, span.start + 1)], names)[0]
            found += _fitting(source, names, parts, limits, one_row)
        elif nbytes > limits.budget:
            raise HeadraceError(
                f"The smallest piece of the data needs {format_size(nbytes)}, and the memory budget is "
                f"{format_size(limits.budget)}. Raise memory_limit, or read fewer columns."
            )
        else:
            found.append((span, nbytes))
    return found


class ChunkCache(SourceView):
    """A source that holds the chunks which a fit has decoded, for the pass that follows it.

    With `only`, it holds those columns and no others.
    """

    def __init__(self, parent: Source, only: Sequence[str] | None = None) -> None:
        super().__init__(parent)
        self._only = only
        self.is_columnar = parent.is_columnar
        self.release()

    def keep(self, rows: range, chunks: Sequence[Chunk], device: torch.device) -> None:
        self._place = (rows, device)
        self._columns: dict[Chunk, dict[str, Column]] = {chunk: {} for chunk in chunks}

    def holds(self, rows: range, device: torch.device) -> bool:
        """Whether the kept chunks are exactly these rows."""
        return bool(self._columns) and self._place == (rows, device)

    def chunks_in(self, rows: range, device: torch.device) -> dict[range, Chunk]:
        """The kept chunks that lie wholly in `rows`, in order and by their own rows."""
        bounds = pairwise(accumulate(map(rows_of, self._columns), initial=self._place[0].start))
        return {
            range(start, stop): chunk
            for (start, stop), chunk in zip(bounds, self._columns, strict=True)
            if device == self._place[1] and rows.start <= start and stop <= rows.stop
        }

    def release(self) -> None:
        """Call it between passes only: a kept tensor may be in use on another thread's stream."""
        self.keep(range(0), [], torch.device("cpu"))

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        kept = self._columns.get(tuple(spans)) if device == self._place[1] else None
        if kept is None:
            return self.parent.read(spans, names, device)
        missing = [name for name in names if name not in kept]
        read = self.parent.read(spans, missing, device).columns if missing else {}
        columns = {name: read[name] if name in read else kept[name] for name in names}
        kept |= {name: each for name, each in read.items() if self._only is None or name in self._only}
        return Table(columns, sum(span.rows for span in spans), device)
