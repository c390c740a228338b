"""Makes windows in the background, and cuts them into batches on the consumer's stream."""

from __future__ import annotations

import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import islice

import psutil
import torch

from headrace.loader.batch import Batch
from headrace.loader.order import WindowSlice
from headrace.loader.stats import LoaderStats
from headrace.runtime.device import check_usable, current_stream_handle
from headrace.runtime.threads import ThreadPool

_Made = tuple[Batch, "torch.cuda.Event | None"]


class Prefetcher:
    """Calls `make(run)` for each run of slices in a pool, `ahead` at a time, and hands out the rows."""

    def __init__(
        self,
        pool: ThreadPool,
        make: Callable[[Sequence[WindowSlice]], Batch],
        runs: Iterable[Sequence[WindowSlice]],
        ahead: int,
        stats: LoaderStats,
    ) -> None:
        self._pool, self._make, self._runs, self._stats = pool, make, iter(runs), stats
        self._pending: deque[Future[_Made]] = deque()
        self._window = Batch({})
        self._used = 0
        self._ready: torch.cuda.Event | None = None
        self._safe_on: int | None = None
        self._submit(ahead)

    def take(self, rows: int) -> Batch:
        """The next rows, at least one, safe to use on the caller's current stream."""
        parts = []
        while rows:
            if self._used == self._window.num_rows:
                self._next_window()
            if self._ready is not None and self._safe_on != current_stream_handle(self._pool.device):
                self._hand_to(torch.cuda.current_stream(self._pool.device), self._ready)
            count = min(rows, self._window.num_rows - self._used)
            parts.append(self._window.slice(self._used, self._used + count))
            self._used, rows = self._used + count, rows - count
        return parts[0] if len(parts) == 1 else Batch._concat(parts)

    def drop_windows(self) -> None:
        """A traceback can keep this object alive for long after its pass."""
        self._pending.clear()
        self._window = Batch({})

    def _hand_to(self, stream: torch.cuda.Stream, ready: torch.cuda.Event) -> None:
        # The wait orders the reads after the writes. The record keeps the next window from being
        # written over this one while reads are still queued.
        stream.wait_event(ready)
        self._window.record_stream(stream)
        self._safe_on = stream.cuda_stream

    def _next_window(self) -> None:
        check_usable(self._pool.device)
        began = time.perf_counter()
        self._window, self._ready = self._pending.popleft().result()
        self._stats.waiting_seconds += time.perf_counter() - began
        self._used, self._safe_on = 0, None
        self._submit(1)
        _sample_memory(self._stats, self._pool.device)

    def _submit(self, count: int) -> None:
        self._pending.extend(self._pool.submit(self._make_window, run) for run in islice(self._runs, count))

    def _make_window(self, run: Sequence[WindowSlice]) -> _Made:
        try:
            window = self._make(run)
        except Exception as error:
            # The traceback would keep the half-made window for as long as the error is kept.
            traceback.clear_frames(error.__traceback__)
            raise
        if self._pool.device.type == "cpu":
            return window, None
        ready = torch.cuda.Event()
        ready.record(torch.cuda.current_stream(self._pool.device))
        return window, ready


def _sample_memory(stats: LoaderStats, device: torch.device) -> None:
    stats.peak_host_bytes = max(stats.peak_host_bytes, psutil.Process().memory_info().rss)
    if device.type == "cuda":
        allocated = torch.cuda.memory_stats_as_nested_dict(device).get(
            "allocated_bytes", {"all": {"current": 0}}
        )
        stats.peak_device_bytes = max(stats.peak_device_bytes, allocated["all"]["current"])
