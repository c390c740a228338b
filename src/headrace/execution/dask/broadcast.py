"""The client's side of the workers' caches: what they hold, and sending what they lack to one of them."""

import pickle
import threading
import uuid
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, Scheduler, SchedulerPlugin

from headrace.errors import HeadraceError
from headrace.execution.dask.cache import WorkerCache, forget, hold_scattered
from headrace.execution.dask.packing import Frames, Label, packed, size_of

_PREFIX = "headrace-"
_ATTEMPTS = 3


class _Cleanup(SchedulerPlugin):
    """Removes the caches of a client that has gone, however it ended."""

    name, idempotent = "headrace-janitor", True

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        scheduler.task_metadata.pop(name := _PREFIX + client, None)
        if name in scheduler.worker_plugins:
            scheduler.loop.add_callback(_unregister, scheduler, name)


async def _unregister(scheduler: Scheduler, name: str) -> None:
    with suppress(OSError, ValueError):  # The whole cluster may be closing.
        await scheduler.unregister_worker_plugin(None, name)


@dataclass(frozen=True, eq=False)
class Subject:
    """What a job's tasks are about. Its `frames` only name its `statistics`."""

    label: Label
    frames: Frames
    statistics: dict[Label, Any]

    @property
    def labels(self) -> list[Label]:
        return [*self.statistics, self.label]


@dataclass
class _Entry:
    """An item that may be in the caches for as long as it lives in the client."""

    item: weakref.ref[Any]
    nbytes: int = 0
    holder: str | None = None


class Broadcaster:
    """Shares one client's subjects and statistics. Each worker gets each of them once."""

    def __init__(self, client: Client) -> None:
        self._name, self._lock = _PREFIX + client.id, threading.Lock()
        self._entries: dict[Label, _Entry] = {}
        self._subjects: set[Subject] = set()
        client.register_plugin(_Cleanup())
        for _ in range(_ATTEMPTS - 1):
            with suppress(OSError):  # A worker died on the way, and the others may not have it yet.
                client.register_plugin(WorkerCache(self._name))
                return
        client.register_plugin(WorkerCache(self._name))

    def add(self, subject: object) -> tuple[Subject, int]:
        """The subject, ready to `send` until it is withdrawn, and the size of its statistics."""
        statistics: dict[Label, Any] = {}

        def label_of(item: Any) -> Label:
            if id(item) not in labels:
                labels[id(item)] = self._new_label(item, size_of(packed(item)))
            statistics[labels[id(item)]] = item
            return labels[id(item)]

        with self._lock:
            alive = {label: entry.item() for label, entry in self._entries.items()}
            labels = {id(item): label for label, item in alive.items() if item is not None}
            try:
                frames = packed(subject, label_of)
            except (pickle.PicklingError, TypeError) as error:
                raise HeadraceError(
                    f"The work cannot be sent to the workers: {error}. "
                    "Give your own functions and ops only what can be pickled, or leave out `client`."
                ) from error
            added = Subject(f"{self._name}/{uuid.uuid4().hex}", frames, statistics)
            self._entries[added.label] = _Entry(weakref.ref(added))
            self._subjects.add(added)
            return added, sum(self._entries[label].nbytes for label in statistics)

    def send(self, client: Client, addresses: Sequence[str], room: int) -> None:
        """Give these workers what the subjects need. Other statistics stay only if all are within `room`."""
        with self._lock:
            needed, entries = self._needed(), self._entries
            unused = [label for label, entry in entries.items() if entry.item() is None]
            if sum(entry.nbytes for entry in entries.values() if entry.item() is not None) > room:
                unused = [label for label in entries if label not in needed and not self._is_reserved(label)]
            self._forget(client, unused)
            self._supply(client, addresses)

    def resend_lost(self, client: Client, addresses: Sequence[str]) -> None:
        """Send again what a worker has looked for in vain."""
        with self._lock:
            directory = client.get_metadata([self._name], {})
            if lost := [label for label in self._needed() if label in directory and not directory[label]]:
                for label in lost:
                    self._entries[label].holder = None
                self._supply(client, addresses)

    def reserve(self, subject: Subject) -> Label:
        """A label under which a task may hold its result. That goes with the job, unless it is adopted."""
        with self._lock:
            return self._new_label(subject, 0)

    def adopt(self, label: Label, item: object, nbytes: int, holder: str) -> None:
        """Note that `item` is the client's copy of what a worker holds under a reserved label."""
        with self._lock:
            self._entries[label] = _Entry(weakref.ref(item), nbytes, holder)

    def withdraw(self, client: Client, subject: Subject) -> None:
        with self._lock:
            self._subjects.remove(subject)
            own = [label for label, entry in self._entries.items() if entry.item() is subject]
            if client.status == "running" and self._entries[subject.label].holder:
                with suppress(OSError):  # The scheduler has gone, and the caller learns that elsewhere.
                    self._forget(client, own)
                    self._publish(client)

    def _new_label(self, item: object, nbytes: int) -> Label:
        self._entries[label := f"{self._name}/{uuid.uuid4().hex}"] = _Entry(weakref.ref(item), nbytes)
        return label

    def _is_reserved(self, label: Label) -> bool:
        return isinstance(self._entries[label].item(), Subject)

    def _needed(self) -> dict[Label, None]:
        return {label: None for subject in self._subjects for label in subject.labels}

    def _supply(self, client: Client, addresses: Sequence[str]) -> None:
        lacking = [label for label in self._needed() if not self._entries[label].holder]
        lacking.sort(key=lambda label: -self._entries[label].nbytes)
        for first, address in enumerate(addresses[: len(lacking)]):
            items = {label: self._entries[label].item() for label in lacking[first :: len(addresses)]}
            frames = {
                label: item.frames if isinstance(item, Subject) else packed(item)
                for label, item in items.items()
            }
            # If the worker has just died, the others will find that it holds nothing.
            with suppress(OSError, ValueError, KeyError):
                (scattered,) = client.scatter([frames], workers=[address], hash=False)
                client.run(hold_scattered, self._name, scattered.key, workers=[address])
            for label in items:
                self._entries[label].holder = address
        self._publish(client)

    def _publish(self, client: Client) -> None:
        client.set_metadata([self._name], {label: self._entries[label].holder for label in self._needed()})

    def _forget(self, client: Client, labels: Collection[Label]) -> None:
        for label in labels:
            del self._entries[label]
        if labels:
            client.run(forget, self._name, labels, on_error="ignore")
