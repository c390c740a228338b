"""AUC and log loss over any number of rows, in bounded memory and without waiting for the device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

Metrics = dict[str, float]

# Up to this many rows every logit is kept, and AUC is exact. Past it they are counted in bins.
EXACT_ROWS = 2**20
_BINS = 2**20
# Beyond this logit, a probability is within float32's rounding of 0 or 1.
_LOGIT_LIMIT = 16.0


class BinaryMetrics:
    """Takes logits and 0/1 labels batch by batch. AUC does not depend on how the rows were cut."""

    def __init__(self, device: torch.device) -> None:
        self._rows = 0
        self._loss = torch.zeros((), dtype=torch.float64, device=device)
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._binned: Tensor | None = None

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self._rows += len(logits)
        self._loss += binary_cross_entropy_with_logits(logits.double(), labels.double(), reduction="sum")
        # Copies, because a view would keep the loader's whole chunk alive.
        self._kept.append((logits.to(torch.float32, copy=True), labels == 1))
        if self._rows > EXACT_ROWS:
            self._bin_kept()

    def result(self) -> Metrics:
        """`auc` is NaN unless both labels occur."""
        counts = self._exact_counts() if self._binned is None else self._binned
        return {"rows": self._rows, "auc": _auc(counts), "logloss": self._loss.item() / self._rows}

    def _joined(self) -> tuple[Tensor, Tensor]:
        logits, positive = zip(*self._kept, strict=True)
        return torch.cat(logits), torch.cat(positive)

    def _exact_counts(self) -> Tensor:
        logits, positive = self._joined()
        distinct, ranks = logits.unique(return_inverse=True)
        return _count(ranks.new_zeros(len(distinct), 2), ranks, positive)

    def _bin_kept(self) -> None:
        logits, positive = self._joined()
        self._kept.clear()
        scaled = (logits.nan_to_num() + _LOGIT_LIMIT) * (_BINS / (2 * _LOGIT_LIMIT))
        bins = scaled.clamp(0, _BINS - 1).long()
        if self._binned is None:
            self._binned = bins.new_zeros(_BINS, 2)
        _count(self._binned, bins, positive)


def _count(counts: Tensor, ranks: Tensor, positive: Tensor) -> Tensor:
    """Add each row to `counts[rank, label]`."""
    counts.view(-1).index_add_(0, 2 * ranks + positive, torch.ones_like(ranks))
    return counts


def _auc(counts: Tensor) -> float:
    """The chance that a positive outranks a negative, with a tie worth half."""
    negatives, positives = counts.double().unbind(1)
    pairs = (negatives.sum() * positives.sum()).item()
    wins = (positives * (negatives.cumsum(0) - negatives / 2)).sum().item()
    return wins / pairs if pairs else math.nan
