"""The items that a top-k search leaves out for each query: the excluded ones, and those that get a boost."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.top_k import BLOCK
from headrace.loader import Ragged

_NO_ID = -1


class Boosts(NamedTuple):
    """For each query some distinct `ids`, or -1 in their place, and `values` to add to their scores."""

    ids: Tensor
    values: Tensor


class ItemPairs(NamedTuple):
    """Pairs of a query's row and an item's id. An id outside the catalogue matches nothing."""

    rows: Tensor
    ids: Tensor

    @classmethod
    def of(cls, lists: Ragged) -> "ItemPairs":
        """It does not wait for the device. Values beyond the last offset get the id -1."""
        places = torch.arange(lists.values.shape[0], device=lists.values.device)
        rows = torch.searchsorted(lists.offsets[1:], places, right=True)
        return cls(rows, lists.values.long().masked_fill(rows == len(lists), _NO_ID))

    @classmethod
    def left_out(cls, excluded: Ragged | None, boosts: Boosts | None) -> "ItemPairs | None":
        """What a search skips. The boosted items are scored apart."""
        parts = [] if excluded is None else [cls.of(excluded)]
        if boosts is not None:
            rows = torch.arange(len(boosts.ids), device=boosts.ids.device)
            parts.append(cls(rows.unsqueeze(1).expand_as(boosts.ids).flatten(), boosts.ids.flatten()))
        if len(parts) < 2:
            return parts[0] if parts else None
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def within(self, items: int) -> "ItemPairs":
        known = ((self.ids >= 0) & (self.ids < items)).nonzero().view(-1)
        return ItemPairs(self.rows[known], self.ids[known])

    def of_rows(self, rows: Tensor) -> "ItemPairs":
        """Those of some rows in ascending order, which are numbered afresh."""
        places = torch.searchsorted(rows, self.rows).clamp_(max=len(rows) - 1)
        kept = (rows[places] == self.rows).nonzero().view(-1)
        return ItemPairs(places[kept], self.ids[kept])


def skip_in_blocks(scores: Tensor, blocks: Tensor, skipped: ItemPairs, total_blocks: int) -> None:
    """Set to minus infinity the scores of the skipped items that are among each query's blocks."""
    scored = (blocks + torch.arange(len(blocks), device=blocks.device).unsqueeze(1) * total_blocks).view(-1)
    wanted = skipped.rows * total_blocks + skipped.ids // BLOCK
    places = torch.searchsorted(scored, wanted).clamp_(max=len(scored) - 1)
    is_scored = (scored[places] == wanted) & (skipped.ids >= 0) & (skipped.ids < total_blocks * BLOCK)
    limits = torch.full_like(wanted, math.inf, dtype=scores.dtype).masked_fill_(is_scored, -math.inf)
    scores.view(-1).scatter_reduce_(0, places * BLOCK + skipped.ids % BLOCK, limits, "amin")
