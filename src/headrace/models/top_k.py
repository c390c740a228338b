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
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.top_k import BLOCK, ITEM_STEP, block_scores, coarse_type, coarse_width, upper_bounds
from headrace.loader import Ragged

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
_LAST_ID = 2**32 - 1


class _Pairs(NamedTuple):
    """Pairs of a query's row and an item's id, in order of row."""

    rows: Tensor
    ids: Tensor

    @classmethod
    def of(cls, lists: Ragged | None, items: int) -> "_Pairs | None":
        """Ids outside the catalogue match nothing."""
        if lists is None:
            return None
        rows = torch.repeat_interleave(lists.lengths)
        ids = lists.values[: len(rows)].long()
        known = ((ids >= 0) & (ids < items)).nonzero().view(-1)
        return cls(rows[known], ids[known])

    def of_rows(self, rows: Tensor) -> "_Pairs":
        """Those of some rows in ascending order, which are numbered afresh."""
        places = torch.searchsorted(rows, self.rows).clamp_(max=len(rows) - 1)
        kept = (rows[places] == self.rows).nonzero().view(-1)
        return _Pairs(places[kept], self.ids[kept])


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
        boosts: tuple[Ragged, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The ids and float32 scores of each query's best items, as [queries, min(k, items)].

        The best comes first, and of equal scores the lower id. A query that is not finite gets scores of NaN,
        as all do if a vector is not.

        Args:
            queries: One vector in each row.
            k: How many items to give.
            allowed: For each item, whether it may be given.
            excluded: For each query, ids that it may not be given.
            boosts: For each query some distinct ids, and for each of those a value to add to its score.
        """
        k, device = min(k, len(self)), self.vectors.device
        queries = queries.detach().float().contiguous()
        ids = torch.full((len(queries), k), NO_ITEM, device=device)
        scores = queries.new_full(ids.shape, math.nan)
        if not (ids.numel() and self._is_finite):
            return ids, scores
        is_finite = queries.norm(dim=1, keepdim=True).isfinite()
        mask = self._is_item if allowed is None else pad(allowed, (0, len(self._is_item) - len(self)))
        left_out = _Pairs.of(excluded, len(self))
        boosted = _Pairs.of(boosts and boosts[0], len(self))
        skipped = (
            _Pairs(*map(torch.cat, zip(left_out, boosted, strict=True)))
            if left_out and boosted
            else left_out or boosted
        )
        step = max(1, min(_MAX_QUERIES[device.type], _BOUNDS_AT_ONCE[device.type] // len(self._radii)))
        with torch.autocast(device.type, enabled=False):
            for first in range(0, len(queries), step):
                rows = slice(first, first + step)
                own = skipped and skipped.of_rows(
                    torch.arange(first, min(first + step, len(queries)), device=device)
                )
                ids[rows], scores[rows] = self._search(
                    queries[rows], is_finite[rows], k, mask, allowed is not None, own
                )
            if boosts is not None:
                ids, scores = self._with_boosts(ids, scores, queries, boosts, mask, left_out)
        return ids.masked_fill_(scores == -math.inf, NO_ITEM), scores.masked_fill_(~is_finite, math.nan)

    def _search(
        self,
        queries: Tensor,
        is_finite: Tensor,
        k: int,
        mask: Tensor,
        is_filtered: bool,
        skipped: _Pairs | None,
    ) -> tuple[Tensor, Tensor]:
        queries = queries.masked_fill(~is_finite, 1.0)
        bounds, scales = self._bounds(queries, mask, is_filtered)
        # Each skipped item may waste a block, and the coarser the bounds, the more blocks come close.
        wasted = min(4 * k, len(skipped.ids) // len(queries)) if skipped else 0
        count = k + wasted + 4 + (k if self._unit > 2**-10 else k // 8)
        rows = torch.arange(len(queries), device=queries.device)
        ids, scores = rows.new_empty(len(rows), k), queries.new_empty(len(rows), k)
        while len(rows):
            count, unsettled = min(count, bounds.shape[1]), []
            for some in rows.split(max(1, _CANDIDATES_AT_ONCE[rows.device.type] // (count * BLOCK))):
                is_all = len(some) == len(queries)
                blocks, next_bound = _best_blocks(bounds if is_all else bounds[some], count)
                found = block_scores(queries[some], self.vectors, blocks, mask)
                if skipped:
                    _skip(found, blocks, skipped if is_all else skipped.of_rows(some), bounds.shape[1])
                items = blocks.unsqueeze(2) * BLOCK + torch.arange(BLOCK, device=blocks.device)
                ids[some], scores[some] = best = _best(items.flatten(1), found.flatten(1), k)
                unsettled.append(
                    some[(next_bound >= best[1][:, -1] * scales[some]) & (next_bound > -math.inf)]
                )
            rows, count = torch.cat(unsettled), count * _WIDENING
        return ids, scores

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
        boosts: tuple[Ragged, Tensor],
        mask: Tensor,
        left_out: _Pairs | None,
    ) -> tuple[Tensor, Tensor]:
        """The search skipped the boosted items. They are scored here, and join what it found."""
        lists, values = boosts
        rows = torch.repeat_interleave(lists.lengths)
        given = lists.values[: len(rows)].long()
        own = given.clamp(0, len(self) - 1)
        is_kept = (own == given) & mask[own]
        if left_out:
            is_kept &= ~torch.isin(rows * len(self) + own, left_out.rows * len(self) + left_out.ids)
        step = max(1, _VALUES_AT_ONCE // queries.shape[1])
        products = [
            (queries[some] * self.vectors[items]).sum(1)
            for some, items in zip(rows.split(step), own.split(step), strict=True)
        ]
        boosted = (torch.cat(products) + values[: len(rows)].float()).masked_fill_(~is_kept, -math.inf)
        all_ids = torch.cat([ids, Ragged(own, lists.offsets).to_padded()], 1)
        all_scores = torch.cat([scores, Ragged(boosted, lists.offsets).to_padded(value=-math.inf)], 1)
        return _best(all_ids, all_scores, ids.shape[1])


@torch.no_grad()
def top_k_of_scores(
    scores: Tensor, k: int, *, allowed: Tensor | None = None, excluded: Ragged | None = None
) -> tuple[Tensor, Tensor]:
    """`ItemIndex.top_k` for a model without vectors, from a few queries' float32 `scores` of every item.

    It may overwrite the scores.
    """
    count, k = scores.shape[1], min(k, scores.shape[1])
    if allowed is not None:
        scores.masked_fill_(~allowed, -math.inf)
    if pairs := _Pairs.of(excluded, count):
        scores[pairs] = -math.inf
    best, ids = scores.topk(min(k + 1, count))
    # Where the k-th place is shared, `topk` may have taken any of the items.
    is_tied = (
        (best[:, k - 1 : k] == best[:, k:]).any(1) & (best[:, k - 1] > -math.inf) if 0 < k < count else None
    )
    ids, best = _best(ids, best, k)
    if is_tied is not None and len(tied := is_tied.nonzero().view(-1)):
        every_id = torch.arange(count, device=scores.device)
        for rows in tied.split(max(1, _VALUES_AT_ONCE // count)):
            ids[rows], best[rows] = _best(every_id.expand(len(rows), -1), scores[rows], k)
    return ids.masked_fill_(best == -math.inf, NO_ITEM), best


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


def _skip(scores: Tensor, blocks: Tensor, skipped: _Pairs, total_blocks: int) -> None:
    """Set to minus infinity the scores of the skipped items that are among each query's blocks."""
    scored = (blocks + torch.arange(len(blocks), device=blocks.device).unsqueeze(1) * total_blocks).view(-1)
    wanted = skipped.rows * total_blocks + skipped.ids // BLOCK
    places = torch.searchsorted(scored, wanted).clamp_(max=len(scored) - 1)
    scores.view(-1)[(places * BLOCK + skipped.ids % BLOCK)[scored[places] == wanted]] = -math.inf


def _best(ids: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k of each row. A score and its id make one integer, so every device breaks ties alike."""
    bits = (scores + 0.0).view(torch.int32)
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).masked_fill_(scores.isnan(), 2**31 - 1)
    places = ((ordered.long() << 32) + (_LAST_ID - ids)).topk(k).indices
    return ids.gather(1, places), scores.gather(1, places)
