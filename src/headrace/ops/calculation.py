"""Computes an expression on a table's device.

Null and NaN in give null out, except in `is_null`, `fill_null` and where `&` or `|` is settled by its other
side. Integers are computed and compared exactly. A list is worked on by element.
"""

import operator
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.ops.conversion import (
    as_stored,
    both,
    converted,
    exact_in,
    numbers_of,
    refuse_wrapping,
    wrapped,
    zero_where_missing,
)
from headrace.ops.expressions import Expression, Literal
from headrace.runtime.device import CPU
from headrace.schema import Schema, dtype_from_json
from headrace.table import Column, Flat, Lists, Numbers, Opaque, Strings, Table
from headrace.table.arrow import flat_from_arrow, to_arrow
from headrace.table.calendar import PARTS, part_of
from headrace.table.casts import cast_array, cast_or_null
from headrace.table.concat import concat, concat_flat
from headrace.table.dtypes import (
    is_bytes,
    is_decimal,
    is_fixed_bytes,
    is_numeric,
    is_spark_vector,
    is_time,
    storage_dtype,
)
from headrace.table.keys import comparable, key_type
from headrace.table.lookup import RowIndex
from headrace.table.numbers import as_numbers
from headrace.table.ordering import ordered_words, present_rows

Binary = Callable[[Any, Any], Any]

_ARITHMETIC: dict[str, Binary] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv,
    "//": operator.floordiv, "%": operator.mod, "**": operator.pow,
}  # fmt: skip
_COMPARISONS: dict[str, Binary] = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "==": operator.eq, "!=": operator.ne,
}  # fmt: skip


def result_type(expression: Expression, inputs: Schema) -> pa.DataType:
    """Found by computing no rows, which also refuses operands of the wrong types."""
    no_rows = Table.from_arrow(inputs.select(expression.columns).empty_table(), CPU)
    result = calculate(expression, no_rows)
    return pa.list_(_type_of(result.elements)) if isinstance(result, Lists) else _type_of(result)


def calculate(expression: Expression, table: Table) -> Column:
    if expression.operation == "col":
        column = table[expression.setting]
        if isinstance(column, Opaque) and is_spark_vector(column.array.type):
            column = as_numbers(column, expression.setting, table.device)
        if isinstance(column, Opaque):
            raise HeadraceError(
                f"An expression cannot read column {expression.setting!r}, which is {column.array.type}."
            )
        return column.expanded()
    operands = [
        calculate(each, table) if isinstance(each, Expression) else each for each in expression.operands
    ]
    columns = [each for each in operands if isinstance(each, Column)]
    first = columns[0]
    if expression.operation == "is_null":
        return Numbers(pa.bool_(), ~_known(first))
    if expression.operation == "len":
        if not isinstance(first, Lists) and _type_of(first) != pa.null():
            raise _unfit(expression, "a list", first)
        lengths = first.offsets.diff() if isinstance(first, Lists) else numbers_of(first).values.long()
        return Numbers(pa.int64(), lengths, present_rows(first))
    if len(columns) == 1:
        return first.map_values(
            lambda values: _on_values(
                expression,
                [values if each is first else _constant(expression, each, values) for each in operands],
            )
        )
    flat = [each for each in columns if isinstance(each, Flat)]
    if len(flat) < len(columns):
        raise HeadraceError(
            f"{expression} combines a list with another column. A list can only meet a constant."
        )
    return _on_values(expression, flat)


def _on_values(expression: Expression, operands: Sequence[Flat]) -> Flat:
    if any(is_fixed_bytes(each.dtype) for each in operands):
        operands = _computable(expression, operands)
    operation, first = expression.operation, operands[0]
    if operation in _ARITHMETIC:
        return _arithmetic(expression, *operands)
    if operation in _COMPARISONS:
        return _comparison(expression, *operands)
    if operation in ("&", "|", "not"):
        return _logic(expression, operands)
    if operation in ("abs", "sin", "cos"):
        return _function(expression, first)
    if operation in PARTS:
        if first.dtype == pa.null():
            return Numbers(pa.int32(), numbers_of(first).values.int(), first.valid)
        if not pa.types.is_timestamp(first.dtype) and not pa.types.is_date(first.dtype):
            raise _unfit(expression, "a timestamp or date, such as .cast('timestamp[s]') gives", first)
        return Numbers(pa.int32(), part_of(numbers_of(first), operation).int(), first.valid)
    others: dict[str, Callable[..., Flat]] = {"is_in": _membership, "cast": _cast, "fill_null": _filled}
    if operation not in others:
        raise HeadraceError(
            f"The operation {operation!r} of an expression is unknown here. Upgrade Headrace."
        )
    return others[operation](expression, *operands)


