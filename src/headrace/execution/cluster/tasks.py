"""What a task is given, and where it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from headrace.execution.kept import KeptChunks
from headrace.execution.passes import Pass
from headrace.formats.source import Source
from headrace.runtime.memory import Budget


class SentOnce:
    """Something large that never changes, which a worker keeps from one job to the next."""

    def by_reference(self) -> tuple[Any, ...] | None:
        """What `__reduce__` would give for a copy that uses this one's spill files, if it has any."""
        return None


class Place(NamedTuple):
    """A worker, with the device and the budget that it has found for itself."""

    address: str
    device: torch.device
    budget: Budget


class Task(NamedTuple):
    """A worker calls `work(the job's subject, its place, *arguments, *the values of inputs)`.

    It `needs` so many bytes at once. With `stays`, the result is left on the worker.
    """

    work: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    inputs: Sequence[Any] = ()
    needs: int = 0
    rows: int = 0
    stays: bool = False


class Left(NamedTuple):
    """A result that stays on a worker. Dask makes it again if that worker is lost."""

    future: Any
    address: str


@dataclass(frozen=True)
class Columns:
    """Some columns of a source, which any worker can read."""

    source: Source
    names: Sequence[str]

    def start_pass(self, place: Place, rows: range, *, most_rows: int | None = None) -> Pass:
        kept = KeptChunks(self.source)
        return Pass(self.source, kept, self.names, rows, place.device, place.budget, most_rows=most_rows)

    def estimated_bytes(self, rows: range) -> int:
        return sum(self.source.decoded_bytes(self.source.spans(rows), self.names)) if rows else 0
