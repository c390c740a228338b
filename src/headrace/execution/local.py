"""The executor that works in the calling process, on a pool of threads."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic

import torch

from headrace.execution.aggregation import Aggregation
from headrace.execution.exchange import Exchange, exchanged
from headrace.execution.executor import Executor, Item, Job, Result, Scan, Subject
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.execution.summary_buffer import SummaryBuffer
from headrace.io.source import Source
from headrace.runtime.memory import budget_for
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import core_count


@dataclass(frozen=True)
class LocalExecutor(Executor):
    """Does all the work itself, on `device` and within `memory_limit`."""

    device: torch.device
    memory_limit: int | None

    @property
    def description(self) -> str:
        return str(self.device)

    @property
    def driver_device(self) -> torch.device:
        return self.device

    @property
    def max_shares(self) -> int:
        return 1

    def context(self) -> WorkerContext:
        """This process, with a budget from the memory that is free now."""
        return WorkerContext(self.description, self.device, budget_for(self.device, self.memory_limit))

    def workers(self) -> list[WorkerContext]:
        is_gpu = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if is_gpu else f"{core_count()} cores"
        return [self.context()._replace(name=name)]

    def job(self, label: str, subject: Subject) -> AbstractContextManager[Job[Subject]]:
        return nullcontext(_LocalJob(self, subject))

    def call(self, label: str, work: Callable[[Scratch | None], Result]) -> Result:
        return work(None)

    def scan(self, columns: SourceColumns) -> AbstractContextManager[Scan]:
        return columns.start_pass(self.context(), columns.rows)

    def exchange(self, exchange: Exchange, columns: SourceColumns) -> Source:
        return exchanged(exchange, columns.source, columns.start_pass(self.context(), columns.rows))

    def aggregate(self, aggregation: Aggregation, columns: SourceColumns) -> list[Any]:
        # The decoded chunks are kept, since a transform of the same rows usually follows.
        scan = columns.start_pass(self.context(), columns.rows, keep=True)
        with SummaryBuffer(aggregation, self.device, scan.budget) as buffer:
            buffer.add_pass(scan)
            return buffer.finished()

    def check_reads_frames(self) -> None:
        """They are in this process."""


@dataclass(frozen=True)
class _LocalJob(Generic[Subject]):
    executor: LocalExecutor
    subject: Subject

    def map(
        self,
        work: Callable[[Subject, WorkerContext, Item], Result],
        items: Sequence[Item],
        rows: Callable[[Item], int] | None = None,
    ) -> list[Result]:
        return [work(self.subject, self.executor.context(), item) for item in items]

    def map_rows(
        self,
        work: Callable[[Subject, WorkerContext, Sequence[range]], Result],
        columns: SourceColumns,
        rows: Sequence[range],
        *,
        in_lockstep: bool = False,
    ) -> list[Result]:
        return self.map(work, [rows])
