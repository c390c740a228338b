"""QuantileBins, which cuts a column of numbers into bins of about equally many rows.

The bins are drawn from a sample: the rows whose positions have the lowest hashes. The lowest of all rows are
among the lowest of each chunk, so the sample is the same however the rows are divided.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.errors import HeadraceError, whole_number
from headrace.kernels.hashing import Keys
from headrace.ops.base import ROW_NUMBER, NumberedOp, Unit
from headrace.ops.conversion import numbers_of, zero_where_missing
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.ops.summaries import Summary, SummaryOp, table_of
from headrace.schema import Schema
from headrace.table import Column, Numbers, Table
from headrace.table.keys import buckets

SAMPLE_ROWS = 2**17
_MAX_BINS = 2**14
_HASHES = 2**63 - 1


@dataclass(frozen=True)
class QuantileBins(SummaryOp, NumberedOp, ReadsNumbers):
    """The id of a number's bin, from 1 up to at most `bins`, in ascending order. Null and NaN give 0.

    The bins hold about equally many rows, but a value that would fill one has a bin of its own. With no more
    distinct values than `bins`, each has its own. `partial_fit` leaves the bins as they are.

    >>> from headrace import Workflow
    >>> rows = pa.table({"gain": [0, 0, 0, 0, 10, 20, 30, 40, None]})
    >>> Workflow(["gain"] >> QuantileBins(3)).fit_transform(rows).to_pydict()
    {'gain': [1, 1, 1, 1, 2, 2, 3, 3, 0]}
    """

    bins: int

    def __post_init__(self) -> None:
        self._settle("bins", whole_number("QuantileBins' bins", self.bins, minimum=1))
        if self.bins > _MAX_BINS:
            raise HeadraceError(
                f"QuantileBins' bins is {self.bins:,}. Keep it to {_MAX_BINS:,}, or use Categorify."
            )

    def describe(self, inputs: Schema, state: Summary | None) -> Schema:
        column = inputs[self.binding.columns[0]]
        self._require_readable(column, lists=False)
        if not pa.types.is_null(column.dtype):
            self._require_numbers(column)
        return Schema([column.as_categorical(pa.int32(), None if state is None else len(state.rows) + 1)])

    def sources(self, output: str, inputs: Unit) -> Unit:
        return self.binding.columns  # Only the fit needs the rows' positions.

    def summarise(self, inputs: Table) -> Table:
        numbers = numbers_of(inputs[self.binding.columns[0]])
        values, positions = numbers.as_float64(), inputs.tensor(ROW_NUMBER)
        if (present := numbers.present()) is not None:
            values, positions = values[present], positions[present]
        return _sample(values, buckets(Keys(positions), _HASHES))

    def merge(self, summaries: Table) -> Table:
        return _sample(summaries.tensor("value"), summaries.tensor("hash"))

    def finish(self, summary: Table, inputs: Schema) -> Summary:
        # Adding 0 turns -0.0 into 0.0.
        values, counts = np.unique(summary.tensor("value").cpu().numpy() + 0.0, return_counts=True)
        return Summary(pa.table({"lowest": _lower_bounds(values, counts, self.bins)}))

    def conclude(self, summary: Table) -> dict[str, Any]:
        return {"lowest": summary.tensor("lowest").tolist()}

    def can_extend(self, state: Summary) -> bool:
        return False  # A model has learnt what each id means.

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        (name,) = self.binding.columns
        numbers = numbers_of(inputs[name])
        bounds = state.prepared(numbers.device, _bounds)
        ids = torch.bucketize(numbers.as_float64().contiguous(), bounds, right=True, out_int32=True)
        return {name: Numbers(pa.int32(), zero_where_missing(ids, numbers.present()))}


def _bounds(state: Table) -> Tensor:
    return state.tensor("lowest")


def _sample(values: Tensor, hashes: Tensor) -> Table:
    if len(values) > SAMPLE_ROWS:
        hashes, kept = hashes.topk(SAMPLE_ROWS, largest=False, sorted=False)
        values = values[kept]
    else:
        values = values.clone()  # A view would keep the whole chunk alive.
    return table_of({"value": Numbers(pa.float64(), values), "hash": Numbers(pa.int64(), hashes)})


def _lower_bounds(values: NDArray[np.float64], counts: NDArray[np.intp], bins: int) -> NDArray[np.float64]:
    """The lowest value of each bin, from the distinct values in ascending order. The first is -inf."""
    if len(values) <= 1:
        return np.array([-np.inf])
    sizes = range(1, int(counts.sum()) + 2)
    size = sizes[bisect_left(sizes, True, key=lambda size: len(_later_starts(counts, size)) < bins)]
    starts = _later_starts(counts, size)
    # A frequent value's bin ends right after it, so that the values which the sample lacks stay out.
    ends_frequent = (counts[starts - 1] >= size) & (counts[starts] < size)
    bounds = np.where(ends_frequent, np.nextafter(values[starts - 1], np.inf), values[starts])
    return np.concatenate([[-np.inf], bounds])


def _later_starts(counts: NDArray[np.intp], size: int) -> NDArray[np.intp]:
    """The distinct values at which the bins after the first start, if a bin holds about `size` rows.

    A value with so many rows is a run of its own. Each run of rarer values is divided evenly.
    """
    is_frequent = counts >= size
    starts_run = is_frequent | np.concatenate([[True], is_frequent[:-1]])
    firsts, run = np.flatnonzero(starts_run), np.cumsum(starts_run) - 1
    before, run_rows = np.cumsum(counts) - counts, np.add.reduceat(counts, firsts)
    parts = np.maximum(1, (2 * run_rows + size) // (2 * size))
    # A value goes where its middle row falls.
    part = (2 * (before - before[firsts][run]) + counts) * parts[run] // (2 * run_rows[run])
    return np.flatnonzero(starts_run[1:] | (part[1:] != part[:-1])) + 1
