"""The default store: one SQLite database, which the workers of one machine share."""

import fcntl
import os
import sqlite3
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.serving.errors import UnavailableError
from headrace.serving.state.store import (
    FORMAT_VERSION,
    MAX_USER_EVENTS,
    TIMEOUT_SECONDS,
    Entry,
    StateStore,
    StorePosition,
    check_format,
)

FILE = "state.sqlite"
_TABLES = (
    "CREATE TABLE head (store TEXT, events INTEGER, items INTEGER, item_bytes INTEGER)",
    "CREATE TABLE events (offset INTEGER PRIMARY KEY, user BLOB, value BLOB)",
    "CREATE INDEX events_by_user ON events (user)",
    "CREATE TABLE items (key BLOB PRIMARY KEY, value BLOB, change INTEGER)",
    "CREATE INDEX items_by_change ON items (change)",
)
_MAX_IDLE_LOG_BYTES = 16 << 20


class EmbeddedStore(StateStore):
    """A store in `folder`. With a write-ahead log, readers never wait for a write or its flush."""

    def __init__(self, folder: Path, size: int) -> None:
        super().__init__(size)
        self._file, self._own = folder / FILE, threading.local()
        self._connections: list[sqlite3.Connection] = []
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite does not wait for another process that is also turning on the log.
            lock = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                self._prepare()
            finally:
                os.close(lock)
        except (OSError, UnavailableError) as error:
            raise HeadraceError(
                f"Posted events and items cannot be kept in {folder}: {error.__cause__ or error}. Give "
                "--state a writable folder on a local disk, or a redis:// URL."
            ) from error

    def position(self) -> StorePosition:
        with self._connection() as database:
            return StorePosition(*database.execute("SELECT store, events, items FROM head").fetchall()[0])

    def histories(self, users: Sequence[bytes]) -> list[list[bytes]]:
        query = f"SELECT value FROM events WHERE user = ? ORDER BY offset DESC LIMIT {MAX_USER_EVENTS}"
        with self._transaction("DEFERRED") as database:
            return [
                [value for (value,) in database.execute(query, [user]).fetchall()[::-1]] for user in users
            ]

    def events_after(self, offset: int, count: int) -> list[tuple[int, bytes]]:
        query = "SELECT offset, value FROM events WHERE offset > ? ORDER BY offset LIMIT ?"
        with self._connection() as database:
            return database.execute(query, [offset, count]).fetchall()

    def items_after(self, change: int) -> tuple[int, list[Entry]]:
        query = "SELECT key, value, change FROM items WHERE change > ? ORDER BY change, key"
        with self._connection() as database:
            rows = database.execute(query, [change]).fetchall()
        return rows[-1][2] if rows else change, [Entry(key, value) for key, value, _ in rows]

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def _add_events(self, events: Sequence[Entry]) -> None:
        with self._transaction("IMMEDIATE") as database:
            ((end,),) = database.execute("SELECT events FROM head").fetchall()
            offsets = list(accumulate((each.size for each in events), initial=end))
            rows = [(offset, *each) for offset, each in zip(offsets[1:], events, strict=True)]
            database.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
            database.execute("DELETE FROM events WHERE offset <= ?", [offsets[-1] - self.capacity])
            database.execute("UPDATE head SET events = ?", [offsets[-1]])

    def _set_items(self, values: Sequence[Entry]) -> int | None:
        with self._transaction("IMMEDIATE") as database:
            ((change, held),) = database.execute("SELECT items + 1, item_bytes FROM head").fetchall()
            size = held
            for each in values:
                old = database.execute("SELECT length(value) FROM items WHERE key = ?", [each.key]).fetchall()
                size += len(each.value) - old[0][0] if old else each.size
            if size > max(held, self.capacity):
                return None
            database.executemany("REPLACE INTO items VALUES (?, ?, ?)", [(*each, change) for each in values])
            database.execute("UPDATE head SET items = ?, item_bytes = ?", [change, size])
        return int(change)

    def _prepare(self) -> None:
        with self._connection() as database:
            database.execute("PRAGMA journal_mode = WAL").fetchall()
        with self._transaction("IMMEDIATE") as database:
            if not database.execute("SELECT name FROM sqlite_master").fetchall():
                for statement in _TABLES:
                    database.execute(statement)
                database.execute("INSERT INTO head VALUES (?, 0, 0, 0)", [uuid.uuid4().hex])
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            check_format(database.execute("PRAGMA user_version").fetchall()[0][0], self._file)

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        with self._connection() as database, database:
            database.execute(f"BEGIN {kind}")
            yield database

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Each thread has its own."""
        try:
            if (database := getattr(self._own, "database", None)) is None:
                database = sqlite3.connect(
                    self._file, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
                )
                self._connections.append(database)
                database.execute("PRAGMA synchronous = FULL")
                database.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG_BYTES}").fetchall()
                self._own.database = database
            yield database
        except sqlite3.Error as error:
            raise UnavailableError(f"The state cannot be used: {error}.") from error
