"""The size of the shuffle window, and how many windows fit in memory at once.

The order of rows depends on the size, so the size never depends on the hardware.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headrace.errors import HeadraceError
from headrace.io.source import Source, Span
from headrace.loader.order import UNITS_PER_WINDOW, units_of
from headrace.loader.window_reader import PartSize
from headrace.runtime.device import CPU
from headrace.runtime.memory import format_size

DEFAULT_ROWS = 1 << 20
_DEFAULT_MAX_BYTES = 512 * 10**6
_MIN_ROWS = 64
_MAX_BYTES_TOGETHER = 10**9
# A window that is read in parts exists as parts, joined and shuffled. One that is read at once also
# exists as stored, inflated and in each step of decoding, and the allocator keeps some of that.
_COPIES_IN_PARTS, _COPIES_AT_ONCE = 3, 8
# The loop may hold two more. A batch that spans windows exists in pieces and joined, beside the last one.
_WINDOWS_IN_USE, _BATCHES_IN_USE = 2, 3
# A piece of a column chunk brings its dictionary and whole pages. Writers keep each to about 1 MB.
_BYTES_PER_CUT_CHUNK = 6 * 10**6


@dataclass(frozen=True)
class PrefetchPlan:
    """How windows are prefetched.

    `ahead` threads each make `together` windows as one, reading them at once or else in parts.
    """

    ahead: int
    together: int = 1
    part: PartSize | None = None


@dataclass(frozen=True)
class WindowSize:
    """The rows and bytes of a shuffle window. `nbytes` is that of the heaviest that any epoch can have."""

    rows: int
    units: list[Span]
    nbytes: int
    batch_bytes: int
    cut_chunks: int

    def memory_needed(self) -> int:
        return self._in_use() + _COPIES_IN_PARTS * self.nbytes

    def prefetch_within(self, budget: int, fastest: PrefetchPlan) -> PrefetchPlan:
        if self.memory_needed() > budget:
            raise HeadraceError(
                f"A shuffle window of {self.rows:,} rows and its batches need "
                f"{format_size(self.memory_needed())}, but the memory budget is {format_size(budget)}. "
                "Lower shuffle_window or batch_size, load fewer columns, or raise memory_limit."
            )
        at_once = _COPIES_AT_ONCE * self.nbytes + _BYTES_PER_CUT_CHUNK * self.cut_chunks
        if ahead := min(fastest.ahead, (budget - self._in_use()) // at_once):
            affordable = budget // (ahead * at_once + self._in_use())
            small_enough = _MAX_BYTES_TOGETHER // max(1, self.nbytes)
            return PrefetchPlan(ahead, max(1, min(fastest.together, affordable, small_enough)))
        # While a part is decoded, the window's shuffled copy does not exist yet.
        columns = (budget - self.memory_needed() + self.nbytes) // _BYTES_PER_CUT_CHUNK
        return PrefetchPlan(1, part=PartSize(max(1, self.rows // UNITS_PER_WINDOW), max(1, columns)))

    def _in_use(self) -> int:
        return _WINDOWS_IN_USE * self.nbytes + _BATCHES_IN_USE * self.batch_bytes


def measure_window(source: Source, names: Sequence[str], rows: int, batch_size: int) -> WindowSize:
    units = units_of(source.segment_rows, rows)
    lengths, sizes = np.array([unit.rows for unit in units]), np.array(source.decoded_bytes(units, names))
    densest = np.argsort(-sizes / lengths)
    total_rows, total_bytes = (np.cumsum([0, *each[densest]]) for each in (lengths, sizes))
    # Windows end at a unit's end, so one may run over by almost a unit.
    window, batch = np.interp([rows + lengths.max(initial=0), batch_size], total_rows, total_bytes)
    # A rank's share may start and end inside a segment, even where no unit does.
    cut_spans = 2 + (UNITS_PER_WINDOW if len(units) > len(source.segment_rows) else 0)
    stored_columns = max(1, len(source.read_paths(names, CPU)))
    return WindowSize(rows, units, int(window), int(batch), cut_spans * stored_columns)


def default_window(
    source: Source, names: Sequence[str], batch_size: int, memory_limit: int | None
) -> WindowSize:
    """DEFAULT_ROWS, halved until it is modest and within an explicit limit."""
    window = measure_window(source, names, DEFAULT_ROWS, batch_size)
    while window.rows > _MIN_ROWS and (
        window.nbytes > _DEFAULT_MAX_BYTES
        or (memory_limit is not None and window.memory_needed() > memory_limit)
    ):
        batches = _BATCHES_IN_USE * window.batch_bytes
        if memory_limit is not None and batches > memory_limit and window.rows < batch_size:
            break
        window = measure_window(source, names, window.rows // 2, batch_size)
    return window
