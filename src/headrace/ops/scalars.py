"""An op's numeric arguments, and whether they suit a column's type."""

import math
from numbers import Integral, Real

import pyarrow as pa

from headrace.errors import HeadraceError


def plain_number(argument: str, value: object) -> int | float:
    """`value` as a Python number, which can be saved as JSON."""
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise HeadraceError(f"{argument} must be a finite number, not {value!r}.")


def exact_in(dtype: pa.DataType, value: float) -> bool:
    """Whether a column of numbers can hold `value` without changing its type."""
    if pa.types.is_floating(dtype):
        return True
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
