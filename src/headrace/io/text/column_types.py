"""The type of a column of text, and the conventions by which its values are read.

Numbers and dates are written differently from place to place: 1,5 and 1.234,5; 31/12/2024. A column's own
values settle its convention if any can be read only one way. Failing that, the other columns of numbers
do. Otherwise the user must: nothing is guessed. What a model remembers of a column comes before the other
columns, unless those show that the file is written in another way than the model's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.text import value_kinds as kind
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import ColumnSettings, TextSettings
from headrace.table.dtypes import is_bytes

_Convention = TypeVar("_Convention")

NULLS = kind.EMPTY | kind.NULL_WORD | kind.TEXT_NULL
_EXACT_IN_FLOAT64 = kind.INTEGER | kind.NEGATIVE
_INT64 = kind.INTEGER | kind.NEGATIVE | kind.BEYOND_FLOAT64
_UINT64 = kind.INTEGER | kind.BEYOND_FLOAT64 | kind.BEYOND_INT64
_MARKS = kind.COMMA | kind.DOTTED | kind.SURE_POINT | kind.SURE_COMMA
_NUMBERS = _INT64 | _UINT64 | kind.DECIMAL | kind.BARE_EXPONENT | _MARKS | NULLS | kind.PADDED
_ORDERS = {kind.SURE_DAY_FIRST: True, kind.SURE_MONTH_FIRST: False}
_SURE_MARKS = {kind.SURE_POINT: ".", kind.SURE_COMMA: ","}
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
    settings: ColumnSettings
    """What a model should remember of it."""

    @property
    def identity(self) -> tuple[object, ...]:
        """What its values depend on, beside the text. Saved digests hold the repr of this."""
        return self.name, str(self.dtype), self.null_words, self.decimal, self.day_first

    @property
    def is_localised(self) -> bool:
        """Whether its values depend on the decimal mark, or on the order of day and month."""
        has_marks = self.decimal == "," or self.kinds & (kind.COMMA | kind.YEAR_LAST)
        return bool(has_marks) and not is_bytes(self.dtype)

    @property
    def contradicts_itself(self) -> bool:
        """Whether some values allow only one convention, and others only the other."""
        return any(all(self.kinds & each for each in sure) for sure in (_SURE_MARKS, _ORDERS))

    @property
    def is_parsed_as_integers(self) -> bool:
        """Whether the kernels' integers give this column's values."""
        if pa.types.is_null(self.dtype):
            return _only(self.kinds, kind.EMPTY)
        if self.dtype == pa.uint64():
            return _only(self.kinds, _UINT64 | NULLS)
        is_number = pa.types.is_integer(self.dtype) or self.dtype in (pa.float32(), pa.float64())
        return is_number and _only(self.kinds, _INT64 | NULLS)

    @property
    def needs_cast(self) -> bool:
        """Whether pyarrow has to make the values from text."""
        return bool(self.null_words) if is_bytes(self.dtype) else not self.is_parsed_as_integers


def text_columns(
    kinds: Mapping[str, int],
    declared: Mapping[str, pa.DataType],
    options: TextOptions,
    remembered: TextSettings,
) -> dict[str, TextColumn]:
    """How to read columns that hold these kinds, of which some have a declared type."""
    of_numbers, has_other_mark, has_other_order = 0, False, False
    for name, own in kinds.items():
        known = remembered.column(name)
        if _is_numbers(own):
            of_numbers |= own
            has_other_mark |= {known.decimal, _proven(own, _SURE_MARKS)} == {".", ","}
        elif not own & kind.TEXT:
            has_other_order |= {known.day_first, _proven(own, _ORDERS)} == {True, False}

    def column(name: str, own: int) -> TextColumn:
        known = remembered.column(name)
        known_mark = None if has_other_mark else known.decimal
        mark: str | None = options.decimal or known_mark or "."
        if _is_numbers(own):
            mark = _decimal_mark(own, of_numbers, options.decimal, known_mark)
        day_first = _is_day_first(own, options.day_first, None if has_other_order else known.day_first)
        dtype = declared.get(name)
        if dtype is None:
            is_missing = known.type not in (None, "null") and _only(own, NULLS | kind.PADDED)
            dtype = pa.null() if is_missing else _type_of(_as_if_plain(own, mark, options.decimal))
        words: Sequence[str] = options.null_words or ()
        if not is_bytes(dtype):
            words = [*words, *kind.NULL_WORDS, ""] if own & (kind.NULL_WORD | kind.TEXT) else ()
        elif options.null_words is None and own & kind.TEXT_NULL:
            words = kind.NULLS_AMONG_TEXT
        # A column without marks of its own may have some in the next file that the same program writes.
        has_marks = _is_numbers(own) and own & (_MARKS | kind.DECIMAL)
        settings = ColumnSettings(
            str(dtype),
            mark if has_marks else options.decimal or known_mark or _proven(of_numbers, _SURE_MARKS),
            day_first if own & kind.YEAR_LAST and not own & kind.TEXT else options.day_first,
        )
        return TextColumn(name, dtype, own, tuple(words), mark, day_first, settings)

    return {name: column(name, own) for name, own in kinds.items()}


def inferred_type(kinds: int, decimal: str | None) -> pa.DataType:
    """The type of a column with these kinds, if it were the only one."""
    mark = _decimal_mark(kinds, kinds, decimal, None)
    return _type_of(_as_if_plain(kinds, mark, decimal))


def _is_numbers(kinds: int) -> bool:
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


def _type_of(kinds: int) -> pa.DataType:
    if _only(kinds, kind.EMPTY):
        return pa.null()
    values = kinds & ~NULLS & ~_SPELLING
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
            f"dtypes gives column {name!r} the type {dtype}, which cannot be read from CSV or other text. "
            "Use a number, boolean, date, timestamp or string type."
        ) from None
    return dtype


def _only(kinds: int, allowed: int) -> bool:
    return not kinds & ~allowed


def _proven(kinds: int, sure: Mapping[int, _Convention]) -> _Convention | None:
    """The convention that some value needs, unless another value needs the other."""
    return sure.get(kinds & sum(sure))


def _decimal_mark(own: int, of_all_numbers: int, given: str | None, remembered: str | None) -> str | None:
    """From a column's kinds, and those of all the columns of numbers. None if it is in doubt."""
    if own & kind.SURE_POINT and not own & (kind.COMMA | kind.SURE_COMMA):
        return "."
    if given or not own & (kind.COMMA | kind.DECIMAL | kind.SURE_COMMA):
        return given or (own & kind.DOTTED and remembered) or "."
    if own & sum(_SURE_MARKS):
        return _proven(own, _SURE_MARKS)
    if remembered:
        return remembered
    if not own & kind.COMMA:
        return None if of_all_numbers & kind.SURE_COMMA else "."
    return _proven(of_all_numbers, _SURE_MARKS)


def _is_day_first(own: int, given: bool | None, remembered: bool | None) -> bool | None:
    """None if it is in doubt. With a short year, 24/01/02 may also begin with that."""
    if given is not None or not own & kind.YEAR_LAST:
        return bool(given)
    if not own & sum(_ORDERS):
        return remembered
    proven = _proven(own, _ORDERS)
    return None if own & kind.SHORT_YEAR and proven != remembered else proven
