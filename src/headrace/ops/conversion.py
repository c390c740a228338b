"""Changes of type and integer results that are exact, or else refused."""

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.ops.scalars import integer_range
from headrace.table import Column, Numbers
from headrace.table.dtypes import storage_dtype

_LARGEST = (1 << 63) - 1


def numbers_of(column: Column) -> Numbers:
    """A flat column of numbers with one value for each row, and so without a dictionary's unused entries."""
    numbers = column.expanded()
    assert isinstance(numbers, Numbers)
    return numbers


def both(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    """Where two validities hold."""
    return right if left is None else left if right is None else left & right


def zero_where_missing(values: Tensor, present: Tensor | None) -> Tensor:
    return values if present is None else values.masked_fill(~present, 0)


def converted(numbers: Numbers, dtype: pa.DataType, refusal: str) -> Numbers:
    """Floats lose their fraction in an integer type. A value out of range raises `refusal`."""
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
    """An int64 result that wrapped around is far from the same result in float64."""
    refusal = f"{what} does not fit in 64 bits. Cast the column to float64 first, with ops.Derive."
    _refuse((exact.double() - approximate).abs_() > 2.0**62, present, refusal)


def _refuse(wrong: Tensor, present: Tensor | None, refusal: str) -> None:
    if (wrong if present is None else wrong & present).any():
        raise HeadraceError(refusal)
