"""A job on Dask. A worker gets its next task when it ends its last, so faster ones take more."""

from __future__ import annotations

import math
import pickle
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import cloudpickle
from distributed import Client, Future, KilledWorker, wait

from headrace.errors import HeadraceError
from headrace.execution.dask.broadcast import Broadcaster
from headrace.execution.dask.packing import Label, size_of, unpacked
from headrace.execution.dask.tasks import (
    COPIES_OF_STATISTICS,
    RemoteResult,
    RowSplitter,
    WorkerTask,
    beside_statistics,
)
from headrace.execution.dask.worker import Held, JobSettings, find_context, note_of, picked, run_task
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.runtime.device import DeviceLike
from headrace.runtime.memory import format_size
from headrace.runtime.progress import Advance, progress

_POLL_SECONDS, _SECONDS_BETWEEN_LISTS = 0.5, 0.1
_SECONDS_WITHOUT_WORKERS = 30.0
# A new worker must first import PyTorch.
_SECONDS_TO_ANSWER = 90.0
# A worker's first task also loads its kernels, which says little about its speed.
_MIN_SPEED = 1 / 16
# Like workers differ this much by chance, and smaller tasks for them would only be more tasks.
_LIKE_SPEED = 0.5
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
    future: Future[Any]


class DaskJob:
    """Tasks about one `subject`, which each worker gets once. `label` names the work to the user."""

    def __init__(
        self, client: Client, device: DeviceLike, memory_limit: int | None, label: str, subject: object
    ) -> None:
        if client not in _known:
            _known[client] = _ClientState(Broadcaster(client))
        self._client, self._known, self._label = client, _known[client], label
        self._settings = pickle.dumps((device, memory_limit))
        self._max_room, self._is_sent, self._is_prepared = 0, False, False
        self._asked: dict[str, Future[Any]] = {}
        self._last_addresses = -math.inf, list[str]()
        self._rates: dict[str, float] = {}
        self._running: dict[Future[Any], _Running] = {}
        self._subject, nbytes = self._known.broadcaster.add(subject)
        self._job = JobSettings(device, memory_limit, self._subject.labels, nbytes)

    def __enter__(self) -> Self:
        try:
            self._survey(wait_for_all=True)
            self.workers()
        except BaseException:
            self._known.broadcaster.withdraw(self._client, self._subject)
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        # A running task cannot be stopped, and would go on writing into a folder that is being cleared.
        with suppress(HeadraceError, OSError):
            while self._running and error_type is not KeyboardInterrupt:
                for future in self._ended(self._running):
                    del self._running[future]
        self._running.clear()
        self._asked.clear()
        self._known.broadcaster.withdraw(self._client, self._subject)

    def workers(self, needs: int = 0) -> list[WorkerContext]:
        """The workers that can hold the job's statistics, largest first. That has room for `needs`."""
        deadline, nbytes = time.monotonic() + _SECONDS_WITHOUT_WORKERS, self._job.statistics_bytes
        room = nbytes * COPIES_OF_STATISTICS
        while True:
            ranked = sorted(self._survey(), key=lambda worker: -worker.budget.smallest)
            able = [beside_statistics(worker, nbytes) for worker in ranked if worker.budget.host >= room]
            if able and able[0].budget.smallest >= needs:
                self._max_room = max(self._max_room, able[0].budget.smallest)
                return able
            # A worker that had the room may be restarting.
            if needs >= self._max_room or time.monotonic() > deadline:
                if able:
                    raise self._fits_nowhere(f"{self._label}: one piece of the work", needs, able[0])
                raise self._fits_nowhere("The fitted statistics", room, ranked[0])
            time.sleep(_POLL_SECONDS)

    def map(
        self, work: Callable[..., Any], items: Sequence[Any], rows: Callable[[Any], int] | None = None
    ) -> list[Any]:
        tasks = [WorkerTask(work, (item,), rows=rows(item) if rows else 0) for item in items]
        if tasks and self._subject.statistics and not self._is_prepared:
            # Workers that have no item fetch and index the statistics meanwhile, for the items that follow.
            tasks += [WorkerTask(_nothing)] * (len(self.workers()) - len(tasks))
            self._is_prepared = True
        return self.run(tasks)[: len(items)]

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
            return self._run(waiting, lambda worker: None, lambda task, _: advance(task.rows), held or {})

    def over_rows(
        self, columns: SourceColumns, rows: range, work: Callable[..., Any], *more: Any
    ) -> list[Any]:
        """In order, the results of tasks whose arguments are a part of `rows`, and `more`."""
        with progress(self._label, len(rows)) as advance:
            return self.over_next_rows(RowSplitter(columns, rows, len(self.workers())), advance, work, *more)

    def over_next_rows(
        self, splitter: RowSplitter, advance: Advance, work: Callable[..., Any], *more: Any
    ) -> list[Any]:
        """Like `over_rows`, for as long as the splitter has rows for any worker."""

        def cut(worker: WorkerContext) -> tuple[int, WorkerTask] | None:
            fastest = max(self._rates.values(), default=1.0)
            speed = self._rates.get(worker.name, fastest) / fastest
            rows = splitter.cut(worker, 1.0 if speed > _LIKE_SPEED else max(_MIN_SPEED, speed))
            task = WorkerTask(work, (rows, *more), rows=len(rows), stays=splitter.stays)
            return (rows.start, task) if rows else None

        def done(task: WorkerTask, result: Any) -> None:
            splitter.note(task.rows, result)
            advance(task.rows)

        return self._run([], cut, done, {})

    def pick(self, result: RemoteResult, selections: Sequence[Collection[Any]]) -> list[RemoteResult]:
        """For each selection of keys, those parts of a result, so that only they travel."""
        futures = self._client.map(
            picked,
            [result.future] * len(selections),
            list(map(frozenset, selections)),
            key=[f"headrace_picked-{uuid.uuid4().hex}" for _ in selections],
            **_placed(result.address),
        )
        return [RemoteResult(future, result.address) for future in futures]

    def new_label(self) -> Label:
        """A label under which a task may `hold` its result."""
        return self._known.broadcaster.reserve(self._subject)

    def adopted(self, held: Held) -> Any:
        """The client's copy of the statistics. Later jobs find them on the workers."""
        statistics = unpacked(held.frames)
        self._known.broadcaster.adopt(held.label, statistics, size_of(held.frames), held.holder)
        return statistics

    def _run(
        self,
        waiting: list[tuple[int, WorkerTask]],
        cut: Callable[[WorkerContext], tuple[int, WorkerTask] | None],
        done: Callable[[WorkerTask, Any], None],
        held: Mapping[str, int],
    ) -> list[Any]:
        results: dict[int, Any] = {}
        while True:
            self._fill_workers(waiting, cut, held)
            if not self._running:
                return [results[number] for number in sorted(results)]
            for future in self._ended(self._running):
                self._collect(future, waiting, results, done)

    def _fill_workers(
        self,
        waiting: list[tuple[int, WorkerTask]],
        cut: Callable[[WorkerContext], tuple[int, WorkerTask] | None],
        held: Mapping[str, int],
    ) -> None:
        workers = self.workers(max((task.needs for _, task in waiting), default=0))
        busy, names = {each.worker.name for each in self._running.values()}, {each.name for each in workers}
        for worker in (worker for worker in workers if worker.name not in busy):
            room = worker.budget.smallest
            if worker is not workers[0]:
                room = min(room, worker.budget.host - held.get(worker.name, 0))
            fitting = (
                place
                for place, (_, task) in enumerate(waiting)
                if (task.at == worker.name if task.at in names else task.needs <= max(0, room))
            )
            if chosen := cut(worker) if (place := next(fitting, None)) is None else waiting.pop(place):
                self._send(workers)
                self._start(*chosen, worker)

    def _collect(
        self,
        ended: Future[Any],
        waiting: list[tuple[int, WorkerTask]],
        results: dict[int, Any],
        done: Callable[[WorkerTask, Any], None],
    ) -> None:
        number, task, worker, since, future = self._running.pop(ended)
        roomy = int(self._max_room * _NEARLY_LARGEST)
        # What a small worker refuses gets one more try, so that a large one has the last word.
        if worker.budget.smallest < roomy and _is_refused(ended):
            waiting.insert(0, (number, task._replace(needs=roomy, at=None)))
            return
        if task.rows:
            self._rates[worker.name] = task.rows / (time.monotonic() - since)
        result = self._result(ended)
        results[number] = RemoteResult(future, worker.name, result) if task.stays else result
        done(task, results[number])

    def _send(self, workers: Sequence[WorkerContext]) -> None:
        if not self._is_sent:
            room = workers[-1].budget.host // (2 * COPIES_OF_STATISTICS)
            self._known.broadcaster.send(self._client, [worker.name for worker in workers], room)
            self._is_sent = True

    def _start(self, number: int, task: WorkerTask, worker: WorkerContext) -> None:
        call = cloudpickle.dumps((self._job, task.work, task.arguments, task.stays, self._is_prepared))
        future = self._submit(worker.name, run_task, call, *(each.future for each in task.inputs))
        ending = self._submit(worker.name, note_of, future) if task.stays else future
        self._running[ending] = _Running(number, task, worker, time.monotonic(), future)

    def _submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        options = _placed(address, is_quick=function is not run_task, may_move=function is not find_context)
        key = f"headrace_{function.__name__}-{uuid.uuid4().hex}"
        future: Future[Any] = self._client.submit(function, *arguments, key=key, **options)
        return future

    def _result(self, future: Future[Any]) -> Any:
        try:
            return unpacked(future.result())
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
            addresses = self._addresses()
            running = [each.worker.name for each in self._running.values() if each.worker.name in addresses]
            self._known.broadcaster.resend_lost(self._client, running or addresses)
        except CancelledError as error:
            raise HeadraceError(
                f"{self._label} was cancelled: the scheduler has stopped or was restarted. "
                "Connect again, and run the same call."
            ) from error
        return {future for future in futures if future.done()}

    def _addresses(self) -> list[str]:
        """Those of the workers. It waits for one, since a cluster may be starting or restarting."""
        asked_at, known = self._last_addresses
        if time.monotonic() - asked_at < _SECONDS_BETWEEN_LISTS:
            return known
        deadline = time.monotonic() + _SECONDS_WITHOUT_WORKERS
        while not (workers := self._client.nthreads()):
            if time.monotonic() > deadline:
                raise HeadraceError(
                    f"The client's scheduler has had no workers for "
                    f"{_SECONDS_WITHOUT_WORKERS:.0f} seconds. Start some, and run the same call again."
                )
            time.sleep(_POLL_SECONDS)
        self._last_addresses = time.monotonic(), list(workers)
        return list(workers)

    def _fits_nowhere(self, what: str, needs: int, largest: WorkerContext) -> HeadraceError:
        return HeadraceError(
            f"{what} would take about {format_size(needs)}, and the largest budget of any worker is "
            f"{format_size(largest.budget.smallest)}. Raise memory_limit or the workers' memory. "
            "Statistics that were fitted or loaded under the workers' budget stay on disk if they must."
        )


def _placed(address: str, *, is_quick: bool = True, may_move: bool = True) -> dict[str, Any]:
    """Dask's options for a task. One that was bound to its worker would wait for ever once that is gone."""
    return {"workers": [address], "allow_other_workers": may_move, "priority": int(is_quick)}


def _nothing(subject: object, worker: WorkerContext) -> None:
    """A task that only has its worker get ready."""


def _is_refused(future: Future[Any]) -> bool:
    return future.status == "error" and isinstance(future.exception(), HeadraceError | MemoryError)


def _on_one_run(subject: object, worker: WorkerContext, rows: range, work: Callable[..., Any]) -> Any:
    return work(subject, worker, [rows])
