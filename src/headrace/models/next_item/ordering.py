"""Ranks and best items over the whole catalogue, from the scores of a few sessions at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.models.next_item.packing import Sessions
from headrace.models.next_item.softmax import rows_at_once

MISS = 2**31 - 1
NO_ITEM = -1

# An item without a training event goes after all others, whatever its vector happens to be.
_UNTRAINED = -1000.0


@dataclass(frozen=True)
class Scores:
    """Every item's score for each of some sessions.

    Attributes:
        product: The queries and keys whose product is the model's scores, and which sessions have no
            item that it knows. Those are scored by popularity, as all are if this is None.
        seen: How many of each session's first events to exclude, if any.
    """

    sessions: Sessions
    popularity: Tensor
    first_item: int
    product: tuple[Tensor, Tensor, Tensor] | None
    seen: Tensor | None

    def ranks(self, targets: Tensor) -> Tensor:
        ranks = torch.empty_like(targets)
        for rows, scores in self._blocks():
            own = scores.gather(1, targets[rows].unsqueeze(1))
            # Counting what is strictly worse puts the target after its ties, and a NaN after everything.
            behind = scores.lt_(own).sum(1, dtype=torch.float64 if scores.shape[1] > 2**24 else None).long()
            is_miss = ~(own.squeeze(1) > -math.inf)
            ranks[rows] = (scores.shape[1] - behind).masked_fill_(is_miss, MISS)
        return ranks

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        shape = (self.sessions.rows, min(k, len(self.popularity) - self.first_item))
        ids, best = self.popularity.new_empty(shape), self.popularity.new_empty(shape, dtype=torch.float32)
        for rows, scores in self._blocks():
            best[rows], ids[rows] = scores[:, self.first_item :].topk(shape[1])
        return (ids + self.first_item).masked_fill_(best == -math.inf, NO_ITEM), best

    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        sessions, popularity = self.sessions, self.popularity
        by_popularity = popularity.float().log1p()
        bias = (~is_trained(popularity, self.first_item)) * _UNTRAINED
        by_popularity[: self.first_item] = bias[: self.first_item] = -math.inf
        step = rows_at_once(len(popularity), popularity.device)
        for start in range(0, sessions.rows, step):
            rows = slice(start, min(start + step, sessions.rows))
            if self.product is None:
                scores = by_popularity.repeat(rows.stop - start, 1)
            else:
                queries, keys, is_unknown = self.product
                scores = torch.addmm(bias, queries[rows], keys.T)
                scores[is_unknown[rows].nonzero().squeeze(1)] = by_popularity
            if self.seen is not None:
                counts = self.seen[rows]
                owners = torch.repeat_interleave(counts)
                shifts = sessions.starts[rows] - (counts.cumsum(0) - counts)
                events = torch.arange(len(owners), device=owners.device) + shifts[owners]
                scores[owners, sessions.ids[events]] = -math.inf
            yield rows, scores


def is_trained(popularity: Tensor, first_item: int) -> Tensor:
    """For each id. Until the counts are filled in, every item is taken to be trained."""
    trained = (popularity > 0) | ~popularity[first_item:].any()
    trained[:first_item] = False
    return trained
