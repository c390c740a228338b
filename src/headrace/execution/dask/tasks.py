"""The tasks that a Dask worker is given, and how rows are split into them."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from headrace.execution.passes import SourceColumns, WorkerContext


class SentOnce:
    """Something large that never changes, which a worker keeps from one job to the next."""

    def by_reference(self) -> tuple[Any, ...] | None:
        """What `__reduce__` would give for a copy that uses this one's spill files, if it has any."""
        return None


class WorkerTask(NamedTuple):
    """One call on a worker: `work(the job's subject, its context, *arguments, *the values of inputs)`.

    It `needs` so many bytes at once. With `stays`, the result is left on the worker.
    """

    work: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    inputs: Sequence[Any] = ()
    needs: int = 0
    rows: int = 0
    stays: bool = False


class RemoteResult(NamedTuple):
    """A result that stays on a worker. Dask makes it again if that worker is lost."""

    future: Any
    address: str


# More tasks even out the end of a job, and each costs a round trip and a summary to merge.
_TASKS_PER_WORKER = 3
_MAX_BYTES = 2 << 30
_MIN_ROWS = 1 << 14
# A task's result is held whole, and may be larger than the rows that it came from.
_SHARE_OF_BUDGET = 0.25


class RowSplitter:
    """Splits rows into tasks as workers ask for them, each to the size of the worker that asks."""

    def __init__(self, columns: SourceColumns, rows: range, workers: int) -> None:
        self.left = rows
        self._bounds = list(accumulate(columns.source.segment_rows, initial=0))
        self._row_bytes = columns.estimated_bytes(rows) // max(1, len(rows)) + 1
        even = -(-len(rows) // (workers * _TASKS_PER_WORKER))
        self._max_rows = min(even, _MAX_BYTES // self._row_bytes)

    def cut(self, worker: WorkerContext, speed: float) -> range:
        """The next rows for a worker that has `speed` times that of the fastest."""
        affordable = int(worker.budget.smallest * _SHARE_OF_BUDGET) // self._row_bytes
        count = max(1, min(affordable, max(_MIN_ROWS, int(self._max_rows * speed))))
        # Both parts of a cut row group would decode its dictionaries.
        whole = self._bounds[bisect_right(self._bounds, self.left.start + count) - 1] - self.left.start
        count = whole if 2 * whole > count else count
        rows, self.left = self.left[:count], self.left[count:]
        return rows