def _computable(expression: Expression, operands: Sequence[Flat]) -> Sequence[Flat]:
    """Decimals and UUIDs stay exact where they meet their own type. Otherwise decimals become numbers."""
    operation, dtypes = expression.operation, {each.dtype for each in operands} - {pa.null()}
    kinds = set(map(key_type, dtypes)) if operation in _COMPARISONS else dtypes
    if operation in (*_COMPARISONS, "is_in", "fill_null") and len(kinds) == 1:
        return operands
    if any(is_fixed_bytes(dtype) and not is_decimal(dtype) for dtype in dtypes):
        raise _unfit(
            expression, "a comparison within one type, which Dataset(..., dtypes=...) can set", *operands
        )
    name = expression.columns[0]
    return [
        numbers_of(as_numbers(each, name, each.device)) if is_decimal(each.dtype) else each
        for each in operands
    ]


def _constant(expression: Expression, value: Any, beside: Flat) -> Flat:
    """The value in every row. It takes the type of a float or time beside it, so that they can be equal."""
    rows, device = len(beside), beside.device
    if isinstance(value, str) or (is_decimal(beside.dtype) and expression.operation not in _ARITHMETIC):
        constants = _constants(expression, [value], beside)
        if len(constants):
            return flat_from_arrow(constants, device).take(
                torch.zeros(rows, dtype=torch.int32, device=device)
            )
        value = float(value) if isinstance(value, str) else value
    dtype = pa.uint64() if isinstance(value, int) and value >= 2**63 else pa.scalar(value).type
    is_arithmetic = expression.operation in _ARITHMETIC
    if not is_arithmetic and is_numeric(beside.dtype) and _holds(beside.dtype, value):
        dtype = beside.dtype
    return Numbers(
        dtype, torch.full((rows,), as_stored(dtype, value), dtype=storage_dtype(dtype), device=device)
    )


def _holds(dtype: pa.DataType, value: float) -> bool:
    if pa.types.is_floating(dtype):
        return (
            isinstance(value, float) and abs(value) <= torch.finfo(storage_dtype(dtype) or torch.float64).max
        )
    return exact_in(dtype, value)


def _constants(expression: Expression, values: Sequence[Literal], beside: Flat) -> pa.Array:
    try:
        if is_decimal(beside.dtype):
            # Those that the column cannot hold equal none of its values.
            texts = pa.array([f"{Decimal(str(each)):f}" for each in values], pa.string())
            return cast_or_null(texts, beside.dtype).drop_null()
        array = pa.array(values, beside.dtype if beside.dtype == pa.uint64() else None)
        adapts = (
            pa.types.is_floating(beside.dtype) if is_numeric(array.type) else not is_numeric(beside.dtype)
        )
        return cast_array(array, beside.dtype) if adapts else array
    except (pa.ArrowException, ArithmeticError, TypeError) as error:
        raise HeadraceError(
            f"The values in {expression} do not suit a column of {beside.dtype}: {error}."
        ) from error


def _arithmetic(expression: Expression, left: Flat, right: Flat) -> Flat:
    operation, compute = expression.operation, _ARITHMETIC[expression.operation]
    dtype = _time_result(operation, left.dtype, right.dtype)
    if dtype is None and not (is_numeric(left.dtype) and is_numeric(right.dtype)):
        raise _unfit(expression, "numbers, or times in one unit", left, right)
    a, b, valid = numbers_of(left), numbers_of(right), both(left.present(), right.present())
    if operation in ("//", "%"):
        valid = both(valid, b.values != 0)
    if operation in ("/", "**") or a.values.is_floating_point() or b.values.is_floating_point():
        return Numbers(pa.float64(), compute(a.as_float64(), b.as_float64()), valid)
    if operation in ("//", "%"):
        refusal = f"{expression} has an operand over 2^63. Cast it to float64."
        dividend, divisor = (converted(each, pa.int64(), refusal).values for each in (a, b))
        # The processor traps on a division by 0, and on that of the lowest integer by -1.
        values = compute(dividend, divisor.masked_fill((divisor == 0) | (divisor == -1), 1))
        values = torch.where(divisor == -1, -values, values)
    else:
        values = compute(a.values.long(), b.values.long())
    if operation != "%":
        refuse_wrapping(values, compute(a.as_float64(), b.as_float64()), valid, str(expression))
    return Numbers(dtype or pa.int64(), values, valid)


def _time_result(operation: str, left: pa.DataType, right: pa.DataType) -> pa.DataType | None:
    if operation not in ("+", "-") or not (pa.types.is_timestamp(left) or pa.types.is_duration(left)):
        return None
    if right == pa.duration(left.unit):
        return left
    return pa.duration(left.unit) if operation == "-" and left == right else None


