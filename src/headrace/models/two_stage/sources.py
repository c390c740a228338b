"""The first stage: each user's candidates as of one moment, and the features by which they are ranked.

A candidate's features depend on its user and on the moment, and never on the other candidates or a filter.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.models.retrieval.baseline import Baseline
from headrace.models.retrieval.ease import EASE
from headrace.models.top_k import NO_ITEM, top_k_of_scores
from headrace.models.two_stage.events import UserEvents
from headrace.models.two_stage.item_counts import ItemCounts
from headrace.models.two_stage.item_features import ItemFeatures
from headrace.models.two_stage.pairs import HALF_LIVES, LASTING, MAX_RANKED_USERS, PairCounts, scrambled

SOURCES = {
    "retrieval": "retrieval_relative",
    "own-past": f"pair_count_{HALF_LIVES[LASTING - 1]:g}",
    "recent-popularity": "item_popularity",
}
"""By a source's name, the feature that gives its own order."""


class _Sizes(NamedTuple):
    own: int
    retrieved: int
    retrieved_lately: int
    following: int
    popular: int


_SIZES = {False: _Sizes(100, 40, 20, 20, 40), True: _Sizes(0, 80, 40, 20, 60)}
"""By `exclude_seen`."""
# A filter that leaves this few items has all of them ranked.
_MAX_RANKED_IN_FULL = 512
# Item-kNN's work grows with the length of a history, and EASE's hardly does.
_LATEST_FOR_KNN, _LATEST, _LATEST_HALF_LIFE = 60, 16, 4.0
# The power that narrows those weights to the last few events.
_SHARPER = 4
_MIN_RELATIVE_SCORE, _TIE_BREAK = 0.02, 1e-3
_NUMBERS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}


class Candidates(NamedTuple):
    """Each user's items as [users, any], padded with ids of -1, and their features as [users, any, any]."""

    ids: Tensor
    features: Tensor


