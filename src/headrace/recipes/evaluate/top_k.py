"""Measuring a Recommender that recommends items, from what its `predict` gives for raw events."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from headrace.dataset import Dataset
from headrace.inference import Recommender
from headrace.inference.recommender import items_of
from headrace.metrics.retrieval import metrics_of_hits
from headrace.recipes.evaluate.events import ModelEvents, UserCases
from headrace.recipes.evaluate.partitions import keys_of, partitions, rows_at_once
from headrace.recipes.evaluate.slices import (
    ALL,
    KNOWN_ITEMS,
    KNOWN_USERS,
    MODEL,
    NEW_ITEMS,
    NEW_USERS,
    Slices,
    Tally,
)
from headrace.runtime.device import device_scope
from headrace.tasks.next_item import NEXT_ITEM
from headrace.tasks.registry import family_of
from headrace.tasks.retrieval import WITHOUT_HISTORY

KS = (10, 20)


def measure_top_k(recommender: Recommender, history: Dataset, later: Dataset) -> dict[str, Any]:
    """What metrics.json holds under "test", if each user's targets are their distinct items in `later`.

    Both datasets hold raw events. Under torchrun each rank that calls it does all of the work.
    """
    layout = ModelEvents.of(recommender)
    tally = TopKTally({MODEL: recommender}, layout, Slices({}), later.device)
    tally.add_all(user_cases(layout, later, history))
    # Training gives 0 for no users.
    return {metric: each or 0 for metric, each in tally.results()["test"].items()}


def user_cases(layout: ModelEvents, data: Dataset, history: Dataset | None) -> Iterator[UserCases]:
    """All of `data`, a partition at a time. Without `history`, each user's last event is their target."""
    if layout.user is None:
        step = rows_at_once(data)
        for start in range(0, data.num_rows, step):
            yield layout.last_items(data.slice(start, start + step).to_arrow())
        return
    dtype = layout.inputs[layout.user].dtype
    if history is None:
        for (events,) in partitions([data], layout.user, dtype):
            yield layout.last_items(layout.complete(events, is_history=True))
        return
    read = [name for name in history.schema.names if name in layout.inputs]
    for past, later in partitions([history.select(read), data], layout.user, dtype):
        yield layout.later_items(
            layout.complete(past, is_history=True), layout.complete(later, is_history=False)
        )


def item_popularity(recommender: Recommender, layout: ModelEvents) -> Tensor:
    """The training events of each id, on the CPU."""
    # A next-item model's vocabulary also counts the items that were only held out.
    if family_of(recommender.model) is NEXT_ITEM:
        counts: Tensor = items_of(recommender, "evaluate").model.popularity.cpu()
        return counts if counts.any() else layout.items.counts
    return layout.items.counts


