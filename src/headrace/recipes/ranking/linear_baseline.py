"""The trained baseline of a ranking run: a logistic or linear regression with a weight for each id or bin.

It is fitted in memory, on a sample, by Newton steps on one feature's weights at a time. Its L2 penalty is
lowered for as long as that helps on the validation rows. Vectors and histories are left out.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.loader import Batch, Ragged
from headrace.schema import ColumnSchema, Schema

_MAX_BINS, _MIN_ROWS_PER_BIN = 32, 50
# In rows: a weight is halved if so many rows of an even label are all that support it.
_PENALTIES = (256.0, 64.0, 16.0, 4.0, 1.0)
_SWEEPS = 2
# A full Newton step may overshoot where the probabilities are near 0 or 1.
_MAX_STEP = 2.0


class OneHot(NamedTuple):
    """A feature as a sparse matrix with `size` columns. A list's ids share their row's 1, and have `rows`."""

    ids: Tensor
    size: int
    rows: Tensor | None = None
    shares: Tensor | None = None

    def times(self, weights: Tensor, count: int) -> Tensor:
        """For each of `count` rows, the weight of its id."""
        picked = weights.index_select(0, self.ids)
        if self.rows is None or self.shares is None:
            return picked
        return picked.new_zeros(count).index_add_(0, self.rows, picked * self.shares)

    def totals(self, values: Tensor) -> Tensor:
        """For each id, the sum of its rows' values."""
        if self.rows is not None and self.shares is not None:
            values = values.index_select(0, self.rows) * self.shares
        return values.new_zeros(self.size).index_add_(0, self.ids, values)


class Target(NamedTuple):
    """One target in some rows. Both tensors are float64, and a row that does not count has the weight 0."""

    values: Tensor
    weights: Tensor
    is_label: bool

    @property
    def mean(self) -> float:
        return float((self.values * self.weights).sum() / self.weights.sum())


def one_hot_encoded(features: Schema, batches: Mapping[str, Batch]) -> dict[str, dict[str, OneHot]]:
    """By part and by feature. The bins of a continuous one are the quantiles of the part "train"."""
    encoded: dict[str, dict[str, OneHot]] = {part: {} for part in batches}
    for column in features:
        if column.is_list and (column.cardinality is None or "history_of" in column.properties):
            continue
        for part, own in zip(batches, _one_hot(column, batches), strict=True):
            encoded[part][column.name] = own
    return encoded


class LinearModel(NamedTuple):
    """An output is `offset` plus the weights of a row's ids: a logit, or a value."""

    offset: float
    weights: Mapping[str, Tensor]

    def outputs(self, features: Mapping[str, OneHot], like: Tensor) -> Tensor:
        terms = (features[name].times(own, len(like)) for name, own in self.weights.items())
        return sum(terms, torch.full_like(like, self.offset))


def fitted_linear(
    features: Mapping[str, OneHot], target: Target, loss_of: Callable[[LinearModel], float]
) -> LinearModel:
    """The model on the way down `_PENALTIES` whose `loss_of`, on validation rows, is the least."""
    values, weights = target.values, target.weights / target.weights[target.weights > 0].mean()
    offset = float(torch.tensor(target.mean).double().logit(1e-9)) if target.is_label else target.mean
    fitted = {name: values.new_zeros(own.size) for name, own in features.items()}
    outputs = torch.full_like(values, offset)
    best = LinearModel(offset, dict(fitted))
    least = loss_of(best)
    for penalty in _PENALTIES:
        penalty *= 0.25 if target.is_label else 1  # That is a row's curvature at a probability of a half.
        for name, own in [*features.items()] * _SWEEPS:
            predicted = outputs.sigmoid() if target.is_label else outputs
            curvatures = weights * predicted * (1 - predicted) if target.is_label else weights
            slopes = own.totals(weights * (values - predicted)) - penalty * fitted[name]
            step = slopes / (own.totals(curvatures) + penalty)
            step = step.clamp(-_MAX_STEP, _MAX_STEP) if target.is_label else step
            fitted[name] = fitted[name] + step
            outputs += own.times(step, len(outputs))
        if (loss := loss_of(model := LinearModel(offset, dict(fitted)))) > least:
            break
        best, least = model, loss
    return best


def means_by_id(feature: OneHot, target: Target) -> Tensor:
    """The target's mean for each id, as if it had one more row of the overall mean."""
    unit = target.weights[target.weights > 0].mean()
    sums = feature.totals(target.weights * target.values) + unit * target.mean
    return sums / (feature.totals(target.weights) + unit)


def _one_hot(column: ColumnSchema, batches: Mapping[str, Batch]) -> list[OneHot]:
    columns = [batch[column.name] for batch in batches.values()]
    if column.cardinality is not None:
        return [_of_ids(each, column.cardinality) for each in columns]
    known = batches["train"][column.name].float()
    known = known[~known.isnan()].sort().values
    bins = min(_MAX_BINS, max(2, math.ceil(len(known) / _MIN_ROWS_PER_BIN))) if len(known) else 1
    edges = known[torch.arange(1, bins, device=known.device) * len(known) // bins].unique()
    # A value that is an edge has a bin of its own, or a column of 0 and 1 might have only one.
    edges = torch.stack([edges, edges.nextafter(edges + math.inf)], 1).flatten()
    ids = (
        torch.bucketize(each.float().contiguous(), edges, right=True).add_(1).masked_fill_(each.isnan(), 0)
        for each in columns
    )
    return [OneHot(each, len(edges) + 2) for each in ids]


def _of_ids(ids: Tensor | Ragged, size: int) -> OneHot:
    if isinstance(ids, Tensor) and ids.dim() == 1:
        return OneHot(ids.long(), size)
    if isinstance(ids, Tensor):
        ids = Ragged(ids.flatten(), torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1])
    lengths = ids.offsets.diff()
    rows = torch.repeat_interleave(lengths, output_size=len(ids.values))
    return OneHot(ids.values.long(), size, rows, 1 / lengths[rows].double())
