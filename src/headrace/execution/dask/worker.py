"""What runs in a worker: it finds its device and budget, and then takes one task at a time."""

import os
import pickle
import threading
import warnings
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import dask
import psutil
import torch
from distributed import get_worker, warn

from headrace.errors import HeadraceError
from headrace.execution.dask.cache import cache_for
from headrace.execution.dask.packing import Frames, Label, packed
from headrace.execution.dask.tasks import Parts, SentOnce, beside_statistics
from headrace.execution.passes import WorkerContext
from headrace.runtime.allocators import return_freed_memory
from headrace.runtime.device import CPU, WORKER_DEVICE, DeviceLike, bind_device, resolve_device
from headrace.runtime.memory import Budget, budget_for, format_size, work_within
from headrace.runtime.threads import ThreadPool, core_count, share_cores

# Of the room that is left before Dask steps in. Work may exceed its budget by a quarter.
_SHARE_OF_ROOM = 0.75
_SHARE_BEFORE_SWEEP = 0.5
# What the compiler and the kernels take once they are loaded.
_KERNEL_BYTES = 120 * 10**6
_MIN_BUDGET = 16 * 10**6

# A budget is for the whole process, however many threads Dask gives it.
_turn = threading.Lock()


class JobSettings(NamedTuple):
    """What a task must know of its job. The last of the `labels` is the subject, after its statistics."""

    device: DeviceLike
    memory_limit: int | None
    labels: Sequence[Label]
    statistics_bytes: int


class Held(NamedTuple):
    """A task's copy of statistics that the worker `holder` keeps for later jobs."""

    label: Label
    frames: Frames
    holder: str


def find_context(settings: bytes) -> Frames:
    with _turn:
        return packed(_context(*pickle.loads(settings)))


def run_task(call: bytes, *inputs: Parts) -> Frames | Parts:
    """All but `inputs` and a result that stays are pickled, so that Dask does not look into them."""
    with _turn:
        job, work, arguments, stays, prepares = pickle.loads(call)
        whole = _context(job.device, job.memory_limit)
        try:
            with warnings.catch_warnings(record=True) as caught:
                *statistics, subject = cache_for(job.labels[-1]).open(job.labels)
                if prepares:
                    _prepare(statistics, whole)
                context = beside_statistics(whole, job.statistics_bytes)
                result = work(subject, context, *arguments, *(each.by_key for each in inputs))
            # The user sees the client's output, and not the worker's log.
            for each in (each for each in caught if each.category is UserWarning):
                warn(str(each.message))
            return result if stays else packed(result)
        finally:
            limit = get_worker().memory_manager.memory_limit
            if limit and _resident_bytes() > limit * _SHARE_BEFORE_SWEEP:
                return_freed_memory(CPU)


def note_of(parts: Parts) -> Frames:
    return packed(parts.note)


def picked(parts: Parts, keys: Collection[Any]) -> Parts:
    return Parts({key: parts.by_key[key] for key in keys})


def hold(label: Label, statistics: SentOnce) -> Held:
    """In a task, keep its result where the other workers will fetch it."""
    frames = cache_for(label).held[label] = packed(statistics)
    return Held(label, frames, get_worker().address)


def _prepare(statistics: Sequence[object], worker: WorkerContext) -> None:
    """Side by side. The chunks of a pass would all wait for one index after the other."""

    def prepare(item: SentOnce) -> None:
        work_within(worker.budget)
        item.prepare(worker.device)

    items = [each for each in statistics if isinstance(each, SentOnce)]
    with ThreadPool(worker.device) as pool:
        list(pool.map(prepare, items, len(items)))


def own_device(asked: DeviceLike) -> DeviceLike:
    """The device that this worker was started for, unless another was asked for. Its GPU is its first."""
    own = os.environ.get(WORKER_DEVICE)
    means_own_gpu = own not in (None, "cpu") and str(asked) in ("cuda", "cuda:0", "0")
    return own if asked is None or means_own_gpu else asked


def _context(asked: DeviceLike, memory_limit: int | None) -> WorkerContext:
    address = get_worker().address
    try:
        device = resolve_device(own_device(asked))
    except HeadraceError as error:
        raise HeadraceError(
            f"The worker {address} cannot use device={asked!r}. {error} "
            "Without `device`, each worker uses what it has."
        ) from None
    bind_device(device)
    own, sharers = _own_share(device)
    share_cores(sharers)
    limit = memory_limit or max(own.device, own.host)
    return WorkerContext(
        address, device, Budget(min(own.device, limit), min(own.host, limit)), may_repeat=True
    )


@cache
def _own_share(device: torch.device) -> tuple[Budget, int]:
    """The budget, measured before any work holds memory, and how many such workers the cores allow."""
    worker = get_worker()
    share_cores(None)
    free, sharers = budget_for(device, None), max(1, core_count() // worker.state.nthreads)
    if device.type == "cuda":
        # dask-cuda gives a worker one thread, and a GPU needs several to read and write for it.
        sharers = min(sharers, torch.cuda.device_count())
    host = free.host // sharers
    if limit := (manager := worker.memory_manager).memory_limit:
        # By default Dask pauses a worker at 80% of its limit, and kills it at 95%.
        fractions = manager.memory_pause_fraction, dask.config.get("distributed.worker.memory.terminate")
        share, taken = min(filter(None, fractions), default=1.0), _resident_bytes() + _KERNEL_BYTES
        host = min(free.host, int((limit * share - taken) * _SHARE_OF_ROOM))
        if host < _MIN_BUDGET:
            raise HeadraceError(
                f"The worker {worker.address} has a memory limit of {format_size(limit)}, and takes "
                f"{format_size(taken)} before any work. Give it at least "
                f"{format_size((taken + 4 * _MIN_BUDGET) / share)}."
            )
    if device.type == "cpu":
        return Budget(host, host), sharers
    free_bytes, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device.index) * total
    return Budget(int(free.device * min(1.0, allowed / max(1, free_bytes))), host), sharers


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss
