"""Ranks and best items over the whole catalogue, for the sessions of a batch."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from headrace.distributed.collectives import on_any_rank
from headrace.errors import HeadraceError
from headrace.kernels.top_k import all_scores
from headrace.loader import Ragged
from headrace.loader.replay import Replays, may_replay
from headrace.models.next_item.heads import ItemKeys
from headrace.models.next_item.softmax import rows_at_once
from headrace.models.sharded_index import ShardedIndex
from headrace.models.skipped_items import Boosts
from headrace.models.top_k import NO_ITEM, ItemIndex, is_approximate, top_k_of_scores

MISS = 2**31 - 1

# An item that the model knows nothing of goes after all others, whatever its vector happens to be.
_UNKNOWN = -1000.0
# With fewer items, scoring them all is as quick as searching for the best.
_MIN_ITEMS_PER_RANK = 4096
# Likewise for all the scores of a batch, on a CPU and on a GPU.
_MAX_SCORES_WITHOUT_INDEX = (2**21, 2**24)
_FEW_SESSIONS = 16


@dataclass(frozen=True)
class Queries:
    """What to search for, for each session.

    Attributes:
        vectors: Their dot products with the items' keys, and the priors, are the scores.
            If None, all sessions are scored by popularity.
        is_unknown: Whether the model knows none of the session's items. It is then scored by popularity.
        seen: The ids to leave out, if any.
        boosts: Distinct ids or 0, and what to add to their scores.
    """

    vectors: Tensor | None
    is_unknown: Tensor
    seen: Ragged | None
    boosts: Boosts | None = None

    def with_bias_columns(self) -> Tensor:
        """The vectors, with two more numbers that choose between an item's bias and its popularity."""
        assert self.vectors is not None
        is_unknown = self.is_unknown.unsqueeze(1)
        choice = torch.cat([~is_unknown, is_unknown], dim=1).to(self.vectors.dtype)
        return torch.cat([self.vectors.masked_fill(is_unknown, 0), choice], dim=1)


