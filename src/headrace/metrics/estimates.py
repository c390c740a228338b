"""Metrics with their standard errors, for each of some numbered slices of the rows, in one pass.

A standard error treats the rows as independent, and their weights as fixed. It is NaN for fewer than two.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MAX_DISTINCT_SCORES = 2**21
_SCORE_BITS, _ROC_POINTS = 32, 50


class Estimate(NamedTuple):
    """A metric's value, and its standard error."""

    value: float
    error: float

    def sqrt(self) -> "Estimate":
        root = math.sqrt(self.value)
        return Estimate(root, self.error / (2 * root) if root else self.error)


class Ratio:
    """The sum of some numerators over that of their denominators. With weights below, it is a weighted mean.

    >>> mean = Ratio(slices=1, device=torch.device("cpu"))
    >>> mean.add(torch.tensor([0, 0]), torch.tensor([1.0, 3.0]), torch.ones(2))
    >>> mean.estimates()
    [Estimate(value=2.0, error=1.0)]
    """

    def __init__(self, slices: int, device: torch.device) -> None:
        self._sums = torch.zeros(slices, 6, dtype=torch.float64, device=device)

    def add(self, slices: Tensor, numerators: Tensor, denominators: Tensor) -> None:
        above, below = numerators.double(), denominators.double()
        terms = [torch.ones_like(above), above, below, above * above, above * below, below * below]
        self._sums.index_add_(0, slices, torch.stack(terms, dim=1))

    def estimates(self) -> list[Estimate]:
        rows, above, below, above_squared, products, below_squared = self._sums.unbind(1)
        ratio = (above / below).masked_fill(below == 0, math.nan)
        residuals = (above_squared - 2 * ratio * products + ratio**2 * below_squared).clamp(min=0)
        errors = ((residuals * rows / (rows - 1)).sqrt() / below).masked_fill(rows < 2, math.nan)
        return list(map(Estimate, ratio.tolist(), errors.tolist()))


class Auc:
    """AUC with DeLong's standard error, from the weight of each label at each score.

    It is exact for `max_scores` distinct scores in all slices together. Beyond that, the scores lose their
    last bits, as few as will do, however the rows were cut into batches.
    """

    def __init__(self, slices: int, device: torch.device, max_scores: int = MAX_DISTINCT_SCORES) -> None:
        self._slices, self._max_scores, self._dropped_bits = slices, max(max_scores, slices), 0
        self._keys = [torch.zeros(0, dtype=torch.int64, device=device)]
        # The negatives' and the positives' weights, and then their squares.
        self._weights = [torch.zeros(0, 4, dtype=torch.float64, device=device)]
        self._rows = torch.zeros(slices, 2, dtype=torch.float64, device=device)

    def add(self, slices: Tensor, probabilities: Tensor, labels: Tensor, weights: Tensor) -> None:
        is_label = torch.stack([labels == 0, labels == 1], dim=1).double()
        own = is_label * weights.unsqueeze(1)
        self._rows.index_add_(0, slices, is_label)
        # The bits of floats that are not negative are in the order of their values.
        self._keys.append((slices << _SCORE_BITS) + probabilities.float().view(torch.int32))
        self._weights.append(torch.cat([own, own.square()], dim=1))
        if sum(map(len, self._keys[1:])) >= self._max_scores // 2:
            self._merge()

    def estimates(self) -> list[Estimate]:
        self._merge()
        slices, (weights, squares) = self._keys[0] >> _SCORE_BITS, self._weights[0].chunk(2, dim=1)

        def by_slice(values: Tensor) -> Tensor:
            return values.new_zeros(self._slices, 2).index_add_(0, slices, values)

        totals = by_slice(weights)
        shares = (weights / totals[slices]).nan_to_num()
        wholes = by_slice(shares)
        below = shares.cumsum(0) - shares / 2 - (wholes.cumsum(0) - wholes)[slices]
        # For a negative, the share of the positives above it. For a positive, that of the negatives below.
        wins = torch.stack([1 - below[:, 1], below[:, 0]], dim=1)
        auc = by_slice(shares * wins)[:, 1].masked_fill((totals == 0).any(1), math.nan)
        spread = by_slice(squares * (wins - auc[slices].unsqueeze(1)).square()) / totals.square()
        errors = (spread * self._rows / (self._rows - 1)).sum(1).sqrt()
        return list(
            map(Estimate, auc.tolist(), errors.masked_fill((self._rows < 2).any(1), math.nan).tolist())
        )

    def curves(self, number: int, bins: int) -> dict[str, list[list[float]]]:
        """For one slice, points of the ROC curve; and the mean score and share of positives in even bins."""
        self._merge()
        is_own = self._keys[0] >> _SCORE_BITS == number
        weights = self._weights[0][is_own, :2].flip(0)
        scores = (self._keys[0][is_own] & (1 << _SCORE_BITS) - 1).int().view(torch.float32).flip(0)
        if not weights.sum(0).all():
            return {"roc": [], "calibration": []}
        both, rates = weights.sum(1), weights.cumsum(0) / weights.sum(0)
        steps = (rates.mean(1) * _ROC_POINTS).long().unique_consecutive(return_counts=True)[1]
        places = ((both.cumsum(0) - both / 2) / both.sum() * bins).long().clamp(max=bins - 1)
        sums = both.new_zeros(bins, 3).index_add_(
            0, places, torch.stack([both * scores, weights[:, 1], both], 1)
        )
        sums = sums[sums[:, 2] > 0].flip(0)
        return {
            "roc": [[0.0, 0.0], *rates[steps.cumsum(0) - 1].tolist()],
            "calibration": (sums[:, :2] / sums[:, 2:]).tolist(),
        }

    def _merge(self) -> None:
        weights = torch.cat(self._weights)
        keys, owners = (torch.cat(self._keys) & -(1 << self._dropped_bits)).unique(return_inverse=True)
        while len(keys) > self._max_scores:
            self._dropped_bits += 1
            keys, coarser = (keys & -(1 << self._dropped_bits)).unique_consecutive(return_inverse=True)
            owners = coarser[owners]
        self._keys, self._weights = [keys], [weights.new_zeros(len(keys), 4).index_add_(0, owners, weights)]
