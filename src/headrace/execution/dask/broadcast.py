"""Broadcasts: sending what tasks share to each worker once.

A broadcast travels as worker plugins, which Dask also hands to workers that join later. Scattered data would
not do: Dask drops the copies that no running task needs, and sends them again for the next.
"""

import io
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa
from distributed import Client, Scheduler, SchedulerPlugin, WorkerPlugin, get_worker

from headrace.errors import HeadraceError
from headrace.execution.dask.tasks import SentOnce

_PREFIX = "headrace-"
_ATTEMPTS = 3
_SMALL_TABLE_BYTES = 1 << 16
# Dask copies a message several times, which is slow for a long one and fails beyond 2 GB.
_BLOCK_BYTES = 8 << 20

Label = str
"""A broadcast's name, a slash, and an item's number."""


class _HeldBytes(WorkerPlugin):
    """A stretch of one large item's bytes."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class Broadcast(WorkerPlugin):
    """Pickled items, or for large ones the names of their blocks.

    Each is unpickled on first use and then kept, with any index that it builds.
    """

    def __init__(self, items: list[bytes | list[str]]) -> None:
        self._sealed, self._opened = dict(enumerate(items)), dict[int, Any]()

    def item(self, number: int, plugins: Mapping[str, Any]) -> Any:
        if number not in self._opened:
            sealed = self._sealed[number]
            blocks = [_HeldBytes(sealed)] if isinstance(sealed, bytes) else [plugins[name] for name in sealed]
            self._opened[number] = _Unpickler(io.BytesIO(b"".join(block.data for block in blocks))).load()
            del self._sealed[number]
            for block in blocks:
                block.data = b""
        return self._opened[number]


class _Cleanup(SchedulerPlugin):
    """Removes the broadcasts of a client that has gone, however it ended."""

    name, idempotent = "headrace-janitor", True

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for name in scheduler.worker_plugins:
            if name.startswith(f"{_PREFIX}{client}-"):
                scheduler.loop.add_callback(_withdraw, scheduler, name)


async def _withdraw(scheduler: Scheduler, name: str) -> None:
    with suppress(OSError, ValueError):  # The whole cluster may be closing.
        await scheduler.unregister_worker_plugin(None, name)


def unpacked(label: Label) -> Any:
    """In a worker, the item that was sent under this label."""
    name, _, number = label.rpartition("/")
    plugins: Mapping[str, Any] = get_worker().plugins
    return plugins[name].item(int(number), plugins)


def packed(item: object) -> bytes:
    """Its pickle, in which statistics that are on disk stay there."""
    _ReferringPickler(file := io.BytesIO()).dump(item)
    return file.getvalue()


class _ReferringPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: object) -> Any:
        return (isinstance(item, SentOnce) and item.by_reference()) or super().reducer_override(item)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, label: Label) -> Any:
        return unpacked(label)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, label_of: Callable[[Any], Label]) -> None:
        super().__init__(file)
        self._label_of = label_of

    def persistent_id(self, item: object) -> Label | None:
        is_large = isinstance(item, pa.Table) and item.nbytes > _SMALL_TABLE_BYTES
        return self._label_of(item) if is_large or isinstance(item, SentOnce) else None


class _Sent(NamedTuple):
    item: weakref.ref[Any]
    label: Label
    nbytes: int


class Broadcaster:
    """Sends one client's broadcasts. Statistics stay on the workers for as long as the client has them."""

    def __init__(self, client: Client) -> None:
        self._sent: dict[int, _Sent] = {}
        self._plugins: dict[str, list[str]] = {}
        self._of_statistics: set[str] = set()
        self._sending = threading.Lock()
        client.register_plugin(_Cleanup())

    def send(self, client: Client, subject: object, check_room: Callable[[int], None]) -> Label:
        """Send `subject` and its statistics, unless `check_room` refuses the size of those."""
        with self._sending:
            self._withdraw_unused(client)
            name, items, used = _new_name(client), list[bytes](), dict[int, _Sent]()

            def label_of(item: Any) -> Label:
                if id(item) in self._sent:
                    used[id(item)] = self._sent[id(item)]
                elif id(item) not in used:
                    items.append(packed(item))
                    used[id(item)] = _Sent(weakref.ref(item), f"{name}/{len(items) - 1}", len(items[-1]))
                return used[id(item)].label

            pickled = io.BytesIO()
            try:
                _Pickler(pickled, label_of).dump(subject)
            except (pickle.PicklingError, TypeError) as error:
                raise HeadraceError(
                    f"The work cannot be sent to the workers: {error}. "
                    "Give your own functions and ops only what can be pickled, or leave out `client`."
                ) from error
            check_room(sum(sent.nbytes for sent in used.values()))
            if items:
                self._of_statistics.add(name)
                self._broadcast(client, name, items)
                self._sent |= used
            self._broadcast(client, own := _new_name(client), [pickled.getvalue()])
        return f"{own}/0"

    def withdraw(self, client: Client, label: Label) -> None:
        """Remove the whole broadcast that holds an item."""
        for plugin in self._plugins.pop(label.rpartition("/")[0]):
            with suppress(OSError, ValueError, KeyError):  # A worker is dying, or never got it.
                client.unregister_worker_plugin(plugin)

    def _broadcast(self, client: Client, name: str, items: list[bytes]) -> None:
        plugins = self._plugins[name] = [name]
        contents: list[bytes | list[str]] = []
        room = _BLOCK_BYTES
        for item in items:
            if len(item) <= room:
                contents.append(item)
                room -= len(item)
                continue
            first = len(plugins)
            for start in range(0, len(item), _BLOCK_BYTES):
                plugins.append(f"{name}.{len(plugins)}")
                _register(client, plugins[-1], _HeldBytes(item[start : start + _BLOCK_BYTES]))
            contents.append(plugins[first:])
        _register(client, name, Broadcast(contents))

    def _withdraw_unused(self, client: Client) -> None:
        self._sent = {key: sent for key, sent in self._sent.items() if sent.item() is not None}
        in_use = {sent.label.rpartition("/")[0] for sent in self._sent.values()}
        for name in self._of_statistics - in_use:
            self.withdraw(client, f"{name}/0")
        self._of_statistics = in_use


def _new_name(client: Client) -> str:
    return f"{_PREFIX}{client.id}-{uuid.uuid4().hex}"


def _register(client: Client, name: str, plugin: WorkerPlugin) -> None:
    for _ in range(_ATTEMPTS - 1):
        with suppress(OSError):  # A worker died on the way, and the others may not have it yet.
            client.register_plugin(plugin, name=name)
            return
    client.register_plugin(plugin, name=name)
