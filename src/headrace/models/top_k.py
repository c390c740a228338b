"""The exact top-k search that every family of models uses, in bounded memory and with the filters inside it.

Multiplying in low precision is several times faster than in float32, but may put items in the wrong order.
So the first step gives only an upper bound on the best score in each block of 32 items, with the rounding
error counted in. The second scores the most promising blocks in float32. A query is settled once its k-th
score beats the bound of every other block, and until then its search is widened.

>>> index = ItemIndex(torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]))
>>> index.top_k(torch.tensor([[2.0, 1.0]]), 3, allowed=torch.tensor([True, True, False]))
(tensor([[ 0,  1, -1]]), tensor([[2., 1., -inf]]))
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.top_k import (
    BLOCK,
    ITEM_STEP,
    all_scores,
    are_few,
    best_of_rows,
    block_scores,
    coarse_type,
    coarse_width,
    upper_bounds,
)
from headrace.loader import Ragged
from headrace.loader.replay import Padded, Replays, lists_of, may_replay, padded_lists, padded_rows
from headrace.models.skipped_items import Boosts, ItemPairs, skip_in_blocks
from headrace.runtime.setting import Setting

NO_ITEM = -1
"""The id that ends a list for which too few items are left. Its score is minus infinity."""

# Vectors are scaled to about this norm, so that float16 neither overflows nor loses small values.
_SCALED_NORM = 128
_BOUNDS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 29}
_MAX_QUERIES = {"cpu": 512, "cuda": 1 << 15}
_CANDIDATES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 24}
_VALUES_AT_ONCE = 1 << 22
_BLOCKS_PER_GROUP = ITEM_STEP // BLOCK
_WIDENING = 4
_MAX_SHORTLIST = 4096
_MAX_REPLAYED_K, _MAX_INSERTED_K = 256, 128
# For a few queries on the CPU, making all the scores is quicker than bounding them.
_MAX_UNSEARCHED_SCORES = 1 << 22
_LAST_ID = 2**32 - 1


Shortlist = Callable[["ItemIndex", Tensor, int, Tensor | None], tuple[Tensor, Tensor] | None]
"""From an index, queries, k and a mask: about the best k ids and their scores, or None to search exactly."""

_shortlist: ContextVar[Shortlist | None] = ContextVar("shortlist", default=None)


def approximately(shortlist: Shortlist | None) -> AbstractContextManager[None]:
    """Have every ItemIndex that this thread searches choose among the items of a shortlist."""
    return Setting(_shortlist, shortlist)


def is_approximate() -> bool:
    return _shortlist.get() is not None


class ItemIndex:
    """Item vectors that are ready to be searched by their dot product. It never changes, so threads share it.

    It refers to `vectors`, which must stay as they are, and adds a copy of half their size in low precision.
    """

    @torch.no_grad()
    def __init__(self, vectors: Tensor) -> None:
        self.vectors = vectors = vectors.detach().float().contiguous()
        (count, width), device = vectors.shape, vectors.device
        padded, dtype = max(1, -(-count // ITEM_STEP)) * ITEM_STEP, coarse_type(device)
        self._unit = torch.finfo(dtype).eps / 2
        norms = vectors.norm(dim=1)
        largest = norms.max() if count else norms.sum()
        self._is_finite, self._scale = bool(largest.isfinite()), _scale_for(largest)
        self._coarse = vectors.new_zeros(padded, coarse_width(width, device), dtype=dtype)
        radii, step = vectors.new_full((padded,), -math.inf), max(1, _VALUES_AT_ONCE // width)
        for first in range(0, count if self._is_finite else 0, step):
            scaled = vectors[first : first + step] * self._scale
            coarse = self._coarse[first : first + len(scaled), :width].copy_(scaled)
            # A radius is at least the vector's norm, and at least its rounding error in units of `_unit`.
            radii[first : first + len(scaled)] = scaled.norm(dim=1).maximum(
                (scaled - coarse).norm(dim=1) / self._unit
            )
        # The margin covers values so small that the hardware takes them for zero.
        self._radii = radii.view(-1, BLOCK).amax(1) + 2**-10
        self._is_item = torch.arange(padded, device=device) < count
        self._replays = Replays()

    def __len__(self) -> int:
        return len(self.vectors)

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
        """The ids and float32 scores of each query's best items, as [queries, min(k, items)].

        The best comes first, and of equal scores the lower id. A query that is not finite gets scores of NaN,
        as all do if a vector is not.

        Args:
            queries: One vector in each row.
            k: How many items to give.
            allowed: For each item, whether it may be given.
            excluded: For each query, ids that it may not be given.
            boosts: What to add to some of each query's scores.
        """
        k, device = min(k, len(self)), self.vectors.device
        queries = queries.detach().float().contiguous()
        is_searchable = len(queries) and k and self._is_finite
        if is_searchable and may_replay(device, len(queries)) and (excluded is None or boosts is None):
            found = self._replayed(queries, k, allowed, excluded, boosts)
            if found is not None and not any(found[2].tolist()):
                return found[0], found[1]
        if (
            is_searchable
            and is_approximate()
            and queries.is_cpu
            and (found := self._shortlisted(queries, k, allowed, excluded, boosts))
        ):
            return found[0], found[1]
        is_few = are_few(queries, self.vectors) and len(queries) * len(self) <= _MAX_UNSEARCHED_SCORES
        if is_searchable and is_few and boosts is None and math.isfinite(queries.norm()):
            return top_k_of_scores(all_scores(queries, self.vectors), k, allowed=allowed, excluded=excluded)
        ids = torch.full((len(queries), k), NO_ITEM, device=device)
        scores = queries.new_full(ids.shape, math.nan)
        if not is_searchable:
            return ids, scores
        is_finite = queries.norm(dim=1, keepdim=True).isfinite()
        mask = self._is_item if allowed is None else pad(allowed, (0, len(self._is_item) - len(self)))
        skipped = ItemPairs.left_out(excluded, boosts)
        skipped = skipped and skipped.within(len(self))
        step = max(1, min(_MAX_QUERIES[device.type], _BOUNDS_AT_ONCE[device.type] // len(self._radii)))
        with torch.autocast(device.type, enabled=False):
            for first in range(0, len(queries), step):
                rows, own = slice(first, first + step), skipped
                if skipped and step < len(queries):
                    own = skipped.of_rows(torch.arange(first, min(first + step, len(queries)), device=device))
                ids[rows], scores[rows] = self._search(
                    queries[rows].masked_fill(~is_finite[rows], 1.0), k, mask, allowed is not None, own
                )
            if boosts is not None:
                ids, scores = self._with_boosts(ids, scores, queries, boosts, mask, excluded)
        return _finished(ids, scores, is_finite)

    def _shortlisted(
        self, queries: Tensor, k: int, allowed: Tensor | None, excluded: Ragged | None, boosts: Boosts | None
    ) -> tuple[Tensor, Tensor] | None:
        """The shortlist is longer by as many items as a query may have to skip."""
        skipped = [np.empty(0, np.int64)] * len(queries)
        if excluded is not None:
            skipped = np.split(excluded.values.numpy(), excluded.offsets.numpy()[1:])[:-1]
        if boosts is not None:
            skipped = [np.concatenate(both) for both in zip(skipped, boosts.ids.numpy(), strict=True)]
        shortlist, length = _shortlist.get(), k + max(map(len, skipped))
        if shortlist is None or length > _MAX_SHORTLIST or not np.isfinite(queries.numpy()).all():
            return None
        if (found := shortlist(self, queries, length, allowed)) is None:
            return None
        for listed, values, own in zip(found[0].numpy(), found[1].numpy(), skipped, strict=True):
            values[(listed[:, None] == own).any(1)] = -np.inf
        places, scores = top_k_of_scores(found[1], k)
        ids = torch.from_numpy(np.take_along_axis(found[0].numpy(), places.numpy(), 1))
        if boosts is not None:
            mask = self._is_item if allowed is None else allowed
            ids, scores = self._with_boosts(ids.clamp(min=0), scores, queries, boosts, mask, excluded)
        return ids.masked_fill_(scores == -math.inf, NO_ITEM), scores

    def _replayed(
        self, queries: Tensor, k: int, allowed: Tensor | None, excluded: Ragged | None, boosts: Boosts | None
    ) -> tuple[Tensor, ...] | None:
        """One generous round of the search as a CUDA graph: ids, scores, and which queries are unsettled."""
        if k > _MAX_REPLAYED_K:
            return None
        rows = padded_rows(len(queries))
        inputs = [Padded(queries, rows)]
        inputs += [] if excluded is None else padded_lists(excluded)
        inputs += [Padded(each, rows) for each in boosts or ()]
        inputs += [] if allowed is None else [Padded(allowed, len(self._is_item), never_changes=True)]

        def search(queries: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
            mask = self._is_item if allowed is None else others[-1]
            own_boosts = None if boosts is None else Boosts(*others[:2])
            skipped = ItemPairs.left_out(None if excluded is None else lists_of(*others[:2]), own_boosts)
            is_finite = queries.norm(dim=1, keepdim=True).isfinite()
            finite = queries.masked_fill(~is_finite, 1.0)
            bounds, scales = self._bounds(finite, mask, allowed is not None)
            count = min(2 * self._first_count(k, skipped, rows), bounds.shape[1])
            ids, scores, is_unsettled = self._round(finite, bounds, scales, count, k, mask, skipped)
            if own_boosts is not None:
                ids, scores = self._with_boosts(ids, scores, queries, own_boosts, mask, None)
            return *_finished(ids, scores, is_finite), is_unsettled

        key = k, allowed is None, excluded is None, boosts is None
        return self._replays.run(key, search, inputs, len(queries))

    def _search(
        self, queries: Tensor, k: int, mask: Tensor, is_filtered: bool, skipped: ItemPairs | None
    ) -> tuple[Tensor, Tensor]:
        bounds, scales = self._bounds(queries, mask, is_filtered)
        count = self._first_count(k, skipped, len(queries))
        rows = torch.arange(len(queries), device=queries.device)
        ids, scores = rows.new_empty(len(rows), k), queries.new_empty(len(rows), k)
        while len(rows):
            count, unsettled = min(count, bounds.shape[1]), []
            for some in rows.split(max(1, _CANDIDATES_AT_ONCE[rows.device.type] // (count * BLOCK))):
                if len(some) == len(queries):
                    ids, scores, is_unsettled = self._round(queries, bounds, scales, count, k, mask, skipped)
                else:
                    own = queries[some], bounds[some], scales[some]
                    ids[some], scores[some], is_unsettled = self._round(
                        *own, count, k, mask, skipped and skipped.of_rows(some)
                    )
                unsettled.append(some[is_unsettled])
            rows, count = torch.cat(unsettled), count * _WIDENING
        return ids, scores

    def _first_count(self, k: int, skipped: ItemPairs | None, queries: int) -> int:
        """Each skipped item may waste a block, and the coarser the bounds, the more blocks come close."""
        wasted = min(4 * k, len(skipped.ids) // queries) if skipped else 0
        return k + wasted + 4 + (k if self._unit > 2**-10 else k // 8)

    def _round(
        self,
        queries: Tensor,
        bounds: Tensor,
        scales: Tensor,
        count: int,
        k: int,
        mask: Tensor,
        skipped: ItemPairs | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best items in each query's best `count` blocks, and whether another block may hold a better."""
        blocks, next_bound = _best_blocks(bounds, count)
        found = block_scores(queries, self.vectors, blocks, mask)
        if skipped:
            skip_in_blocks(found, blocks, skipped, bounds.shape[1])
        items = blocks.unsqueeze(2) * BLOCK + torch.arange(BLOCK, device=blocks.device)
        ids, scores = best_of(items.flatten(1), found.flatten(1), k)
        return ids, scores, (next_bound >= scores[:, -1] * scales) & (next_bound > -math.inf)

    def _bounds(self, queries: Tensor, mask: Tensor, is_filtered: bool) -> tuple[Tensor, Tensor]:
        """For each block, a bound on its best score times the query's scale; and that scale."""
        width, scales = queries.shape[1], _scale_for(queries.norm(dim=1))
        scaled = queries * scales.unsqueeze(1)
        coarse = scaled.to(self._coarse.dtype)
        # By Cauchy and Schwarz, relative to a block's radius: the rounding of the item, that of the product
        # or its bound, and that of the sums in both steps. The rounding of the query is measured.
        relative = self._unit * (3 if queries.is_cuda else 2) + (width + 16) * 2**-22
        slack = (scaled.norm(dim=1) * relative + (scaled - coarse).norm(dim=1)) * 1.02 + 2**-20
        coarse = pad(coarse, (0, self._coarse.shape[1] - width))
        bounds = upper_bounds(coarse, self._coarse, slack, self._radii, mask, is_filtered=is_filtered)
        return bounds, scales.double() * self._scale

    def _with_boosts(
        self,
        ids: Tensor,
        scores: Tensor,
        queries: Tensor,
        boosts: Boosts,
        mask: Tensor,
        excluded: Ragged | None,
    ) -> tuple[Tensor, Tensor]:
        """The search skipped the boosted items. They are scored here, and join what it found."""
        own = boosts.ids.clamp(0, len(self) - 1)
        is_kept = (own == boosts.ids) & mask[own]
        if excluded is not None:
            pairs = ItemPairs.of(excluded).within(len(self))
            rows = torch.arange(len(own), device=own.device).unsqueeze(1)
            is_kept &= ~torch.isin(rows * len(self) + own, pairs.rows * len(self) + pairs.ids)
        step = max(1, _VALUES_AT_ONCE // max(1, own.shape[1] * queries.shape[1]))
        products = [
            (some.unsqueeze(1) * self.vectors[items]).sum(2)
            for some, items in zip(queries.split(step), own.split(step), strict=True)
        ]
        boosted = (torch.cat(products) + boosts.values.float()).masked_fill_(~is_kept, -math.inf)
        return best_of(torch.cat([ids, own], 1), torch.cat([scores, boosted], 1), ids.shape[1])


@torch.no_grad()
def top_k_of_scores(
    scores: Tensor, k: int, *, allowed: Tensor | None = None, excluded: Ragged | None = None
) -> tuple[Tensor, Tensor]:
    """`ItemIndex.top_k` for a model without vectors, from a few queries' float32 `scores` of every item.

    It may overwrite the scores.
    """
    count, k = scores.shape[1], min(k, scores.shape[1])
    if not scores.is_cuda and 0 < k <= _MAX_INSERTED_K and scores.numel() <= _VALUES_AT_ONCE:
        return best_of_rows(
            scores, k, allowed, None if excluded is None else (excluded.values, excluded.offsets)
        )
    if allowed is not None:
        scores.masked_fill_(~allowed, -math.inf)
    if excluded is not None:
        scores[ItemPairs.of(excluded).within(count)] = -math.inf
    best, ids = scores.topk(min(k + 1, count))
    # Where the k-th place is shared, `topk` may have taken any of the items.
    is_tied = (
        (best[:, k - 1 : k] == best[:, k:]).any(1) & (best[:, k - 1] > -math.inf) if 0 < k < count else None
    )
    ids, best = best_of(ids, best, k)
    if is_tied is not None and len(tied := is_tied.nonzero().view(-1)):
        every_id = torch.arange(count, device=scores.device)
        for rows in tied.split(max(1, _VALUES_AT_ONCE // count)):
            ids[rows], best[rows] = best_of(every_id.expand(len(rows), -1), scores[rows], k)
    return ids.masked_fill_(best == -math.inf, NO_ITEM), best


def _finished(ids: Tensor, scores: Tensor, is_finite: Tensor) -> tuple[Tensor, Tensor]:
    return ids.masked_fill_(scores == -math.inf, NO_ITEM), scores.masked_fill_(~is_finite, math.nan)


def _scale_for(norms: Tensor) -> Tensor:
    """Powers of two, which change no digit, that bring the norms to at most _SCALED_NORM."""
    exponents = torch.frexp(norms).exponent.clamp(-100, 100)
    return ((127 - exponents) << 23).view(torch.float32) * _SCALED_NORM


def _best_blocks(bounds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each query's `count` blocks with the highest bounds, in ascending order, and a bound on the rest."""
    rows, total = bounds.shape
    if count == total:
        every_block = torch.arange(total, device=bounds.device).expand(rows, -1).contiguous()
        return every_block, bounds.new_full((rows,), -math.inf)
    if total < 4 * _BLOCKS_PER_GROUP * (count + 1):
        highest, blocks = bounds.topk(count + 1)
    else:
        # The best blocks lie in the best groups, and taking maxima is far quicker than selecting.
        grouped = bounds.view(rows, _BLOCKS_PER_GROUP, -1)
        groups = grouped.amax(1).topk(count + 1, sorted=False).indices
        offsets = torch.arange(0, total, grouped.shape[2], device=bounds.device)
        candidates = (groups.unsqueeze(1) + offsets.unsqueeze(1)).flatten(1)
        highest, places = bounds.gather(1, candidates).topk(count + 1)
        blocks = candidates.gather(1, places)
    return blocks[:, :count].sort(1).values.contiguous(), highest[:, count]


def best_of(ids: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k of each row. A score and its id make one integer, so every device breaks ties alike."""
    bits = (scores + 0.0).view(torch.int32)
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).masked_fill_(scores.isnan(), 2**31 - 1)
    places = ((ordered.long() << 32) + (_LAST_ID - ids)).topk(k).indices
    return ids.gather(1, places), scores.gather(1, places)
