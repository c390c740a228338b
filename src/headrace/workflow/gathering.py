"""The summaries of a fit as they arrive: merged as they pile up, and spilled once merging is not enough."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self, TypeVar
from weakref import WeakSet

from headrace.dataset.large_table import LargeTable
from headrace.execution.spill import Piece, Spilled, spill_table
from headrace.execution.stores import Provenance
from headrace.ops.base import FittedOp, Unit
from headrace.runtime.allocators import Sweeper
from headrace.runtime.memory import Budget
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import Crew
from headrace.schema import Schema
from headrace.table import Table

Result = TypeVar("Result")

_SHARE_FOR_UNMERGED = 0.1
_MOST_UNMERGED_BYTES = 4 << 30
# Summaries double before they are merged, and merging takes several times their size.
_SHARE_FOR_MERGED = 1 / 16
# Finishing takes up to eight times a summary's size, and its index then keeps about twice.
_SHARE_FOR_STATES = 1 / 8
_NEGLIGIBLE_BYTES = 1 << 18
# What a summary costs beyond its values, so that millions of tiny ones do not pile up.
_OVERHEAD_BYTES = 4096


class _Overflow:
    """Merged summaries of one op, end to end on disk."""

    def __init__(self, keys: Unit, example: Table) -> None:
        self.keys, self.schema = keys, Schema.from_arrow(example.slice(0, 0).to_arrow().schema)
        self.scratch = Scratch()
        self.pieces: list[Piece] = []


class Gathering:
    """`parts[i]` are the summaries of `ops[i]` that are in memory.

    Leaving it removes its own files, and after an error also those of the large tables that it made.
    """

    def __init__(
        self, ops: Sequence[FittedOp[Any]], merge: Callable[[int, list[Table]], Table], budget: Budget
    ) -> None:
        self.parts: list[list[Table]] = [[] for _ in ops]
        self._ops, self._merge_parts, self._budget = ops, merge, budget
        self._overflows: dict[int, _Overflow] = {}
        self._folders: WeakSet[Scratch] = WeakSet()
        self._held = self._merged = 0

    @property
    def spilled(self) -> list[int]:
        return list(self._overflows)

    def add(self, crew: Crew, summaries: Sequence[Table]) -> None:
        for parts, summary in zip(self.parts, summaries, strict=True):
            parts.append(summary)
            self._held += summary.nbytes + _OVERHEAD_BYTES
        # Waiting until the summaries double keeps the total work of merging linear.
        room = min(self._budget.device * _SHARE_FOR_UNMERGED, _MOST_UNMERGED_BYTES)
        if self._held > max(room, 2 * self._merged):
            self._merge(crew, self._largest)

    def for_each(self, crew: Crew, work: Callable[[int, Table], Result]) -> dict[int, Result]:
        """`work(number, merged summary)` for each op that has summaries in memory."""

        def run(number: int) -> Result:
            return work(number, self._merge_parts(number, self.parts[number]))

        # The largest go first, so that no thread is left with a long one at the end.
        sizes = self._sizes()
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        return dict(zip(order, crew.map(run, order, len(order)), strict=True))

    def settle(self, crew: Crew) -> tuple[dict[int, LargeTable], int]:
        """Merge what was spilled, and take back into `parts` what then fits.

        It returns the other ops' summaries, and the bytes that each of those may keep in memory.
        """
        if not self._overflows:
            return {}, 0
        self._merge(crew, lambda: [number for number in self.spilled if self.parts[number]])
        large = {number: self._merged_on_disk(crew, number) for number in self.spilled}
        room = max(int(self._budget.device * _SHARE_FOR_STATES), _NEGLIGIBLE_BYTES) - self._merged
        for number in sorted(large, key=lambda number: large[number].nbytes):
            if large[number].nbytes <= room:
                room -= large[number].nbytes
                self.parts[number] = [large.pop(number).loaded()]
        return large, room // max(1, len(large))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        for folder in [
            *(each.scratch for each in self._overflows.values()),
            *(self._folders if error_type else ()),
        ]:
            folder.remove()

    def _sizes(self) -> dict[int, int]:
        return {
            number: sum(part.nbytes for part in parts) for number, parts in enumerate(self.parts) if parts
        }

    def _merge(self, crew: Crew, choose: Callable[[], list[int]]) -> None:
        """Merge each op's summaries, and spill those that `choose` then names."""
        sweeper = Sweeper(crew.device, self._budget)
        self.parts = self._as_parts(self.for_each(crew, lambda number, summary: summary))
        list(crew.map(self._spill, choose(), 1))
        self._held = self._merged = sum(self._sizes().values())
        sweeper.finish()

    def _as_parts(self, merged: dict[int, Table]) -> list[list[Table]]:
        return [[merged[number]] if number in merged else [] for number in range(len(self._ops))]

    def _largest(self) -> list[int]:
        """The ops whose summaries must go for the others to fit."""
        sizes = {number: size for number, size in self._sizes().items() if self._keys(number)}
        staying = sorted(sizes, key=sizes.__getitem__)
        room = max(self._budget.device * _SHARE_FOR_MERGED, _NEGLIGIBLE_BYTES)
        totals = accumulate(sizes[number] for number in staying)
        return [number for number, total in zip(staying, totals, strict=True) if total > room]

    def _keys(self, number: int) -> Unit:
        return self._ops[number].summary_keys(self.parts[number][0])

    def _spill(self, number: int) -> None:
        keys, summary = self._keys(number), self.parts[number].pop()
        if number not in self._overflows:
            self._overflows[number] = _Overflow(keys, summary)
        overflow = self._overflows[number]
        overflow.pieces += spill_table(overflow.scratch, overflow.schema, summary)

    def _merged_on_disk(self, crew: Crew, number: int) -> LargeTable:
        op, overflow = self._ops[number], self._overflows[number]
        store = Spilled(overflow.schema, Provenance(), overflow.pieces, overflow.scratch)
        table = LargeTable(
            type(op).__name__, store, range(store.num_rows), crew.device, self._budget, self._folders
        )
        merged = table.merged(overflow.keys, op.merge)
        self._overflows.pop(number).scratch.remove()
        return merged
