"""The RequestBatcher, which joins concurrent requests into one call on a thread of its own."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple

from headrace.serving.errors import Job, Result, UnavailableError

MAX_BATCH_JOBS = 256
MAX_BATCH_ROWS = 8_192
MAX_WAIT_SECONDS = 2.0
_MAX_QUEUED_ROWS = 1 << 18
_LOOP_TURNS = 4


class _Waiting(NamedTuple):
    job: Any
    rows: int
    since: float
    future: asyncio.Future[Any]


class RequestBatcher(Generic[Job, Result]):
    """Gives `work` the jobs that arrived during its last call, so a lone request waits for no timer.

    `work` returns a result or an exception for each job. Only one event loop may submit jobs.
    """

    def __init__(
        self, name: str, work: Callable[[Sequence[Job]], Sequence[Result | Exception]], max_queue: int
    ) -> None:
        self._work, self._max_queue = work, max_queue
        self._thread = ThreadPoolExecutor(1, f"headrace-{name}")
        self._queue, self._queued_rows = deque[_Waiting](), 0
        self._draining: asyncio.Task[None] | None = None

    def submit(self, job: Job, rows: int) -> asyncio.Future[Result]:
        """The job's result. If the queue is long or slow, the job is refused at once."""
        queue, now, loop = self._queue, time.monotonic(), asyncio.get_running_loop()
        if queue and (
            len(queue) >= self._max_queue
            or self._queued_rows >= _MAX_QUEUED_ROWS
            or now - queue[0].since > MAX_WAIT_SECONDS
        ):
            raise UnavailableError("The server is overloaded. Try again shortly, or add workers.")
        future: asyncio.Future[Result] = loop.create_future()
        queue.append(_Waiting(job, rows, now, future))
        self._queued_rows += rows
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        return future

    def close(self) -> None:
        self._thread.shutdown()

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queue:
            batch = self._next_batch()
            results: Sequence[Result | Exception]
            try:
                results = await loop.run_in_executor(self._thread, self._work, [each.job for each in batch])
            except Exception as error:
                results = [error] * len(batch)
            for waiting, result in zip(batch, results, strict=True):
                if waiting.future.done():
                    continue
                if isinstance(result, Exception):
                    waiting.future.set_exception(result)
                else:
                    waiting.future.set_result(result)
            # The loop first sends the replies and reads what has come in. That fills the next batch, and
            # leaves it the GIL.
            for _ in range(_LOOP_TURNS):
                await asyncio.sleep(0)
        self._draining = None

    def _next_batch(self) -> list[_Waiting]:
        batch = [self._queue.popleft()]
        rows = batch[0].rows
        while self._queue and len(batch) < MAX_BATCH_JOBS and rows + self._queue[0].rows <= MAX_BATCH_ROWS:
            batch.append(self._queue.popleft())
            rows += batch[-1].rows
        self._queued_rows -= rows
        return batch
