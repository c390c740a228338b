"""Which items tend to follow which. The retrieval model knows what goes together, but not what comes next."""

import torch
from torch import Tensor

from headrace.models.retrieval.item_knn import ItemKNN
from headrace.models.two_stage.events import UserEvents
from headrace.models.two_stage.pairs import strengths

_LAGS, _FOLLOWERS, _PRIOR_EVENTS = 3, 24, 2.0


def fit_followers(model: ItemKNN, events: UserEvents, ranks: Tensor) -> None:
    """Make an item's neighbours the other items that users most often had soon after it.

    A similarity is about the probability of that. An event that comes n events later counts as 1 / n.
    Of equally frequent followers, those with the lower `ranks` are kept.
    """
    items, rows, times, weights = events.items, events.rows, events.times, strengths(events).double()
    count, keys, terms = len(model.popularity), [], []
    for lag in range(1, _LAGS + 1):
        follows = (rows[lag:] == rows[:-lag]) & (times[lag:] > times[:-lag]) & (items[lag:] != items[:-lag])
        keys.append(((items[:-lag] << 32) + items[lag:])[follows])
        terms.append(weights[lag:][follows] / lag)
    pairs, owners = torch.cat(keys).unique(return_inverse=True)
    first, second, totals = pairs >> 32, pairs & 0xFFFFFFFF, items.bincount(minlength=count)
    shares = weights.new_zeros(len(pairs)).index_add_(0, owners, torch.cat(terms)).float()
    order = (1e-3 * ranks[second].double() / count - shares).argsort()
    order = order[first[order].argsort(stable=True)]
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(first, first)
    kept, places = order[places < _FOLLOWERS], places[places < _FOLLOWERS]
    model.neighbour_ids = items.new_zeros(count, _FOLLOWERS, dtype=torch.int32)
    model.similarities = shares.new_zeros(count, _FOLLOWERS)
    model.neighbour_ids[first[kept], places] = second[kept].int()
    model.similarities[first[kept], places] = shares[kept] / (totals[first[kept]] + _PRIOR_EVENTS)
