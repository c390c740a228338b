"""Recall@k and NDCG@k of top-k lists, for users who each have any number of right items (targets).

Recall@k is hits over targets. NDCG@k has gains of 1, and an ideal of min(k, targets) hits. Each is a mean
over the users who have a target.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.loader import Ragged
from headrace.metrics import Metrics

_NAMES = ("recall", "ndcg", "precision", "hr")


def user_metrics(ids: Tensor, targets: Ragged, first_item: int, ks: Sequence[int]) -> Tensor:
    """For each row of the lists `ids`: 1 if it has a target, and then its metrics. They can be summed.

    A repeated target counts once. A target below `first_item` stands for one unknown item, and is a miss.

    >>> targets = Ragged(torch.tensor([7, 7, 2]), torch.tensor([0, 3]))
    >>> totals = user_metrics(torch.tensor([[7, 4]]), targets, first_item=3, ks=[2]).sum(0)
    >>> mean_metrics(totals, ks=[2])["recall@2"]
    0.5
    """
    rows = torch.repeat_interleave(targets.lengths, output_size=len(targets.values))
    is_known = targets.values >= first_item
    pairs = ((rows << 32) + targets.values)[is_known].unique()
    counts = torch.cat([pairs >> 32, rows[~is_known]]).bincount(minlength=len(ids)).double()
    listed = (torch.arange(len(ids), device=ids.device).unsqueeze(1) << 32) + ids
    found = metrics_of_hits(torch.isin(listed, pairs), counts, ks)
    return torch.stack([(counts > 0).double(), *found.values()], dim=1)


def metrics_of_hits(
    hits: Tensor, targets: Tensor, ks: Sequence[int], *, with_ranks: bool = False
) -> dict[str, Tensor]:
    """Each user's metrics, from whether each place in their list is a hit and their number of `targets`.

    `with_ranks` adds the reciprocal rank of the first hit, and the average precision over min(k, targets).
    """
    hits, divisors, metrics = hits.double(), targets.double().clamp(min=1), dict[str, Tensor]()
    ranks = torch.arange(1, max(ks) + 1, dtype=torch.float64, device=hits.device)
    discounts = 1 / (ranks + 1).log2()
    for k in ks:
        found, possible = hits[:, :k], divisors.clamp(max=k)
        total, gain = found.sum(1), found @ discounts[: found.shape[1]]
        own = [
            total / divisors,
            gain / discounts.cumsum(0)[possible.long() - 1],
            total / k,
            total.clamp(max=1),
        ]
        metrics |= {f"{name}@{k}": values for name, values in zip(_NAMES, own, strict=True)}
        if with_ranks:
            reciprocals = found / ranks[: found.shape[1]]
            metrics[f"map@{k}"] = (reciprocals * found.cumsum(1)).sum(1) / possible
            metrics[f"mrr@{k}"] = reciprocals.amax(1)
    return metrics


def mean_metrics(totals: Tensor, ks: Sequence[int]) -> Metrics:
    """From the sum of `user_metrics` over all users, whose number is `rows`. Without any, all are 0."""
    users, *sums = totals.tolist()
    names = [f"{name}@{k}" for k in ks for name in _NAMES]
    means = {name: total / max(1, users) for name, total in zip(names, sums, strict=True)}
    return {"rows": round(users)} | means


def no_totals(ks: Sequence[int], device: torch.device) -> Tensor:
    return torch.zeros(1 + len(_NAMES) * len(ks), dtype=torch.float64, device=device)
