"""Exact metrics over the whole catalogue. Each row has one right item, so all follow from its rank."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.errors import HeadraceError, whole_number

_MAX_K = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How a Trainer measures a NextItem.

    Args:
        ks: The lengths of the lists to judge. NDCG at the one nearest to 10 decides early stopping.
        exclude_seen: Rank without a session's earlier items. By default, as the model was built.
        by_popularity: Measure the baseline that ranks items by their training events, and not the model.

    >>> Evaluation(ks=[20, 5]).ks
    (5, 20)
    """

    ks: Sequence[int] = (10, 20)
    exclude_seen: bool | None = None
    by_popularity: bool = False

    def __post_init__(self) -> None:
        several = self.ks if isinstance(self.ks, Iterable) else [self.ks]
        ks = sorted({whole_number("Each of ks", k, minimum=1) for k in several})
        if not ks or ks[-1] > _MAX_K:
            raise HeadraceError(f"ks must be one or more numbers up to {_MAX_K:,}, such as (10, 20).")
        object.__setattr__(self, "ks", tuple(ks))
        if self.exclude_seen not in (None, True, False):
            raise HeadraceError(f"exclude_seen must be True, False or None, not {self.exclude_seen!r}.")


def rank_counts(ranks: Tensor, ks: Sequence[int]) -> Tensor:
    """How many rows have each rank from 1 to the largest k, and then how many have a worse one.

    Being whole numbers, the counts add up to the same however the rows are divided.
    """
    places = ranks.clamp(max=max(ks) + 1).long() - 1
    return places.new_zeros(max(ks) + 1).index_add_(0, places, torch.ones_like(places))


def metrics_of(counts: Tensor, ks: Sequence[int]) -> dict[str, float]:
    at_rank = counts.tolist()
    rows = sum(at_rank)
    metrics: dict[str, float] = {"rows": rows}
    for k in ks:
        found = list(enumerate(at_rank[:k], start=1))
        hits = sum(count for _, count in found)
        gain = sum(count / math.log2(rank + 1) for rank, count in found)
        reciprocal = sum(count / rank for rank, count in found)
        totals = {"hr": hits, "recall": hits, "precision": hits / k}
        totals |= {"ndcg": gain, "map": reciprocal, "mrr": reciprocal}
        metrics |= {f"{name}@{k}": total / rows if rows else math.nan for name, total in totals.items()}
    return metrics
