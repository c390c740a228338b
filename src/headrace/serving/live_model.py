"""The LiveModel: one version of a saved model, kept up to date with the state."""

import threading
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.serving.errors import RequestError, in_groups, isolating_errors
from headrace.serving.event_layout import EventLayout
from headrace.serving.history import UserHistories, read_history
from headrace.serving.item_answers import ItemAnswers
from headrace.serving.messages import (
    RecommendBody,
    Row,
    RowsBody,
    SimilarBody,
    StatusReply,
    StoredReply,
)
from headrace.serving.posted_events import PostedEvents, stored_events
from headrace.serving.posted_items import PostedItems
from headrace.serving.row_answers import RowAnswers
from headrace.serving.rows import RowReader
from headrace.serving.snapshot import Snapshot
from headrace.serving.state.store import Position, StateStore
from headrace.tasks.registry import family_of

Query = RowsBody | RecommendBody | SimilarBody


class LiveModel:
    """Answers batches and takes writes for the model called `id`. Threads may share it.

    `open_store` is called only for a model that has a use for posted events or items.
    """

    def __init__(
        self, recommender: Recommender, id: str, open_store: Callable[[], StateStore], history: Dataset | None
    ) -> None:
        self.id, self.saved = id, recommender
        self.answers: ItemAnswers | RowAnswers
        self._events: PostedEvents | None = None
        if family_of(recommender.model).recommends is None:
            self.reader = RowReader(recommender.workflow)
            self.answers = RowAnswers(recommender, self.reader)
            item = None if recommender.catalogue is None else recommender.catalogue.item
        else:
            layout, histories = EventLayout.of(recommender), None
            self.reader, item = RowReader(recommender.workflow, layout.times), layout.item
            if (user := layout.user) is not None:
                names, essential = [user, *layout.names], [user, item, *layout.times]
                self._events = PostedEvents(self.reader, names, [user, *layout.required], essential, user)
                if history is not None:
                    histories = UserHistories(read_history(history, self.reader, names, layout.context), user)
            self.answers = ItemAnswers(layout, self.reader, histories, self._events_of_users)
        if history is not None and self._events is None:
            raise HeadraceError(
                "The model reads no past events, so it has no use for --history. Leave it out."
            )
        self._items = None if item is None else PostedItems(item, self.reader)
        self._store = open_store() if self._events or self._items else None
        self._lock = threading.Lock()
        self._snapshot, self._position = Snapshot(recommender, id), Position("", 0, 0)

    def status(self) -> StatusReply:
        return StatusReply(self.id)

    def check_store(self) -> None:
        if self._store is not None:
            self._store.position()

    def warm_up(self) -> None:
        """Build the plan and the index, and compile the kernels, before any request waits for that."""
        if isinstance(self.answers, ItemAnswers):
            (result,) = self.answer([RecommendBody()])
        else:
            (result,) = self.answer([RowsBody([dict.fromkeys(self.answers.names)])])
        # A sound model may refuse a row that is all null.
        if isinstance(result, Exception) and not isinstance(result, HeadraceError):
            raise result

    def current(self) -> Snapshot:
        """The model with every write that any worker has acknowledged so far."""
        if self._store is None:
            return self._snapshot
        with self._lock:
            own, head = self._position, self._store.position()
            if head == own:
                return self._snapshot
            snapshot = self._snapshot
            if head.store != own.store or head.events < own.events or head.items < own.items:
                snapshot, own = Snapshot(self.saved, self.id), Position(head.store, 0, 0)
            if self._items is not None and head.items > own.items:
                change, entries = self._store.items_after(own.items)
                snapshot = snapshot._replace(recommender=self._items.restored(snapshot.recommender, entries))
                head = head._replace(items=change)
            self._snapshot, self._position = snapshot, head
            return snapshot

    def answer(self, queries: Sequence[Query]) -> list[Any]:
        """A reply or an exception for each."""
        model, answers = self.current(), self.answers

        def of_one_kind(group: Sequence[Any]) -> Sequence[Any]:
            if isinstance(group[0], RowsBody) != isinstance(answers, RowAnswers):
                raise self._wrong_route()
            if isinstance(answers, RowAnswers):
                return answers.score(model, group)
            return (answers.similar if isinstance(group[0], SimilarBody) else answers.recommend)(model, group)

        return in_groups(of_one_kind, queries, type)

    def add_events(self, bodies: Sequence[RowsBody]) -> list[StoredReply | Exception]:
        """The sound requests share one write, and so one flush."""
        if (events := self._events) is None:
            raise RequestError(HTTPStatus.BAD_REQUEST, "The model reads no past events, so it stores none.")

        def store(group: Sequence[RowsBody]) -> list[StoredReply]:
            assert self._store is not None
            if rows := [row for body in group for row in events.checked(body.rows)]:
                # An event that the model refuses would fail later requests, so it reads each now.
                assert isinstance(self.answers, ItemAnswers)
                self.answers.try_events(self._snapshot, rows)
                self._store.add_events(events.entries(rows))
            return [StoredReply(len(body.rows), self.id) for body in group]

        return isolating_errors(store, bodies)

    def set_items(self, bodies: Sequence[RowsBody]) -> list[StoredReply | Exception]:
        """Rows are stored only once the model has taken them."""
        if (items := self._items) is None:
            raise RequestError(
                HTTPStatus.BAD_REQUEST, "The model has no table of items. Train it with one (--items)."
            )

        def store(group: Sequence[RowsBody]) -> list[StoredReply]:
            assert self._store is not None
            before = self.current().recommender
            if rows := items.checked(before, [row for body in group for row in body.rows]):
                after = items.applied(before, rows)
                with self._lock:
                    change = self._store.set_items(items.entries(rows))
                    if change == self._position.items + 1 and self._snapshot.recommender is before:
                        self._snapshot = self._snapshot._replace(recommender=after)
                        self._position = self._position._replace(items=change)
            return [StoredReply(len(body.rows), self.id) for body in group]

        return isolating_errors(store, bodies)

    def _events_of_users(self, users: Sequence[bytes]) -> list[list[Row]]:
        assert self._store is not None
        return [[event.row for event in stored_events(values)] for values in self._store.histories(users)]

    def _wrong_route(self) -> RequestError:
        does, route = (
            ("scores rows", "/v1/score")
            if isinstance(self.answers, RowAnswers)
            else ("recommends items", "/v1/recommend")
        )
        return RequestError(HTTPStatus.BAD_REQUEST, f"The model {does}. Use POST {route}.")
