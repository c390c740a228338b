"""The aggregations of Groupby and JoinGroupby: the column that each gives, and its values."""

from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.ops.base import Op
from headrace.ops.conversion import refuse_wrapping, zero_where_missing
from headrace.ops.non_finite import warn_of_non_finite
from headrace.schema import ColumnSchema, Tags
from headrace.table import Column, Lists, Numbers, Opaque
from headrace.table.arrow import to_arrow
from headrace.table.dtypes import is_numeric, is_opaque, storage_dtype
from headrace.table.groups import Groups
from headrace.table.numbers import number_schema, quantities_of

SELECTING = ("list", "first", "last", "min", "max")
"""The aggregations that give some of the column's own values."""
_COUNTING = ("count", "nunique")
_ARITHMETIC = ("sum", "mean", "median", "std", "var")
AGGREGATIONS = SELECTING + _COUNTING + _ARITHMETIC


def aggregate_schema(column: ColumnSchema, aggregation: str, name: str) -> ColumnSchema:
    _check_type(column, aggregation)
    if aggregation == "list" and column.is_list:
        # No op or model reads the inner lists, so their tags and lengths would only mislead.
        return ColumnSchema(name, pa.list_(pa.list_(column.value_dtype)), frozenset({Tags.LIST}))
    if aggregation == "list":
        return replace(column, name=name, dtype=pa.list_(column.dtype)).with_tags(Tags.LIST)
    if aggregation in SELECTING:
        return replace(column, name=name)
    if aggregation in _COUNTING:
        return ColumnSchema(name, pa.int32(), frozenset({Tags.CONTINUOUS}))
    dtype = sum_type(number_schema(column).dtype) if aggregation == "sum" else pa.float32()
    return ColumnSchema(name, dtype, column.tags & {Tags.TARGET} | {Tags.CONTINUOUS})


def sum_type(dtype: pa.DataType) -> pa.DataType:
    return (dtype if dtype == pa.float64() else pa.float32()) if pa.types.is_floating(dtype) else pa.int64()


def _check_type(column: ColumnSchema, aggregation: str) -> None:
    if aggregation in _ARITHMETIC:
        suits, needs = is_numeric(number_schema(column).dtype), "numbers"
    elif aggregation in ("count", "list"):
        suits, needs = not is_opaque(column.dtype), "numbers, text, times or lists"
    else:
        is_flat = not column.is_list and not is_opaque(column.dtype)
        suits, needs = is_flat or aggregation in ("first", "last"), "numbers, text or times"
    if not suits:
        raise HeadraceError(
            f"The aggregation {aggregation!r} needs {needs}, but column {column.name!r} is {column.dtype}. "
            "Choose the aggregations by column, with a dict."
        )


def aggregate(groups: Groups, arranged: Column, aggregation: str, name: str) -> Column:
    """Any aggregation but the first and last row, from a column in the order of the groups."""
    if aggregation == "list" and isinstance(arranged, Lists):
        return Opaque(pa.LargeListArray.from_arrays(groups.offsets.cpu().numpy(), to_arrow(arranged)))
    if aggregation == "list":
        return Lists(groups.offsets, arranged)
    if aggregation in ("min", "max"):
        return groups.extreme(arranged, highest=aggregation == "max")
    if aggregation in _COUNTING:
        counts = groups.count(arranged) if aggregation == "count" else groups.distinct_count(arranged)
        return Numbers(pa.int32(), counts.int())
    numbers = quantities_of(arranged, name)
    if aggregation == "sum":
        sums = sum_of(groups, numbers, name)
        return stored_as(sum_type(numbers.dtype), sums.values)
    counts = groups.count(numbers)
    if aggregation == "median":
        return stored_as(pa.float32(), groups.median(numbers), counts > 0)
    present = numbers.present()
    values = zero_where_missing(numbers.as_float64(), present)
    means = groups.add_up(values) / counts.clamp(min=1)
    if aggregation == "mean":
        return stored_as(pa.float32(), means, counts > 0)
    deviations = zero_where_missing(values - means.index_select(0, groups.ids), present)
    return spread_of(aggregation, groups.add_up(deviations.square_()), counts)


def warn_of_overflow(op: Op, name: str, aggregation: str, given: pa.DataType, result: Column) -> None:
    """Warn if arithmetic on floats of the type `given` gave an infinity or NaN."""
    if aggregation in _ARITHMETIC and pa.types.is_floating(given):
        warn_of_non_finite(op, name, result)


def sum_of(groups: Groups, numbers: Numbers, name: str) -> Numbers:
    """Each group's sum, exact in int64 or else in float64. The sum of no values is 0."""
    present = numbers.present()
    if numbers.values.is_floating_point():
        return Numbers(pa.float64(), groups.add_up(zero_where_missing(numbers.as_float64(), present)))
    sums = groups.add_up(zero_where_missing(numbers.values, present))
    if numbers.values.dtype == torch.int64:
        refuse_wrapping(
            sums, groups.add_up(zero_where_missing(numbers.as_float64(), present)), None, f"The sum {name!r}"
        )
    return Numbers(pa.int64(), sums)


def spread_of(aggregation: str, squares: Tensor, counts: Tensor) -> Numbers:
    """The "var" or "std" with ddof=1, from sums of squared deviations. It is null for a single value."""
    variances = squares / (counts - 1).clamp_(min=1)
    return stored_as(pa.float32(), variances.sqrt() if aggregation == "std" else variances, counts > 1)


def stored_as(dtype: pa.DataType, values: Tensor, valid: Tensor | None = None) -> Numbers:
    return Numbers(dtype, values.to(storage_dtype(dtype)), valid)
