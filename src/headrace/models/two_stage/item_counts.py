"""Counts and recency of each item as of one moment, which later events advance without the earlier ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from headrace.models.two_stage.events import UserEvents
from headrace.models.two_stage.pairs import (
    HALF_LIVES,
    LASTING,
    MIN_AGE,
    MIN_COUNT,
    RECENT,
    Pairs,
    decayed,
    scrambled,
)

_HALF_LIVES = (torch.inf, *HALF_LIVES, HALF_LIVES[0] / 4)
_TIMED = len(_HALF_LIVES)
# A rate is drawn towards that of all items as if by this many further events.
_PRIOR_EVENTS = 5.0


class ItemCounts(nn.Module):
    """What the events up to `moment` say of each item. `advance` replaces the buffers, and writes to none.

    Attributes:
        horizon: The unit of the half-lives, in that of the times.
        unfitted: How many of the counted events the retrieval model has not seen.
        counts: For each id, its number of events, plain and decayed. Then for each label its positive
            events, plain and decayed.
        firsts: For each id, the events that were their user's first with the item, plain and decayed.
        ends: For each id, the times of its first event and of its last.
        segment_keys: The sorted keys, column << 56 | id << 32 | item, of the pairs of a segment of users
            and an item that have an event. The item 0 stands for all items.
        segment_counts: Their decayed numbers of events.
    """

    moment: Tensor
    horizon: Tensor
    unfitted: Tensor
    counts: Tensor
    firsts: Tensor
    ends: Tensor
    segment_keys: Tensor
    segment_counts: Tensor

    def __init__(self, ids: int, labels: int, segments: int) -> None:
        super().__init__()
        self.labels, self.segments = labels, segments
        for name, shape in {"moment": (), "counts": (ids, _TIMED + 2 * labels), "firsts": (ids, 2)}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("unfitted", torch.zeros((), dtype=torch.int64))
        self.register_buffer("horizon", torch.ones((), dtype=torch.float64))
        self.register_buffer("ends", torch.zeros(ids, 2, dtype=torch.float64))
        self.register_buffer("segment_keys", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("segment_counts", torch.zeros(0, dtype=torch.float64))

    @property
    def has_events(self) -> Tensor:
        return self.counts[:, 0] > 0

    @property
    def popularity(self) -> Tensor:
        """Recent popularity, in which old events still count for a little."""
        return (self.counts[:, RECENT] + 1e-6 * self.counts[:, 0]).float()

    def by_popularity(self, first_item: int) -> Tensor:
        """All ids: the reserved ones, and then the items from the most popular down.

        An id says how frequent its item is in the whole log, future and all, so it must not break ties.
        """
        shuffled = scrambled(torch.arange(len(self.counts), device=self.counts.device)).argsort(stable=True)
        popularity = self.popularity[shuffled].masked_fill_(shuffled < first_item, torch.inf)
        order = shuffled[popularity.argsort(descending=True, stable=True)]
        order[:first_item] = torch.arange(first_item, device=order.device)
        return order

    def advance(self, moment: float, parts: Iterable[tuple[UserEvents, Tensor]]) -> None:
        """Move to a later moment, and count the events that came in between.

        Each part has some users' histories, and whether each of their events is to be counted.
        """
        half_lives = self.horizon * self.counts.new_tensor(_HALF_LIVES)
        kept = decayed((moment - self.moment).clamp(min=0).view(1), half_lives)[0]
        one, lasting = kept[:1], kept[LASTING, None]
        counts = self.counts * torch.cat([kept, one.expand(self.labels), lasting.expand(self.labels)])
        firsts = self.firsts * torch.cat([one, lasting])
        unseen = self.ends.new_tensor([torch.inf, -torch.inf])
        first, last = torch.where(self.has_events.unsqueeze(1), self.ends, unseen).T.contiguous()
        keys, in_segments = self.segment_keys, self.segment_counts * lasting
        for whole, is_new in parts:
            pairs, is_first = Pairs.of(whole), torch.zeros_like(is_new)
            is_first[pairs.order[pairs.bounds[:-1]]] = True
            events = whole.where(is_new)
            weights = decayed(moment - events.times, half_lives)
            slow = weights[:, LASTING, None]
            counts.index_add_(0, events.items, torch.cat([weights, events.labels, events.labels * slow], 1))
            firsts.index_add_(0, events.items, weights[:, [0, LASTING]] * is_first[is_new].unsqueeze(1))
            first.scatter_reduce_(0, events.items, events.times, "amin")
            last.scatter_reduce_(0, events.items, events.times, "amax")
            if self.segments:
                own = self._segment_keys(events.segments)[events.rows]
                added = torch.cat([own + events.items.unsqueeze(1), own], 1)
                keys, owners = torch.cat([keys, added.view(-1)]).unique(return_inverse=True)
                values = torch.cat([in_segments, slow.expand_as(added).reshape(-1)])
                in_segments = values.new_zeros(len(keys)).index_add_(0, owners, values)
        self.moment, self.counts, self.firsts = self.moment.new_tensor(moment), counts, firsts
        self.ends = torch.stack([first, last], 1).nan_to_num_(posinf=0, neginf=0)
        self.segment_keys, self.segment_counts = keys, in_segments

    def names(self) -> list[str]:
        """Those of the columns of `features`, and then of `lifts`."""
        names = ["popularity", *(f"share_{each:g}" for each in _HALF_LIVES), "count"]
        names += [f"label_{label}_{kind}" for kind in ("rate", "recent_rate") for label in range(self.labels)]
        names += ["new_users", "recent_new_users", "since_first", "since_last"]
        return [*(f"item_{name}" for name in names), *(f"segment_{at}" for at in range(self.segments))]

    def features(self) -> Tensor:
        """A row for each id. Counts are relative to those of all items, so they do not grow with the log."""
        counts, has_events = self.counts[:, :_TIMED], self.has_events.unsqueeze(1)
        typical = (counts.square().sum(0) / counts.sum(0).clamp(min=1e-30)).clamp(min=1e-30)
        shares = ((counts + MIN_COUNT) / (typical + MIN_COUNT)).log()
        events = counts[:, [0, LASTING]].repeat_interleave(self.labels, dim=1)
        ages = (self.moment - self.ends) / self.horizon * has_events
        columns = [
            (self.popularity.unsqueeze(1) / (typical[RECENT] + 1e-6 * typical[0]) + 1e-6).log(),
            shares,
            counts[:, :1].log1p(),
            _log_rates(self.counts[:, _TIMED:], events),
            _log_rates(self.firsts, counts[:, [0, LASTING]]),
            (ages + MIN_AGE).log(),
        ]
        return torch.cat(columns, 1).float()

    def lifts(self, segments: Tensor, ids: Tensor) -> Tensor:
        """How much more often each user's segments have had some items than all users have, as logarithms."""
        own = self._segment_keys(segments).unsqueeze(1)
        wanted = own + pad(ids, (0, 1)).unsqueeze(2)
        places = torch.searchsorted(self.segment_keys, wanted).clamp_(max=len(self.segment_keys) - 1)
        found = self.segment_counts[places] * (self.segment_keys[places] == wanted)
        overall = self.counts[:, LASTING]
        expected = found[:, -1:] * (overall[ids] / overall.sum()).unsqueeze(2)
        return ((found[:, :-1] + 1) / (expected + 1)).log().float()

    def grow(self, ids: int) -> None:
        for name in ("counts", "firsts", "ends"):
            setattr(self, name, pad(getattr(self, name), (0, 0, 0, ids - len(getattr(self, name)))))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        for name in ("segment_keys", "segment_counts"):  # Their shapes follow from the training data.
            if prefix + name in state_dict:
                setattr(self, name, getattr(self, name).new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _segment_keys(self, segments: Tensor) -> Tensor:
        return (torch.arange(self.segments, device=segments.device) << 56) + (segments << 32)


def _log_rates(hits: Tensor, events: Tensor) -> Tensor:
    overall = (hits.sum(0) + 1) / (events.sum(0) + 2)
    return ((hits + _PRIOR_EVENTS * overall) / (events + _PRIOR_EVENTS)).log()
