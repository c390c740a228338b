"""The LiveModel: one version of a saved model, kept up to date with the state."""

import threading
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.serving.errors import RequestError, in_groups, isolating_errors
from headrace.serving.event_roles import EventRoles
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
from headrace.serving.posted_events import PostedEvents
from headrace.serving.posted_items import PostedItems
from headrace.serving.recent_events import RecentEvents
from headrace.serving.row_answers import RowAnswers
from headrace.serving.rows import RowReader
from headrace.serving.snapshot import Snapshot
from headrace.serving.state.store import StateStore, StorePosition
from headrace.tasks.registry import family_of
from headrace.workflow import fitted_graph_of
from headrace.workflow.temporal import lookbacks

Query = RowsBody | RecommendBody | SimilarBody

# On a GPU, the third call with each power of two records a CUDA graph.
_WARM_UP_SIZES = {False: [1, 16], True: [2**power for power in range(9) for _ in range(3)]}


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
        self._recent: RecentEvents | None = None
        if family_of(recommender.model).recommends is None:
            past = lookbacks(fitted := fitted_graph_of(recommender.workflow))
            self.reader = RowReader(recommender.workflow)
            if past:
                self._recent = RecentEvents(fitted, past, self.reader, history)
                self._events = self._recent.posted
            self.answers = RowAnswers(recommender, self.reader, self._recent)
            item = None if recommender.catalogue is None else recommender.catalogue.item
        else:
            roles, histories = EventRoles.of(recommender), None
            self.reader, item = RowReader(recommender.workflow, roles.times), roles.item
            if (user := roles.user) is not None:
                names, essential = [user, *roles.names], [user, item, *roles.times]
                self._events = PostedEvents(self.reader, names, [user, *roles.required], essential, user)
                if history is not None:
                    histories = UserHistories(read_history(history, self.reader, names, roles.context), user)
            self.answers = ItemAnswers(roles, self.reader, histories, self._events_of_users)
        if history is not None and self._events is None:
            raise HeadraceError(
                "The model reads no past events, so it has no use for --history. Leave it out."
            )
        self._items = None if item is None else PostedItems(item, self.reader, recommender.catalogue)
        self._store = open_store() if self._events or self._items else None
        self._lock = threading.Lock()
        self._snapshot, self._position = Snapshot(recommender, id), StorePosition("", -1, -1)

    def status(self) -> StatusReply:
        index = self._snapshot.recommender.index
        return StatusReply(self.id, None if index is None else index.recall)

    def check_store(self) -> None:
        if self._store is not None:
            self._store.position()

    def warm_up(self) -> None:
        """Build the plan and the index, and compile the kernels, before any request waits for that."""
        if isinstance(self.answers, ItemAnswers):
            queries: Sequence[Query] = self.answers.typical_queries(self.current())
        else:
            queries = [RowsBody([dict.fromkeys(self.answers.names)])]
        is_on_gpu = any(weight.is_cuda for weight in self.saved.model.parameters())
        first, *others = queries
        for batch in (*([first] * size for size in _WARM_UP_SIZES[is_on_gpu]), others):
            for result in self.answer(batch):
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
            if head.store != own.store or not (0 <= own.events <= head.events and own.items <= head.items):
                snapshot, own = Snapshot(self.saved, self.id), StorePosition(head.store, 0, 0)
            if self._items is not None and head.items > own.items:
                change, entries = self._store.items_after(own.items)
                snapshot = snapshot._replace(recommender=self._items.restored(snapshot.recommender, entries))
                head = head._replace(items=change)
            if self._recent is not None:
                head = head._replace(events=self._recent.catch_up(self._store, own.events, head.events))
                snapshot = snapshot._replace(states=self._recent.states)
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
        assert self._events is not None
        return list(map(self._events.history, self._store.histories(users)))

    def _wrong_route(self) -> RequestError:
        does, route = (
            ("scores rows", "/v1/score")
            if isinstance(self.answers, RowAnswers)
            else ("recommends items", "/v1/recommend")
        )
        return RequestError(HTTPStatus.BAD_REQUEST, f"The model {does}. Use POST {route}.")
