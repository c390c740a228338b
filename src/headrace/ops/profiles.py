"""Ops that record facts about columns in `schema[name].properties`, and leave the values alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch

from headrace.execution.large_table import LargeTable
from headrace.ops.conversion import numbers_of
from headrace.ops.summaries import CountingOp, RangeOp, Summary, table_of
from headrace.schema import Schema
from headrace.table import Column, Lists, Numbers, Strings, Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.casts import cast_array
from headrace.table.dtypes import is_decimal, is_numeric


@dataclass(frozen=True)
class ValueCount(RangeOp):
    """Record the "min" and "max" length of each list column as "value_count". A null list has length 0."""

    keeps_values = True

    def describe(self, inputs: Schema, state: Summary | None) -> Schema:
        if state is None or not state.rows.num_rows:
            return inputs
        return Schema(column.with_properties({"value_count": self.findings(state)}) for column in inputs)

    def summarise(self, inputs: Table) -> Table:
        (column,) = inputs.columns.values()
        no_lengths = torch.empty(0, dtype=torch.int64, device=inputs.device)
        lengths = column.offsets.diff() if isinstance(column, Lists) else no_lengths
        return super().summarise(table_of({"lengths": Numbers(pa.int64(), lengths)}))

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        return inputs.columns


@dataclass(frozen=True)
class DataStats(CountingOp):
    """Record "min", "max", "mean", "std", "null_share" and "cardinality" as "stats".

    Lists count by element. The first four measure text by its bytes, and times in their stored unit.
    """

    keeps_values = True

    def describe(self, inputs: Schema, state: Summary | None) -> Schema:
        (column,) = inputs
        self._require_readable(column)
        return inputs if state is None else Schema([column.with_properties({"stats": self.findings(state)})])

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        return inputs.columns

    def conclude(self, summary: Table) -> dict[str, Any]:
        return self._stats(lambda work: [work(summary)])

    def conclude_large(self, summary: LargeTable) -> dict[str, Any]:
        return self._stats(lambda work: summary.each_part(work, summary.schema.names))

    def _stats(self, each_part: Callable[[Callable[[Table], Any]], list[Any]]) -> dict[str, Any]:
        """`each_part` gives a function's results for the parts of the summary."""

        def totals(part: Table) -> dict[str, Any]:
            known = self._without_nulls(part)
            counts, sizes = known.tensor("count"), _sizes(known["value"])
            found: dict[str, Any] = {"rows": int(part.tensor("count").sum()), "count": int(counts.sum())}
            found |= {"distinct": known.num_rows, "sum": float((sizes.as_float64() * counts).sum())}
            return found | (pc.min_max(to_arrow(sizes)).as_py() if known.num_rows else {})

        def squares(mean: float, part: Table) -> float:
            known = self._without_nulls(part)
            return float(
                ((_sizes(known["value"]).as_float64() - mean).square() * known.tensor("count")).sum()
            )

        parts = each_part(totals)
        rows, count, distinct, total = (
            sum(part[name] for part in parts) for name in ("rows", "count", "distinct", "sum")
        )
        found: dict[str, Any] = dict.fromkeys(("min", "max", "mean", "std"))
        if count:
            found["min"] = min(part["min"] for part in parts if part["count"])
            found["max"] = max(part["max"] for part in parts if part["count"])
            found["mean"] = total / count
        if count > 1:
            found["std"] = math.sqrt(sum(each_part(partial(squares, total / count))) / (count - 1))
        # Schemas are compared, and NaN would differ from itself.
        found = {name: None if value != value else value for name, value in found.items()}
        return found | {"null_share": (rows - count) / (rows or 1), "cardinality": distinct}


def _sizes(values: Column) -> Numbers:
    if isinstance(values, Strings) and is_decimal(values.dtype):
        values = from_arrow(cast_array(to_arrow(values), pa.float64()), values.device)
    if isinstance(values, Strings):
        return Numbers(pa.int64(), values.offsets.diff())
    numbers = numbers_of(values)
    if numbers.values.is_floating_point():
        return Numbers(pa.float64(), numbers.as_float64())
    return numbers if is_numeric(numbers.dtype) else Numbers(pa.int64(), numbers.values.long())
