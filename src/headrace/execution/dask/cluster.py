"""Dask clients: for workers that are started on this machine, or for a scheduler that runs elsewhere."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import torch

from headrace.errors import HeadraceError
from headrace.execution.dask.executor import distributed
from headrace.runtime.cgroups import cgroup_room
from headrace.runtime.device import WORKER_DEVICE
from headrace.runtime.threads import core_count

if TYPE_CHECKING:
    from distributed import Client

_LOOPBACK = "127.0.0.1"
_THREADS_PER_CPU_WORKER = 4
_SECONDS_TO_CONNECT = 10


class WorkerSpec(NamedTuple):
    """A worker to start. `memory` is Dask's limit on it. It uses the first of `gpus`, or else the CPU."""

    threads: int
    memory: int | str
    gpus: Sequence[str] = ()


def local_cluster() -> Client:
    """Start a Dask worker for each GPU, or CPU workers if there is none, and return their client.

    They listen only on loopback, and stop when the client is closed. Workers import the main script, so
    call this under `if __name__ == "__main__":`.
    """
    gpus, cores = visible_gpus(), core_count()
    count = len(gpus) or min(cores, max(2, cores // _THREADS_PER_CPU_WORKER))
    memory = min(filter(None, [psutil.virtual_memory().total, cgroup_room()])) // count
    return start_workers(
        [WorkerSpec(max(1, cores // count), memory, gpus[first : first + 1]) for first in range(count)]
    )


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Counting them opens no CUDA context."""
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))


def start_workers(specs: Sequence[WorkerSpec]) -> Client:
    """A scheduler in this process, and a process for each worker. They start side by side."""
    library = distributed()
    import dask

    # Dask serves a few pages over HTTP even without a dashboard.
    private = {"host": _LOOPBACK, "dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}

    def worker(spec: WorkerSpec) -> dict[str, Any]:
        # Dask sets these after the worker has imported the main script. If that has asked CUDA anything,
        # CUDA_VISIBLE_DEVICES comes too late, so it cannot be what gives each worker its own GPU.
        environment = {WORKER_DEVICE: "cpu", "CUDA_VISIBLE_DEVICES": ""}
        if spec.gpus:
            environment = {WORKER_DEVICE: f"cuda:{visible_gpus().index(spec.gpus[0])}"}
        own = {"nthreads": spec.threads, "memory_limit": spec.memory, "env": environment}
        return {"cls": library.Nanny, "options": private | own | {"silence_logs": logging.CRITICAL}}

    settings = {
        # Dask would otherwise set OMP_NUM_THREADS=1 in this process too, and slow the workers' allocator.
        "distributed.nanny.pre-spawn-environ": {},
        # Jobs place their own tasks, and a stolen one would drag its inputs along.
        "distributed.scheduler.work-stealing": False,
        # Only a dashboard would show the samples, and taking them holds the GIL.
        "distributed.worker.profile.enabled": False,
    }
    with dask.config.set(settings):
        cluster = library.SpecCluster(
            workers=dict(enumerate(map(worker, specs))),
            scheduler={"cls": library.Scheduler, "options": private | {"port": 0}},
            silence_logs=logging.CRITICAL,
        )

    # A client is closed again when it is collected, and a cluster whose first close failed may then hang.
    once = ExitStack()
    once.callback(cluster.close)

    class OwningClient(library.Client):  # type: ignore[misc, name-defined]
        def close(self, *arguments: Any, **options: Any) -> Any:
            with once:
                return super().close(*arguments, **options)

    client: Client = OwningClient(cluster, set_as_default=False, direct_to_workers=True)
    client.wait_for_workers(len(specs))
    return client


@contextmanager
def connected(scheduler: str | None) -> Iterator[Client | None]:
    """A client of the scheduler at this address, or None without one."""
    if scheduler is None:
        yield None
        return
    try:
        client = distributed().Client(scheduler, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise HeadraceError(
            f"No Dask scheduler answers at {scheduler}: {error}. Give the address that it printed."
        ) from error
    with client:
        yield client
