"""Filling in nulls and NaN."""

from dataclasses import dataclass

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.ops.base import Op
from headrace.ops.scalars import as_stored, exact_in, plain_number
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Flat, Numbers, Strings, Table
from headrace.table.arrow import flat_from_arrow
from headrace.table.concat import concat_flat
from headrace.table.dtypes import is_numeric, is_text, storage_dtype


@dataclass(frozen=True)
class FillMissing(Op):
    """Replace nulls and NaN with `fill_val`. `add_binary_cols` adds `<column>_filled` to say where.

    Integers stay integers unless `fill_val` is one they cannot hold.
    """

    fill_val: float | str = 0
    add_binary_cols: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.fill_val, str):
            object.__setattr__(self, "fill_val", plain_number("FillMissing's fill_val", self.fill_val))

    def describe(self, inputs: Schema, state: None) -> Schema:
        (column,) = inputs
        dtype = column.value_dtype
        suits = is_text(dtype) if isinstance(self.fill_val, str) else is_numeric(dtype)
        if not suits and not pa.types.is_null(dtype):
            raise HeadraceError(
                f"FillMissing cannot put {self.fill_val!r} in column {column.name!r}, which is "
                f"{column.dtype}. Give a fill_val of the column's kind: a number for numbers, text for text."
            )
        outputs = [column.with_value_dtype(self._output_type(dtype))]
        if self.add_binary_cols:
            outputs.append(ColumnSchema(f"{column.name}_filled", column.dtype).with_value_dtype(pa.bool_()))
        return Schema(outputs)

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        ((name, column),) = inputs.columns.items()
        outputs = {name: column.map_values(self._fill)}
        if self.add_binary_cols:
            outputs[f"{name}_filled"] = column.map_values(_is_missing)
        return outputs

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


def _is_missing(values: Flat) -> Flat:
    present = values.present()
    if present is None:
        return Numbers(pa.bool_(), torch.zeros(len(values), dtype=torch.bool, device=values.device))
    return Numbers(pa.bool_(), ~present)
