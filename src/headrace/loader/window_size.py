"""How many rows a window holds. The order depends on it, so it never depends on the hardware."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headrace.errors import HeadraceError
from headrace.formats.source import Source, Span
from headrace.loader.order import units_of
from headrace.runtime.memory import format_size

DEFAULT_ROWS = 1 << 20
_DEFAULT_MOST_BYTES = 512 * 10**6
_FEWEST_ROWS = 64
# A window being made exists as stored, decoded and shuffled. The loop may hold batches of two more.
_COPIES_IN_MAKING, _WINDOWS_IN_USE = 3, 2


@dataclass(frozen=True)
class WindowSize:
    """`nbytes` is that of the heaviest window that any epoch can have."""

    rows: int
    units: list[Span]
    nbytes: int
    batch_bytes: int

    def memory_needed(self, ahead: int = 1) -> int:
        joined_batches = 2 * self.batch_bytes if self.batch_bytes > self.nbytes else 0
        return self.nbytes * (_COPIES_IN_MAKING * ahead + _WINDOWS_IN_USE) + joined_batches

    def windows_ahead(self, budget: int, most: int) -> int:
        if self.memory_needed() > budget:
            raise HeadraceError(
                f"A shuffle window of {self.rows:,} rows and its batches need "
                f"{format_size(self.memory_needed())}, but the memory budget is {format_size(budget)}. "
                "Lower shuffle_window or batch_size, load fewer columns, or raise memory_limit."
            )
        return max(ahead for ahead in range(1, most + 1) if self.memory_needed(ahead) <= budget)


def measure_window(source: Source, names: Sequence[str], rows: int, batch_size: int) -> WindowSize:
    units = units_of(source.segment_rows, rows)
    lengths, sizes = np.array([unit.rows for unit in units]), np.array(source.decoded_bytes(units, names))
    densest = np.argsort(-sizes / lengths)
    total_rows, total_bytes = (np.cumsum([0, *each[densest]]) for each in (lengths, sizes))
    # Windows end at a unit's end, so one may run over by almost a unit.
    window, batch = np.interp([rows + lengths.max(initial=0), batch_size], total_rows, total_bytes)
    return WindowSize(rows, units, int(window), int(batch))


def default_window(
    source: Source, names: Sequence[str], batch_size: int, memory_limit: int | None
) -> WindowSize:
    """DEFAULT_ROWS, halved until it is modest and within an explicit limit."""
    window = measure_window(source, names, DEFAULT_ROWS, batch_size)
    while window.rows > _FEWEST_ROWS and (
        window.nbytes > _DEFAULT_MOST_BYTES
        or (memory_limit is not None and window.memory_needed() > memory_limit)
    ):
        if memory_limit is not None and 2 * window.batch_bytes > memory_limit and window.rows < batch_size:
            break
        window = measure_window(source, names, window.rows // 2, batch_size)
    return window