@contextmanager
def without_input_warnings() -> Iterator[None]:
    """An evaluation reports unseen and missing values itself, and its stand-ins for new users have both."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Many ids were not seen|Some columns are null")
        yield


class TopKTally:
    """Adds up the metrics of `recommenders`, which are the model and its baselines, over users.

    `later_histories` counts the users whose history goes on after their first target.
    """

    def __init__(
        self,
        recommenders: Mapping[str, Recommender],
        layout: ModelEvents,
        slices: Slices,
        device: torch.device,
    ) -> None:
        self._recommenders, self._layout, self.later_histories = recommenders, layout, 0
        self._tally, model = Tally(slices, device), recommenders[MODEL]
        self._popularity = item_popularity(model, layout)
        self._has_counts, self._is_next_item = self._popularity.any(), family_of(model.model) is NEXT_ITEM
        # For each id, how often it is a target, and how often it is in each one's lists of each length.
        self._targeted = torch.zeros_like(self._popularity)
        self._listed = {(name, k): self._targeted.clone() for name in recommenders for k in KS}

    def add_all(self, cases: Iterable[UserCases]) -> None:
        with without_input_warnings(), device_scope(self._tally.device):
            for each in cases:
                if len(each.targets):
                    self._add(each)
                    self.later_histories += each.later_histories

    def results(self) -> dict[str, Any]:
        """The users with a history come first. The others have a suffix, as in metrics.json."""
        estimates = self._tally.estimates()
        if not estimates.metrics:
            return {"test": {"rows": 0}}
        results = estimates.of_slice(ALL)
        if estimates.rows[NEW_USERS]:
            results = _merged(results, estimates.of_slice(NEW_USERS, WITHOUT_HISTORY))
        for name in self._recommenders:
            own = results if name == MODEL else results[name]
            own["catalogue"] = self._use_of_catalogue(name)
        return results | estimates.sliced(self._tally.slices)

    def _add(self, cases: UserCases) -> None:
        layout, device = self._layout, self._tally.device
        items = layout.keys_in(cases.targets, layout.item).dictionary_encode(null_encoding="encode")
        codes, owners = (
            torch.tensor(np.asarray(each), dtype=torch.int64) for each in (items.indices, cases.owners)
        )
        ids = layout.items.ids.ids_of(cases.targets[layout.item]).long()
        has_history, users, width = torch.tensor(~cases.is_new), len(cases.is_new), len(items.dictionary) + 1
        pairs, firsts = np.unique((owners * width + codes).numpy(), return_index=True)
        self._count(self._targeted, ids[firsts][has_history[pairs // width]])

        # A user counts once in each slice in which they have a target, and only its targets count there.
        slices, rows = self._slices_of(cases, ids, has_history[owners])
        slices, owners, codes = (each.to(device) for each in (slices, owners[rows], codes[rows]))
        entries, places = (slices * users + owners).unique(return_inverse=True)
        wanted = (places * width + codes).unique()
        targets, slices = (wanted // width).bincount(), entries // users
        starts = torch.arange(len(entries), device=device).unsqueeze(1) * width
        found = {}
        for name in self._recommenders:
            listed = self._lists(name, cases, items.dictionary).to(device)[entries % users] + starts
            hits = wanted[torch.searchsorted(wanted, listed).clamp_(max=len(wanted) - 1)] == listed
            found[name] = metrics_of_hits(hits, targets, KS, with_ranks=self._is_next_item)
        self._tally.count(slices)
        for metric in found[MODEL]:
            values = {name: each[metric] for name, each in found.items()}
            self._tally.add(metric, slices, values, torch.ones_like(slices))

    def _slices_of(self, cases: UserCases, ids: Tensor, has_history: Tensor) -> tuple[Tensor, Tensor]:
        """Pairs of a slice and a target's row. The targets of new users are in a slice of their own only."""
        layout = self._layout
        is_new = self._popularity[ids] == 0 if self._has_counts else ids < layout.items.ids.first_id
        numbers = [torch.full_like(ids, ALL), torch.where(is_new, NEW_ITEMS, KNOWN_ITEMS)]
        numbers += self._tally.slices.numbers_in(cases.targets)
        known = has_history.nonzero().view(-1)
        return (
            torch.cat([torch.where(has_history, KNOWN_USERS, NEW_USERS), *(each[known] for each in numbers)]),
            torch.cat([torch.arange(len(ids)), known.repeat(len(numbers))]),
        )

    def _lists(self, name: str, cases: UserCases, targets: pa.Array) -> Tensor:
        """Each user's recommendations as places in `targets`. Any other item has the place after the last."""
        layout, recommender = self._layout, self._recommenders[name]
        predicted = recommender.predict(cases.history, top_k=max(KS))
        lists = predicted["items"].combine_chunks()
        users = np.arange(len(predicted))
        if layout.user is not None:
            keys = keys_of(predicted, predicted.column_names[0], layout.inputs[layout.user].dtype)
            users = pc.index_in(keys, cases.users).to_numpy()
        lengths, items = pc.list_value_length(lists).to_numpy(), pc.list_flatten(lists)
        rows = torch.tensor(np.repeat(users, lengths), dtype=torch.int64)
        ranks = torch.arange(len(items)) - torch.tensor(np.repeat(lengths.cumsum() - lengths, lengths))
        places = pc.index_in(layout.keys_in(pa.table({layout.item: items}), layout.item), targets)
        found = torch.full((len(cases.is_new), max(KS)), len(targets))
        found[rows, ranks] = torch.tensor(places.fill_null(len(targets)).to_numpy(), dtype=torch.int64)

        ids, has_history = layout.items.ids.ids_of(items).long(), torch.tensor(~cases.is_new)[rows]
        for k in KS:
            self._count(self._listed[name, k], ids[has_history & (ranks < k)])
        return found

    def _count(self, counts: Tensor, ids: Tensor) -> None:
        counts.index_add_(0, ids, torch.ones_like(ids))

    def _use_of_catalogue(self, name: str) -> dict[str, float | None]:
        ids, popularity = self._layout.items.ids, self._popularity.double()

        def mean_popularity(counts: Tensor) -> Tensor:
            return counts.double() @ popularity / counts.sum()

        found: dict[str, float | None] = {"items": len(ids)}
        for k in KS:
            listed = self._listed[name, k]
            bias = mean_popularity(listed) / mean_popularity(self._targeted)
            found[f"coverage@{k}"] = int(listed[ids.first_id :].count_nonzero()) / max(1, len(ids))
            found[f"popularity_bias@{k}"] = float(bias) if bias.isfinite() else None
        return found


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    both = {name: _merged(first[name], second[name]) for name in first.keys() & second.keys()}
    return {**first, **second, **both}
