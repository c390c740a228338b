"""Arithmetic on single values. Nulls and NaN pass through, and lists are changed by element."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.ops.arguments import plain_number
from headrace.ops.conversion import as_stored, exact_in, integer_range
from headrace.ops.mixins.fusion import Fusable
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.ops.non_finite import may_hold_infinity, stored_numbers, warn_of_non_finite
from headrace.schema import Schema
from headrace.table import Column, Flat, Numbers, Table
from headrace.table.keys import SIGN_BIT


@dataclass(frozen=True)
class Clip(Fusable, ReadsNumbers):
    """Keep values between two bounds. Integers stay integers unless a bound is one they cannot hold.

    >>> from headrace import Workflow
    >>> rows = pa.table({"x": [-5, 5, 50]})
    >>> Workflow(["x"] >> Clip(0, 10)).transform(rows).to_pydict()
    {'x': [0, 5, 10]}
    """

    min_value: float | None = None
    max_value: float | None = None

    def __post_init__(self) -> None:
        for bound in ("min_value", "max_value"):
            if (value := getattr(self, bound)) is not None:
                self._settle(bound, plain_number(f"Clip's {bound}", value))
        lowest, highest = self._bounds()
        if (self.min_value, self.max_value) == (None, None) or lowest > highest:
            raise HeadraceError(f"{self} has no range. Give min_value, max_value or both, the smaller first.")

    def describe(self, inputs: Schema, state: None) -> Schema:
        (column,) = inputs
        self._require_numbers(column)
        return Schema([column.with_value_dtype(self._output_type(column.value_dtype))])

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return {name: column.map_values(self._clip) for name, column in inputs.columns.items()}

    def _bounds(self, dtype: pa.DataType | None = None) -> tuple[float, float]:
        lowest, highest = _range_of(dtype)
        return (
            lowest if self.min_value is None else max(self.min_value, lowest),
            highest if self.max_value is None else min(self.max_value, highest),
        )

    def _output_type(self, dtype: pa.DataType) -> pa.DataType:
        return dtype if all(exact_in(dtype, bound) for bound in self._bounds(dtype)) else pa.float64()

    def _clip(self, numbers: Flat) -> Flat:
        assert isinstance(numbers, Numbers)
        dtype, lowest, highest = _clipping(self.min_value, self.max_value, numbers.dtype)
        values = numbers.values if dtype == numbers.dtype else numbers.as_float64()
        if dtype == pa.uint64():
            flipped = (values ^ SIGN_BIT).clamp(int(lowest) ^ SIGN_BIT, int(highest) ^ SIGN_BIT)
            return Numbers(dtype, flipped ^ SIGN_BIT, numbers.valid)
        return Numbers(dtype, values.clamp(lowest, highest), numbers.valid)


@dataclass(frozen=True)
class LogOp(Fusable, ReadsNumbers):
    """ln(x + 1) as float32. Clip first if values can be -1 or less, which give a warning."""

    def describe(self, inputs: Schema, state: None) -> Schema:
        (column,) = inputs
        self._require_numbers(column)
        return Schema([column.as_continuous(pa.float32())])

    def fusion_key(self, state: None) -> Hashable:
        return self._is_always_finite

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        ((name, column),) = inputs.columns.items()
        result = column.map_values(_log)
        if not self._is_always_finite and (
            may_hold_infinity(result) or (stored_numbers(column).values < -1).any()
        ):
            warn_of_non_finite(self, name, result, column)
        return {name: result}

    @cached_property
    def _is_always_finite(self) -> bool:
        """Whether the type and an earlier Clip rule out bad input, so that no chunk needs a check."""
        (dtype,), earlier = self.binding.dtypes, self._producer.op
        lowest, highest = earlier._bounds(dtype) if isinstance(earlier, Clip) else _range_of(dtype)
        return lowest > -1 and highest < math.inf


@lru_cache(maxsize=256, typed=True)
def _clipping(
    min_value: float | None, max_value: float | None, given: pa.DataType
) -> tuple[pa.DataType, float, float]:
    """The type of a Clip's result, and its bounds as that stores them. They take longer than a few rows."""
    clip = Clip(min_value, max_value)
    dtype = clip._output_type(given)
    lowest, highest = (as_stored(dtype, bound) for bound in clip._bounds(dtype))
    return dtype, lowest, highest


def _range_of(dtype: pa.DataType | None) -> tuple[float, float]:
    return integer_range(dtype) if dtype is not None and pa.types.is_integer(dtype) else (-math.inf, math.inf)


def _log(numbers: Flat) -> Flat:
    assert isinstance(numbers, Numbers)
    beyond_float32 = numbers.dtype in (pa.float64(), pa.uint64())
    values = numbers.as_float64() if beyond_float32 else numbers.values.float()
    return Numbers(pa.float32(), torch.log1p(values).float(), numbers.valid)
