"""The tasks that a Dask worker is given, and how rows are split into them."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.runtime.memory import Budget


class SentOnce:
    """Something large that never changes, which a worker keeps from one job to the next."""

    def by_reference(self) -> tuple[Any, ...] | None:
        """What `__reduce__` would give for a copy that uses this one's spill files, if it has any."""
        return None

    def prepare(self, device: torch.device) -> None:
        """Build now what work on `device` would otherwise build at its first use."""

    def host_index(self) -> NDArray[Any] | None:
        """What `prepare` builds for the CPU, if a copy in another process can use it as it is."""
        return None

    def use_host_index(self, index: NDArray[Any]) -> None:
        """Take another copy's `host_index`."""


class WorkerTask(NamedTuple):
    """One call on a worker: `work(the job's subject, its context, *arguments, *the values of inputs)`.

    It `needs` so many bytes at once. With `stays` it returns `Parts`, which are left on the worker. It runs
    on the worker `at`, if that is given and is still there.
    """

    work: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    inputs: Sequence[Any] = ()
    needs: int = 0
    rows: int = 0
    stays: bool = False
    at: str | None = None


class Parts(NamedTuple):
    """A result that stays on a worker, of which the client gets only the `note`."""

    by_key: dict[Any, Any]
    note: Any = None


class RemoteResult(NamedTuple):
    """The client's handle on `Parts`. Dask makes them again if their worker is lost."""

    future: Any
    address: str
    note: Any = None


# More tasks even out the end of a job, and each costs a round trip and a summary to merge.
_MAX_TASKS_PER_WORKER, _BYTES_PER_TASK = 3, 64 << 20
_MAX_BYTES = 2 << 30
_MIN_ROWS = 1 << 14
# A task's result is held whole, and may be larger than the rows that it came from.
_SHARE_OF_BUDGET = 0.25
COPIES_OF_STATISTICS = 3
"""Statistics are held with their index."""
_MIN_SHARE_BESIDE_STATISTICS, _MIN_BYTES_BESIDE_STATISTICS = 1 / 8, 16 * 10**6


def beside_statistics(worker: WorkerContext, nbytes: int) -> WorkerContext:
    """The worker with the budget that statistics of this size leave for its tasks."""

    def left(budget: int) -> int:
        least = max(int(budget * _MIN_SHARE_BESIDE_STATISTICS), min(budget, _MIN_BYTES_BESIDE_STATISTICS))
        return max(least, budget - nbytes * COPIES_OF_STATISTICS)

    return worker._replace(budget=Budget(left(worker.budget.device), left(worker.budget.host)))


class RowSplitter:
    """Splits rows into tasks as workers ask for them, each to the size of the worker that asks."""

    stays = False
    """Whether the tasks' results stay on the workers."""

    def __init__(self, columns: SourceColumns, rows: range, workers: int) -> None:
        self.left = rows
        self._bounds = list(accumulate(columns.source.segment_rows, initial=0))
        self._row_bytes = columns.estimated_bytes(rows) // max(1, len(rows)) + 1
        worth = len(rows) * self._row_bytes // (workers * _BYTES_PER_TASK)
        self._tasks_left: float = workers * min(_MAX_TASKS_PER_WORKER, max(1, worth))

    def cut(self, worker: WorkerContext, speed: float) -> range:
        """The next rows for a worker that has `speed` times that of the fastest. With none it is done."""
        even = math.ceil(len(self.left) / max(1, self._tasks_left))
        most = min(self._affordable_rows(worker), _MAX_BYTES // self._row_bytes)
        count = max(1, min(most, max(_MIN_ROWS, int(even * speed))))
        self._tasks_left -= count / max(1, even)
        # Both parts of a cut row group would decode its dictionaries.
        whole = self._bounds[bisect_right(self._bounds, self.left.start + count) - 1] - self.left.start
        count = whole if 2 * whole > count else count
        rows, self.left = self.left[:count], self.left[count:]
        return rows

    def note(self, rows: int, result: Any) -> None:
        """Learn from the result of a task of so many rows."""

    def _affordable_rows(self, worker: WorkerContext) -> int:
        return int(worker.budget.smallest * _SHARE_OF_BUDGET) // self._row_bytes
