"""Normalize, which standardises a column by its mean and standard deviation."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.ops.arguments import float_type
from headrace.ops.mixins.fusion import Fusable
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.ops.mixins.partial_fit import Extendable
from headrace.ops.non_finite import cannot_fit, may_hold_infinity, may_overflow, warn_of_non_finite
from headrace.ops.numeric import LogOp
from headrace.schema import Schema
from headrace.table import Column, Flat, Numbers, Table
from headrace.table.dtypes import storage_dtype

_SUMMARY = ("count", "mean", "squares")
# A short dictionary is its own summary, which spares a GPU twenty launches for each chunk.
_MAX_UNMERGED_ENTRIES = 1 << 15


@dataclass(frozen=True)
class Moments:
    """The state of Normalize."""

    count: int
    mean: float
    std: float

    def standardised(self, values: Tensor) -> Tensor:
        return (values - self.mean).div_(self.std or 1.0)


class _FusedMoments:
    """The moments of several columns that are concatenated."""

    def __init__(self, parts: Sequence[Moments]) -> None:
        pairs = [[[each.mean] for each in parts], [[each.std or 1.0] for each in parts]]
        self._pairs = np.array(pairs, np.float64)

    def standardised(self, values: Tensor) -> Tensor:
        if values.is_cpu:  # The same digits in NumPy, whose calls take a third of the time.
            with np.errstate(all="ignore"):
                by_column = values.numpy().reshape(len(self._pairs[0]), -1)
                return torch.from_numpy(((by_column - self._pairs[0]) / self._pairs[1]).reshape(-1))
        means, stds = torch.from_numpy(self._pairs).to(values.device).unbind()
        return (values.view(means.shape[0], -1) - means).div_(stds).view(-1)


@dataclass(frozen=True)
class Normalize(Extendable[Moments], Fusable, ReadsNumbers):
    """(x - mean) / std with ddof=1, computed in float64. A constant column is only centred.

    Nulls and NaN are left out of the statistics, and stay as they are.

    >>> from headrace import Workflow
    >>> rows = pa.table({"price": [1, 3, None, 5]})
    >>> Workflow(["price"] >> Normalize()).fit_transform(rows).to_pydict()
    {'price': [-1.0, 0.0, None, 1.0]}
    """

    out_dtype: Any = "float32"

    def __post_init__(self) -> None:
        self._settle("out_dtype", float_type("Normalize's out_dtype", self.out_dtype))

    def describe(self, inputs: Schema, state: Moments | None) -> Schema:
        (column,) = inputs
        self._require_numbers(column)
        return Schema([column.as_continuous(self.out_dtype)])

    def summarise(self, inputs: Table) -> Table:
        (column,) = inputs.columns.values()
        numbers, counts = column.weighted_values()
        assert isinstance(numbers, Numbers)
        values, present = numbers.as_float64(), numbers.present()
        weights = torch.ones_like(values) if counts is None else counts.double()
        weights = weights if present is None else weights.mul_(present)
        if counts is not None and len(values) <= _MAX_UNMERGED_ENTRIES:
            return _as_table(weights, values, torch.zeros_like(values))
        return _summary(values, weights, None)

    def merge(self, summaries: Table) -> Table:
        # They are short, and a GPU would take longer to load its kernels than the host takes for the sums.
        counts, means, squares = (summaries.tensor(name).cpu() for name in _SUMMARY)
        merged = _summary(means, counts, squares.sum())
        return _as_table(*(merged.tensor(name).to(summaries.device) for name in _SUMMARY))

    def finish(self, summary: Table, inputs: Schema) -> Moments:
        count, mean, squares = torch.cat([summary.tensor(name) for name in _SUMMARY]).tolist()
        if not math.isfinite(mean + squares):
            raise cannot_fit(self, inputs.names[0])
        return Moments(int(count), mean, math.sqrt(squares / (count - 1)) if count > 1 else 0.0)

    def extend(self, state: Moments, summary: Table, inputs: Schema) -> Moments:
        parts = [[state.count], [state.mean], [state.std**2 * max(state.count - 1, 0)]]
        earlier = _as_table(*torch.tensor(parts, dtype=torch.float64, device=summary.device))
        return self.finish(self.merge(Table.concat([earlier, summary])), inputs)

    def fusion_key(self, state: Moments) -> Hashable:
        return self._may_overflow

    def fused_state(self, states: Sequence[Moments]) -> _FusedMoments:
        return _FusedMoments(states)

    def apply(self, inputs: Table, state: Moments | _FusedMoments) -> dict[str, Column]:
        def standardise(numbers: Flat) -> Flat:
            assert isinstance(numbers, Numbers)
            values = state.standardised(numbers.as_float64())
            return Numbers(self.out_dtype, values.to(storage_dtype(self.out_dtype)), numbers.valid)

        ((name, column),) = inputs.columns.items()
        result = column.map_values(standardise)
        if self._may_overflow and may_hold_infinity(result):
            warn_of_non_finite(self, name, result, column)
        return {name: result}

    @cached_property
    def _may_overflow(self) -> bool:
        # Logarithms are small, and LogOp itself warns of those that are not finite.
        is_small = isinstance(self._producer.op, LogOp) and self.out_dtype != pa.float16()
        return not is_small and may_overflow(self.binding.dtypes[0], self.out_dtype)

    def save_state(self, state: Moments) -> pa.Table:
        return pa.Table.from_pylist([asdict(state)])

    def load_state(self, saved: pa.Table) -> Moments:
        return Moments(**saved.to_pylist()[0])


def _summary(values: Tensor, weights: Tensor, squares_within: Tensor | None) -> Table:
    """The count, mean and sum of squared deviations of weighted values, without waiting for the device."""
    if len(values) == 0:
        values = weights = values.new_zeros(1)
    values = torch.where(weights > 0, values, 0.0)
    # Measuring from one of the values keeps a constant column's deviation exactly 0.
    origin, count = values.index_select(0, weights.argmax(0, keepdim=True)), weights.sum(0, keepdim=True)
    shift = (values.sub_(origin) * weights).sum() / count.clamp(min=1)
    squares = values.sub_(shift).square_().mul_(weights).sum(0, keepdim=True)
    return _as_table(count, origin + shift, squares if squares_within is None else squares + squares_within)


def _as_table(*parts: Tensor) -> Table:
    columns: dict[str, Column] = {
        name: Numbers(pa.float64(), part) for name, part in zip(_SUMMARY, parts, strict=True)
    }
    return Table(columns, len(parts[0]), parts[0].device)
