"""Lengths of time, such as "7d" or 3600, and how many of a time column's units they are."""

import re
from datetime import timedelta
from fractions import Fraction

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.ops.arguments import plain_number
from headrace.schema import ColumnSchema

Duration = str | int | float

_DAY = 86_400
_SECONDS = {
    "w": Fraction(7 * _DAY),
    "d": Fraction(_DAY),
    "h": Fraction(3600),
    "m": Fraction(60),
    "min": Fraction(60),
    "s": Fraction(1),
    "ms": Fraction(1, 10**3),
    "us": Fraction(1, 10**6),
    "ns": Fraction(1, 10**9),
}
_TEXT = re.compile(rf"([0-9]+(?:\.[0-9]+)?)({'|'.join(_SECONDS)})")
# A delay and a window must add up within an int64.
_MAX_UNITS = 2**62


def duration(argument: str, given: object, *, may_be_zero: bool = False) -> Duration:
    """The argument in a form that can be saved."""
    if isinstance(given, timedelta) and given >= timedelta(0):
        seconds = Fraction(given // timedelta(microseconds=1), 10**6)
        unit = next(unit for unit in ("d", "h", "m", "s", "ms", "us") if not seconds % _SECONDS[unit])
        given = f"{seconds // _SECONDS[unit]}{unit}"
    if isinstance(given, bool) or not isinstance(given, str):
        checked: Duration = plain_number(argument, None if isinstance(given, bool) else given)
        length = Fraction(checked)
    elif _TEXT.fullmatch(given):
        checked, length = given, _seconds_in(given)
    else:
        raise HeadraceError(
            f"{argument} is {given!r}. Give a number with one of the units {', '.join(_SECONDS)}, such as "
            "'7d', or a plain number in the time column's own unit."
        )
    if length < 0 or (length == 0 and not may_be_zero):
        least = "must not be negative" if may_be_zero else "must be above 0"
        raise HeadraceError(f"{argument} is {given!r}, and {least}.")
    return checked


def seconds_per_unit(dtype: pa.DataType) -> Fraction | None:
    """None for a column of plain numbers."""
    if pa.types.is_date(dtype):
        return _SECONDS["d" if pa.types.is_date32(dtype) else "ms"]
    return _SECONDS[dtype.unit] if pa.types.is_timestamp(dtype) or pa.types.is_duration(dtype) else None


def require_times(op_name: str, column: ColumnSchema) -> None:
    dtype = column.dtype
    if not (
        seconds_per_unit(dtype)
        or pa.types.is_integer(dtype)
        or pa.types.is_floating(dtype)
        or dtype == pa.null()
    ):
        raise HeadraceError(
            f"{op_name} needs timestamps, dates or numbers in its time column {column.name!r}, which is "
            f"{dtype}. Read it as one, with Dataset(..., dtypes={{{column.name!r}: 'timestamp[s]'}})."
        )


def in_units(argument: str, given: Duration, time: ColumnSchema) -> float:
    """A length in the units in which the column counts. One that does not suit the column is refused."""
    unit, length = seconds_per_unit(time.dtype), given
    if isinstance(length, str):
        seconds = _seconds_in(length)
        if time.dtype == pa.null() or not seconds:
            return 0 if not seconds else 1
        if unit is None:
            raise HeadraceError(
                f"{argument} is {given!r}, but column {time.name!r} is {time.dtype}, which has no unit. Give "
                f"a number in the column's own unit ({float(seconds):.15g} if that is seconds), or read the "
                f"column as timestamps, with Dataset(..., dtypes={{{time.name!r}: 'timestamp[s]'}})."
            )
        step = "d" if pa.types.is_date(time.dtype) else time.dtype.unit
        if seconds % _SECONDS[step]:
            raise HeadraceError(
                f"{argument} is {given!r}, but column {time.name!r} is {time.dtype}, which counts in steps "
                f"of 1{step}. Give a whole number of those, or use a column with finer times."
            )
        length = int(seconds / unit)
    if length >= _MAX_UNITS:
        raise HeadraceError(
            f"{argument} is {given!r}, which is longer than column {time.name!r} of {time.dtype} can count. "
            "Give a shorter one."
        )
    return length


def as_python(units: float, dtype: pa.DataType) -> timedelta | float:
    """A length in a column's units, as what can be subtracted from one of its values in Python."""
    unit = seconds_per_unit(dtype)
    return units if unit is None else timedelta(seconds=float(Fraction(units) * unit))


def _seconds_in(text: str) -> Fraction:
    parts = _TEXT.fullmatch(text)
    assert parts
    return Fraction(parts[1]) * _SECONDS[parts[2]]
