"""The Service: one worker's model, state and batchers, and the thread that loads each new model."""

import gc
import logging
import threading
import weakref
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import cache
from glob import glob
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.inference.storage import recommender_version
from headrace.io.commit.folders import read_in_place
from headrace.io.remote import AnyPath, RemotePath, files_below
from headrace.recipes.reading import Reader
from headrace.serving.batcher import RequestBatcher
from headrace.serving.errors import UnavailableError
from headrace.serving.live_model import LiveModel, Query
from headrace.serving.messages import RowsBody, StoredReply
from headrace.serving.metrics import ServerMetrics
from headrace.serving.settings import ServerSettings
from headrace.serving.state import open_store

_log = logging.getLogger(__name__)

_POLL_SECONDS, _STORE_POLL_SECONDS = 0.2, 2.0
_MAX_COLLECTIONS = 40


class _Question(NamedTuple):
    model: LiveModel
    queries: Sequence[Query]


class Service:
    """Loads the model at once. A request stays with the `model` that it found, so no reply mixes two."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._open_store = cache(lambda: open_store(settings))
        self.model = self._load()
        self.metrics = ServerMetrics(lambda: self.model.id)
        self._questions = RequestBatcher[_Question, list[Any]]("model", self._answer, settings.max_queue)
        self.events = RequestBatcher[RowsBody, StoredReply](
            "events", lambda bodies: self.model.add_events(bodies), settings.max_queue
        )
        self.items = RequestBatcher[RowsBody, StoredReply](
            "items", lambda bodies: self.model.set_items(bodies), settings.max_queue
        )
        self._failed_files: object = None
        self._is_closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="headrace-reload", daemon=True)

    def ask(self, model: LiveModel, queries: Sequence[Query], rows: int) -> Awaitable[list[Any]]:
        """A reply to each query of one request, or the first error."""
        return self._questions.submit(_Question(model, queries), rows)

    def start_watching(self) -> None:
        self._watcher.start()

    def close(self) -> None:
        self._is_closed.set()
        if self._watcher.is_alive():
            self._watcher.join()
        for batcher in (self._questions, self.events, self.items):
            batcher.close()
        if self._open_store.cache_info().currsize:
            self._open_store().close()

    def reload_if_changed(self) -> None:
        """A folder that fails is tried again once its files or --history change, as during a slow copy."""
        with suppress(HeadraceError, OSError):
            if recommender_version(self.settings.path) == self.model.id:
                return
        if (files := _listing(self.settings.path, self.settings.history)) == self._failed_files:
            return
        try:
            self.model.check_store()
            model = self._load()
        except UnavailableError:
            return  # The folder is not at fault, so it is tried again.
        except Exception as error:
            # A request to a store that failed may succeed next time, although no file has changed.
            is_outage = isinstance(self.settings.path, RemotePath) and isinstance(error.__cause__, OSError)
            self._failed_files = None if files and is_outage else files
            self.metrics.reloads.labels("failed").inc()
            is_expected = isinstance(error, HeadraceError)
            _log.error("Model %s stays in use. %s", self.model.id, error, exc_info=not is_expected)
            return
        self.model, self._failed_files, old = model, None, weakref.ref(self.model)
        self.metrics.reloads.labels("loaded").inc()
        _log.info("Model %s is now in use.", model.id)
        # The old model is freed as soon as its last batch is done, and not when the collector next runs.
        for _ in range(_MAX_COLLECTIONS):
            if old() is None or self._is_closed.wait(_POLL_SECONDS / 4):
                break
            gc.collect()

    def _watch(self) -> None:
        is_local = isinstance(self.settings.path, Path)
        while not self._is_closed.wait(_POLL_SECONDS if is_local else _STORE_POLL_SECONDS):
            self.reload_if_changed()

    def _load(self) -> LiveModel:
        settings = self.settings

        def read(folder: AnyPath) -> tuple[str, Recommender]:
            loaded = Recommender.load(folder, device=settings.device, allow_imports=settings.allow_imports)
            return recommender_version(folder), loaded

        # The folder may be replaced meanwhile, and replies must name the model that made them.
        version, recommender = read_in_place(settings.path.resolve(), read)
        history = None
        if settings.history is not None:
            reader = Reader({}, device="cpu", named=recommender.workflow.input_schema.names)
            history = reader.open_for(recommender.workflow, settings.history)
        if settings.index_recall is not None:
            recommender = recommender.with_index(recall=settings.index_recall)
            assert recommender.index is not None
            _log.info(
                "The index of model %s has a measured recall of %.3f.", version, recommender.index.recall
            )
        model = LiveModel(recommender, version, self._open_store, history)
        model.warm_up()
        return model

    def _answer(self, questions: Sequence[_Question]) -> list[list[Any] | Exception]:
        self.metrics.batch_requests.observe(len(questions))
        answers: list[list[Any] | Exception] = []
        for model, same in groupby(questions, lambda each: each.model):
            asked = [each.queries for each in same]
            replies = iter(model.answer(list(chain.from_iterable(asked))))
            for queries in asked:
                own = list(islice(replies, len(queries)))
                answers.append(next((each for each in own if isinstance(each, Exception)), own))
        return answers


def _listing(folder: AnyPath, history: str | None) -> list[tuple[str, int, int | str]]:
    found: list[tuple[str, int, int | str]] = []
    with suppress(OSError):
        for path in (folder, *map(Path, glob(str(Path(history).expanduser())) if history else ())):  # noqa: PTH207
            for file in files_below(path).values() if path.is_dir() else [path] * path.exists():
                if isinstance(file, RemotePath):
                    found.append((str(file), *file.size_and_version(as_listed=True)))
                else:
                    found.append((str(file), file.stat().st_size, file.stat().st_ctime_ns))
    return found
