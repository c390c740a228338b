"""From the kinds that a column holds to its type, and to the way it is decoded."""

from dataclasses import dataclass

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.formats.csv import kinds as kind
from headrace.table.dtypes import is_bytes

_NULLS = kind.EMPTY | kind.NULL_WORD
_EXACT_IN_FLOAT64 = kind.INTEGER | kind.NEGATIVE
_INT64 = kind.INTEGER | kind.NEGATIVE | kind.BEYOND_FLOAT64
_UINT64 = kind.INTEGER | kind.BEYOND_FLOAT64 | kind.BEYOND_INT64

# The first type that holds all of a column's kinds is chosen.
_TYPES = (
    (kind.BOOLEAN, pa.bool_()),
    (_INT64, pa.int64()),
    (_UINT64, pa.uint64()),
    (_EXACT_IN_FLOAT64 | kind.DECIMAL | kind.BARE_EXPONENT, pa.float64()),
    (kind.DATE | kind.DISTANT_YEAR, pa.date32()),
    (kind.DATE | kind.LOCAL_TIME | kind.DISTANT_YEAR, pa.timestamp("us")),
    (kind.DATE | kind.LOCAL_TIME | kind.NANOSECONDS, pa.timestamp("ns")),
    (kind.ZONED_TIME | kind.DISTANT_YEAR, pa.timestamp("us", "UTC")),
    (kind.ZONED_TIME | kind.NANOSECONDS, pa.timestamp("ns", "UTC")),
)


@dataclass(frozen=True)
class CsvColumn:
    """`kinds` are those of all the files. Once they have TEXT, only EMPTY is still reliable."""

    name: str
    dtype: pa.DataType
    kinds: int

    @property
    def is_parsed_as_integers(self) -> bool:
        """Whether the kernels' integers give this column's values."""
        if pa.types.is_null(self.dtype):
            return _only(self.kinds, kind.EMPTY)
        if self.dtype == pa.uint64():
            return _only(self.kinds, _UINT64 | _NULLS)
        is_number = pa.types.is_integer(self.dtype) or self.dtype in (pa.float32(), pa.float64())
        return is_number and _only(self.kinds, _INT64 | _NULLS)

    @property
    def needs_cast(self) -> bool:
        """Whether pyarrow has to make the values from text."""
        return not (is_bytes(self.dtype) or self.is_parsed_as_integers)


def inferred_type(kinds: int) -> pa.DataType:
    if _only(kinds, kind.EMPTY):
        return pa.null()
    values = kinds & ~_NULLS
    if not values or (values & kind.BARE_EXPONENT and not values & kind.DECIMAL):
        return pa.string()
    return next((dtype for held, dtype in _TYPES if _only(values, held)), pa.string())


def has_decimal_commas(kinds: int) -> bool:
    numbers = _EXACT_IN_FLOAT64 | kind.DECIMAL | kind.DECIMAL_COMMA
    return bool(kinds & kind.DECIMAL_COMMA) and _only(kinds, numbers | _NULLS)


def declared_type(name: str, dtype: pa.DataType) -> pa.DataType:
    """An entry of `dtypes`, if text can become that type."""
    if pa.types.is_dictionary(dtype):
        dtype = dtype.value_type
    try:
        if not pa.types.is_null(dtype):
            pa.nulls(1, pa.string()).cast(dtype)
    except pa.ArrowException:
        raise HeadraceError(
            f"dtypes gives column {name!r} the type {dtype}, which cannot be read from CSV. "
            "Use a number, boolean, date, timestamp or string type."
        ) from None
    return dtype


def _only(kinds: int, allowed: int) -> bool:
    return not kinds & ~allowed
