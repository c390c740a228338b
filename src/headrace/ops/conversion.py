"""Conversions of numbers between types, which are exact or else refused, and masks for their nulls."""

import math

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.table import Column, Numbers
from headrace.table.dtypes import storage_dtype

_LARGEST = (1 << 63) - 1


def numbers_of(column: Column) -> Numbers:
    """A flat column of numbers with one value for each row, and so without a dictionary's unused entries."""
    numbers = column.expanded()
    assert isinstance(numbers, Numbers)
    return numbers


def both(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    """The intersection of two validity masks, where None means that all rows are valid."""
    return right if left is None else left if right is None else left & right


def zero_where_missing(values: Tensor, present: Tensor | None) -> Tensor:
    return values if present is None else values.masked_fill(~present, 0)


def converted(numbers: Numbers, dtype: pa.DataType, refusal: str) -> Numbers:
    """The numbers in `dtype`. Integer types cut off fractions, and a value out of range raises `refusal`."""
    storage, present = storage_dtype(dtype), numbers.present()
    if dtype == numbers.dtype:
        return numbers
    if storage == torch.bool:
        return Numbers(dtype, numbers.values != 0, present)
    if pa.types.is_floating(dtype):
        values = numbers.as_float64().to(storage)
        _refuse(values.isinf() & ~numbers.values.isinf(), present, refusal)
        return Numbers(dtype, values, numbers.valid)
    lowest, highest = integer_range(
        dtype if pa.types.is_integer(dtype) else pa.type_for_alias(f"int{dtype.bit_width}")
    )
    if numbers.values.is_floating_point():
        whole = numbers.values.double().trunc()
        fits = (whole >= float(lowest)) & (whole < float(highest + 1))
        values = wrapped(whole.masked_fill_(~fits, 0))
    else:
        values = numbers.values.long()
        fits = (values >= (0 if numbers.dtype == pa.uint64() else lowest)) & (
            values <= min(highest, _LARGEST)
        )
    _refuse(~fits, present, refusal)
    return Numbers(dtype, values.to(storage), present)


def wrapped(whole: Tensor) -> Tensor:
    """The low 64 bits of whole floats from -2^63 to 2^64."""
    return torch.where(whole >= 2.0**63, whole - 2.0**64, whole).long()


def refuse_wrapping(exact: Tensor, approximate: Tensor, present: Tensor | None, what: str) -> None:
    """Refuse an int64 result that overflowed, which shows in its distance from the float64 result."""
    refusal = f"{what} does not fit in 64 bits. Cast the column to float64 first, with ops.Derive."
    _refuse((exact.double() - approximate).abs_() > 2.0**62, present, refusal)


def _refuse(wrong: Tensor, present: Tensor | None, refusal: str) -> None:
    if (wrong if present is None else wrong & present).any():
        raise HeadraceError(refusal)


def exact_in(dtype: pa.DataType, value: float) -> bool:
    """Whether a column of numbers can hold `value` without changing its type."""
    if pa.types.is_floating(dtype):
        return not torch.finfo(storage_dtype(dtype) or torch.float64).max < abs(value) < math.inf
    if pa.types.is_boolean(dtype):
        return value in (0, 1)
    if not pa.types.is_integer(dtype):
        return False
    lowest, highest = integer_range(dtype)
    return lowest <= value <= highest and value == int(value)


def integer_range(dtype: pa.DataType) -> tuple[int, int]:
    if pa.types.is_signed_integer(dtype):
        return -(1 << dtype.bit_width - 1), (1 << dtype.bit_width - 1) - 1
    return 0, (1 << dtype.bit_width) - 1


def as_stored(dtype: pa.DataType, value: float) -> float:
    """A value that is exact in `dtype`, as its tensor holds it."""
    if pa.types.is_floating(dtype):
        return float(value)
    if pa.types.is_boolean(dtype):
        return bool(value)
    return int(value) - (1 << 64) if value >= 1 << 63 else int(value)
