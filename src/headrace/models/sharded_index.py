"""The exact top-k search of a catalogue whose vectors are divided among the ranks.

Each rank sends its queries to all, searches its own items for everyone, and merges the lists that come back.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.distributed.collectives import all_gather, all_to_all, exchange_counts
from headrace.distributed.row_shards import RowShard
from headrace.loader import Ragged
from headrace.models.skipped_items import Boosts
from headrace.models.top_k import NO_ITEM, ItemIndex, best_of


class ShardedIndex:
    """An ItemIndex of which this rank has the `vectors` of its `shard`. Ids below `first_item` are no items.

    Every rank calls each method, in the same order and from one thread.
    """

    def __init__(self, vectors: Tensor, shard: RowShard, first_item: int = 0) -> None:
        self._vectors, self._shard, self._first_item = vectors, shard, first_item
        self._reserved = shard.within(range(first_item))[1].stop
        self._index = ItemIndex(vectors[self._reserved :])

    def vectors_of(self, ids: Tensor) -> Tensor:
        return self._shard.look_up(self._vectors.__getitem__, ids)

    @torch.no_grad()
    def top_k(
        self,
        queries: Tensor,
        k: int,
        *,
        allowed: Tensor | None = None,
        excluded: Ragged | None = None,
        boosts: Boosts | None = None,
    ) -> tuple[Tensor, Tensor]:
        """What `ItemIndex.top_k` gives. Each rank has its own filters and queries, or none."""
        ranks, k = self._shard.ranks, min(k, self._shard.rows - self._first_item)
        sent = [len(queries)] * ranks
        counts = exchange_counts(sent, f"a search for {k}, {excluded is None}, {boosts is None}")
        asked = zip(
            all_gather(queries.float())[0],
            self._masks(allowed),
            self._excluded(excluded),
            self._boosts(boosts),
            strict=True,
        )
        answers = [self._own_best(*each, k) for each in asked]
        ids, scores = (
            all_to_all(torch.cat(lists), counts, sent).view(ranks, len(queries), k).transpose(0, 1).flatten(1)
            for lists in zip(*answers, strict=True)
        )
        ids, scores = best_of(ids, scores, k)
        return ids.masked_fill_(scores == -math.inf, NO_ITEM), scores

    def _own_best(
        self, queries: Tensor, allowed: Tensor | None, excluded: Ragged | None, boosts: Boosts | None, k: int
    ) -> tuple[Tensor, Tensor]:
        """For one rank's queries, k of this rank's ids and scores. Where there is no item, the id is 0."""
        places, scores = self._index.top_k(queries, k, allowed=allowed, excluded=excluded, boosts=boosts)
        ids = ((places + self._reserved) * self._shard.ranks + self._shard.rank) * (places != NO_ITEM)
        missing = (0, k - ids.shape[1])
        return pad(ids, missing), pad(scores, missing, value=-math.inf)

    def _masks(self, allowed: Tensor | None) -> list[Tensor | None]:
        """Each rank's mask, of this rank's items. One that has none sends nothing."""
        ranks = self._shard.ranks
        flags = self._vectors.new_empty(0, dtype=torch.bool) if allowed is None else allowed
        parts = [flags[rank::ranks] for rank in range(ranks)]
        sent = list(map(len, parts))
        counts = exchange_counts(sent, "the filters of a search")
        masks = all_to_all(torch.cat(parts).to(self._vectors.device, torch.uint8), sent, counts).bool()
        return [mask[self._reserved :] if len(mask) else None for mask in masks.split(counts)]

    def _excluded(self, own: Ragged | None) -> list[Ragged | None]:
        if own is None:
            return [None] * self._shard.ranks
        (values,), (offsets,) = all_gather(own.values.long()), all_gather(own.offsets.long())
        return [Ragged(self._places_of(ids), bounds) for ids, bounds in zip(values, offsets, strict=True)]

    def _boosts(self, own: Boosts | None) -> list[Boosts | None]:
        if own is None:
            return [None] * self._shard.ranks
        both = zip(*all_gather(own.ids, own.values.float()), strict=True)
        return [Boosts(self._places_of(ids), values) for ids, values in both]

    def _places_of(self, ids: Tensor) -> Tensor:
        return self._shard.places_of(ids).sub_(self._reserved).clamp_(min=NO_ITEM)
