"""What the ranker learns from: candidates as they would have been at earlier moments, and what came next.

    events   ----------------------|-----------|-----------|-----------|
    moment 1 <- history, sources ->|  targets  |
    moment 2 <------- history, sources ------->|  targets  |

A *period* runs from one moment to the next. Nothing that proposes or describes its candidates has seen it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.gather import offsets_from_lengths
from headrace.kernels.hashing import Keys
from headrace.loader import Ragged
from headrace.metrics import Metrics
from headrace.metrics.retrieval import mean_metrics, user_metrics
from headrace.models.top_k import NO_ITEM
from headrace.models.two_stage.events import UserEvents
from headrace.models.two_stage.model import TwoStage
from headrace.models.two_stage.pairs import Pairs
from headrace.table.keys import buckets

KS = (10, 20)

_PERIODS = 8
# A period has the first share of the events or, if few users come back within that, the second.
_SHARES, _MIN_RETURNING = (0.04, 0.08), 1000
_RANDOM_CANDIDATES = 8
_COLD_SHARE = 0.1
_SHORTENED_SHARE, _MIN_SHORTENED = 0.1, 30
_HASHES = 2**31 - 1


def draws(keys: Tensor, salt: int) -> Tensor:
    """For each key a number from 0 to 1, which is the same on every device."""
    return buckets(Keys(buckets(Keys(keys), 2**62) + salt % 2**62), _HASHES).double() / _HASHES


def earlier_moments(events: UserEvents, horizon: float | None) -> tuple[list[float], float]:
    """Ascending times of events, each with some events after it; and the horizon, if it was not given."""
    times = events.times.sort().values
    if times[0] == times[-1]:
        raise HeadraceError(
            "All events have the same time, so there is no earlier moment to learn from. Give each event "
            "its own time, or train a retrieval model, which needs none."
        )
    back = torch.arange(1, _PERIODS + 1, device=times.device, dtype=torch.float64)
    distinct: Tensor = times.unique_consecutive()[:-1]

    def moments_at(wanted: Tensor) -> Tensor:
        places = torch.searchsorted(distinct, wanted, right=True) - 1
        return distinct.index_select(0, places.clamp(min=0).unique())

    if horizon is not None:
        return moments_at(times[-1] - horizon * back).tolist(), horizon
    for share in _SHARES:
        moments = moments_at(times[((1 - share * back) * (len(times) - 1)).long()])
        before = events.per_user(events.times <= moments[-1])
        if ((before > 0) & (before < events.offsets.diff())).sum() >= _MIN_RETURNING:
            break
    return moments.tolist(), float(torch.cat([moments, times[-1:]]).diff().median())


class Queries(NamedTuple):
    """Some users' histories, the events that followed, and whether each user had any by the moment."""

    histories: UserEvents
    following: UserEvents
    is_returning: Tensor


