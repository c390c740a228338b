"""Ranks and best items over the whole catalogue, from the scores of a few sessions at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.models.next_item.packing import PackedSessions
from headrace.models.next_item.softmax import rows_at_once

MISS = 2**31 - 1
NO_ITEM = -1

# An item without a training event goes after all others, whatever its vector happens to be.
_UNTRAINED = -1000.0


@dataclass(frozen=True)
class DotProducts:
    """A model's scores in factored form: they are `queries @ keys.T`.

    Attributes:
        is_trained: For each id, whether its key means anything.
        is_unknown: For each session, whether it has no such item. It is then scored by popularity.
    """

    queries: Tensor
    keys: Tensor
    is_trained: Tensor
    is_unknown: Tensor


@dataclass(frozen=True)
class ItemScores:
    """Every item's score for each of some sessions.

    Attributes:
        product: If None, all sessions are scored by popularity.
        seen: How many of each session's first events to exclude, if any.
    """

    sessions: PackedSessions
    popularity: Tensor
    first_item: int
    product: DotProducts | None
    seen: Tensor | None

    def ranks(self, targets: Tensor) -> Tensor:
        ranks = torch.empty_like(targets)
        for rows, scores in self._blocks(self.popularity.float):
            own = scores.gather(1, targets[rows].unsqueeze(1))
            # Counting what is strictly worse puts the target after its ties, and a NaN after everything.
            behind = scores.lt_(own).sum(1, dtype=torch.float64 if scores.shape[1] > 2**24 else None).long()
            is_miss = ~(own.squeeze(1) > -math.inf)
            ranks[rows] = (scores.shape[1] - behind).masked_fill_(is_miss, MISS)
        return ranks

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        """A NaN score counts as the best, so that the caller sees it."""
        shape = (self.sessions.rows, min(k, len(self.popularity) - self.first_item))
        ids, best = self.popularity.new_empty(shape), self.popularity.new_empty(shape, dtype=torch.float32)
        for rows, scores in self._blocks(self._popularity_without_ties):
            best[rows], ids[rows] = scores[:, self.first_item :].topk(shape[1])
        ids, is_none = ids + self.first_item, best == -math.inf
        best = torch.where(self._is_unknown.unsqueeze(1) & ~is_none, self.popularity[ids].log1p(), best)
        return ids.masked_fill_(is_none, NO_ITEM), best

    @property
    def _is_unknown(self) -> Tensor:
        if self.product is None:
            return self.popularity.new_ones(self.sessions.rows, dtype=torch.bool)
        return self.product.is_unknown

    def _popularity_without_ties(self) -> Tensor:
        """Equal counts are common, and `topk` would order them differently on each device."""
        return -self.popularity.argsort(descending=True, stable=True).argsort().float()

    def _blocks(self, popularity: Callable[[], Tensor]) -> Iterator[tuple[slice, Tensor]]:
        sessions, product, is_unknown = self.sessions, self.product, self._is_unknown
        bias = torch.zeros_like(self.popularity, dtype=torch.float32)
        bias[: self.first_item] = -math.inf
        by_popularity = bias + popularity() if is_unknown.any() else None
        if product is not None:
            bias = bias + ~product.is_trained * _UNTRAINED
        step = rows_at_once(len(bias), bias.device)
        for start in range(0, sessions.rows, step):
            rows = slice(start, min(start + step, sessions.rows))
            if product is None:
                scores = bias.new_empty(rows.stop - start, len(bias))
            else:
                scores = torch.addmm(bias, product.queries[rows], product.keys.T)
            if by_popularity is not None:
                scores[is_unknown[rows].nonzero().squeeze(1)] = by_popularity
            if self.seen is not None:
                counts = self.seen[rows]
                owners = torch.repeat_interleave(counts)
                shifts = sessions.starts[rows] - (counts.cumsum(0) - counts)
                events = torch.arange(len(owners), device=owners.device) + shifts[owners]
                scores[owners, sessions.ids[events]] = -math.inf
            yield rows, scores
