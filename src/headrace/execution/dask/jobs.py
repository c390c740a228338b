"""A job on Dask. A worker gets its next task when it ends its last, so faster ones take more."""

from __future__ import annotations

import pickle
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import cloudpickle
from distributed import Client, Future, KilledWorker, wait

from headrace.errors import HeadraceError
from headrace.execution.dask.broadcast import Broadcaster
from headrace.execution.dask.tasks import RemoteResult, RowSplitter, WorkerTask
from headrace.execution.dask.worker import find_context, run_task
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.runtime.device import DeviceLike
from headrace.runtime.memory import format_size
from headrace.runtime.progress import Advance, progress

_POLL_SECONDS = 0.5
_SECONDS_WITHOUT_WORKERS = 30.0
# A new worker must first import PyTorch.
_SECONDS_TO_ANSWER = 90.0
# Statistics are held with their index, and leave the rest of the budget to chunks.
_COPIES_OF_STATISTICS = 3
# A worker's first task also loads its kernels, which says little about its speed.
_MIN_SPEED = 1 / 16
_NEARLY_LARGEST = 0.9


@dataclass
class _ClientState:
    """What one client has learnt of its workers, and has sent them."""

    broadcaster: Broadcaster
    workers: dict[tuple[bytes, str], WorkerContext] = field(default_factory=dict)


_known: WeakKeyDictionary[Client, _ClientState] = WeakKeyDictionary()


class _Running(NamedTuple):
    number: int
    task: WorkerTask
    worker: WorkerContext
    since: float


