"""The store that several machines share: keys that begin with `headrace:` in one database of Redis or Valkey.

    head          a hash: the format, the store's id, and its position
    events        a stream: the log, whose ids are the offsets
    user:<id>     a list: that user's events of the log
    items         a hash: the values of items
    item-changes  a sorted set: their keys, by the number of the change that last set them

Each write is a script, so it is atomic, and Redis logs it as one transaction.
"""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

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

_log = logging.getLogger(__name__)

_HEAD, _EVENTS, _USER = "headrace:head", "headrace:events", b"headrace:user:"

# The first arguments of a write are an id for the store, in case it is new, and the capacity.
_CREATE = f"""
if redis.call('HSETNX', 'headrace:head', 'store', ARGV[1]) == 1 then
  redis.call('HSET', 'headrace:head', 'format', {FORMAT_VERSION}, 'events', 0, 'items', 0, 'item_bytes', 0)
end
local capacity = tonumber(ARGV[2])
local function whole(number) return string.format('%.0f', number) end
"""
_ADD_EVENTS = """
local offset = tonumber(redis.call('HGET', 'headrace:head', 'events'))
for i = 3, #ARGV, 3 do
  offset = offset + ARGV[i + 2]
  redis.call('XADD', 'headrace:events', whole(offset) .. '-0', 'user', ARGV[i], 'value', ARGV[i + 1])
  if ARGV[i] ~= '' then redis.call('RPUSH', 'headrace:user:' .. ARGV[i], ARGV[i + 1]) end
end
redis.call('HSET', 'headrace:head', 'events', whole(offset))
if offset > capacity then
  for _, old in ipairs(redis.call('XRANGE', 'headrace:events', '-', whole(offset - capacity))) do
    redis.call('LPOP', 'headrace:user:' .. old[2][2])
  end
  redis.call('XTRIM', 'headrace:events', 'MINID', whole(offset - capacity + 1))
end
"""
_SET_ITEMS = """
local held = tonumber(redis.call('HGET', 'headrace:head', 'item_bytes'))
local size = held
for i = 3, #ARGV, 3 do
  local old = redis.call('HSTRLEN', 'headrace:items', ARGV[i])
  size = size + (old > 0 and #ARGV[i + 1] - old or ARGV[i + 2])
end
if size > math.max(held, capacity) then return false end
local change = redis.call('HINCRBY', 'headrace:head', 'items', 1)
for i = 3, #ARGV, 3 do
  redis.call('HSET', 'headrace:items', ARGV[i], ARGV[i + 1])
  redis.call('ZADD', 'headrace:item-changes', whole(change), ARGV[i])
end
redis.call('HSET', 'headrace:head', 'item_bytes', whole(size))
return change
"""
_ITEMS_AFTER = """
local found = {redis.call('HGET', 'headrace:head', 'items') or '0'}
for _, key in ipairs(redis.call('ZRANGEBYSCORE', 'headrace:item-changes', '(' .. ARGV[1], '+inf')) do
  found[#found + 1] = key
  found[#found + 1] = redis.call('HGET', 'headrace:items', key)
end
return found
"""


class RedisStore(StateStore):
    """A store at a redis:// or rediss:// URL. It connects again by itself after Redis has restarted."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__(size)
        try:
            where = f"Redis at {urlsplit(url).netloc.rpartition('@')[2]}"
            # A write whose reply was lost may have been made, so it must not be sent again.
            self._client: Any = redis.Redis.from_url(
                url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:  # Its message may hold a part of the password.
            raise HeadraceError(
                "--state is not a valid URL. Write it as redis://[user:password@]host:port/database."
            ) from None
        try:
            self._write("", [])
            version = self._client.hget(_HEAD, "format")
        except (UnavailableError, redis.RedisError) as error:
            raise HeadraceError(
                f"{where} cannot be used: {str(error.__cause__ or error).rstrip('.')}. Check --state."
            ) from error
        check_format(int(version) if version and version.isdigit() else version, where)
        self._warn_unless_durable(where)

    def position(self) -> StorePosition:
        with _reaching():
            store, events, items = self._client.hmget(_HEAD, ["store", "events", "items"])
        return StorePosition((store or b"").decode(), int(events or 0), int(items or 0))

    def histories(self, users: Sequence[bytes]) -> list[list[bytes]]:
        with _reaching(), self._client.pipeline(transaction=False) as commands:
            for user in users:
                commands.lrange(_USER + user, -MAX_USER_EVENTS, -1)
            return list(commands.execute())

    def events_after(self, offset: int, count: int) -> list[tuple[int, bytes]]:
        with _reaching():
            found = self._client.xrange(_EVENTS, offset + 1, "+", count)
        return [(int(entry.partition(b"-")[0]), fields[b"value"]) for entry, fields in found]

    def items_after(self, change: int) -> tuple[int, list[Entry]]:
        with _reaching():
            last, *found = self._client.eval(_ITEMS_AFTER, 0, change)
        return int(last), list(map(Entry, found[::2], found[1::2]))

    def close(self) -> None:
        self._client.close()

    def _add_events(self, events: Sequence[Entry]) -> None:
        self._write(_ADD_EVENTS, events)

    def _set_items(self, values: Sequence[Entry]) -> int | None:
        return self._write(_SET_ITEMS, values) or None

    def _write(self, script: str, entries: Sequence[Entry]) -> Any:
        arguments = [part for each in entries for part in (*each, each.size)]
        with _reaching():
            return self._client.eval(_CREATE + script, 0, uuid.uuid4().hex, self.capacity, *arguments)

    def _warn_unless_durable(self, where: str) -> None:
        wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
        with suppress(redis.RedisError):  # Hosted services often forbid CONFIG.
            found = {name: self._client.config_get(name).get(name) for name in wanted}
            if wrong := [f"`{name} {value}`" for name, value in wanted.items() if found[name] != value]:
                _log.warning("%s may lose acknowledged writes. Set %s.", where, " and ".join(wrong))


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise UnavailableError(f"The state cannot be reached ({type(error).__name__}).") from error
