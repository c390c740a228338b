"""Counts and recency of each user, and of each pair of a user and an item, as of one moment for each user.

Time is measured in *horizons*, the length of the period that the model predicts. It is also measured in
the user's own visits, since a week is short for one customer and long for another.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from headrace.kernels.cooccurrence import SparseRows
from headrace.kernels.gather import offsets_from_lengths
from headrace.models.two_stage.events import UserEvents

HALF_LIVES = (0.25, 1.0, 4.0, 16.0)
"""In horizons."""
RECENT, LASTING = 2, 3
"""The columns of `PairCounts.counts` whose half-lives are one and four horizons."""
MAX_RANKED_USERS = 2**15
"""`Pairs.ranks` packs a user and a key into one integer."""

_VISIT_HALF_LIVES = (2.0, 8.0, 32.0)
_DECAYS = 1 + len(HALF_LIVES) + len(_VISIT_HALF_LIVES)
# What an event without a positive label counts for with the retrieval model.
_UNLABELLED = 0.25
# Added before a logarithm is taken.
MIN_COUNT, MIN_AGE = 0.03, 0.05


def decayed(ages: Tensor, half_lives: Tensor) -> Tensor:
    """The weight of each event at each half-life. It stops short of the numbers that slow a CPU down."""
    return (ages.unsqueeze(1) / -half_lives).clamp_(min=-60).exp2_()


def scrambled(ids: Tensor) -> Tensor:
    """Numbers below 2**20 whose order says nothing of that of the ids."""
    return ids * 648_047 & 0xFFFFF


def strengths(events: UserEvents) -> Tensor:
    """How much each event says of its user's taste."""
    if not events.labels.shape[1]:
        return torch.ones_like(events.items, dtype=torch.float32)
    return torch.where(events.labels.any(1), 1.0, _UNLABELLED)


class Pairs(NamedTuple):
    """The distinct pairs of a user and an item among some events, sorted by `keys`: user << 32 | item.

    The events of pair n are `order[bounds[n] : bounds[n + 1]]`, from old to new. A user's pairs start at
    their element of `offsets`.
    """

    keys: Tensor
    order: Tensor
    bounds: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, events: UserEvents) -> "Pairs":
        keys, order = ((events.rows << 32) + events.items).sort(stable=True)
        keys, lengths = keys.unique_consecutive(return_counts=True)
        offsets = torch.searchsorted(keys, torch.arange(len(events) + 1, device=keys.device) << 32)
        return cls(keys, order, offsets_from_lengths(lengths), offsets)

    @property
    def rows(self) -> Tensor:
        return self.keys >> 32

    @property
    def items(self) -> Tensor:
        return self.keys & 0xFFFFFFFF

    def sums(self, values: Tensor) -> Tensor:
        """For each pair, the sum of its events' rows of `values`."""
        return embedding_bag(self.order, values, self.bounds, mode="sum", include_last_offset=True)

    def matrix(self, weights: Tensor) -> SparseRows:
        """As the baselines read histories, from a weight for each pair. Those of weight 0 are left out."""
        is_kept = weights > 0
        offsets = offsets_from_lengths(is_kept.long())[self.offsets]
        return SparseRows(offsets, self.items[is_kept].int(), (weights[is_kept] + 1).log2())

    def ranks(self, keys: Tensor) -> Tensor:
        """Each pair's place among its user's, in ascending order of these keys, which are below 2**48."""
        order, rows = ((self.rows << 48) + keys).argsort(stable=True), self.rows
        places = torch.arange(len(order), device=order.device) - self.offsets[rows]
        return torch.empty_like(order).scatter_(0, order, places)

    def first_items(self, ranks: Tensor, count: int) -> Tensor:
        """As [users, count], each user's items whose ranks are below `count`, and then ids of -1."""
        listed = ranks.new_full((len(self.offsets) - 1, count + 1), -1)
        listed[self.rows, ranks.clamp(max=count)] = self.items
        return listed[:, :count]

    def places_of(self, ids: Tensor) -> Tensor:
        """For some items of each user, as [users, any], each one's pair, or else the number of pairs."""
        wanted = (torch.arange(len(ids), device=ids.device) << 32).unsqueeze(1) + ids
        places = torch.searchsorted(self.keys, wanted)
        is_found = torch.nn.functional.pad(self.keys, (0, 1), value=-1)[places] == wanted
        return places.masked_fill_(~is_found, len(self.keys))


