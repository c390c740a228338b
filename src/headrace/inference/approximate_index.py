"""The approximate index of a Recommender: built for a recall, and measured against the exact search."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.inference.model_items import ModelItems
from headrace.loader import Batch, Ragged
from headrace.models.quantised_items import Effort, QuantisedItems
from headrace.models.top_k import NO_ITEM, ItemIndex, approximately
from headrace.runtime.forking import ForkSafeLock
from headrace.schema import Tags
from headrace.table.dtypes import storage_dtype
from headrace.tasks.top_items import DEFAULT_TOP_K

MIN_ITEMS = 20_000
"""With fewer, the exact search is as quick."""
SAMPLED_QUERIES, _MIN_QUERIES = 512, 100
_MAX_SAMPLED_EVENTS = 20
_RESCORED = (40, 80, 160, 320, 640, 1280, 2560)
_GROWTH = 1.3


class ApproximateIndex:
    """What `Recommender.with_index` searches with. Threads may share it.

    Attributes:
        target: The recall that was asked for.
        recall: The share of the exact top 10 that it found, for queries that did not choose its settings.
    """

    def __init__(self, items: ModelItems, target: float, batch: Batch | None) -> None:
        """Half of the rows of `batch` choose the settings, and the others measure them."""
        self.target, self.recall = target, 1.0
        self._quantised: QuantisedItems | None = None
        self._effort = Effort(1, _RESCORED[0])
        self._start_caches()
        if batch is not None and batch.num_rows < _MIN_QUERIES:
            raise HeadraceError(
                f"The events for with_index have {batch.num_rows} sessions or users, too few to measure a "
                f"recall. Give those of {_MIN_QUERIES} or more, or leave them out."
            )
        if len(items.ids) < MIN_ITEMS:
            return
        batch = _made_up_histories(items) if batch is None else batch
        searched = _index_searched_by(items.model, batch)
        self._quantised = self._adapted[searched] = QuantisedItems(searched.vectors)
        count = min(batch.num_rows, SAMPLED_QUERIES)
        choosing, measuring = (
            self._recall_of(items.model, batch.slice(*rows))
            for rows in ((0, count // 2), (count // 2, count))
        )
        self._effort = self._least_effort(choosing, measuring, self._quantised.clusters)
        self.recall = measuring(self._effort)

    def __repr__(self) -> str:
        return f"ApproximateIndex(recall={self.recall:.3f})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_adapted": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_caches()

    def suits(self, items: ModelItems) -> bool:
        """Whether no more than a few of these items' vectors differ from those that it was built on."""
        if self._quantised is None:
            return len(items.ids) < MIN_ITEMS
        return self._adapted_to(_index_searched_by(items.model, _made_up_histories(items))) is not None

    def _search(
        self, index: ItemIndex, queries: Tensor, k: int, allowed: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        if (quantised := self._adapted_to(index)) is not None:
            return quantised.search(index.vectors, queries, k, allowed, self._effort)
        warnings.warn(
            "The model's weights have changed since its approximate index was built, so the search "
            "is exact, and slower. Call with_index again.",
            stacklevel=2,
        )
        return None

    def _adapted_to(self, index: ItemIndex) -> QuantisedItems | None:
        assert self._quantised is not None
        with self._lock:
            if index not in self._adapted:
                self._adapted[index] = self._quantised.adapted_to(index.vectors)
            return self._adapted[index]

    def _start_caches(self) -> None:
        self._adapted: WeakKeyDictionary[ItemIndex, QuantisedItems | None] = WeakKeyDictionary()
        self._lock = ForkSafeLock()

    def _recall_of(self, model: Any, batch: Batch) -> Callable[[Effort], float]:
        exact = model.top_k(batch, DEFAULT_TOP_K)[0]
        is_item = exact != NO_ITEM

        def recall(effort: Effort) -> float:
            self._effort = effort
            with approximately(self._search):
                found = model.top_k(batch, DEFAULT_TOP_K)[0]
            return float((exact.unsqueeze(2) == found.unsqueeze(1)).any(2)[is_item].double().mean())

        return recall

    def _least_effort(
        self, choosing: Callable[[Effort], float], measuring: Callable[[Effort], float], clusters: int
    ) -> Effort:
        """The codes may lose a quarter of what can be lost, and a margin covers the sample's noise."""
        allowance = 1 - self.target
        enough = (each for each in _RESCORED if choosing(Effort(clusters, each)) >= 1 - allowance / 4)
        rescored, scanned = next(enough, _RESCORED[-1]), 1
        while scanned < clusters and choosing(Effort(scanned, rescored)) < 1 - 0.75 * allowance:
            scanned = min(clusters, max(scanned + 1, round(scanned * _GROWTH)))
        while (recall := measuring(Effort(scanned, rescored))) < self.target:
            if scanned == clusters:
                raise HeadraceError(
                    f"The approximate index reaches a recall of only {recall:.3f} on this model, and not "
                    f"{self.target}. Ask with_index (--index) for less, or leave it out."
                )
            scanned = min(clusters, 2 * scanned)
        return Effort(scanned, rescored)


def searching(index: ApproximateIndex | None) -> AbstractContextManager[None]:
    """Have this thread's searches use the index, unless its catalogue is too small to gain by that."""
    return approximately(None if index is None or index._quantised is None else index._search)


def checked_recall(recall: object) -> float:
    if isinstance(recall, bool) or not (isinstance(recall, int | float) and 0 < recall < 1):
        raise HeadraceError(
            f"The recall of with_index (--index) must be above 0 and below 1, not {recall!r}. Without an "
            "index, the search is exact."
        )
    return float(recall)


def _index_searched_by(model: Any, batch: Batch) -> ItemIndex:
    """A model keeps it to itself, but hands it to whatever makes the shortlists."""
    indexes = []

    def note(index: ItemIndex, queries: Tensor, k: int, allowed: Tensor | None) -> None:
        indexes.append(index)

    with approximately(note):
        model.top_k(batch.slice(0, 1), 1)
    if not indexes:
        raise HeadraceError(
            "The model's vectors hold NaN or infinity, so it cannot be indexed. Train it again."
        )
    return indexes[0]


def _made_up_histories(items: ModelItems) -> Batch:
    """Histories of 1 to 20 items, drawn by a power law over their frequency ranks. Other features are 1."""
    random, model = torch.Generator().manual_seed(0), items.model
    lengths = (_MAX_SAMPLED_EVENTS + 1) ** torch.rand(SAMPLED_QUERIES, generator=random)
    offsets = torch.cat([torch.zeros(1), lengths.floor().cumsum(0)]).long()
    ranks = (len(items.ids) + 1) ** torch.rand(int(offsets[-1]), generator=random, dtype=torch.float64)
    columns: dict[str, Tensor | Ragged] = {}
    for column in model.schema:
        dtype = storage_dtype(column.value_dtype)
        if column.name == model.item:
            columns[column.name] = Ragged(ranks.long() - 1 + items.ids.first_id, offsets)
        elif column.fixed_length and Tags.CONTEXT in column.tags:
            columns[column.name] = torch.ones(SAMPLED_QUERIES, column.fixed_length, dtype=dtype)
        elif column.is_list:
            columns[column.name] = Ragged(torch.ones(len(ranks), dtype=dtype), offsets)
        else:
            columns[column.name] = torch.ones(SAMPLED_QUERIES, dtype=dtype)
    return Batch(columns, schema=model.schema)
