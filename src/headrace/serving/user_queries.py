"""From the queries of many users to one frame of raw events, in which each query is a user of its own."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError, unknown_column
from headrace.serving.event_roles import EventRoles
from headrace.serving.history import UserHistories
from headrace.serving.messages import Id, RecommendBody, Row
from headrace.serving.rows import RowReader, text_keys, unused_values
from headrace.table.dtypes import is_text


class UserQuery(NamedTuple):
    """A request once it is checked. `user` is from the body, or from its events if the model reads that."""

    body: RecommendBody
    user: Id | None
    events: Sequence[Row]


class EventFrame(NamedTuple):
    """Events without their user, and for each the place of the query that it belongs to."""

    arrays: dict[str, pa.Array]
    owners: np.ndarray


class EventFrames:
    """Checks queries and joins their events. It never changes, so threads may share it."""

    def __init__(self, roles: EventRoles, reader: RowReader, histories: UserHistories | None) -> None:
        self._roles, self._reader, self._histories = roles, reader, histories
        self._required = roles.required

    def query(self, body: RecommendBody) -> UserQuery:
        roles, events, user = self._roles, body.events or (), body.user
        for name in body.context or ():
            if name not in roles.context:
                raise unknown_column(name, roles.context, "the model's context, but `context` names it")
        if user is not None and roles.user is None:
            raise HeadraceError("The model's workflow names no user, so `user` means nothing. Give `events`.")
        if not events:
            return UserQuery(body, user, events)
        for name in self._required:
            if name not in events[0] and not any(name in each for each in events):
                if name in roles.times and not roles.reads_times and user is None:
                    events = [each | {name: self._any_time(name)} for each in events]
                    continue
                raise unknown_column(name, dict.fromkeys(chain(*events)), "`events`, and the model needs it")
        if roles.user is not None:
            user = self._only_user(roles.user, user, [each.get(roles.user) for each in events])
        return UserQuery(body, user, events)

    def user_keys(self, users: Sequence[object]) -> pa.Array:
        assert self._roles.user is not None
        return text_keys(self._reader.array(self._roles.user, users))

    def frame(self, queries: Sequence[UserQuery], keys: pa.Array, posted: Sequence[list[Row]]) -> EventFrame:
        """For each query, its events of --history, those posted, and its own. The others have a null key."""
        lists = [[*stored, *query.events] for query, stored in zip(queries, posted, strict=True)]
        rows = list(chain.from_iterable(lists))
        arrays = {
            name: self._reader.array(name, [row.get(name) for row in rows]) for name in self._roles.names
        }
        frame = EventFrame(arrays, np.repeat(np.arange(len(lists)), [len(each) for each in lists]))
        if self._histories is None or keys.null_count == len(keys):
            return frame
        table, counts = self._histories.of(keys)
        past = EventFrame(
            {
                name: table[name].combine_chunks()
                if name in table.schema.names
                else pa.nulls(len(table), each.type)
                for name, each in arrays.items()
            },
            np.repeat(np.arange(len(lists)), counts),
        )
        return joined(past, self._without_repeats(frame, past))

    def placeholder_row(self) -> Row:
        """An event that has nothing but a time."""
        return dict.fromkeys(self._roles.names) | {name: self._any_time(name) for name in self._roles.times}

    def placeholders(self, owners: np.ndarray) -> EventFrame:
        """Events of an item that no model knows, which is how a model is asked for popular items."""
        item, count = self._roles.item, len(owners)
        arrays = {
            name: self._reader.array(name, [each] * count) for name, each in self.placeholder_row().items()
        }
        unknown = unused_values(self._reader.value_types[item], 1)
        return EventFrame(arrays | {item: unknown.take(np.zeros(count, np.int32))}, owners)

    def columns(
        self, queries: Sequence[UserQuery], frame: EventFrame
    ) -> tuple[dict[str, pa.Array], pa.Array | None]:
        """What `predict` takes, and the user that stands for each query there."""
        arrays, user = dict(frame.arrays), self._roles.user
        for name in self._roles.context:
            if any(is_given := [name in (query.body.context or ()) for query in queries]):
                given = self._reader.array(name, [(query.body.context or {}).get(name) for query in queries])
                arrays[name] = pc.if_else(
                    np.array(is_given)[frame.owners], given.take(frame.owners), arrays[name]
                )
        if user is None:
            return self._as_lists(arrays, frame.owners, len(queries)), None
        users = unused_values(self._reader.value_types[user], len(queries))
        if self._roles.reads_user:
            given = self._reader.array(user, [query.user for query in queries])
            places = np.arange(len(users)) + len(users) * given.is_null().to_numpy(zero_copy_only=False)
            users = pa.concat_arrays([given, users]).take(places)
        return arrays | {user: users.take(frame.owners)}, users

    def _as_lists(self, arrays: dict[str, pa.Array], owners: np.ndarray, count: int) -> dict[str, pa.Array]:
        order = np.argsort(owners, kind="stable")
        offsets = np.append(0, np.bincount(owners, minlength=count).cumsum())
        return {
            name: pa.ListArray.from_arrays(offsets, each.take(order))
            if self._reader.schema[name].is_list
            else each.take(order[offsets[:-1]])
            for name, each in arrays.items()
        }

    def _without_repeats(self, frame: EventFrame, past: EventFrame) -> EventFrame:
        """Less the events that --history has too, as it does once it is exported anew."""
        names = [self._roles.item, *self._roles.times]
        if len(names) == 1 or not (len(frame.owners) and len(past.owners)):
            return frame

        def identities(events: EventFrame, rows: np.ndarray) -> list[tuple[object, ...]]:
            values = [text_keys(events.arrays[name].take(rows)).to_pylist() for name in names]
            return list(zip(events.owners[rows].tolist(), *values, strict=True))

        times = [text_keys(each.arrays[names[1]]) for each in (past, frame)]
        if not (is_at_same_time := pc.is_in(*times).to_numpy(zero_copy_only=False)).any():
            return frame
        known = set(identities(past, np.flatnonzero(is_at_same_time)))
        kept = np.array([each not in known for each in identities(frame, np.arange(len(frame.owners)))])
        return EventFrame(
            {name: each.filter(kept) for name, each in frame.arrays.items()}, frame.owners[kept]
        )

    def _any_time(self, name: str) -> int | str:
        dtype = self._reader.value_types[name]
        if is_text(dtype):
            return "1970-01-01"
        return str(unused_values(dtype, 1).cast(pa.string())[0]) if pa.types.is_temporal(dtype) else 0

    def _only_user(self, name: str, user: Id | None, named: list[object]) -> Id | None:
        first = next((each for each in (user, *named) if each is not None), None)
        if isinstance(first, list | bool) or (
            named.count(first) + named.count(None) < len(named)
            and len(self.user_keys([first, *named]).drop_null().unique()) > 1
        ):
            raise HeadraceError(
                f"`events` and `user` must have one value of {name!r}: a request is for one user. Send a "
                "request for each."
            )
        return first  # type: ignore[return-value]


def joined(first: EventFrame, second: EventFrame) -> EventFrame:
    """End to end. A column of integers takes fractions if the other frame has some."""
    table = pa.concat_tables([pa.table(first.arrays), pa.table(second.arrays)], promote_options="permissive")
    arrays = {name: table[name].combine_chunks() for name in table.column_names}
    return EventFrame(arrays, np.concatenate([first.owners, second.owners]))
