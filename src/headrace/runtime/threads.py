"""A pool of threads that are all bound to one device.

Two levels share the pool: `ThreadPool.submit` runs whole chunks, and inside a chunk `spread` lets idle
threads help with its columns or files. So one wide chunk and many narrow ones both fill the cores.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import torch

from headrace.distributed.world import allotted_cores, current_world
from headrace.errors import HeadraceError
from headrace.runtime.cgroups import cgroup_cores
from headrace.runtime.cuda_driver import new_stream
from headrace.runtime.device import bind_device, check_usable, is_usable, synchronize
from headrace.runtime.forking import ForkSafeLock

Item = TypeVar("Item")
Result = TypeVar("Result")

# Enough for one chunk's copy to overlap another's kernels. More would only contend for the GIL.
GPU_STREAMS = 4
# A task may itself be waiting for the thread that forks, so a fork cannot wait for tasks for ever.
_MAX_SECONDS_BEFORE_FORK = 30.0

_this_thread = threading.local()
_open_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()
_unfinished: set[Future[Any]] = set()
_sharers: int | None = None


def share_cores(sharers: int | None) -> None:
    """Say how many processes share this one's cores, where no launcher does. None undoes it."""
    global _sharers
    _sharers = sharers


def core_count() -> int:
    """This rank's or worker's share of the cores that the process may run on, and of its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    of_all_ranks = allotted_cores() or cores
    own = min(of_all_ranks, cgroup_cores() or of_all_ranks) // current_world().local_size
    return max(1, min(cores, own) // (_sharers or 1))


def parallel_chunks(device: torch.device) -> int:
    """The number of chunks worth working on at once."""
    return core_count() if device.type == "cpu" else GPU_STREAMS


class ThreadPool:
    """The threads of one pass over the data, bound to one device. Closing it leaves none behind.

    A fork waits for the tasks that are under way, and the child goes on with new threads.
    """

    def __init__(self, device: torch.device) -> None:
        check_usable(device)
        self.device = device
        self._cores = core_count()
        self._turn_to_launch = ForkSafeLock()
        self.streams = [] if device.type == "cpu" else _streams(device)
        self._unclaimed: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
        for stream in self.streams:
            self._unclaimed.put(stream)
        self._make_executors()
        _open_pools.add(self)

    def submit(self, work: Callable[[Item], Result], item: Item) -> Future[Result]:
        """Run `work(item)` on the device. Its kernels may still be queued when it returns."""
        check_usable(self.device)
        return _tracked(self._chunks.submit(work, item))

    def submit_host(self, work: Callable[[Item], Result], item: Item) -> Future[Result]:
        """Run `work(item)`, which launches nothing on a GPU, without holding up a stream."""
        check_usable(self.device)
        return _tracked(self._host.submit(work, item))

    def map(self, work: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
        """Yield finished results in order, working on at most `ahead` items at once.

        Each task waits for its stream before it lets go of its item and result. That is what makes
        it safe for tensors to pass between the pool's streams.
        """

        def finished(item: Item) -> Result:
            try:
                return work(item)
            finally:
                synchronize(self.device)

        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.submit(finished, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        # The collector may run a loader's finaliser in one of these threads, which cannot join itself.
        join = getattr(_this_thread, "pool", None) is not self
        _open_pools.discard(self)
        self._chunks.shutdown(wait=join, cancel_futures=True)
        self._host.shutdown(wait=join, cancel_futures=True)
        for stream in self.streams if is_usable(self.device) else ():
            stream.synchronize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _make_executors(self) -> None:
        self._chunks = self._host = ThreadPoolExecutor(self._cores, "headrace-host", self._start_host_thread)
        if self.streams:
            self._chunks = ThreadPoolExecutor(GPU_STREAMS, "headrace-gpu", self._start_gpu_thread)

    def _start_host_thread(self) -> None:
        bind_device(self.device)
        _this_thread.pool = self
        _run_torch_ops_serially()

    def _start_gpu_thread(self) -> None:
        self._start_host_thread()
        torch.cuda.set_stream(self._unclaimed.get())

    def _spread(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        results: dict[int, Result] = {}
        errors: dict[int, BaseException] = {}
        unclaimed = deque(enumerate(items))
        # A cancelled helper stays in the pool's queue for a while, and must not keep the data alive.
        shared = [work]

        def drain() -> None:
            while not errors:
                try:
                    index, item = unclaimed.popleft()
                except IndexError:
                    return
                try:
                    results[index] = shared[0](item)
                except BaseException as error:
                    errors[index] = error

        helpers = []
        with suppress(RuntimeError):  # The thread pool is closing: finish alone.
            for _ in range(min(len(items), self._cores) - 1):
                helpers.append(self._host.submit(drain))
        drain()
        wait([helper for helper in helpers if not helper.cancel()])
        shared.clear()
        if errors:
            try:
                raise errors[min(errors)]
            finally:
                errors.clear()  # Their tracebacks refer to this dict, and hold the tasks' buffers.
        return [results.pop(index) for index in range(len(items))]


def spread(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`[work(item) for item in items]` for host work, with help from the thread pool this thread is in."""
    pool: ThreadPool | None = getattr(_this_thread, "pool", None)
    return pool._spread(work, items) if pool and len(items) > 1 else [work(item) for item in items]


def spread_on(device: torch.device, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `spread` for work on `device`. On a GPU it stays in this thread, and so on one stream.

    There the pool's threads take turns. Every torch call lets go of the GIL, and handing that back and
    forth between threads takes several times as long as the calls do.
    """
    pool: ThreadPool | None = getattr(_this_thread, "pool", None)
    if device.type == "cpu" or pool is None or len(items) <= 1:
        return spread(work, items)
    with pool._turn_to_launch:
        return [work(item) for item in items]


def on_all_cores(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `spread`, from any thread: outside a thread pool it starts one."""
    if len(items) <= 1 or hasattr(_this_thread, "pool"):
        return spread(work, items)
    with ThreadPool(torch.device("cpu")) as pool:
        return list(pool.map(work, items, ahead=4 * core_count()))


def _tracked(future: Future[Result]) -> Future[Result]:
    _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    return future


def _finish_tasks() -> None:
    # A task that is cut off may hold any library's lock, such as that of a module that it is importing.
    if not hasattr(_this_thread, "pool"):
        wait(_unfinished.copy(), _MAX_SECONDS_BEFORE_FORK)


def _restart_pools() -> None:
    for pool in _open_pools:
        pool.streams = []  # A child cannot use them, even to wait for them.
        pool._make_executors()
    while _unfinished:
        lost = _unfinished.pop()
        Future.__init__(lost)  # A thread that is gone may hold its lock.
        lost.set_exception(
            HeadraceError(
                "This pass over the data was still reading when the process was forked, so it cannot go on "
                "in the child. Start a new pass there, or use multiprocessing's 'spawn' method."
            )
        )


# Hooks run before a fork in reverse order, so the tasks end before `forking` takes the compiler from them.
os.register_at_fork(before=_finish_tasks, after_in_child=_restart_pools)


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    # PyTorch pools freed memory by stream, so fresh streams would allocate afresh on every pass.
    return [new_stream(device) for _ in range(GPU_STREAMS)]


def _run_torch_ops_serially() -> None:
    # The thread pool already fills the cores. torch.set_num_threads would also change the caller's threads;
    # these two settings belong to this thread alone.
    torch.get_num_threads()  # PyTorch applies its own default on a thread's first call.
    for setter in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
        with suppress(OSError, AttributeError):
            getattr(ctypes.CDLL(torch._C.__file__), setter)(1)