class DaskJob:
    """Tasks about one `subject`, which each worker gets once. `label` names the work to the user."""

    def __init__(
        self, client: Client, device: DeviceLike, memory_limit: int | None, label: str, subject: object
    ) -> None:
        if client not in _known:
            _known[client] = _ClientState(Broadcaster(client))
        self._client, self._known, self._label = client, _known[client], label
        self._settings = pickle.dumps((device, memory_limit))
        self._statistics_room = self._max_room = 0
        self._asked: dict[str, Future[Any]] = {}
        self._rates: dict[str, float] = {}
        self._running: dict[Future[Any], _Running] = {}
        self._subject = self._known.broadcaster.send(client, subject, self._check_room)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        # A running task cannot be stopped, and would go on writing into a folder that is being cleared.
        with suppress(HeadraceError, OSError):
            while self._running and error_type is not KeyboardInterrupt:
                for future in self._ended(self._running):
                    del self._running[future]
        self._running.clear()
        self._asked.clear()
        if self._client.status == "running":
            self._known.broadcaster.withdraw(self._client, self._subject)

    def workers(self, needs: int = 0) -> list[WorkerContext]:
        """The workers that can hold the job's statistics, largest first. That has room for `needs`."""
        deadline = time.monotonic() + _SECONDS_WITHOUT_WORKERS
        while True:
            ranked = sorted(self._survey(), key=lambda worker: -worker.budget.smallest)
            able = [worker for worker in ranked if worker.budget.host >= self._statistics_room]
            if able and able[0].budget.smallest >= needs:
                self._max_room = max(self._max_room, able[0].budget.smallest)
                return able
            # A worker that had the room may be restarting.
            if needs >= self._max_room or time.monotonic() > deadline:
                if able:
                    raise self._fits_nowhere(f"{self._label}: one piece of the work", needs, able[0])
                raise self._fits_nowhere("The fitted statistics", self._statistics_room, ranked[0])
            time.sleep(_POLL_SECONDS)

    def map(
        self, work: Callable[..., Any], items: Sequence[Any], rows: Callable[[Any], int] | None = None
    ) -> list[Any]:
        return self.run(WorkerTask(work, (item,), rows=rows(item) if rows else 0) for item in items)

    def map_rows(
        self,
        work: Callable[..., Any],
        columns: SourceColumns,
        rows: Sequence[range],
        *,
        in_lockstep: bool = False,
    ) -> list[Any]:
        return [result for run in rows for result in self.over_rows(columns, run, _on_one_run, work)]

    def run(self, tasks: Iterable[WorkerTask], held: Mapping[str, int] | None = None) -> list[Any]:
        """The results in order. Each task goes to the largest worker, or to another with room for it.

        `held` is the bytes of earlier results that take some of that room, by address.
        """
        waiting = list(enumerate(tasks))
        rows = sum(task.rows for _, task in waiting)
        with progress(self._label, rows) if rows else nullcontext(lambda rows: None) as advance:
            return self._run(waiting, lambda worker: None, advance, held or {})

    def over_rows(
        self, columns: SourceColumns, rows: range, work: Callable[..., Any], *more: Any
    ) -> list[Any]:
        """In order, the results of tasks whose arguments are a part of `rows`, and `more`."""
        with progress(self._label, len(rows)) as advance:
            return self.over_next_rows(RowSplitter(columns, rows, len(self.workers())), advance, work, *more)

    def over_next_rows(
        self,
        splitter: RowSplitter,
        advance: Advance,
        work: Callable[..., Any],
        *more: Any,
        leave: int | None = None,
    ) -> list[Any]:
        """Like `over_rows`. With `leave` it runs at most so many tasks, and their results stay."""
        numbers = count()

        def cut(worker: WorkerContext) -> tuple[int, WorkerTask] | None:
            if not splitter.left or (leave is not None and next(numbers) >= leave):
                return None
            fastest = max(self._rates.values(), default=1.0)
            rows = splitter.cut(worker, max(_MIN_SPEED, self._rates.get(worker.name, fastest) / fastest))
            return rows.start, WorkerTask(work, (rows, *more), rows=len(rows), stays=leave is not None)

        return self._run([], cut, advance, {})

    def beside(self, left: RemoteResult, pick: Callable[[Any], Any]) -> RemoteResult:
        """`pick(value)`, which must be quick, on the worker that holds the value."""
        return RemoteResult(self._submit(left.address, pick, left.future), left.address)

    def fetch(self, results: Collection[RemoteResult]) -> list[Any]:
        waiting = {left.future for left in results}
        while waiting:
            waiting -= self._ended(waiting)
        return list(self._client.gather([left.future for left in results]))

    def _run(
        self,
        waiting: list[tuple[int, WorkerTask]],
        cut: Callable[[WorkerContext], tuple[int, WorkerTask] | None],
        advance: Advance,
        held: Mapping[str, int],
    ) -> list[Any]:
        results: dict[int, Any] = {}
        while True:
            workers = self.workers(max((task.needs for _, task in waiting), default=0))
            busy = {running.worker.name for running in self._running.values()}
            for worker in (worker for worker in workers if worker.name not in busy):
                room = worker.budget.smallest
                if worker is not workers[0]:
                    room = min(room, worker.budget.host - held.get(worker.name, 0))
                fitting = (at for at, (_, task) in enumerate(waiting) if task.needs <= room)
                if chosen := cut(worker) if (at := next(fitting, None)) is None else waiting.pop(at):
                    self._start(*chosen, worker)
            if not self._running:
                return [results[number] for number in sorted(results)]
            for future in self._ended(self._running):
                number, task, worker, since = self._running.pop(future)
                roomy = int(self._max_room * _NEARLY_LARGEST)
                # What a small worker refuses gets one more try, so that a large one has the last word.
                if worker.budget.smallest < roomy and _is_refused(future):
                    waiting.insert(0, (number, task._replace(needs=roomy)))
                    continue
                stays = task.stays and future.status != "error"
                results[number] = RemoteResult(future, worker.name) if stays else self._result(future)
                if task.rows:
                    self._rates[worker.name] = task.rows / (time.monotonic() - since)
                advance(task.rows)

    def _start(self, number: int, task: WorkerTask, worker: WorkerContext) -> None:
        call = cloudpickle.dumps((task.work, task.arguments, task.stays))
        inputs = [left.future for left in task.inputs]
        future = self._submit(worker.name, run_task, self._settings, self._subject, call, *inputs)
        self._running[future] = _Running(number, task, worker, time.monotonic())

    def _submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        name = function.__name__ if function in (run_task, find_context) else "pick"
        future: Future[Any] = self._client.submit(
            function,
            *arguments,
            key=f"headrace_{name}-{uuid.uuid4().hex}",
            workers=[address],
            # Work that was bound to its worker would wait for ever once that is gone.
            allow_other_workers=function is not find_context,
        )
        return future

    def _result(self, future: Future[Any]) -> Any:
        try:
            return pickle.loads(future.result())
        except KilledWorker as error:
            raise HeadraceError(
                f"{self._label} ended {error.allowed_failures + 1} workers in turn, the last of them "
                f"{error.last_worker.address}. If their logs say that memory ran out, lower memory_limit."
            ) from error

    def _survey(self, *, wait_for_all: bool = False) -> list[WorkerContext]:
        """The workers whose context is known, at least one. The others are asked, and may join later."""
        known, deadline = self._known.workers, time.monotonic() + _SECONDS_TO_ANSWER
        while True:
            for address in [address for address, future in self._asked.items() if future.done()]:
                known[self._settings, address] = self._result(self._asked.pop(address))
            addresses = self._addresses()
            new = [address for address in addresses if (self._settings, address) not in known]
            self._asked = {address: self._asked.get(address) or self._ask(address) for address in new}
            workers = [known[self._settings, address] for address in addresses if address not in new]
            is_late = time.monotonic() > deadline
            if workers and (is_late or not (new and wait_for_all)):
                return workers
            if is_late:
                raise HeadraceError(
                    f"The worker {new[0]} has not answered in {_SECONDS_TO_ANSWER:.0f} seconds, and there is "
                    "no other. It may be busy, or lack the memory to import Headrace: see its log."
                )
            self._ended(self._asked.values())

    def _ask(self, address: str) -> Future[Any]:
        if address.startswith("inproc:"):
            raise HeadraceError(
                "The client's workers are threads of this process. Start it with processes=True, "
                "use hr.local_cluster(), or leave out `client`."
            )
        return self._submit(address, find_context, self._settings)

    def _ended(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        """Those that have ended after a short wait, which may be none."""
        try:
            with self._client.as_current():
                wait(list(futures), _POLL_SECONDS, "FIRST_COMPLETED")
        except TimeoutError:
            self._addresses()
        except CancelledError as error:
            raise HeadraceError(
                f"{self._label} was cancelled: the scheduler has stopped or was restarted. "
                "Connect again, and run the same call."
            ) from error
        return {future for future in futures if future.done()}

    def _addresses(self) -> list[str]:
        """Those of the workers. It waits for one, since a cluster may be starting or restarting."""
        deadline = time.monotonic() + _SECONDS_WITHOUT_WORKERS
        while not (workers := self._client.nthreads()):
            if time.monotonic() > deadline:
                raise HeadraceError(
                    f"The client's scheduler has had no workers for "
                    f"{_SECONDS_WITHOUT_WORKERS:.0f} seconds. Start some, and run the same call again."
                )
            time.sleep(_POLL_SECONDS)
        return list(workers)

    def _check_room(self, statistics_bytes: int) -> None:
        self._statistics_room = statistics_bytes * _COPIES_OF_STATISTICS
        self._survey(wait_for_all=True)
        self.workers()

    def _fits_nowhere(self, what: str, needs: int, largest: WorkerContext) -> HeadraceError:
        return HeadraceError(
            f"{what} would take about {format_size(needs)}, and the largest budget of any worker is "
            f"{format_size(largest.budget.smallest)}. Raise memory_limit or the workers' memory. "
            "Statistics that were fitted or loaded under the workers' budget stay on disk if they must."
        )


def _is_refused(future: Future[Any]) -> bool:
    return future.status == "error" and isinstance(future.exception(), HeadraceError | MemoryError)


def _on_one_run(subject: object, worker: WorkerContext, rows: range, work: Callable[..., Any]) -> Any:
    return work(subject, worker, [rows])
