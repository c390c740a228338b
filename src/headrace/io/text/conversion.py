"""Converting a column's text to values of its type, with pyarrow. Every reader ends here, so all agree."""

import shlex
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.io.casting import booleans_of
from headrace.io.text import value_kinds as kind
from headrace.io.text.column_types import TextColumn
from headrace.table.casts import cast_array
from headrace.table.dtypes import is_bytes, is_numeric

_CHARACTERS_SHOWN = 60


_LOCAL_DATE = (
    r"^(?P<first>\d+)[-/.](?P<second>\d+)[-/.](?P<third>\d+)"
    r"(?:[ T](?P<hour>\d+)(?P<rest>:[\d:.]+) ?(?P<half>[AP]M)?)?$"
)
_LAST_YEAR_OF_THIS_CENTURY = 68  # As strptime has it.


def cast_text(text: pa.Array, column: TextColumn, place_of: Callable[[int], str]) -> pa.Array:
    """`text` in the column's type. For errors, `place_of` gives the file and line of a row of it."""
    _refuse_doubt(text, column, place_of)
    try:
        return _cast(text, column)
    except ValueError:
        row = _first_misfit(text, column)
        value = text[row].as_buffer().to_pybytes().decode(errors="replace")
        raise misfit(place_of(row), column, value) from None


def _refuse_doubt(text: pa.Array, column: TextColumn, place_of: Callable[[int], str]) -> None:
    """Only as values are read, so that a column which nobody uses needs no answer."""
    if column.decimal is None and is_numeric(column.dtype):
        pattern, question = "[.,]", "whether the decimal mark is a comma or a point"
        argument, answers = "decimal", "decimal=',' (--decimal ,) or decimal='.' (--decimal .)"
    elif column.day_first is None and pa.types.is_temporal(column.dtype):
        pattern, question = r"^\s*\d\d?[-/.]", "whether the day or the month comes first"
        argument, answers = "day_first", "day_first=True (--day-first) or day_first=False (--month-first)"
    else:
        return
    if (row := pc.index(pc.match_substring_regex(text, pattern), True).as_py()) >= 0:
        place = f"{place_of(row)}, column {column.name!r}"
        fix = (
            f"They contradict each other, so no {argument} fits all. Correct them"
            if column.contradicts_itself
            else f"Give {answers}"
        )
        raise HeadraceError(
            f"{place}: {text[row].as_py()!r} and the other values do not settle {question}. "
            f"{fix}, or {as_text_advice(column.name)}."
        )


def _cast(text: pa.Array, column: TextColumn) -> pa.Array:
    dtype, kinds = column.dtype, column.kinds
    if kinds & (kind.TEXT | kind.PADDED) and not is_bytes(dtype):
        text = pc.ascii_trim_whitespace(text)
    if column.null_words:
        is_null = pc.is_in(text, pa.array(column.null_words, text.type))
        text = pc.if_else(is_null, pa.scalar(None, text.type), text)
    if is_bytes(dtype):
        return text.cast(dtype)
    if dtype == pa.bool_():
        return text.cast(dtype) if not kinds & kind.TEXT else booleans_of(text)
    if pa.types.is_temporal(dtype):
        text = _in_iso_form(text, bool(column.day_first)) if kinds & kind.NOT_ISO else text
    elif column.decimal == "," or (column.decimal and kinds & kind.COMMA):
        text = _with_decimal_points(text, column.decimal)
    if pa.types.is_null(dtype):
        _require(pc.is_null(text))
        return pa.nulls(len(text))
    if pa.types.is_integer(dtype) and not column.is_parsed_as_integers:
        # pyarrow takes 0x10 for 16, but neither +5 nor 5.0 for 5.
        _require(pc.match_substring_regex(text, r"^[+-]?\d+(\.0*)?$"))
        text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
    values = cast_array(text, dtype)
    if pa.types.is_floating(dtype):
        # pyarrow turns what is too large into infinity.
        infinite = text.filter(pc.is_inf(values.cast(pa.float64())))
        _require(pc.match_substring(infinite, "inf", ignore_case=True))
    return values


def _require(conditions: pa.Array) -> None:
    if conditions.false_count:
        raise ValueError("a value does not fit")


def _first_misfit(text: pa.Array, column: TextColumn) -> int:
    low, high = 0, len(text)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _cast(text[low:middle], column)
            low = middle
        except ValueError:
            high = middle
    return low


def misfit(place: str, column: TextColumn, value: str) -> HeadraceError:
    """The error for a value that its column's type cannot hold."""
    return HeadraceError(
        f"{place}, column {column.name!r}: {shortened(value)!r} does not fit the type {column.dtype}. "
        f"Correct the value.{null_advice(value)} Unless a fitted workflow or model needs this type, "
        f"you can {as_text_advice(column.name)}."
    )


def shortened(value: str) -> str:
    return value if len(value) <= _CHARACTERS_SHOWN else value[:_CHARACTERS_SHOWN] + "..."


def dtypes_advice(name: str, dtype: str) -> str:
    """The argument and the flag that give a column a type."""
    return f"dtypes={{{name!r}: {dtype!r}}} (--dtypes {shlex.quote(f'{name}={dtype}')})"


def null_advice(value: str) -> str:
    """A sentence on reading a short value as null, after a space."""
    if "," in value or len(value) > _CHARACTERS_SHOWN:
        return ""
    return f" If it means no value, give null_words={[value]!r} (--null-words={shlex.quote(value)})."


def as_text_advice(name: str) -> str:
    return f"keep the text with {dtypes_advice(name, 'string')}"


def _with_decimal_points(text: pa.Array, mark: str) -> pa.Array:
    """Without the marks that group digits, which must be followed by three."""
    grouping = "." if mark == "," else ","
    is_grouped = pc.match_substring_regex(text, rf"^-?[1-9]\d{{0,2}}([{grouping}]\d{{3}})+([{mark}]\d+)?$")
    if pc.and_not(pc.match_substring(text, grouping), is_grouped).true_count:
        raise ValueError("a mark is misplaced")
    return pc.replace_substring(pc.replace_substring(text, grouping, ""), ",", ".")


def _in_iso_form(text: pa.Array, day_first: bool) -> pa.Array:
    text = pc.replace_substring(text.cast(pa.string()), " UTC", "Z")
    first, second, third, hour, rest, half = pc.extract_regex(text, _LOCAL_DATE).flatten()
    is_year_first = pc.equal(pc.utf8_length(first), 4)
    year = pc.if_else(is_year_first, first, third)
    century = pc.if_else(pc.less_equal(year.cast(pa.int32()), _LAST_YEAR_OF_THIS_CENTURY), "20", "19")
    year = pc.if_else(pc.equal(pc.utf8_length(year), 2), _joined(century, year), year)
    month = pc.if_else(is_year_first, second, second if day_first else first)
    day = pc.if_else(is_year_first, third, first if day_first else second)

    has_time = pc.not_equal(hour, "")
    hours = pc.if_else(has_time, hour, "0").cast(pa.int32())
    hours = pc.if_else(pc.and_(pc.not_equal(half, ""), pc.equal(hours, 12)), 0, hours)
    hours = pc.add(hours, pc.if_else(pc.equal(half, "PM"), 12, 0)).cast(pa.string())
    time = pc.if_else(has_time, _joined(" ", _two_digits(hours), rest), "")
    return pc.coalesce(_joined(year, "-", _two_digits(month), "-", _two_digits(day), time), text)


def _two_digits(numbers: pa.Array) -> pa.Array:
    return pc.utf8_lpad(numbers, 2, "0")


def _joined(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
