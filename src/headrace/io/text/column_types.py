"""The type of a column of text, and the conventions by which its values are read.

Numbers and dates are written differently from place to place: 1,5 and 1.234,5; 31/12/2024. A column's own
values settle its convention if any can be read only one way. Failing that, the other columns of numbers
do. Otherwise the user must: nothing is guessed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.text import value_kinds as kind
from headrace.io.text.options import TextOptions
from headrace.table.dtypes import is_bytes

_NULLS = kind.EMPTY | kind.NULL_WORD | kind.TEXT_NULL
_EXACT_IN_FLOAT64 = kind.INTEGER | kind.NEGATIVE
_INT64 = kind.INTEGER | kind.NEGATIVE | kind.BEYOND_FLOAT64
_UINT64 = kind.INTEGER | kind.BEYOND_FLOAT64 | kind.BEYOND_INT64
_MARKS = kind.COMMA | kind.DOTTED | kind.SURE_POINT | kind.SURE_COMMA
_NUMBERS = _INT64 | _UINT64 | kind.DECIMAL | kind.BARE_EXPONENT | _MARKS | _NULLS | kind.PADDED
_SPELLING = (
    kind.PADDED
    | kind.NOT_ISO
    | kind.YEAR_LAST
    | kind.SHORT_YEAR
    | kind.SURE_DAY_FIRST
    | kind.SURE_MONTH_FIRST
)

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
class TextColumn:
    """How the text of one column becomes its values.

    `kinds` are those of all the files. Once they have TEXT, only EMPTY and TEXT_NULL are still reliable.
    `null_words` are those that the column may hold. A convention that is in doubt is None.
    """

    name: str
    dtype: pa.DataType
    kinds: int
    null_words: tuple[str, ...]
    decimal: str | None
    day_first: bool | None

    @classmethod
    def of(
        cls, name: str, dtype: pa.DataType | None, kinds: int, of_all_numbers: int, options: TextOptions
    ) -> "TextColumn":
        mark: str | None = options.decimal or "."
        if is_numbers(kinds):
            mark = _decimal_mark(kinds, of_all_numbers, options.decimal)
        if dtype is None:
            dtype = _inferred_type(_as_if_plain(kinds, mark, options.decimal))
        words: Sequence[str] = options.null_words or ()
        if not is_bytes(dtype):
            words = [*words, *kind.NULL_WORDS, ""] if kinds & (kind.NULL_WORD | kind.TEXT) else ()
        elif options.null_words is None and kinds & kind.TEXT_NULL:
            words = kind.NULLS_AMONG_TEXT
        return cls(name, dtype, kinds, tuple(words), mark, _is_day_first(kinds, options.day_first))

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
        return bool(self.null_words) if is_bytes(self.dtype) else not self.is_parsed_as_integers


def is_numbers(kinds: int) -> bool:
    return _only(kinds, _NUMBERS)


def _as_if_plain(kinds: int, mark: str | None, given_mark: str | None) -> int:
    """The kinds that the values would have with decimal points and without grouping."""
    is_dotted_text = kinds & kind.DOTTED and mark != ","
    if is_dotted_text or (given_mark and kinds & (kind.SURE_COMMA if mark == "." else kind.SURE_POINT)):
        return kind.TEXT
    if mark == "," and not kinds & kind.COMMA and kinds & (kind.DECIMAL | kind.DOTTED):
        kinds = kinds & ~kind.DECIMAL | kind.INTEGER
    elif kinds & kind.COMMA:
        kinds |= kind.INTEGER if mark == "." else kind.DECIMAL
    return kinds & ~_MARKS


def _inferred_type(kinds: int) -> pa.DataType:
    if _only(kinds, kind.EMPTY):
        return pa.null()
    values = kinds & ~_NULLS & ~_SPELLING
    if not values or (values & kind.BARE_EXPONENT and not values & kind.DECIMAL):
        return pa.string()
    return next((dtype for held, dtype in _TYPES if _only(values, held)), pa.string())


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


def _decimal_mark(own: int, of_all_numbers: int, given: str | None) -> str | None:
    """From a column's kinds, and those of all the columns of numbers. None if it is in doubt."""
    sure = kind.SURE_POINT | kind.SURE_COMMA
    if own & kind.SURE_POINT and not own & (kind.COMMA | kind.SURE_COMMA):
        return "."
    if given or not own & (kind.COMMA | kind.DECIMAL | kind.SURE_COMMA):
        return given or "."
    if own & sure:
        return {kind.SURE_POINT: ".", kind.SURE_COMMA: ","}.get(own & sure)
    if not own & kind.COMMA:
        return None if of_all_numbers & kind.SURE_COMMA else "."
    return {kind.SURE_POINT: ".", kind.SURE_COMMA: ","}.get(of_all_numbers & sure)


def _is_day_first(own: int, given: bool | None) -> bool | None:
    """None if it is in doubt. With a short year, 24/01/02 may also begin with that."""
    if given is not None or not own & kind.YEAR_LAST:
        return bool(given)
    sure = own & (kind.SURE_DAY_FIRST | kind.SURE_MONTH_FIRST)
    return (
        None if own & kind.SHORT_YEAR else {kind.SURE_DAY_FIRST: True, kind.SURE_MONTH_FIRST: False}.get(sure)
    )
