"""Turns decimals and Spark ML's vectors into numbers, for arithmetic and for tensors.

Everywhere else they keep their own type and exact values.
"""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import torch

from headrace.errors import HeadraceError
from headrace.schema import ColumnSchema
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.casts import CAST_ERRORS, MAX_EXACT_FLOAT, cast_array
from headrace.table.column import Column, Numbers, Strings
from headrace.table.dtypes import is_decimal, is_spark_vector


def number_schema(column: ColumnSchema) -> ColumnSchema:
    """The column as `as_numbers` gives it. One that needs no conversion is returned itself."""
    if is_spark_vector(column.dtype):
        return replace(column, dtype=pa.list_(pa.float64()))
    if is_decimal(dtype := column.value_dtype):
        return column.with_value_dtype(pa.float64() if dtype.scale > 0 else pa.int64())
    return column


def as_numbers(column: Column, name: str, device: torch.device) -> Column:
    """A column of decimals or vectors as numbers. The conversion runs on the host."""
    return from_arrow(array_as_numbers(to_arrow(column), name), device)


def quantities_of(column: Column, name: str) -> Numbers:
    """A flat column of numbers or decimals, as numbers with one value for each row."""
    values = column.expanded()
    numbers = as_numbers(values, name, values.device) if isinstance(values, Strings) else values
    assert isinstance(numbers, Numbers)
    return numbers


def array_as_numbers(array: pa.Array | pa.ChunkedArray, name: str) -> pa.Array | pa.ChunkedArray:
    """Likewise for an Arrow array of any type. Whole numbers that might become equal are refused."""
    column = ColumnSchema(name, array.type)
    if (converted := number_schema(column)) is column:
        return array
    try:
        numbers = cast_array(array, converted.dtype)
        if is_decimal(column.value_dtype) and converted.value_dtype == pa.float64():
            largest = pc.max(pc.abs(pc.list_flatten(numbers) if column.is_list else numbers)).as_py()
            if (largest or 0) >= MAX_EXACT_FLOAT:
                raise pa.ArrowInvalid(f"{largest:.3g} would be rounded")
    except CAST_ERRORS as error:
        fix = "Write it with shorter vectors, or leave it out."
        if is_decimal(column.value_dtype):
            fix = (
                "If it holds ids, give it as it is to Categorify or --categorical. "
                f"To round it, read it with Dataset(..., dtypes={{{name!r}: 'float64'}}) "
                f"or --dtypes {name}=float64."
            )
        raise HeadraceError(f"Column {name!r} cannot be used as {converted.dtype}: {error}. {fix}") from error
    return numbers
