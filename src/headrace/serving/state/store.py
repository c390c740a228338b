"""What every store of posted events and items does.

Events form one log. An event's offset is the size of the log up to its end, so dropping all below some
offset bounds the size. Items are held value by value, each with the number of the change that last set it.
A worker remembers its `StorePosition`, and before each batch it asks only for what is newer.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.serving.errors import RequestError

FORMAT_VERSION = 1
MAX_USER_EVENTS = 10_000
"""A history has this many of a user's latest posted events."""
TIMEOUT_SECONDS = 5.0
# What the databases spend on an entry beside its own bytes, roughly.
_ENTRY_BYTES = 64


class StorePosition(NamedTuple):
    """How far a store has come. A store that was emptied has a new `store` id."""

    store: str
    events: int
    items: int


class Entry(NamedTuple):
    """An event under its user's id, or an item's value under its item and column. The store reads neither."""

    key: bytes
    value: bytes

    @property
    def size(self) -> int:
        return 2 * len(self.key) + len(self.value) + _ENTRY_BYTES


class StateStore(ABC):
    """Holds about `size` bytes, half for events and half for items. Threads and processes may share it.

    A write is all or nothing, and on disk when it returns. A store that cannot be reached raises
    UnavailableError.
    """

    def __init__(self, size: int) -> None:
        self.capacity = size // 2

    @abstractmethod
    def position(self) -> StorePosition: ...

    def add_events(self, events: Sequence[Entry]) -> None:
        """Append them, and drop the oldest that no longer fit. An empty key stands for no user."""
        if sum(each.size for each in events) > self.capacity:
            raise _full("these events")
        self._add_events(events)

    def set_items(self, values: Sequence[Entry]) -> int:
        """Set them, and return the number of this change. Nothing is dropped to make room."""
        if (change := self._set_items(values)) is None:
            raise _full("more items")
        return change

    @abstractmethod
    def histories(self, users: Sequence[bytes]) -> list[list[bytes]]:
        """Each user's latest events, oldest first."""

    @abstractmethod
    def events_after(self, offset: int, count: int) -> list[tuple[int, bytes]]:
        """Up to `count` of the next events, with their offsets."""

    @abstractmethod
    def items_after(self, change: int) -> tuple[int, list[Entry]]:
        """The number of the last change, and the values set since `change`, oldest first."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _add_events(self, events: Sequence[Entry]) -> None: ...

    @abstractmethod
    def _set_items(self, values: Sequence[Entry]) -> int | None:
        """None if they do not fit."""


def check_format(version: object, where: object) -> None:
    if version != FORMAT_VERSION:
        raise HeadraceError(
            f"The state in {where} has format {version!r}, and this Headrace reads format {FORMAT_VERSION}. "
            "Upgrade Headrace, or give another --state."
        )


def _full(what: str) -> RequestError:
    return RequestError(
        HTTPStatus.INSUFFICIENT_STORAGE, f"The state has no room for {what}. Raise --state-size."
    )
