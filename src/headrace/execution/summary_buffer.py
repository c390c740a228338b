"""The summaries of an aggregation as they arrive: merged as they pile up, and spilled if they must be."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self, TypeVar
from weakref import WeakSet

import pyarrow as pa
import torch

from headrace.execution.aggregation import Aggregation
from headrace.execution.large_table import LargeTable
from headrace.execution.passes import Pass
from headrace.execution.spill import SpillBlock, Spilled, spill_table
from headrace.execution.stores import Provenance
from headrace.runtime.allocators import Sweeper
from headrace.runtime.memory import Budget
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema
from headrace.table import Table

Result = TypeVar("Result")

_SHARE_FOR_UNMERGED = 0.1
_MAX_UNMERGED_BYTES = 4 << 30
# Summaries double before they are merged, and merging takes several times their size.
SHARE_FOR_MERGED = 1 / 16
# Finishing takes up to eight times a summary's size, and its index then keeps about twice.
SHARE_FOR_STATES = 1 / 8
_NEGLIGIBLE_BYTES = 1 << 18
# What a summary costs beyond its values, so that millions of tiny ones do not pile up.
_OVERHEAD_BYTES = 4096


class _SpilledSummaries:
    """Merged summaries of one statistic, end to end on disk."""

    def __init__(self, keys: Sequence[str], example: Table) -> None:
        self.keys, self.schema = keys, Schema.from_arrow(example.slice(0, 0).to_arrow().schema)
        self.scratch = Scratch()
        self.blocks: list[SpillBlock] = []


class SummaryBuffer:
    """One process's summaries, within its budget. `parts[i]` are those of statistic i that are in memory.

    Leaving it removes its own files, and after an error also those of the large tables that it made.
    """

    def __init__(self, aggregation: Aggregation, device: torch.device, budget: Budget) -> None:
        self._aggregation, self._combiners = aggregation, aggregation.combiners
        self._device, self._budget = device, budget
        self.parts: list[list[Table]] = [[] for _ in self._combiners]
        self._overflows: dict[int, _SpilledSummaries] = {}
        self._folders: WeakSet[Scratch] = WeakSet()
        self._held = self._merged = 0

    @property
    def spilled(self) -> list[int]:
        return list(self._overflows)

    def add(self, pool: ThreadPool, summaries: Sequence[Table]) -> None:
        for parts, summary in zip(self.parts, summaries, strict=True):
            parts.append(summary)
            self._held += summary.nbytes + _OVERHEAD_BYTES
        # Waiting until the summaries double keeps the total work of merging linear.
        room = min(self._budget.device * _SHARE_FOR_UNMERGED, _MAX_UNMERGED_BYTES)
        if self._held > max(room, 2 * self._merged):
            self._merge(pool, self._largest)

    def add_pass(self, scan: Pass) -> None:
        """Summarise the rows of `scan`, which it closes."""
        summarise, names = self._aggregation.summarise, self._aggregation.names
        with scan:
            for summaries in scan.map("Fitting", lambda table, _: summarise(table), names):
                self.add(scan.pool, summaries)
            if not scan.rows:
                empty = scan.schema.select(names).empty_table()
                (found,) = scan.pool.map(
                    lambda rows: summarise(Table.from_arrow(rows, self._device)), [empty], 1
                )
                self.add(scan.pool, found)

    def to_arrow(self) -> dict[int, pa.Table]:
        """Each statistic's merged summary, on the host."""
        with ThreadPool(self._device) as pool:
            for number, large in self._settle(pool)[0].items():
                self.parts[number] = [large.loaded()]
            return self._for_each(pool, lambda _, summary: summary.to_arrow())

    def settled(self) -> dict[int, pa.Table | LargeTable]:
        """As `to_arrow`, but a summary that does not fit stays on disk."""
        with ThreadPool(self._device) as pool:
            large, _ = self._settle(pool)
            return {**large, **self._for_each(pool, lambda _, summary: summary.to_arrow())}

    def finished(self) -> list[Any]:
        """Each statistic's result."""
        with ThreadPool(self._device) as pool:
            large, room = self._settle(pool)
            results = self._for_each(pool, lambda number, summary: self._combiners[number].finish(summary))
        for number in list(large):
            results[number] = self._combiners[number].finish_large(large.pop(number), room)
        return [results[number] for number in range(len(self._combiners))]

    def _for_each(self, pool: ThreadPool, work: Callable[[int, Table], Result]) -> dict[int, Result]:
        """`work(number, merged summary)` for each statistic that has summaries in memory."""

        def run(number: int) -> Result:
            return work(number, self._combiners[number].merge(Table.concat(self.parts[number])))

        # The largest go first, so that no thread is left with a long one at the end.
        sizes = self._sizes()
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        return dict(zip(order, pool.map(run, order, len(order)), strict=True))

    def _settle(self, pool: ThreadPool) -> tuple[dict[int, LargeTable], int]:
        """Merge what was spilled, and take back into `parts` what then fits.

        It returns the other statistics' summaries, and the bytes that each of those may keep in memory.
        """
        if not self._overflows:
            return {}, 0
        self._merge(pool, lambda: [number for number in self.spilled if self.parts[number]])
        large = {number: self._merged_on_disk(pool, number) for number in self.spilled}
        room = max(int(self._budget.device * SHARE_FOR_STATES), _NEGLIGIBLE_BYTES) - self._merged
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

    def _merge(self, pool: ThreadPool, choose: Callable[[], list[int]]) -> None:
        """Merge each statistic's summaries, and spill those that `choose` then names."""
        sweeper = Sweeper(pool.device, self._budget)
        self.parts = self._as_parts(self._for_each(pool, lambda number, summary: summary))
        list(pool.map(self._spill, choose(), 1))
        self._held = self._merged = sum(self._sizes().values())
        sweeper.finish()

    def _as_parts(self, merged: dict[int, Table]) -> list[list[Table]]:
        return [[merged[number]] if number in merged else [] for number in range(len(self._combiners))]

    def _largest(self) -> list[int]:
        """The statistics whose summaries must go for the others to fit."""
        sizes = {number: size for number, size in self._sizes().items() if self._keys(number)}
        staying = sorted(sizes, key=sizes.__getitem__)
        room = max(self._budget.device * SHARE_FOR_MERGED, _NEGLIGIBLE_BYTES)
        totals = accumulate(sizes[number] for number in staying)
        return [number for number, total in zip(staying, totals, strict=True) if total > room]

    def _keys(self, number: int) -> Sequence[str]:
        combiner = self._combiners[number]
        return combiner.keys(self.parts[number][0]) if combiner.can_spill else ()

    def _spill(self, number: int) -> None:
        keys, summary = self._keys(number), self.parts[number].pop()
        if number not in self._overflows:
            self._overflows[number] = _SpilledSummaries(keys, summary)
        overflow = self._overflows[number]
        overflow.blocks += spill_table(overflow.scratch, overflow.schema, summary)

    def _merged_on_disk(self, pool: ThreadPool, number: int) -> LargeTable:
        combiner, overflow = self._combiners[number], self._overflows[number]
        store = Spilled(overflow.schema, Provenance(), overflow.blocks, overflow.scratch)
        table = LargeTable(
            combiner.label, store, range(store.num_rows), pool.device, self._budget, self._folders
        )
        merged = table.merged(overflow.keys, combiner.merge)
        self._overflows.pop(number).scratch.remove()
        return merged
