"""Repeats: a learnt boost to the scores of the items that a session has just had."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_MAX_COUNT = 4
# Tensor cores need the rows of a product to be aligned.
_ALIGNMENT = 8
# AdamW moves a weight by about the learning rate in a step, and a boost may need to be several units.
_TABLE_GAIN = 10.0


@dataclass(frozen=True)
class RecentItems:
    """The items of the events before some point in each session, as [rows, window], latest first.

    Attributes:
        events: The number of each event, or 0 before the session's start.
        ids: An item is listed only at its latest event. All other places hold 0.
        counts: How often the window has the item.
        lengths: For each row, how many events the window holds.
    """

    events: Tensor
    ids: Tensor
    counts: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, ids: Tensor, starts: Tensor, stops: Tensor, window: int, first_item: int) -> Self:
        """Each row has the events of `ids` from its start to before its stop."""
        lags = torch.arange(1, window + 1, device=ids.device)
        lengths = (stops - starts).clamp_(0, window)
        events = (stops.unsqueeze(1) - lags).clamp_(min=0)
        shown = ids[events].int() * (lags <= lengths.unsqueeze(1))
        same = shown.unsqueeze(2) == shown.unsqueeze(1)
        is_latest = ~(same & (lags.unsqueeze(1) > lags)).any(2) & (shown >= first_item)
        dtype = torch.int64 if torch.compiler.is_exporting() else torch.int16  # ONNX cannot add up int16.
        return cls(events, (shown * is_latest).long(), same.sum(2, dtype=dtype).long(), lengths)


class RepeatBoost(nn.Module):
    """What to add to a recent item's score, from its recency, its count, its key, its score and the state."""

    def __init__(self, width: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.of_state = nn.Parameter(torch.zeros(window + _MAX_COUNT + 1, width))
        self.of_key = nn.Parameter(torch.zeros(width))
        self.of_length = nn.Parameter(torch.zeros((window + 1) * (window + _MAX_COUNT + 1)))

    def forward(self, states: Tensor, recent: RecentItems, products: Tensor, leanings: Tensor) -> Tensor:
        """`products` are the items' dot products with the query, and `leanings` are from `leanings_of`."""
        count = len(self.of_state)
        terms = (states @ pad(self.of_state, (0, 0, 0, -count % _ALIGNMENT)).T)[:, :count].float()
        terms = terms + _TABLE_GAIN * self.of_length.view(self.window + 1, -1).index_select(0, recent.lengths)
        by_lag, by_count, slope = terms.split([self.window, _MAX_COUNT, 1], dim=1)
        by_count = by_count.gather(1, recent.counts.clamp(max=_MAX_COUNT) - 1)
        boosts: Tensor = by_lag + by_count + leanings + (slope / _TABLE_GAIN).tanh() * products
        return boosts

    def leanings_of(self, keys: Tensor) -> Tensor:
        """How much each item tends to be repeated."""
        return (keys @ self.of_key).float()


def recent_products(queries: Tensor, stops: Tensor, keys: Tensor, window: int) -> Tensor:
    """Each query's dot products with the key at its stop, and with the `window` keys before it, latest first.

    Queries that share a stop get nonsense. Laid out by their stops, a block of queries needs only two blocks
    of keys, so one batched product serves all and no key is copied for each query.
    """
    size, width = -(-len(keys) // window) * window, keys.shape[1]
    placed = queries.new_zeros(size, width).index_copy_(0, stops, queries).view(-1, window, width)
    blocks = pad(keys, (0, 0, window, size - len(keys))).view(-1, window, width).transpose(1, 2)
    products = torch.cat([placed @ blocks[:-1], placed @ blocks[1:]], dim=2).view(size, 2 * window)
    columns = (stops % window).unsqueeze(1) + torch.arange(window, -1, -1, device=stops.device)
    return products.index_select(0, stops).gather(1, columns).float()
