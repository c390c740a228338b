"""What a task is given, and where it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class SentOnce:
    """Something large that never changes, which a worker keeps from one job to the next."""

    def by_reference(self) -> tuple[Any, ...] | None:
        """What `__reduce__` would give for a copy that uses this one's spill files, if it has any."""
        return None


class WorkerTask(NamedTuple):
    """A worker calls `work(the job's subject, its place, *arguments, *the values of inputs)`.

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
