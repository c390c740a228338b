"""AUC and log loss over the rows of all ranks, in bounded memory.

Few rows are all kept, and AUC is exact. Many are counted in bins, where two logits are a tie. The counts
say how far that can have moved AUC, and while it is too far, the full bins are cut finer and the rows are
scored again. Counts add, so the result does not depend on how the rows were cut into batches and ranks.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from headrace.distributed.collectives import all_gather_cat, all_reduce
from headrace.metrics import Metrics

Scored = Iterable[tuple[Tensor, ...]]

EXACT_ROWS = 2**20
AUC_TOLERANCE = 1e-4
_BINS = 2**20
# Beyond this logit, a probability is within float32's rounding of 0 or 1.
_LOGIT_LIMIT = 16.0
# All the bins that hold a smaller share of the positives can move AUC by only half of this together.
_FULL_BIN = 2.0**-13


def binary_metrics(scored: Callable[[], Scored], rows: int, device: torch.device) -> Metrics:
    """`scored` gives this rank's logits and 0/1 labels, and all ranks have `rows` of them together.

    `auc` is NaN unless both labels occur.
    """
    counts, loss = _counts(scored, rows, device, torch.int64)
    counted = int(counts.sum())
    return {"rows": counted, "auc": _auc(counts), "logloss": all_reduce(loss).item() / counted}


def weighted_auc(scored: Callable[[], Scored], rows: int, device: torch.device) -> float:
    """Likewise from logits, labels and float64 weights, of which all ranks have at most `rows`."""
    return _auc(_counts(scored, rows, device, torch.float64)[0])


def _counts(
    scored: Callable[[], Scored], rows: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """All ranks' negatives and positives in each bin, and this rank's unweighted loss."""
    if rows <= EXACT_ROWS:
        return _count_exactly(scored(), dtype)
    edges = _first_edges(device)
    counts, loss = _count_in_bins(scored(), edges, dtype)
    while (finer := _finer_edges(edges, counts)) is not None:
        edges = finer
        counts, loss = _count_in_bins(scored(), edges, dtype)
    return counts, loss


def _count_exactly(scored: Scored, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # Copies, because a view would keep the loader's whole window alive.
    kept = [
        (logits.to(torch.float32, copy=True), (labels == 1).byte(), *weights)
        for logits, labels, *weights in scored
    ]
    logits, labels, *weights = (torch.cat(parts) for parts in zip(*kept, strict=True))
    keys, all_labels, *weights = all_gather_cat(_keys(logits), labels, *weights)
    distinct, bins = keys.unique(return_inverse=True)
    counts = bins.new_zeros(len(distinct), 2, dtype=dtype)
    return _count(counts, bins, all_labels == 1, *weights), _loss(logits, labels)


def _count_in_bins(scored: Scored, edges: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    counts, loss = edges.new_zeros(len(edges) - 1, 2, dtype=dtype), edges.new_zeros((), dtype=torch.float64)
    for logits, labels, *weights in scored:
        _count(counts, torch.bucketize(_keys(logits), edges[1:], right=True), labels == 1, *weights)
        loss += _loss(logits, labels)
    return all_reduce(counts), loss


def _keys(logits: Tensor) -> Tensor:
    """Integers in the order of the logits, in which neighbouring float32 values differ by 1."""
    bits = logits.float().view(torch.int32).long()
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _first_edges(device: torch.device) -> Tensor:
    """Bin i holds the keys from `edges[i]` up to, but without, `edges[i + 1]`."""
    even = torch.arange(_BINS + 1, device=device) * (2 * _LOGIT_LIMIT / _BINS) - _LOGIT_LIMIT
    ends = torch.tensor([-(2**31), 2**31], device=device)
    return torch.cat([ends[:1], _keys(even), ends[1:]])


def _finer_edges(edges: Tensor, counts: Tensor) -> Tensor | None:
    """None if AUC from these counts is within the tolerance."""
    negatives, positives = (counts.double() / counts.sum(0)).nan_to_num().unbind(1)
    widths = edges.diff()
    doubts = negatives * positives * (widths > 1) / 2
    if doubts.sum() <= AUC_TOLERANCE:
        return None
    full = (positives > _FULL_BIN) & (doubts > 0)
    parts = _BINS // int(full.sum())
    cuts = edges[:-1][full, None] + widths[full, None] * torch.arange(parts, device=edges.device) // parts
    finer: Tensor = torch.cat([edges, cuts.flatten()]).unique()
    return finer


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits.double(), labels.double(), reduction="sum")


def _count(counts: Tensor, bins: Tensor, positive: Tensor, weights: Tensor | None = None) -> Tensor:
    """Add each row to `counts[bin, label]`."""
    counts.view(-1).index_add_(0, 2 * bins + positive, torch.ones_like(bins) if weights is None else weights)
    return counts


def _auc(counts: Tensor) -> float:
    """The probability that a positive outranks a negative, with a tie worth half."""
    negatives, positives = counts.double().unbind(1)
    pairs = (negatives.sum() * positives.sum()).item()
    wins = (positives * (negatives.cumsum(0) - negatives / 2)).sum().item()
    return wins / pairs if pairs else math.nan
