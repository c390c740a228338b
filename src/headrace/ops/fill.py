"""Ops that fill in nulls and NaN."""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.execution.large_table import LargeTable
from headrace.ops.arguments import plain_number
from headrace.ops.conversion import as_stored, exact_in
from headrace.ops.mixins.fusion import Fusable
from headrace.ops.mixins.ids import KeepsIds
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.ops.non_finite import cannot_fit
from headrace.ops.summaries import CountingOp, Summary
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Flat, Numbers, Strings, Table
from headrace.table.arrow import flat_from_arrow, to_arrow
from headrace.table.concat import concat_flat
from headrace.table.dtypes import is_numeric, is_text, storage_dtype


@dataclass(frozen=True)
class FillMissing(Fusable, KeepsIds, ReadsNumbers):
    """Replace nulls and NaN with `fill_val`. `add_binary_cols` adds `<column>_filled` to say where.

    Integers stay integers unless `fill_val` is one they cannot hold.

    >>> from headrace import Workflow
    >>> rows = pa.table({"age": [30, None]})
    >>> Workflow(["age"] >> FillMissing(-1, add_binary_cols=True)).transform(rows).to_pydict()
    {'age': [30, -1], 'age_filled': [False, True]}
    """

    fill_val: float | str = 0
    add_binary_cols: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.fill_val, str):
            self._settle("fill_val", plain_number("FillMissing's fill_val", self.fill_val))

    def describe(self, inputs: Schema, state: None) -> Schema:
        (column,) = inputs
        dtype = column.value_dtype
        suits = is_text(dtype) if isinstance(self.fill_val, str) else is_numeric(dtype)
        if not suits and not pa.types.is_null(dtype):
            raise HeadraceError(
                f"FillMissing cannot put {self.fill_val!r} in column {column.name!r}, which is "
                f"{column.dtype}. Give a fill_val of the column's kind: a number for numbers, text for text."
            )
        return _filled_schema(column.with_value_dtype(self._output_type(dtype)), self.add_binary_cols)

    def fusion_key(self, state: None) -> Hashable | None:
        return None if self.add_binary_cols else ()

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return _filled(inputs, self._fill, self.add_binary_cols)

    def _output_type(self, dtype: pa.DataType) -> pa.DataType:
        if isinstance(self.fill_val, str):
            return dtype if is_text(dtype) else pa.string()
        if exact_in(dtype, self.fill_val):
            return dtype
        return pa.int64() if dtype != pa.uint64() and exact_in(pa.int64(), self.fill_val) else pa.float64()

    def _fill(self, values: Flat) -> Flat:
        dtype, present = self._output_type(values.dtype), values.present()
        if isinstance(self.fill_val, str):
            if present is None:
                return values
            filler = flat_from_arrow(pa.array([self.fill_val]), values.device)
            choices = concat_flat([filler, values]) if is_text(values.dtype) else filler
            rows = torch.arange(1, len(values) + 1, device=values.device) * present
            filled = choices.take(rows)
            assert isinstance(filled, Strings)
            return Strings(dtype, filled.data, filled.offsets)
        assert isinstance(values, Numbers)
        widened = dtype == pa.float64()
        numbers = values.as_float64() if widened else values.values.to(storage_dtype(dtype))
        if present is None:
            return Numbers(dtype, numbers)
        return Numbers(dtype, torch.where(present, numbers, as_stored(dtype, self.fill_val)))


@dataclass(frozen=True)
class FillMedian(CountingOp, KeepsIds, ReadsNumbers):
    """FillMissing with the exact median, which takes a count of every distinct value.

    A column that had no values when it was fitted keeps its nulls.
    """

    add_binary_cols: bool = False

    def describe(self, inputs: Schema, state: Summary | None) -> Schema:
        (column,) = inputs
        self._require_numbers(column)
        if state is None or (median := self.findings(state)["median"]) is None:
            return _filled_schema(column, self.add_binary_cols)
        if not math.isfinite(median):
            raise cannot_fit(self, column.name)
        return FillMissing(median, self.add_binary_cols).describe(inputs, None)

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        if (median := self.findings(state)["median"]) is None:
            return _filled(inputs, lambda values: values, self.add_binary_cols)
        return FillMissing(median, self.add_binary_cols).apply(inputs, None)

    def conclude(self, summary: Table) -> dict[str, Any]:
        known = self._without_nulls(summary)
        if not known.num_rows:
            return {"median": None}
        ends = known.tensor("count").cumsum(0)
        middles = torch.searchsorted(ends, torch.stack([ends[-1] - 1, ends[-1]]) // 2, right=True)
        rows = torch.cat([middles, middles.new_tensor([0, known.num_rows - 1])])
        return {"median": _median(*to_arrow(known["value"].take(rows)).to_pylist())}

    def conclude_large(self, summary: LargeTable) -> dict[str, Any]:
        def size(part: Table) -> tuple[int, int]:
            known = self._without_nulls(part)
            return known.num_rows, int(known.tensor("count").sum())

        # The distinct values, and the counted ones, before each part and after the last.
        rows, counted = np.cumsum([(0, 0), *summary.each_part(size, summary.schema.names)], axis=0).T.tolist()
        if not rows[-1]:
            return {"median": None}

        def row_of(rank: int) -> int:
            part = bisect_right(counted, rank) - 1
            counts = summary.slice(rows[part], rows[part + 1]).to_arrow()["count"].to_numpy()
            return int(rows[part] + counts.cumsum().searchsorted(rank - counted[part], "right"))

        places = np.array([row_of((counted[-1] - 1) // 2), row_of(counted[-1] // 2), 0, rows[-1] - 1])
        return {"median": _median(*summary.take(places)["value"].to_pylist())}


def _median(lower: float, upper: float, lowest: float, highest: float) -> float:
    # A half would turn the column into floats, which cannot hold its larger integers.
    if isinstance(lower, int) and ((lower + upper) % 2 == 0 or max(-lowest, highest) > 2**53):
        return (lower + upper) // 2
    return lower / 2 + upper / 2


def _filled_schema(column: ColumnSchema, with_flag: bool) -> Schema:
    flag = ColumnSchema(f"{column.name}_filled", column.dtype).with_value_dtype(pa.bool_())
    return Schema([column, flag] if with_flag else [column])


def _filled(inputs: Table, fill: Callable[[Flat], Flat], with_flag: bool) -> dict[str, Column]:
    ((name, column),) = inputs.columns.items()
    outputs = {name: column.map_values(fill)}
    if with_flag:
        outputs[f"{name}_filled"] = column.map_values(_is_missing)
    return outputs


def _is_missing(values: Flat) -> Flat:
    present = values.present()
    if present is None:
        return Numbers(pa.bool_(), torch.zeros(len(values), dtype=torch.bool, device=values.device))
    return Numbers(pa.bool_(), ~present)
