"""Values from their text, by pyarrow. Both readers end here, so they agree."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.io.casting import booleans_of
from headrace.io.text.csv import kinds as kind
from headrace.io.text.csv.columns import CsvColumn
from headrace.io.text.csv.conventions import in_iso_form, with_decimal_points
from headrace.io.text.csv.parts import BlockRows, misfit, place_of
from headrace.table.dtypes import is_bytes, is_numeric


def cast_text(text: pa.Array, column: CsvColumn, parts: Sequence[BlockRows], first_row: int = 0) -> pa.Array:
    """`text`, which is the rows of `parts` from `first_row` on, in the column's type."""
    _refuse_doubt(text, column, parts, first_row)
    try:
        return _cast(text, column)
    except ValueError:
        row = _first_misfit(text, column)
        value = text[row].as_buffer().to_pybytes().decode(errors="replace")
        raise misfit(parts, first_row + row, column, value) from None


def _refuse_doubt(text: pa.Array, column: CsvColumn, parts: Sequence[BlockRows], first_row: int) -> None:
    """Only as values are read, so that a column which nobody uses needs no answer."""
    if column.decimal is None and is_numeric(column.dtype):
        pattern, question = "[.,]", "whether the decimal mark is a comma or a point"
        answers = "decimal=',' or decimal='.' (--decimal)"
    elif column.day_first is None and pa.types.is_temporal(column.dtype):
        pattern, question = r"^\s*\d\d?[-/.]", "whether the day or the month comes first"
        answers = "day_first=True or False (--day-first, --month-first)"
    else:
        return
    if (row := pc.index(pc.match_substring_regex(text, pattern), True).as_py()) >= 0:
        raise HeadraceError(
            f"{place_of(parts, first_row + row, column)}: {text[row].as_py()!r} and the other values do not "
            f"settle {question}. Give {answers}, or keep the text with dtypes={{{column.name!r}: 'string'}}."
        )


def _cast(text: pa.Array, column: CsvColumn) -> pa.Array:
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
        text = in_iso_form(text, bool(column.day_first)) if kinds & kind.NOT_ISO else text
    elif column.decimal == "," or (column.decimal and kinds & kind.COMMA):
        text = with_decimal_points(text, column.decimal)
    if pa.types.is_null(dtype):
        _require(pc.is_null(text))
        return pa.nulls(len(text))
    if pa.types.is_integer(dtype) and not column.is_parsed_as_integers:
        # pyarrow takes 0x10 for 16, but neither +5 nor 5.0 for 5.
        _require(pc.match_substring_regex(text, r"^[+-]?\d+(\.0*)?$"))
        text = pc.replace_substring_regex(text, r"^\+|\.0*$", "")
    values = text.cast(dtype)
    if pa.types.is_floating(dtype):
        # pyarrow turns what is too large into infinity.
        infinite = text.filter(pc.is_inf(values.cast(pa.float64())))
        _require(pc.match_substring(infinite, "inf", ignore_case=True))
    return values


def _require(conditions: pa.Array) -> None:
    if conditions.false_count:
        raise ValueError("a value does not fit")


def _first_misfit(text: pa.Array, column: CsvColumn) -> int:
    low, high = 0, len(text)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _cast(text[low:middle], column)
            low = middle
        except ValueError:
            high = middle
    return low
