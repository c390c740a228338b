"""The Executor: what runs work over rows, in this process, on torchrun's ranks or on Dask's workers.

Callers describe the work and never ask which executor they have. Under torchrun every rank runs the same
program, so every rank makes the same calls, and each gets the whole result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch

from headrace.execution.aggregation import Aggregation
from headrace.execution.exchange import Exchange
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.io.source import Source
from headrace.runtime.scratch import Scratch
from headrace.table import Table

Subject = TypeVar("Subject")
Shared = TypeVar("Shared", covariant=True)
Item = TypeVar("Item")
Result = TypeVar("Result")


class Scan(Protocol):
    """A pass over all the rows, whose results come to this process. They must hold no tensors."""

    def map(
        self, description: str, work: Callable[[Table, int], Result], names: Sequence[str] | None = None
    ) -> Iterable[Result]:
        """`work(table, first_row)` for each chunk, in order. It may need only the columns `names`."""


class Job(Protocol[Shared]):
    """Tasks about one subject, which each worker gets once. Tasks and results must be fit to pickle."""

    def map(
        self,
        work: Callable[[Shared, WorkerContext, Item], Result],
        items: Sequence[Item],
        rows: Callable[[Item], int] | None = None,
    ) -> list[Result]:
        """`work(subject, worker, item)` for each item, in order. `rows(item)` counts toward the progress."""

    def map_rows(
        self,
        work: Callable[[Shared, WorkerContext, Sequence[range]], Result],
        columns: SourceColumns,
        rows: Sequence[range],
        *,
        in_lockstep: bool = False,
    ) -> list[Result]:
        """Divide `rows` of `columns` into shares, and give `work(subject, worker, share)` for each, in order.

        Each of torchrun's ranks gets exactly one share, which may be empty. Work that runs `in_lockstep`
        has collectives of its own, and must itself tell the other ranks if it fails.
        """


class Executor(ABC):
    """Where a dataset's work runs."""

    @property
    @abstractmethod
    def description(self) -> str:
        """Where that is, for messages."""

    @property
    @abstractmethod
    def driver_device(self) -> torch.device:
        """The device for what the calling process itself computes beside the work."""

    @property
    @abstractmethod
    def max_shares(self) -> int:
        """The most shares that it is worth cutting a job into beforehand."""

    @abstractmethod
    def workers(self) -> list[WorkerContext]:
        """The device and budget of each process that would work for this caller."""

    @abstractmethod
    def job(self, label: str, subject: Subject) -> AbstractContextManager[Job[Subject]]:
        """Divide work among the processes. `label` names it to the user."""

    @abstractmethod
    def call(self, label: str, work: Callable[[Scratch | None], Result]) -> Result:
        """Run `work` where rows are read. It gets a folder for its files if other processes read them."""

    @abstractmethod
    def scan(self, columns: SourceColumns) -> AbstractContextManager[Scan]: ...

    @abstractmethod
    def exchange(self, exchange: Exchange, columns: SourceColumns) -> Source:
        """Bring the rows of each key together, and hold what the exchange makes of them."""

    @abstractmethod
    def aggregate(self, aggregation: Aggregation, columns: SourceColumns) -> list[Any]:
        """Summarise all the rows, and return what each of the aggregation's combiners finishes with."""

    @abstractmethod
    def check_reads_frames(self) -> None:
        """Refuse now if the work could not read a frame in this process's memory."""
