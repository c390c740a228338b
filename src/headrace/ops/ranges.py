"""Ops that are fitted on a column's lowest and highest value."""

import math
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from headrace.ops.arguments import float_type
from headrace.ops.conversion import as_stored, converted, exact_in, numbers_of
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.ops.non_finite import cannot_fit, may_hold_infinity, may_overflow, warn_of_non_finite
from headrace.ops.summaries import RangeOp, Summary, table_of
from headrace.schema import Schema
from headrace.table import Column, Flat, Numbers, Table
from headrace.table.dtypes import is_numeric, is_opaque, storage_dtype

_INTEGERS = (pa.int8(), pa.int16(), pa.int32(), pa.int64())


@dataclass(frozen=True)
class NormalizeMinMax(RangeOp, ReadsNumbers):
    """(x - min) / (max - min), not clamped. A constant column gives 0.5. Nulls and NaN stay as they are.

    >>> from headrace import Workflow
    >>> rows = pa.table({"price": [2, 3, 6]})
    >>> Workflow(["price"] >> NormalizeMinMax()).fit_transform(rows).to_pydict()
    {'price': [0.0, 0.25, 1.0]}
    """

    out_dtype: Any = "float32"

    def __post_init__(self) -> None:
        self._settle("out_dtype", float_type("NormalizeMinMax's out_dtype", self.out_dtype))

    def describe(self, inputs: Schema, state: Summary | None) -> Schema:
        (column,) = inputs
        self._require_numbers(column)
        if state is not None:
            lowest, highest = self._bounds(state)
            if not math.isfinite(highest - lowest):
                raise cannot_fit(self, column.name)
        return Schema([column.as_continuous(self.out_dtype)])

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        lowest, highest = self._bounds(state)

        def scale(numbers: Flat) -> Flat:
            assert isinstance(numbers, Numbers)
            values = _distance(numbers, lowest)
            values = (
                values / float(highest - lowest)
                if highest > lowest
                else torch.where(values.isnan(), values, 0.5)
            )
            return Numbers(self.out_dtype, values.to(storage_dtype(self.out_dtype)), numbers.valid)

        ((name, column),) = inputs.columns.items()
        result = column.map_values(scale)
        if may_overflow(self.binding.dtypes[0], self.out_dtype) and may_hold_infinity(result):
            warn_of_non_finite(self, name, result, column)
        return {name: result}

    def _bounds(self, state: Summary) -> tuple[float, float]:
        found = self.findings(state)
        return found["min"] or 0, found["max"] or 0


def _distance(numbers: Numbers, origin: float) -> torch.Tensor:
    """`numbers - origin` as floats. Integers are subtracted first, since floats would round large ones."""
    rough = numbers.as_float64() - float(origin)
    if numbers.values.dtype != torch.int64 or not exact_in(numbers.dtype, origin):
        return rough
    exact = numbers.values - as_stored(numbers.dtype, origin)
    return torch.where(rough.abs() < 2.0**62, exact.double(), rough)


@dataclass(frozen=True)
class ReduceDtypeSize(RangeOp):
    """Give integers the narrowest signed type for the fitted range, and wider floats `float_dtype`.

    A later value that the type cannot hold is an error. Other columns pass through.
    """

    float_dtype: Any = "float32"

    keeps_values = True

    def __post_init__(self) -> None:
        self._settle("float_dtype", float_type("ReduceDtypeSize's float_dtype", self.float_dtype))

    def describe(self, inputs: Schema, state: Summary | None) -> Schema:
        (column,) = inputs
        if state is None or is_opaque(column.dtype):
            return inputs
        return Schema([column.with_value_dtype(self._narrowed(column.value_dtype, state))])

    def summarise(self, inputs: Table) -> Table:
        if pa.types.is_integer(self.binding.dtypes[0]):
            return super().summarise(inputs)
        return table_of(
            {"value": Numbers(pa.int64(), torch.empty(0, dtype=torch.int64, device=inputs.device))}
        )

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        ((name, column),) = inputs.columns.items()
        if not is_numeric(self.binding.dtypes[0]):
            return inputs.columns
        dtype = self._narrowed(self.binding.dtypes[0], state)
        refusal = (
            f"Column {name!r} has a value outside the {dtype} that ReduceDtypeSize chose. "
            "Fit on data with the whole range, or bound the column with Clip first."
        )
        return {name: column.expanded().map_values(lambda each: converted(numbers_of(each), dtype, refusal))}

    def _narrowed(self, dtype: pa.DataType, state: Summary) -> pa.DataType:
        bounds = self.findings(state).values()
        if pa.types.is_floating(dtype):
            return dtype if dtype.bit_width < self.float_dtype.bit_width else self.float_dtype
        if not pa.types.is_integer(dtype) or None in bounds:
            return dtype
        # The fitted type decides, so that the output's type is the same for all data.
        fitted = state.rows["value"].type
        fitting = (each for each in _INTEGERS if all(exact_in(each, bound) for bound in bounds))
        return next((each for each in fitting if each.bit_width <= fitted.bit_width), fitted)
