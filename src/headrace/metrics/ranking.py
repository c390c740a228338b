"""The metrics of one target of a ranking model, over the weighted rows of all ranks.

A row whose target is NaN, or whose weight is 0, does not count. A metric without rows to define it is NaN.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from headrace.distributed.collectives import all_gather_cat, all_reduce
from headrace.metrics import Metrics
from headrace.metrics.binary import weighted_auc

_CUTOFF = 10


@dataclass(frozen=True)
class ByGroup:
    """An evaluation that also ranks the rows within each group. `column` holds the groups' integer ids."""

    column: str


class ScoredRows(NamedTuple):
    """A batch's outputs for one target, its float64 values and weights, and its groups if there are any."""

    outputs: Tensor
    targets: Tensor
    weights: Tensor
    groups: Tensor | None = None


class GroupValues(NamedTuple):
    """A metric of some groups, and how much each counts in its mean."""

    ids: Tensor
    values: Tensor
    weights: Tensor


Scored = Callable[[], Iterable[ScoredRows]]
"""Gives this rank's batches, at least one, each time that it is called."""


def label_metrics(scored: Scored, rows: int, device: torch.device) -> Metrics:
    """AUC, log loss, and calibration: the predicted positives over the true ones. Outputs are logits."""

    def terms(logits: Tensor, labels: Tensor) -> list[Tensor]:
        return [binary_cross_entropy_with_logits(logits, labels, reduction="none"), logits.sigmoid(), labels]

    loss, predicted, positive = _weighted_means(scored, terms)
    return {
        "auc": weighted_auc(lambda: (each[:3] for each in _counted(scored)), rows, device),
        "logloss": loss,
        "calibration": predicted / positive if positive else math.nan,
    }


def regression_metrics(scored: Scored) -> Metrics:
    (squared,) = _weighted_means(scored, lambda outputs, targets: [(outputs - targets).square()])
    return {"rmse": math.sqrt(squared)}


def group_metrics(scored: Scored) -> Metrics:
    """AUC and NDCG@10 within each group, averaged. Every rank holds all the rows while it runs."""
    own = (torch.cat(parts) for parts in zip(*_counted(scored), strict=True))
    found = metrics_by_group(*all_gather_cat(*own))
    return {
        name: float((values * weights).sum() / weights.sum()) for name, (_, values, weights) in found.items()
    }


def metrics_by_group(
    logits: Tensor, labels: Tensor, weights: Tensor, groups: Tensor
) -> dict[str, GroupValues]:
    """AUC and NDCG@10 of each group that has them.

    A group's AUC counts by the sum of its weights, if it has both labels. Its NDCG counts by their mean, if
    it has a positive. Rows with equal scores share their places.
    """
    order = logits.argsort(descending=True)
    order = order[groups[order].argsort(stable=True)]
    logits, labels, weights, groups = logits[order], labels[order], weights[order], groups[order]
    ids, group, sizes = groups.unique_consecutive(return_inverse=True, return_counts=True)
    starts_tie = torch.ones_like(labels, dtype=torch.bool)
    starts_tie[1:] = (group[1:] != group[:-1]) | (logits[1:] != logits[:-1])
    tie, tie_starts, group_starts = (
        starts_tie.cumsum(0) - 1,
        starts_tie.nonzero()[:, 0],
        sizes.cumsum(0) - sizes,
    )

    def by_group(values: Tensor) -> Tensor:
        return values.new_zeros(len(sizes)).index_add_(0, group, values)

    def over_tie(values: Tensor) -> Tensor:
        return values.new_zeros(len(tie_starts)).index_add_(0, tie, values)[tie]

    positives, negatives = weights * labels, weights * (1 - labels)
    earlier = positives.cumsum(0) - positives
    above = earlier[tie_starts][tie] - earlier[group_starts][group] + over_tie(positives) / 2
    aucs = by_group(negatives * above) / (by_group(positives) * by_group(negatives))

    places = torch.arange(len(group), device=group.device) - group_starts[group]
    discounts = (places < _CUTOFF) / (places + 2).double().log2()
    gains = over_tie(labels) / over_tie(torch.ones_like(labels))
    ndcgs = by_group(gains * discounts) / by_group((places < by_group(labels)[group]) * discounts)

    totals, has_positive = by_group(weights), by_group(positives) > 0
    has_both = has_positive & (by_group(negatives) > 0)
    return {
        "group_auc": GroupValues(ids[has_both], aucs[has_both], totals[has_both]),
        f"ndcg@{_CUTOFF}": GroupValues(
            ids[has_positive], ndcgs[has_positive], (totals / sizes)[has_positive]
        ),
    }


def _counted(scored: Scored) -> Iterator[tuple[Tensor, ...]]:
    for batch in scored():
        kept = (~batch.targets.isnan() & (batch.weights > 0)).nonzero()[:, 0]
        yield tuple(each[kept] for each in batch if each is not None)


def _weighted_means(scored: Scored, terms: Callable[[Tensor, Tensor], list[Tensor]]) -> list[float]:
    def sums(outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return (torch.stack([torch.ones_like(weights), *terms(outputs.double(), targets)]) * weights).sum(1)

    totals = all_reduce(torch.stack([sums(*each[:3]) for each in _counted(scored)]).sum(0))
    return (totals[1:] / totals[0]).tolist()
