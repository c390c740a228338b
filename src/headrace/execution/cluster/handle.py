"""A dataset's client, with what it asks of the workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.errors import HeadraceError
from headrace.execution.cluster.tasks import Columns, Place, Task
from headrace.runtime.device import DeviceLike
from headrace.runtime.world import current_world
from headrace.table import Table

if TYPE_CHECKING:
    from headrace.execution.cluster.jobs import Job

Result = TypeVar("Result")


def distributed() -> ModuleType:
    try:
        return import_module("distributed")
    except ImportError as error:
        raise HeadraceError("A cluster needs Dask. Install it with the extra 'headrace[dask]'.") from error


@dataclass(frozen=True)
class Cluster:
    """Each worker resolves `device` for itself, and uses no more than `memory_limit`."""

    client: Any
    device: DeviceLike
    memory_limit: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.client, distributed().Client) or self.client.asynchronous:
            raise HeadraceError(
                f"client must be a blocking Dask client, not {type(self.client).__name__}. "
                "Pass hr.local_cluster(), or distributed.Client(address)."
            )
        if current_world().size > 1:
            raise HeadraceError(
                "Under torchrun the ranks share the work, so a Dataset takes no client. "
                "Leave it out, or use it from a plain process."
            )

    def job(self, label: str, subject: object) -> Job:
        from headrace.execution.cluster.jobs import Job

        if self.client.status != "running":
            raise HeadraceError(
                f"The dataset's client is {self.client.status}. "
                "Make the Dataset again, with an open client or with none."
            )
        return Job(self.client, self.device, self.memory_limit, label, subject)

    def call(self, label: str, work: Callable[[], Result]) -> Result:
        """`work()` on one worker."""
        with self.job(label, work) as job:
            result: Result = job.run([Task(_called)])[0]
        return result


@dataclass(frozen=True)
class ClusterPass:
    """Maps like a `Pass`, on the workers. The results come to this process, so they hold no tensors."""

    cluster: Cluster
    columns: Columns
    rows: range

    def map(
        self, description: str, work: Callable[[Table, int], Result], names: Sequence[str] | None = None
    ) -> list[Result]:
        columns = self.columns if names is None else Columns(self.columns.source, names)
        with self.cluster.job(description, (columns, work)) as job:
            return [result for results in job.over_rows(columns, self.rows, _mapped) for result in results]


def _called(work: Callable[[], Result], place: Place) -> Result:
    return work()


def _mapped(
    subject: tuple[Columns, Callable[[Table, int], Result]], place: Place, rows: range
) -> list[Result]:
    columns, work = subject
    with columns.start_pass(place, rows) as scan:
        return list(scan.map("Reading", work))
