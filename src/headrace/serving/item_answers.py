"""The answers of a model that recommends items, to a batch of requests.

Requests share a call to the model if they have the same filters and `top_k`.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.inference.recommender import items_of
from headrace.serving.errors import in_groups
from headrace.serving.event_roles import EventRoles
from headrace.serving.history import UserHistories
from headrace.serving.messages import ItemsReply, RecommendBody, Row, SearchBody, SimilarBody, encode
from headrace.serving.rows import RowReader, from_base64, is_binary, json_values
from headrace.serving.snapshot import Snapshot
from headrace.serving.user_queries import EventFrame, EventFrames, UserQuery, joined
from headrace.tasks.top_items import DEFAULT_TOP_K

# A short `block`, such as a user's basket, is applied to a longer list, so that it needs no call of its own.
_MAX_LATE_BLOCK = 32
# A workflow may drop sessions that are shorter than some length.
_PLACEHOLDERS_ON_RETRY = 32
# Each session costs a search, but a model may read only the end of a long one.
_EVENTS_PER_TRIAL = 16
_TYPICAL_EVENTS = 20


class ItemAnswers:
    """Answers /v1/recommend and /v1/similar. `posted` gives users' events from the state."""

    def __init__(
        self,
        roles: EventRoles,
        reader: RowReader,
        histories: UserHistories | None,
        posted: Callable[[Sequence[bytes]], list[list[Row]]],
    ) -> None:
        self.roles, self._frames, self._posted = roles, EventFrames(roles, reader, histories), posted
        self._has_binary_items = is_binary(reader.value_types[roles.item])

    def recommend(self, model: Snapshot, bodies: Sequence[RecommendBody]) -> list[ItemsReply | Exception]:
        # A model without vectors may rank a fixed number of candidates, which a block would have changed.
        has_vectors = items_of(model.recommender, "/v1/recommend").recommends.bias_columns is not None

        def is_late(body: SearchBody) -> bool:
            return has_vectors and 0 < len(body.block or ()) <= _MAX_LATE_BLOCK

        # The queries of one request under /v2 share their filters, which may be long.
        keys: dict[tuple[object, ...], Hashable] = {}

        def key(body: RecommendBody) -> Hashable:
            if (same := (body.top_k, id(body.allow), id(body.block), id(body.where))) not in keys:
                keys[same] = _search_key(body, is_late(body))
            return (body.exclude_seen, keys[same]) if self.roles.can_batch else id(body)

        def answer(group: Sequence[RecommendBody]) -> list[ItemsReply]:
            first, queries = group[0], [self._frames.query(body) for body in group]
            options = self._options(first) | {"exclude_seen": first.exclude_seen}
            if not is_late(first):
                return self._recommend(model, queries, options)
            k = first.top_k or DEFAULT_TOP_K
            replies = self._recommend(model, queries, options | {"top_k": k + _MAX_LATE_BLOCK, "block": None})
            return [self._without_blocked(model, *each, k) for each in zip(group, replies, strict=True)]

        return in_groups(answer, bodies, key)

    def similar(self, model: Snapshot, bodies: Sequence[SimilarBody]) -> list[ItemsReply | Exception]:
        def answer(group: Sequence[SimilarBody]) -> list[ItemsReply]:
            items = self._items("item", [body.item for body in group])
            return _replies(model.recommender.similar_items(items, **self._options(group[0])), model)

        return in_groups(answer, bodies, lambda body: (type(body.item).__name__, _search_key(body, False)))

    def typical_queries(self, model: Snapshot) -> list[RecommendBody]:
        """A common query, and then some that take other paths through the model."""
        ids, common = items_of(model.recommender, "/v1/recommend").ids, self._frames.placeholder_row()
        known = json_values(ids.items_of(torch.arange(min(len(ids), _TYPICAL_EVENTS)) + ids.first_id))
        items = msgspec.to_builtins(known)
        events = [common | {self.roles.item: item} for item in items]
        filtered = RecommendBody(events=events, allow=items, exclude_seen=True)
        return [RecommendBody(events=events), filtered, RecommendBody()]

    def try_events(self, model: Snapshot, events: Sequence[Row]) -> None:
        """Raise if the model refuses any of these events. Whose they are makes no difference to that."""
        starts = range(0, len(events), _EVENTS_PER_TRIAL)
        queries = [
            UserQuery(RecommendBody(), None, events[each : each + _EVENTS_PER_TRIAL]) for each in starts
        ]
        for some in [queries] if self.roles.can_batch else ([query] for query in queries):
            self._recommend(model, some, {})

    def _recommend(
        self, model: Snapshot, queries: Sequence[UserQuery], options: dict[str, Any]
    ) -> list[ItemsReply]:
        keys, posted = pa.nulls(len(queries), pa.large_binary()), [list[Row]()] * len(queries)
        if any(query.body.user is not None for query in queries):
            keys = self._frames.user_keys([query.body.user for query in queries])
            distinct = keys.drop_null().unique().to_pylist()
            found = dict(zip(distinct, self._posted(distinct), strict=True))
            posted = [found.get(key, []) for key in keys.to_pylist()]
        frame = self._frames.frame(queries, keys, posted)
        if len(without_events := np.flatnonzero(np.bincount(frame.owners, minlength=len(queries)) == 0)):
            frame = joined(frame, self._frames.placeholders(without_events))
        replies = self._predict(model, queries, frame, options)
        if dropped := [place for place, reply in enumerate(replies) if reply is None]:
            frame = self._frames.placeholders(np.arange(len(dropped)).repeat(_PLACEHOLDERS_ON_RETRY))
            popular = self._predict(model, [queries[place] for place in dropped], frame, options)
            for place, reply in zip(dropped, popular, strict=True):
                replies[place] = reply
        if None in replies:
            raise HeadraceError("The model's workflow leaves out this user's `events`. Give other events.")
        return replies  # type: ignore[return-value]

    def _predict(
        self, model: Snapshot, queries: Sequence[UserQuery], frame: EventFrame, options: dict[str, Any]
    ) -> list[ItemsReply | None]:
        """None for a query whose events the workflow drops."""
        arrays, users = self._frames.columns(queries, frame)
        if users is not None and self.roles.reads_user and len(set(users.to_pylist())) < len(users):
            return self._in_turns(users, partial(self._predict, model, options=options), queries, frame)
        table = model.predict(arrays, **options)
        replies: list[Any] = _replies(table, model)
        if len(replies) > len(queries):
            raise HeadraceError("The model's workflow makes several sessions of `events`. Give only one.")
        if len(queries) == 1 or users is None:
            return replies or [None]
        assert self.roles.result_key is not None
        by_user = dict(zip(table[self.roles.result_key].to_pylist(), replies, strict=True))
        return [by_user.get(user) for user in users.to_pylist()]

    def _in_turns(
        self,
        users: pa.Array,
        predict: Callable[[Sequence[UserQuery], EventFrame], list[ItemsReply | None]],
        queries: Sequence[UserQuery],
        frame: EventFrame,
    ) -> list[ItemsReply | None]:
        """A user who asks several times in one batch gets a call for each time."""
        asked: dict[object, int] = {}
        turns = np.zeros(len(queries), int)
        for place, user in enumerate(users.to_pylist()):
            turns[place] = asked[user] = asked.get(user, -1) + 1
        replies: list[ItemsReply | None] = [None] * len(queries)
        for turn in range(turns.max() + 1):
            places, rows = np.flatnonzero(turns == turn).tolist(), np.flatnonzero(turns[frame.owners] == turn)
            arrays = {name: each.take(rows) for name, each in frame.arrays.items()}
            own = EventFrame(arrays, np.searchsorted(places, frame.owners[rows]))
            for place, reply in zip(places, predict([queries[each] for each in places], own), strict=True):
                replies[place] = reply
        return replies

    def _options(self, body: SearchBody) -> dict[str, Any]:
        return {
            "top_k": body.top_k or DEFAULT_TOP_K,
            "allow": self._items("allow", body.allow),
            "block": self._items("block", body.block),
            "where": body.where,
        }

    def _items(self, field: str, items: Sequence[Any] | None) -> Sequence[Any] | None:
        try:
            return from_base64(items) if self._has_binary_items and items else items
        except (TypeError, ValueError) as error:
            raise HeadraceError(f"The items are bytes, so give `{field}` in base64.") from error

    def _without_blocked(self, model: Snapshot, body: SearchBody, reply: ItemsReply, k: int) -> ItemsReply:
        ids = items_of(model.recommender, "block").ids
        blocked = set(json_values(ids.as_fitted("block", self._items("block", body.block))))
        kept = [place for place, item in enumerate(reply.items) if item not in blocked][:k]
        return ItemsReply(
            [reply.items[each] for each in kept], [reply.scores[each] for each in kept], model.id
        )


def _search_key(body: SearchBody, is_block_late: bool) -> Hashable:
    filters = (body.allow, None if is_block_late else body.block, body.where)
    return body.top_k or DEFAULT_TOP_K, is_block_late, filters != (None, None, None) and encode(filters)


def _replies(table: pa.Table, model: Snapshot) -> list[ItemsReply]:
    columns = zip(json_values(table["items"]), table["scores"].to_pylist(), strict=True)
    return [ItemsReply(items, scores, model.id) for items, scores in columns]