def queries_of(events: UserEvents, moment: float, end: float, most: int, seed: int) -> Queries:
    """For at most so many of the users who have events after `moment`, up to `end`.

    A user who is new by then has no history. Most of those are therefore cut at a later event of their own,
    as when a model from last night is asked about someone who came today.
    """
    before, until = (events.per_user(events.times <= time) for time in (moment, end))
    is_active, is_new = until > before, before == 0
    # Known users come first, but leave a fifth of the places to the others.
    ranks = draws(events.keys, seed)
    kinds = [(is_active & own).nonzero().view(-1) for own in (~is_new, is_new)]
    known, new = (users[ranks[users].argsort()] for users in kinds)
    known = known[: most - min(len(new), most // 5)]
    users = torch.cat([known, new[: most - len(known)]])
    events, is_new = events.take(users), is_new[users]
    places = (draws(events.keys, seed + 1) - _COLD_SHARE).clamp(min=0) / (1 - _COLD_SHARE) * until[users]
    own_cut = events.times[events.offsets[:-1] + places.long()]
    is_past = torch.where(is_new[events.rows], events.times < own_cut[events.rows], events.times <= moment)
    following = events.where(~is_past & (events.times <= end))
    return Queries(events.where(is_past), following, ~is_new)


def with_short_histories(queries: Queries, seed: int) -> Queries:
    """Also some of the returning users once more, with only the end of their history.

    All users of a log may have long histories by its last periods, and the model will meet short ones too.
    """
    histories, following, is_returning = queries
    users = is_returning.nonzero().view(-1)
    users = users[: max(_MIN_SHORTENED, int(_SHORTENED_SHARE * len(users)))]
    own = histories.take(users)
    lengths = own.offsets.diff() ** draws(own.keys, seed + 3).square()
    return Queries(
        UserEvents.joined([histories, own.where(own.later_events() < lengths.round()[own.rows])]),
        UserEvents.joined([following, following.take(users)]),
        torch.cat([is_returning, is_returning.new_zeros(len(users))]),
    )


@dataclass(frozen=True)
class Examples:
    """A list of candidates for each of some users. The features are float16, and ids of -1 pad the left.

    Attributes:
        hits: Whether each candidate is a target of each head, as [users, candidates, heads].
        targets: Each user's targets of the first head, candidates or not.
        is_returning: Whether the user had a history at the moment.
        is_cold: Whether the user is asked about without any history.
    """

    ids: Tensor
    features: Tensor
    hits: Tensor
    targets: Ragged
    is_returning: Tensor
    is_cold: Tensor

    @classmethod
    def of(cls, model: TwoStage, queries: Queries, seed: int) -> "Examples":
        """Some random items join the candidates, since a filter may leave the ranker any item to judge."""
        (histories, following, _), sources = queries, model.sources()
        first, ids, features = model.columns.first_item, [], []
        # Without an item table, the model could not have known of an item that had no event yet.
        allowed = None if model.items.table_schema else sources.has_events
        pool = (sources.has_events if allowed is not None else torch.ones_like(sources.has_events))[first:]
        pool = pool.nonzero().view(-1) + first
        for block in sources.blocks(histories, max(KS), exclude_seen=model.exclude_seen):
            salts = torch.arange(_RANDOM_CANDIDATES, device=pool.device)
            extra = pool[(draws(block.keys.unsqueeze(1) ^ salts, seed + 2) * len(pool)).long()]
            found = sources.candidates(
                block, max(KS), exclude_seen=model.exclude_seen, allowed=allowed, extra=extra
            )
            ids.append(found.ids)
            features.append(found.features.clamp_(-1e4, 1e4).half())
        listed, heads = stacked(ids, NO_ITEM), []
        for is_positive in following.labels.T if model.timed.labels else [None]:
            heads.append(Pairs.of(following if is_positive is None else following.where(is_positive)))
        hits = torch.stack([head.places_of(listed) < len(head.keys) for head in heads], 2)
        return cls(
            listed,
            stacked(features, 0),
            hits,
            Ragged(heads[0].items, heads[0].offsets),
            queries.is_returning,
            histories.offsets.diff() == 0,
        )

    def take(self, kept: Tensor) -> "Examples":
        """Those of the users in a mask."""
        lengths = self.targets.lengths
        targets = Ragged(
            self.targets.values[kept.repeat_interleave(lengths)], offsets_from_lengths(lengths[kept])
        )
        lists = self.ids[kept], self.features[kept], self.hits[kept]
        return Examples(*lists, targets, self.is_returning[kept], self.is_cold[kept])

    def user_metrics(self, scores: Tensor) -> Tensor:
        """`user_metrics` at `KS`, for the lists in the order of these scores."""
        order = scores.masked_fill(self.ids < 0, -torch.inf).argsort(dim=1, descending=True, stable=True)
        return user_metrics(self.ids.gather(1, order[:, : max(KS)]), self.targets, 0, KS)

    def metrics(self, scores: Tensor, suffix: str) -> Metrics:
        """Those of the returning users and, with `suffix` after their names, of the cold ones."""
        totals = torch.stack([self.is_returning, self.is_cold]).double() @ self.user_metrics(scores)
        known, new = (mean_metrics(each, KS) for each in totals)
        return known | {name + suffix: value for name, value in new.items() if new["rows"]}


def stacked(parts: Sequence[Tensor], padding: int, kept: Sequence[Tensor] | None = None) -> Tensor:
    """Lists of candidates one below the other, with the shorter ones padded on the left.

    With `kept`, only the lists that its mask for their part has.
    """
    width = max(part.shape[1] for part in parts)
    counts = [len(part) for part in parts] if kept is None else [int(mask.sum()) for mask in kept]
    whole = parts[0].new_full((sum(counts), width, *parts[0].shape[2:]), padding)
    for at, (part, rows) in enumerate(zip(parts, whole.split(counts), strict=True)):
        rows[:, width - part.shape[1] :] = part if kept is None else part[kept[at]]
    return whole
