"""The executor that works on a Dask client's workers. It imports Dask only when it is used."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch

from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, install_hint
from headrace.execution.aggregation import Aggregation
from headrace.execution.exchange import Exchange
from headrace.execution.executor import Executor, Result, Scan
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.io.source import Source
from headrace.runtime.device import CPU, DeviceLike
from headrace.runtime.scratch import Scratch
from headrace.table import Table

if TYPE_CHECKING:
    from headrace.execution.dask.jobs import DaskJob

# Beyond this, a task writes several files.
_MAX_TASKS = 4096

_inherited_clients: WeakSet[Any] = WeakSet()


def _note_fork() -> None:
    """A forked child has its parent's clients, but not the threads that serve them."""
    client_class = getattr(sys.modules.get("distributed"), "Client", None)
    _inherited_clients.update(getattr(client_class, "_instances", ()))


os.register_at_fork(after_in_child=_note_fork)


def distributed() -> ModuleType:
    try:
        return import_module("distributed")
    except ImportError as error:
        raise HeadraceError(f"A cluster needs Dask. {install_hint('dask')}") from error


def check_client(client: Any) -> None:
    if not isinstance(client, distributed().Client) or client.asynchronous:
        raise HeadraceError(
            f"client must be a blocking Dask client, not {type(client).__name__}. "
            "Pass hr.local_cluster(), or distributed.Client(address)."
        )
    if current_world().size > 1:
        raise HeadraceError(
            "Under torchrun the ranks share the work, so a Dataset takes no client. "
            "Leave it out, or use it from a plain process."
        )


@dataclass(frozen=True)
class DaskExecutor(Executor):
    """Sends the work to workers, each of which resolves `device` and applies `memory_limit` for itself."""

    client: Any
    device: DeviceLike
    memory_limit: int | None

    @property
    def description(self) -> str:
        return "the client's workers"

    @property
    def driver_device(self) -> torch.device:
        return CPU

    @property
    def max_shares(self) -> int:
        return _MAX_TASKS

    def workers(self) -> list[WorkerContext]:
        with self.job("Inspecting", None) as job:
            return job.workers()

    def job(self, label: str, subject: object) -> DaskJob:
        from headrace.execution.dask.jobs import DaskJob

        if self.client in _inherited_clients:
            raise HeadraceError(
                "The dataset's client was connected before this process was forked, and would never answer. "
                "Connect another here, or start the process with multiprocessing's 'spawn'."
            )
        if self.client.status != "running":
            raise HeadraceError(
                f"The dataset's client is {self.client.status}. "
                "Make the Dataset again, with an open client or with none."
            )
        return DaskJob(self.client, self.device, self.memory_limit, label, subject)

    def call(self, label: str, work: Callable[[Scratch | None], Result]) -> Result:
        with self.job(label, (work, scratch := Scratch())) as job, scratch.removed_on_error():
            result: Result = job.map(_called, [None])[0]
        return result

    def scan(self, columns: SourceColumns) -> AbstractContextManager[Scan]:
        return nullcontext(_DaskScan(self, columns))

    def exchange(self, exchange: Exchange, columns: SourceColumns) -> Source:
        from headrace.execution.dask.exchange import exchange_on_workers

        return exchange_on_workers(self.job, exchange, columns.source, columns.schema)

    def aggregate(self, aggregation: Aggregation, columns: SourceColumns) -> list[Any]:
        from headrace.execution.dask.aggregate import aggregate_on_workers

        return aggregate_on_workers(self.job, aggregation, SourceColumns(columns.source, aggregation.names))

    def check_reads_frames(self) -> None:
        raise HeadraceError(
            "A frame is in this process's memory, where the client's workers cannot read it. "
            "Leave out `client`, or write it with hr.Dataset(frame).to_parquet(path) and give that path."
        )


@dataclass(frozen=True)
class _DaskScan:
    executor: DaskExecutor
    columns: SourceColumns

    def map(
        self, description: str, work: Callable[[Table, int], Result], names: Sequence[str] | None = None
    ) -> list[Result]:
        columns = self.columns if names is None else SourceColumns(self.columns.source, names)
        with self.executor.job(description, (columns, work)) as job:
            return [result for results in job.over_rows(columns, columns.rows, _mapped) for result in results]


def _called(
    subject: tuple[Callable[[Scratch], Result], Scratch], worker: WorkerContext, item: None
) -> Result:
    work, scratch = subject
    return work(scratch)


def _mapped(
    subject: tuple[SourceColumns, Callable[[Table, int], Result]], worker: WorkerContext, rows: range
) -> list[Result]:
    columns, work = subject
    with columns.start_pass(worker, rows) as scan:
        return list(scan.map("Reading", work))