class PairCounts:
    """What some users' histories say as of `moment`, or of a user's latest event if that is later.

    Attributes:
        counts: For each pair, its number of events; that decayed by each of `HALF_LIVES` and of the
            half-lives in visits; and for each label its positive events, plain and decayed.
        strengths: For each pair, the sum of its events' `strengths`.
        later_events: For each pair, how many of the user's events came after its latest.
    """

    def __init__(self, events: UserEvents, moment: Tensor, horizon: Tensor) -> None:
        self.pairs = pairs = Pairs.of(events)
        offsets, rows, starts = events.offsets, events.rows, events.starts_visit()
        # A row of zeros follows the events, for the users who have none.
        lengths, pad = offsets.diff(), torch.nn.functional.pad
        last = (offsets[1:] - 1).masked_fill_(lengths == 0, len(rows))
        now = pad(events.times, (0, 1), value=-torch.inf)[last].maximum(moment)
        visits = starts.cumsum(0)
        ago = torch.stack([(now[rows] - events.times) / horizon, visits[last[rows]] - visits], 1).float()

        half_lives = ago.new_tensor([torch.inf, *HALF_LIVES, *_VISIT_HALF_LIVES])
        timed = 1 + len(HALF_LIVES)
        weights = [decayed(ago[:, 0], half_lives[:timed]), decayed(ago[:, 1], half_lives[timed:])]
        if events.labels.shape[1]:
            weights += [events.labels.float(), events.labels * weights[0][:, LASTING, None]]
        values = torch.cat([*weights, strengths(events).unsqueeze(1)], 1)
        sums = pairs.sums(values)
        self.counts, self.strengths = sums[:, :-1], sums[:, -1]
        latest = pairs.order[pairs.bounds[1:] - 1]
        self.later_events = events.later_events()[latest]

        every = torch.arange(len(rows), device=rows.device)
        totals, in_visits = (
            embedding_bag(
                every, values, offsets, mode="sum", per_sample_weights=own, include_last_offset=True
            )
            for own in (None, starts.float())
        )
        self.totals = totals[:, :-1]
        self._log_visits = (in_visits[:, :_DECAYS] + 1).log()
        self._ago, self._latest = pad(ago, (0, 0, 0, 1)), latest
        self._user_ends = torch.stack([last, offsets[:-1].masked_fill(lengths == 0, len(rows))], 1)

    @staticmethod
    def names(labels: int) -> list[str]:
        """Those of the columns of `features`."""
        decays = ["count", *(f"count_{each:g}" for each in HALF_LIVES)]
        decays += [f"count_{each:g}_visits" for each in _VISIT_HALF_LIVES]
        of_labels = [f"label_{label}_{kind}" for kind in ("count", "decayed") for label in range(labels)]
        recency = [f"since_{end}{unit}" for end in ("last", "previous", "first") for unit in ("", "_visits")]
        of_pair = [*decays, *of_labels, *recency, "seen", *(f"share_{each}" for each in decays)]
        of_user = [*decays, *of_labels, *(f"visits_{each}" for each in decays)]
        of_user += ["items", "since_last", "since_first"]
        return [*(f"pair_{name}" for name in of_pair), *(f"user_{name}" for name in of_user)]

    def features(self, ids: Tensor) -> list[Tensor]:
        """For some items of each user, as [users, any], tensors of [users, any, features]."""
        pairs, pad = self.pairs, torch.nn.functional.pad
        places, log_ago = pairs.places_of(ids), (self._ago + MIN_AGE).log_()
        first = pairs.bounds[:-1]
        ends = torch.stack([pairs.bounds[1:] - 1, (pairs.bounds[1:] - 2).maximum(first), first], 1)
        recency = log_ago[pad(pairs.order[ends], (0, 0, 0, 1), value=len(log_ago) - 1)[places]].flatten(2)
        counts = (pad(self.counts, (0, 0, 0, 1))[places] / MIN_COUNT).log1p_()
        is_seen = (places < len(pairs.keys)).unsqueeze(2)
        shares = counts[..., :_DECAYS] - self._log_visits.unsqueeze(1)
        distinct = pairs.offsets.diff().unsqueeze(1).log1p()
        of_user = torch.cat([self.totals.log1p(), self._log_visits, distinct, log_ago[self._user_ends, 0]], 1)
        of_pair = [counts, recency * is_seen, is_seen.float(), shares * is_seen]
        return [*of_pair, of_user.unsqueeze(1).expand(-1, ids.shape[1], -1)]
