"""The approximate search of item vectors on the CPU, with FAISS.

The items are clustered, and each is kept in 4 bits for every two numbers. A query scans the codes of its
nearest clusters, and the best of those items are scored in float32. The first items are always scored so:
they are the most frequent, whose vectors lie furthest from any cluster.
"""

import copy
import math
from importlib import import_module
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from headrace.errors import HeadraceError, install_hint
from headrace.kernels.top_k import all_scores
from headrace.models.top_k import NO_ITEM, top_k_of_scores

FREQUENT_ITEMS = 2048
_MAX_CHANGED_ITEMS = 16_384
_MAX_LISTED_ITEMS = 8192
"""If a filter leaves no more than these, they are all scored."""
_SAMPLES_PER_CLUSTER = 64
_ITEMS_AT_ONCE = 1 << 16
_WIDENING = 4
_USUAL_LENGTH = 30
"""The effort is chosen for a top 10 and some items to skip, and grows for a longer list."""


class Effort(NamedTuple):
    """How many clusters a query scans, and how many of their items it scores beyond those it is asked for."""

    clusters: int
    rescored: int


class _Filter(NamedTuple):
    mask: Tensor
    passing: int
    bits: NDArray[np.uint8]


class QuantisedItems:
    """An index of some item vectors, which it does not hold. It never changes, so threads may share it."""

    def __init__(self, vectors: Tensor) -> None:
        self._faiss = faiss = _faiss()
        count, width = vectors.shape[0], vectors.shape[1] + -vectors.shape[1] % 4
        self.clusters = max(1, round(math.sqrt(count) * 0.7))
        self._index = faiss.index_factory(
            width, f"IVF{self.clusters},PQ{width // 2}x4fsr", faiss.METRIC_INNER_PRODUCT
        )
        self._index.cp.min_points_per_centroid = self._index.pq.cp.min_points_per_centroid = 1
        random = torch.Generator().manual_seed(0)
        sample = torch.randperm(count, generator=random)[: _SAMPLES_PER_CLUSTER * self.clusters]
        self._index.train(self._widened(vectors[sample]))
        for part in vectors.split(_ITEMS_AT_ONCE):
            self._index.add(self._widened(part))
        # One number for each item shows later which vectors have changed.
        self._direction = torch.randn(vectors.shape[1], generator=random)
        self._marks = vectors @ self._direction
        self._last_filter: _Filter | None = None
        self._always_score(vectors, torch.arange(min(count, FREQUENT_ITEMS)))

    def adapted_to(self, vectors: Tensor) -> Self | None:
        """A twin for vectors of which a few are new or changed. None if too many are."""
        known = len(self._marks)
        if len(vectors) < known or vectors.shape[1] != len(self._direction):
            return None
        is_changed = torch.ones(len(vectors), dtype=torch.bool)
        rounding = 1e-4 * float(self._marks.std())
        is_changed[:known] = ~torch.isclose(vectors[:known] @ self._direction, self._marks, 0, rounding)
        is_changed[:FREQUENT_ITEMS] = True
        if int(is_changed.sum()) > FREQUENT_ITEMS + min(_MAX_CHANGED_ITEMS, known // 10):
            return None
        twin = copy.copy(self)
        twin._always_score(vectors, is_changed.nonzero().view(-1))
        return twin

    def search(
        self, vectors: Tensor, queries: Tensor, k: int, allowed: Tensor | None, effort: Effort
    ) -> tuple[Tensor, Tensor]:
        """Nearly the best k ids of each query, with their exact scores. A short row ends in NO_ITEM."""
        chosen = None if allowed is None else self._filter(allowed)
        if chosen is not None and chosen.passing <= _MAX_LISTED_ITEMS:
            listed = chosen.mask.nonzero().view(-1)
            return _best(listed.expand(len(queries), -1), all_scores(queries, vectors[listed]), k)
        more = max(1.0, k / _USUAL_LENGTH)
        found = self._scan(
            queries, k + round(effort.rescored * more), chosen, round(effort.clusters * more**0.5)
        )
        places = np.maximum(found, 0)
        rescored = (vectors.numpy()[places] @ queries.numpy()[:, :, None])[:, :, 0]
        rescored[(found < 0) | self._is_always_scored[places]] = -np.inf
        always = all_scores(queries, self._always_vectors).numpy()
        if chosen is not None:
            always[:, ~chosen.mask.numpy()[self._always]] = -np.inf
        ids = np.concatenate([np.broadcast_to(self._always, always.shape), places], 1)
        return _best(torch.from_numpy(ids), torch.from_numpy(np.concatenate([always, rescored], 1)), k)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_faiss": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _faiss=_faiss())

    def _scan(self, queries: Tensor, count: int, chosen: _Filter | None, clusters: int) -> NDArray[np.int64]:
        """A filter takes more clusters for as many items, and more yet if its items lie far away."""
        faiss, selector = self._faiss, None
        faiss.omp_set_num_threads(min(len(queries), torch.get_num_threads()))
        if chosen is not None:
            selector = faiss.IDSelectorBitmap(len(chosen.bits), faiss.swig_ptr(chosen.bits))
            clusters = round(clusters * len(chosen.mask) / chosen.passing)
        widened, rows = self._widened(queries), np.arange(len(queries))
        found = np.empty((len(queries), count), np.int64)
        while len(rows):
            settings = faiss.SearchParametersIVF(nprobe=min(clusters, self.clusters), sel=selector)
            found[rows] = self._index.search(widened[rows], count, params=settings)[1]
            rows = rows[found[rows, -1] < 0] if clusters < self.clusters else rows[:0]
            clusters *= _WIDENING
        return found

    def _filter(self, allowed: Tensor) -> _Filter:
        """A model gives the same mask with every request that has no filter of its own."""
        if (last := self._last_filter) is None or last.mask is not allowed:
            flags = allowed.numpy()
            last = _Filter(allowed, int(np.count_nonzero(flags)), np.packbits(flags, bitorder="little"))
            self._last_filter = last
        return last

    def _always_score(self, vectors: Tensor, ids: Tensor) -> None:
        self._always, self._always_vectors = ids.numpy(), vectors[ids]
        self._is_always_scored = np.zeros(len(vectors), np.bool_)
        self._is_always_scored[self._always] = True

    def _widened(self, vectors: Tensor) -> NDArray[np.float32]:
        extra = self._index.d - vectors.shape[1]
        return (pad(vectors, (0, extra)) if extra else vectors).numpy()


def _best(ids: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if (missing := k - scores.shape[1]) > 0:
        ids, scores = pad(ids, (0, missing)), pad(scores, (0, missing), value=-math.inf)
    places, best = top_k_of_scores(scores, k)
    chosen = np.take_along_axis(ids.numpy(), places.numpy(), 1)
    return torch.from_numpy(np.where(places.numpy() == NO_ITEM, NO_ITEM, chosen)), best


def _faiss() -> Any:
    try:
        faiss = import_module("faiss")
    except ImportError as error:
        raise HeadraceError(
            f"An approximate index (with_index, --index) needs FAISS. {install_hint('faiss')}"
        ) from error
    faiss.omp_set_num_threads(torch.get_num_threads())
    return faiss
