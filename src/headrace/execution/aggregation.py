"""An aggregation: several statistics that one pass over the rows computes together.

Each chunk gives a summary for each statistic. A summary is a table, so an executor can measure, send and
spill it, and summaries merge in any grouping, so every executor gets the same result.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from headrace.execution.large_table import LargeTable
from headrace.table import Table


class Combiner(Protocol):
    """How the summaries of one statistic become its result."""

    @property
    def label(self) -> str:
        """Its name in messages."""

    @property
    def can_spill(self) -> bool:
        """Whether its summaries may be divided by key. Only then are the methods from `keys` on called."""

    @property
    def is_same_on_every_rank(self) -> bool:
        """Whether one rank's result can stand for those of the others."""

    def merge(self, summaries: Table) -> Table:
        """One summary from several that stand end to end. It runs at least once before `finish`."""

    def finish(self, summary: Table) -> Any: ...

    def keys(self, summary: Table) -> Sequence[str]:
        """The columns by which `merge` joins rows. With none, this summary stays in memory."""

    def merge_sorted(self, summaries: Table) -> Table:
        """`merge`, with the result in ascending order of key."""

    def finish_sorted(self, summary: Table) -> Any:
        """`finish` for results of `merge_sorted` over ascending ranges of keys, which stand end to end."""

    def finish_large(self, summary: LargeTable, room: int) -> Any:
        """`finish` for a merged summary on disk. The result may keep `room` bytes of it in memory."""


class Aggregation(Protocol):
    """The statistics of one pass. A statistic is known by its place among the `combiners`."""

    @property
    def names(self) -> Sequence[str]:
        """The columns that `summarise` reads."""

    @property
    def combiners(self) -> Sequence[Combiner]: ...

    def summarise(self, chunk: Table) -> list[Table]:
        """Each statistic's summary of a chunk, which may be empty."""
