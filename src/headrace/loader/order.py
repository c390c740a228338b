"""The order of an epoch: which row stands at each position. It is arithmetic alone, and reads no data.

A segment (a row group, in Parquet) is cut into units, the units are reordered, and the result is cut into
shuffle windows. Each window is read whole and permuted. Saved states rely on this order, so a change needs
a new state format.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from headrace.io.source import Span
from headrace.kernels.cpu.primitives import Array

UNITS_PER_WINDOW = 8


@dataclass(frozen=True)
class WindowSlice:
    """A part of a shuffle window: the items `wanted` of the permutation that `key` picks, if there is one."""

    window: range
    wanted: range
    key: int | None


def units_of(segment_rows: Sequence[int], window_rows: int) -> list[Span]:
    max_rows = max(1, window_rows // UNITS_PER_WINDOW)
    return [
        unit
        for segment, rows in enumerate(segment_rows)
        for unit in Span(segment, 0, rows).split(-(-rows // max_rows))
    ]


class EpochOrder:
    """The order of all rows in one epoch. Without a `seed` it is the order of the files.

    With `blocks`, there are that many equal windows, and they hold the same rows in every epoch.
    """

    def __init__(
        self, units: list[Span], window_rows: int, seed: int | None, epoch: int, blocks: int | None
    ) -> None:
        self._window_rows, self._seed, self._epoch = window_rows, seed, epoch
        if seed is not None:
            units = [
                units[index] for index in _stratified(len(units), _key(seed, 0 if blocks else epoch, "units"))
            ]
        self._units = units
        self._starts = np.cumsum([0, *(unit.rows for unit in units)])
        rows = int(self._starts[-1])
        count = blocks or max(1, -(-rows // window_rows))
        cuts = np.array([rows * index // count for index in range(count + 1)])
        self._cuts = np.unique(cuts if blocks else self._starts[self._starts.searchsorted(cuts)])

    def slices(self, positions: Sequence[range]) -> Iterator[WindowSlice]:
        for part in positions:
            first, last = self._cuts.searchsorted(part.start, "right") - 1, self._cuts.searchsorted(part.stop)
            for start, stop in pairwise(self._cuts[first : last + 1].tolist()):
                key = None if self._seed is None else _key(self._seed, self._epoch, start)
                wanted = range(max(part.start, start) - start, min(part.stop, stop) - start)
                count = max(1, len(wanted) // self._window_rows)
                for low, high in pairwise(len(wanted) * index // count for index in range(count + 1)):
                    yield WindowSlice(range(start, stop), wanted[low:high], key)

    def spans(self, positions: range) -> list[Span]:
        """The rows at some positions before they are permuted. They are listed in the order of the files."""
        first = int(self._starts.searchsorted(positions.start, "right")) - 1
        last = int(self._starts.searchsorted(positions.stop))
        trimmed = [
            Span(
                unit.segment,
                unit.start + max(positions.start - at, 0),
                unit.start + min(positions.stop - at, unit.rows),
            )
            for unit, at in zip(self._units[first:last], self._starts[first:last].tolist(), strict=True)
        ]
        merged: list[Span] = []
        for span in sorted(trimmed):
            if merged and (merged[-1].segment, merged[-1].stop) == (span.segment, span.start):
                merged[-1] = merged[-1]._replace(stop=span.stop)
            else:
                merged.append(span)
        return merged


def _key(seed: int, epoch: int, purpose: object) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {epoch} {purpose}".encode()).digest()[:8], "little") >> 1


def _stratified(count: int, key: int) -> Array:
    """A random order in which each window draws about evenly from every eighth of the data.

    A plain shuffle would now and then fill a window from one end, where sorted data has one label.
    """
    random = np.frombuffer(hashlib.shake_128(str(key).encode()).digest(8 * count), "<u4").reshape(2, count)
    strata = np.arange(count) * UNITS_PER_WINDOW // max(count, 1)
    shuffled = np.lexsort((random[0], strata))
    ranks = np.arange(count) - strata.searchsorted(strata)
    moments = (ranks + random[1] / 2**32) / np.bincount(strata)[strata]
    return shuffled[np.argsort(moments, kind="stable")]