def _comparison(expression: Expression, left: Flat, right: Flat) -> Flat:
    compare, valid = _COMPARISONS[expression.operation], both(left.present(), right.present())
    if not comparable(left.dtype, right.dtype):
        raise _unfit(expression, "two values of one kind", left, right)
    if pa.null() in (left.dtype, right.dtype):
        return Numbers(pa.bool_(), _known(left) & _known(right), valid)
    if isinstance(left, Strings):
        words = ordered_words(concat([left, right]))
        return Numbers(pa.bool_(), compare(words[: len(left)], words[len(left) :]), valid)
    a, b = numbers_of(left), numbers_of(right)
    if key_type(a.dtype) == key_type(b.dtype):
        return Numbers(pa.bool_(), compare(ordered_words(a), ordered_words(b)), valid)
    # Numbers that round to the same float are close, so the low bits of their difference tell them apart.
    x, y = a.as_float64(), b.as_float64()
    low_x, low_y = (
        wrapped(rounded.masked_fill(x != y, 0)) if each.values.is_floating_point() else each.values.long()
        for each, rounded in ((a, x), (b, y))
    )
    return Numbers(pa.bool_(), torch.where(x == y, compare(low_x - low_y, 0), compare(x, y)), valid)


def _logic(expression: Expression, operands: Sequence[Flat]) -> Flat:
    if any(each.dtype not in (pa.bool_(), pa.null()) for each in operands):
        raise _unfit(expression, "true or false, with each comparison in brackets", *operands)
    values = [numbers_of(each).values.bool() for each in operands]
    if expression.operation == "not":
        return Numbers(pa.bool_(), ~values[0], operands[0].valid)
    settling = expression.operation == "|"
    left, right = (
        zero_where_missing(flags == settling, each.valid)
        for flags, each in zip(values, operands, strict=True)
    )
    settled, valid = left | right, both(operands[0].valid, operands[1].valid)
    return Numbers(pa.bool_(), settled == settling, None if valid is None else valid | settled)


def _function(expression: Expression, values: Flat) -> Flat:
    if not is_numeric(values.dtype):
        raise _unfit(expression, "numbers", values)
    numbers = numbers_of(values)
    if expression.operation != "abs" or numbers.values.is_floating_point():
        return Numbers(
            pa.float64(), getattr(torch, expression.operation)(numbers.as_float64()), numbers.present()
        )
    magnitudes = numbers.values if numbers.dtype == pa.uint64() else numbers.values.long().abs()
    refuse_wrapping(magnitudes, numbers.as_float64().abs(), numbers.valid, str(expression))
    return Numbers(pa.int64(), magnitudes, numbers.valid)


def _membership(expression: Expression, values: Flat) -> Flat:
    members = flat_from_arrow(_constants(expression, expression.setting, values), values.device)
    if not comparable(values.dtype, members.dtype):
        raise _unfit(expression, "values of the column's kind", values, members)
    return Numbers(pa.bool_(), RowIndex([members]).find([values]) >= 0, values.present())


def _cast(expression: Expression, values: Flat) -> Flat:
    dtype = dtype_from_json(expression.setting)
    if storage_dtype(dtype) is None or pa.types.is_null(dtype) or is_bytes(values.dtype):
        raise _unfit(
            expression, "numbers or times on both sides; text is read with Dataset(..., dtypes=...)", values
        )
    if is_time(dtype) and is_time(values.dtype) and dtype != values.dtype:
        raise _unfit(expression, "a cast to int64 first, to change a time's unit", values)
    return converted(
        numbers_of(values), dtype, f"A value does not fit the type of {expression}. Cast to a wider one."
    )


def _filled(expression: Expression, values: Flat, filler: Flat) -> Flat:
    if values.dtype == pa.null() or filler.dtype == pa.null():
        return filler if values.dtype == pa.null() else values
    if not comparable(values.dtype, filler.dtype):
        raise _unfit(expression, "two values of one kind", values, filler)
    if is_numeric(values.dtype) and values.dtype != filler.dtype:
        has_floats = pa.types.is_floating(values.dtype) or pa.types.is_floating(filler.dtype)
        dtype, refusal = (
            pa.float64() if has_floats else pa.int64(),
            f"{expression} has a value over 2^63. Cast it first.",
        )
        values, filler = (converted(numbers_of(each), dtype, refusal) for each in (values, filler))
    rows = torch.arange(len(values), device=values.device) + len(values) * ~_known(values)
    return concat_flat([values, filler]).take(rows)


def _known(column: Column) -> Tensor:
    present = present_rows(column)
    return torch.ones(len(column), dtype=torch.bool, device=column.device) if present is None else present


def _type_of(column: Column) -> pa.DataType:
    return column.dtype if isinstance(column, Flat) else to_arrow(column).type


def _unfit(expression: Expression, needs: str, *operands: Column) -> HeadraceError:
    found = " and ".join(str(_type_of(each)) for each in operands)
    return HeadraceError(f"The expression {expression} got {found}. It needs {needs}.")