class Sources:
    """The sources of candidates as of the moment of `counts`. It never changes, so threads may share it."""

    def __init__(
        self, retrieval: Baseline, followers: Baseline, counts: ItemCounts, table: ItemFeatures
    ) -> None:
        self._retrieval, self._followers, self._counts, self._table = retrieval, followers, counts, table
        self._first, popularity = retrieval.columns.first_item, counts.popularity
        self.has_events, self._of_items = counts.has_events, counts.features()
        order = counts.by_popularity(self._first)
        self._by_popularity = order[self._first :]
        self._is_item = torch.arange(len(order), device=order.device) >= self._first
        self._tie_break = 1 - _TIE_BREAK * order.argsort() / len(order)
        self.prepared_table = table.prepared(popularity)

    @staticmethod
    def names(counts: ItemCounts, table: ItemFeatures) -> list[str]:
        """Those of the features."""
        retrieved = [
            f"{part}_{kind}"
            for part in ("retrieval", "retrieval_latest", "followers")
            for kind in ("relative", "best")
        ]
        return [*retrieved, *PairCounts.names(counts.labels), *counts.names(), *table.names()]

    def blocks(self, events: UserEvents, k: int, *, exclude_seen: bool) -> Iterator[UserEvents]:
        """Runs of users whose candidates may be worked out at once."""
        candidates = min(len(self._is_item), max(4 * k, _MAX_RANKED_IN_FULL))
        scored = len(self._is_item) if isinstance(self._retrieval, EASE) else 128 * _LATEST_FOR_KNN
        # Each seen item may take the place of a popular one, which then needs a stand-in.
        longest = min(len(self._is_item), int(events.offsets.diff().max())) if exclude_seen else 0
        size = max(64 * candidates, 4 * longest, scored, self._table.numbers_per_user(candidates))
        numbers = _NUMBERS_AT_ONCE[events.items.device.type]
        return events.blocks(max(1, min(MAX_RANKED_USERS, numbers // size)), numbers // 32)

    def candidates(
        self,
        events: UserEvents,
        k: int,
        *,
        exclude_seen: bool,
        allowed: Tensor | None = None,
        extra: Tensor | None = None,
    ) -> Candidates:
        """At least k for each user if the mask `allowed` leaves so many, and any `extra` ones of theirs."""
        past = PairCounts(events, self._counts.moment, self._counts.horizon)
        pairs, sizes = past.pairs, _Sizes(*(size and max(size, k) for size in _SIZES[exclude_seen]))
        mask, popular, wanted = self._is_item, self._by_popularity, sizes.popular
        if allowed is not None:
            mask, popular = mask & allowed, popular[allowed[popular]]
            wanted = len(popular) if len(popular) <= _MAX_RANKED_IN_FULL else wanted

        def is_seen(ids: Tensor) -> Tensor:
            return pairs.places_of(ids) < len(pairs.keys)

        popular = popular[: wanted + (int(pairs.offsets.diff().max()) if exclude_seen else 0)]
        popular = popular.expand(len(events), -1)
        if exclude_seen:
            is_unseen = ~is_seen(popular)
            popular = popular.masked_fill(~is_unseen | (is_unseen.cumsum(1) > wanted), NO_ITEM)
        proposed = [popular]
        if extra is not None:
            proposed.append(extra.masked_fill(is_seen(extra), NO_ITEM) if exclude_seen else extra)
        if sizes.own:
            counts = past.counts[:, LASTING] * past.strengths / past.counts[:, 0] * mask[pairs.items]
            # The bits of positive floats are in the order of their values.
            order = (2**31 - counts.view(torch.int32).long() << 16) + (scrambled(pairs.items) >> 4)
            own = pairs.first_items(pairs.ranks(order), sizes.own)
            proposed.append(own.masked_fill(~mask[own], NO_ITEM))
        scored = self._scored(past)
        for (ids, scores), size in zip(
            scored, (sizes.retrieved, sizes.retrieved_lately, sizes.following), strict=True
        ):
            is_out = ~mask[ids] | (scores <= 0)
            if exclude_seen:
                is_out |= is_seen(ids.expand_as(scores))
            proposed.append(_best(ids, (scores * self._tie_break[ids]).masked_fill_(is_out, -math.inf), size))

        ids = _distinct(torch.cat(proposed, 1))
        safe = ids.clamp(min=0)
        features = [_retrieval_features(*each, safe) for each in scored]
        features += [*past.features(safe), self._of_items[safe]]
        if self._counts.segments:
            features.append(self._counts.lifts(events.segments, safe))
        if self.prepared_table:
            features += self._table.features(self.prepared_table, past, safe)
        return Candidates(ids, torch.cat(features, 2))

    def _scored(self, past: PairCounts) -> list[tuple[Tensor, Tensor]]:
        """Ids and scores: the retrieval model's for a whole history and for its end, and the followers'."""
        later, weights = past.later_events, past.strengths
        ranks = past.pairs.ranks((later << 20) + scrambled(past.pairs.items))
        whole = weights if isinstance(self._retrieval, EASE) else weights * (ranks < _LATEST_FOR_KNN)
        latest = weights.clamp(max=1) * (later / -_LATEST_HALF_LIFE).exp2() * (ranks < _LATEST)
        asked = [(self._retrieval, whole), (self._retrieval, latest), (self._followers, latest**_SHARPER)]
        return [model.scores(past.pairs.matrix(own)) for model, own in asked]


def _best(ids: Tensor, scores: Tensor, k: int) -> Tensor:
    places, _ = top_k_of_scores(scores, k)
    return ids.take_along_dim(places.clamp(min=0), 1).masked_fill_(places < 0, NO_ITEM)


def _distinct(ids: Tensor) -> Tensor:
    """Each row's ids once, in ascending order after any padding, and in no more columns than that takes."""
    ids = pad(ids, (1, 0), value=NO_ITEM).sort(1).values
    ids = ids[:, 1:].masked_fill(ids.diff(dim=1) == 0, NO_ITEM).sort(1).values
    return ids[:, ids.shape[1] - int((ids >= 0).sum(1).max()) :].contiguous()


def _retrieval_features(ids: Tensor, scores: Tensor, wanted: Tensor) -> Tensor:
    """Each wanted item's score relative to the user's best, and that best."""
    places = torch.searchsorted(ids.squeeze(0), wanted).clamp_(max=ids.shape[1] - 1)
    own = scores.gather(1, places) * (ids.take_along_dim(places, 1) == wanted)
    best = scores.amax(1, keepdim=True).clamp(min=1e-3)
    return torch.stack([(own / (best * _MIN_RELATIVE_SCORE)).asinh(), best.log().expand_as(own)], 2)
