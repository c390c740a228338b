"""Values from their text, by pyarrow. Both readers end here, so they agree."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from headrace.formats.csv import kinds as kind
from headrace.formats.csv.columns import CsvColumn
from headrace.formats.csv.parts import Part, misfit
from headrace.table.dtypes import is_bytes


def cast_text(text: pa.Array, column: CsvColumn, parts: Sequence[Part], first_row: int = 0) -> pa.Array:
    """`text`, which is the rows of `parts` from `first_row` on, in the column's type."""
    try:
        return _cast(text, column)
    except ValueError:
        row = _first_misfit(text, column)
        value = text[row].as_buffer().to_pybytes().decode(errors="replace")
        raise misfit(parts, first_row + row, column, value) from None


def _cast(text: pa.Array, column: CsvColumn) -> pa.Array:
    dtype = column.dtype
    if is_bytes(dtype):
        return text.cast(dtype)
    if column.kinds & kind.TEXT:
        text = pc.ascii_trim_whitespace(text)
    if column.kinds & (kind.NULL_WORD | kind.TEXT):
        is_null = pc.is_in(text, pa.array(kind.NULL_WORDS, text.type))
        text = pc.if_else(is_null, pa.scalar(None, text.type), text)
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
