"""Which positions of an epoch each rank takes at each step. This is arithmetic alone.

An epoch puts the rows in one order, whatever the number of ranks. A phase divides the positions that
are left evenly among its ranks. Resuming with another world size or batch size starts a new phase, so
the phases so far say exactly which rows have been seen.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Phase(NamedTuple):
    """A stretch of an epoch that was run with one world size and batch size."""

    world_size: int
    batch_size: int
    steps_done: int


@dataclass(frozen=True)
class Schedule:
    """The division of `positions` among ranks and steps."""

    positions: Sequence[range]
    world_size: int
    batch_size: int
    drop_last: bool

    @property
    def steps(self) -> int:
        full, rest = divmod(self._total, self.world_size * self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def rows_before(self, rank: int, step: int) -> int:
        """Batches are full until the rank must save one row for each step that is left."""
        if self.drop_last:
            return step * self.batch_size
        rows = len(self._share(rank))
        return max(min(step, rows), min(step * self.batch_size, rows - (self.steps - step)))

    def batch_sizes(self, rank: int, first_step: int) -> Iterator[int]:
        steps, left = self.steps, self.rows_before(rank, self.steps) - self.rows_before(rank, first_step)
        for step in range(first_step, steps):
            size = min(self.batch_size, max(left - (steps - step - 1), min(left, 1)))
            left -= size
            yield size

    def taken(self, rank: int, first_step: int) -> list[range]:
        """The positions of the rank's batches from `first_step` on."""
        rows = self._share(rank)[self.rows_before(rank, first_step) : self.rows_before(rank, self.steps)]
        return _within(self.positions, rows)

    def left_after(self, steps: int) -> list[range]:
        ranks = range(self.world_size)
        unseen = (self._share(rank)[self.rows_before(rank, steps) :] for rank in ranks)
        return [part for rows in unseen for part in _within(self.positions, rows)]

    @cached_property
    def _total(self) -> int:
        return sum(map(len, self.positions))

    def _share(self, rank: int) -> range:
        return range(self._total * rank // self.world_size, self._total * (rank + 1) // self.world_size)


def schedule_of(phases: Sequence[Phase], num_rows: int, drop_last: bool) -> Schedule:
    """The schedule of the last phase."""
    positions = [range(num_rows)]
    for world_size, batch_size, steps_done in phases[:-1]:
        positions = Schedule(positions, world_size, batch_size, drop_last).left_after(steps_done)
    return Schedule(positions, phases[-1].world_size, phases[-1].batch_size, drop_last)


def _within(parts: Sequence[range], wanted: range) -> list[range]:
    """The items numbered `wanted`, counting through all the parts."""
    found, before = [], 0
    for part in parts:
        if piece := part[max(wanted.start - before, 0) : max(wanted.stop - before, 0)]:
            found.append(piece)
        before += len(part)
    return found