class ItemSearch:
    """A model's items, ready to be scored. It holds for the weights as they were when it was made.

    If the items' table is sharded, `keys` are this rank's, and every rank calls each method.
    """

    def __init__(self, keys: ItemKeys, popularity: Tensor) -> None:
        self._popularity, self._first_item, statistics = popularity, keys.first_item, keys.statistics
        self._is_item = torch.arange(len(popularity), device=popularity.device) >= keys.first_item
        self._is_known, self._priors = statistics.is_known, statistics.priors
        self._count, self._shard = len(popularity), (shard := keys.items.ids.shard)
        own = keys.keys() if shard is None else keys.items.of_shard(keys.keys)
        self._vectors = self.keys = own.detach().float().contiguous()
        if keys.head.popularity_prior:  # One more column can slow the search, so zeros get none.
            priors = self._priors if shard is None else self._priors[shard.rank :: shard.ranks]
            self._vectors = torch.cat([self.keys, priors.unsqueeze(1)], dim=1)
            self.keys = self._vectors[:, :-1]
        self.replays = Replays()
        """Of the model's queries, which read these keys."""

    def item_vectors(self) -> Tensor:
        """A copy, in which an unknown item's bias puts it last, and one more column has popularity."""
        columns = torch.stack([self._biases.clamp(min=2 * _UNKNOWN), self._popularity.log1p()], dim=1)
        return torch.cat([self.keys, columns], dim=1)

    def keys_of(self, ids: Tensor) -> Tensor:
        return self.keys[ids] if self._shard is None else self._shard.look_up(self.keys.__getitem__, ids)

    def drawn_towards(self, queries: Tensor, ids: Tensor, share: float) -> Tensor:
        """Add to each query's direction `share` of that of the known items in its row of `ids`."""
        sums = (self._is_known[ids].unsqueeze(1).float() @ self.keys_of(ids)).squeeze(1)
        lengths: Tensor = queries.norm(dim=1, keepdim=True)
        return normalize(normalize(queries) + share * normalize(sums)) * lengths

    def top_k(self, queries: Queries, k: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
        """A query or a vector that is not finite gives scores of NaN, so that the caller sees it."""
        k, count = min(k, self._count - self._first_item), len(queries.is_unknown)
        is_small = self._shard is None and count * self._count <= _MAX_SCORES_WITHOUT_INDEX[self.keys.is_cuda]
        if is_small and not (may_replay(self.keys.device, count) or is_approximate()):
            every_score = self._scores(queries, slice(0, count))
            ids, scores = top_k_of_scores(every_score, k, allowed=allowed, excluded=queries.seen)
        else:
            ids, scores = self._search(queries, k, allowed)
        if any(queries.is_unknown.tolist()):
            rows = queries.is_unknown.nonzero().squeeze(1)
            ids[rows] = popular = self._most_popular(rows, k, allowed, queries.seen)
            scores[rows] = self._popularity[popular].log1p().masked_fill_(popular == NO_ITEM, -math.inf)
        return ids, scores

    def ranks(self, queries: Queries, targets: Tensor, limit: int | None) -> Tensor:
        """Each target's rank, after all items that tie with it. Beyond `limit`, any higher number will do."""
        is_small = limit is None or self._count < _MIN_ITEMS_PER_RANK * limit
        if queries.vectors is None or (is_small and self._shard is None):
            return self._ranks_of_scores(queries, targets)
        if limit is None:
            raise HeadraceError("A model whose tables are sharded ranks only its best items. Give a limit.")
        ids, scores = self.top_k(queries, limit + 1, None)
        is_target = (ids == targets.unsqueeze(1)) & ~scores.isnan()
        own = scores.where(is_target, 0).sum(1, keepdim=True)
        return (scores >= own).sum(1).masked_fill_(~is_target.any(1), MISS)

    def _ranks_of_scores(self, queries: Queries, targets: Tensor) -> Tensor:
        """From every item's score, for a few sessions at a time."""
        ranks, count = torch.empty_like(targets), self._count
        step = rows_at_once(count, targets.device)
        by_popularity = None
        if queries.is_unknown.any():
            by_popularity = self._popularity.float().masked_fill_(~self._is_item, -math.inf)
        for start in range(0, len(targets), step):
            rows = slice(start, start + step)
            scores = self._scores(queries, rows)
            if by_popularity is not None:
                scores[queries.is_unknown[rows].nonzero().squeeze(1)] = by_popularity
            if queries.seen is not None:
                owners, places = _elements(queries.seen, rows)
                scores[owners, queries.seen.values[places]] = -math.inf
            own = scores.gather(1, targets[rows].unsqueeze(1))
            # Counting what is strictly worse puts the target after its ties, and a NaN after everything.
            behind = scores.lt_(own).sum(1, dtype=torch.float64 if count > 2**24 else None).long()
            ranks[rows] = (count - behind).masked_fill_(~(own.squeeze(1) > -math.inf), MISS)
        return ranks

    def _scores(self, queries: Queries, rows: slice) -> Tensor:
        if queries.vectors is None:
            return self.keys.new_empty(len(queries.is_unknown[rows]), self._count)
        vectors = queries.vectors[rows]
        if len(vectors) <= _FEW_SESSIONS:
            scores = all_scores(self._widened(vectors, 0.0), self._vectors).add_(self._biases)
        else:
            scores = torch.addmm(self._biases, vectors, self.keys.T)
        if queries.boosts is not None:
            scores.scatter_add_(1, queries.boosts.ids[rows], queries.boosts.values[rows])
        return scores

    def _search(self, queries: Queries, k: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
        assert queries.vectors is not None
        vectors = self._widened(queries.vectors, 1.0)
        boosts = queries.boosts and queries.boosts._replace(
            ids=queries.boosts.ids.masked_fill(queries.boosts.ids == 0, NO_ITEM)
        )
        search = partial(self._index.top_k, vectors, k, excluded=queries.seen, boosts=boosts)
        ids, scores = search(allowed=self._is_known if allowed is None else allowed & self._is_known)
        is_short = self._has_unknown and bool((ids[:, -1] == NO_ITEM).any())
        if not (is_short if self._shard is None else on_any_rank(is_short)):
            return ids, scores
        # So large a bias in the index would loosen its bounds, so the unknown items are searched apart.
        is_unknown = self._is_item & ~self._is_known
        more_ids, more = search(allowed=is_unknown if allowed is None else allowed & is_unknown)
        places = torch.arange(k, device=ids.device) - (ids != NO_ITEM).sum(1, keepdim=True)
        is_kept, places = places < 0, places.clamp(min=0)
        return ids.where(is_kept, more_ids.gather(1, places)), scores.where(
            is_kept, more.gather(1, places) + _UNKNOWN
        )

    def _widened(self, vectors: Tensor, share_of_prior: float) -> Tensor:
        return (
            vectors.contiguous() if self.keys is self._vectors else pad(vectors, (0, 1), value=share_of_prior)
        )

    @cached_property
    def _index(self) -> ItemIndex | ShardedIndex:
        return ItemIndex(self._vectors) if self._shard is None else ShardedIndex(self._vectors, self._shard)

    @cached_property
    def _biases(self) -> Tensor:
        return (self._priors + ~self._is_known * _UNKNOWN).masked_fill_(~self._is_item, -math.inf)

    @cached_property
    def _has_unknown(self) -> bool:
        return not self._is_known[self._first_item :].all()

    @cached_property
    def _by_popularity(self) -> Tensor:
        """The items' ids. Of equal counts the lower comes first, on every device."""
        return self._popularity[self._first_item :].argsort(descending=True, stable=True) + self._first_item

    def _most_popular(self, rows: Tensor, k: int, allowed: Tensor | None, seen: Ragged | None) -> Tensor:
        order = self._by_popularity if allowed is None else self._by_popularity[allowed[self._by_popularity]]
        wanted = k + (0 if seen is None else int(seen.lengths[rows].max()))
        ids = pad(order[:wanted], (0, max(0, wanted - len(order))), value=NO_ITEM).expand(len(rows), -1)
        if seen is None:
            return ids
        owners, places = _elements(seen, slice(None))
        # Each pair of a session and an id is one number.
        stride = self._count + 1
        is_seen = torch.isin(rows.unsqueeze(1) * stride + ids, owners * stride + seen.values[places].long())
        return ids.gather(1, is_seen.argsort(dim=1, stable=True)[:, :k])


def _elements(lists: Ragged, rows: slice) -> tuple[Tensor, Tensor]:
    """For each element of some rows, its row among those and its place in the values."""
    owners = torch.repeat_interleave(lists.lengths[rows])
    return owners, torch.arange(len(owners), device=owners.device) + lists.offsets[:-1][rows][:1]
