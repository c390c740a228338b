"""A worker's cache of what a client's tasks share: each job's subject, and the statistics behind it.

One worker holds each item, and the others fetch it from there. The scheduler has only the directory, which
gives each label's holder. A worker that finds a holder gone puts None there, and the client sends the item
again. Dask's own results would not do: it drops the copies that no running task needs, and it would make a
lost one again by fitting again.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker
from distributed.protocol.serialize import to_serialize

from headrace.errors import HeadraceError
from headrace.execution.dask.packing import Frames, Label, unpacked

_POLL_SECONDS = 0.1
_SECONDS_TO_FETCH, _MAX_FAILURES = 600.0, 8


class WorkerCache(WorkerPlugin):
    """`held` are the items that other workers may fetch. An `opened` one keeps any index that it builds."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.held: dict[Label, Frames] = {}
        self.opened: dict[Label, Any] = {}

    def setup(self, worker: Worker) -> None:
        worker.handlers[self.name] = self._served

    def teardown(self, worker: Worker) -> None:
        del worker.handlers[self.name]

    def open(self, labels: Sequence[Label]) -> list[Any]:
        """The items, each of which may name those before it. Call it in a task."""
        if new := [label for label in labels if label not in self.opened]:
            worker: Any = get_worker()
            found = asyncio.run_coroutine_threadsafe(self._fetched(worker, new), worker.loop.asyncio_loop)
            frames = found.result()
            for label in new:
                self.opened[label] = unpacked(frames.pop(label), self.opened.__getitem__)
        return [self.opened[label] for label in labels]

    def _served(self, labels: Sequence[Label]) -> dict[Label, Any]:
        return {label: to_serialize(self.held[label]) for label in labels if label in self.held}

    async def _fetched(self, worker: Worker, labels: Sequence[Label]) -> dict[Label, Frames]:
        found = {label: self.held[label] for label in labels if label in self.held}
        deadline, scheduler = time.monotonic() + _SECONDS_TO_FETCH, worker.scheduler
        failures = Counter[Label]()

        async def fetch(holder: str, own: Sequence[Label]) -> None:
            with suppress(OSError):
                if holder in addresses:
                    found.update(await getattr(worker.rpc(holder), self.name)(labels=own) or {})
            for label in (label for label in own if label not in found):
                failures[label] += 1
                await scheduler.set_metadata(keys=[self.name, label], value=None)

        while missing := [label for label in labels if label not in found]:
            directory, addresses = await asyncio.gather(
                scheduler.get_metadata(keys=[self.name], default={}), scheduler.ncores()
            )
            is_hopeless = time.monotonic() > deadline or max(failures.values(), default=0) > _MAX_FAILURES
            if is_hopeless or any(label not in directory for label in labels):
                raise HeadraceError(
                    f"The worker {worker.address} could not fetch its work from the other workers. "
                    "Check that the workers can connect to one another."
                )
            by_holder = defaultdict(list)
            for label in missing:
                by_holder[directory[label]].append(label)
            await asyncio.gather(*(fetch(holder, own) for holder, own in by_holder.items() if holder))
            await asyncio.sleep(_POLL_SECONDS * (len(found) < len(labels)))
        return found


def cache_for(label: Label) -> WorkerCache:
    """In a task, the cache that this label belongs to."""
    cache = get_worker().plugins[label.rpartition("/")[0]]
    assert isinstance(cache, WorkerCache)
    return cache


def hold_scattered(name: str, key: str, dask_worker: Any) -> None:
    dask_worker.plugins[name].held.update(dask_worker.data[key])


def forget(name: str, labels: Collection[Label], dask_worker: Any) -> None:
    cache = dask_worker.plugins[name]
    for label in labels:
        cache.held.pop(label, None)
        cache.opened.pop(label, None)
