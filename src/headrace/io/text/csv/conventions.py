"""Numbers and dates that are written differently from place to place: 1,5 and 1.234,5; 31/12/2024.

A column's own values settle its convention if any can be read only one way. Failing that, the other
columns of numbers do. Otherwise the user must: nothing is guessed.
"""

import pyarrow as pa
import pyarrow.compute as pc

from headrace.io.text.csv import kinds as kind

_LOCAL_DATE = (
    r"^(?P<first>\d+)[-/.](?P<second>\d+)[-/.](?P<third>\d+)"
    r"(?:[ T](?P<hour>\d+)(?P<rest>:[\d:.]+) ?(?P<half>[AP]M)?)?$"
)
_LAST_YEAR_OF_THIS_CENTURY = 68  # As strptime has it.


def decimal_mark(own: int, of_all_numbers: int, given: str | None) -> str | None:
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


def is_day_first(own: int, given: bool | None) -> bool | None:
    """None if it is in doubt. With a short year, 24/01/02 may also begin with that."""
    if given is not None or not own & kind.YEAR_LAST:
        return bool(given)
    sure = own & (kind.SURE_DAY_FIRST | kind.SURE_MONTH_FIRST)
    return (
        None if own & kind.SHORT_YEAR else {kind.SURE_DAY_FIRST: True, kind.SURE_MONTH_FIRST: False}.get(sure)
    )


def with_decimal_points(text: pa.Array, mark: str) -> pa.Array:
    """Without the marks that group digits, which must be followed by three."""
    grouping = "." if mark == "," else ","
    is_grouped = pc.match_substring_regex(text, rf"^-?[1-9]\d{{0,2}}([{grouping}]\d{{3}})+([{mark}]\d+)?$")
    if pc.and_not(pc.match_substring(text, grouping), is_grouped).true_count:
        raise ValueError("a mark is misplaced")
    return pc.replace_substring(pc.replace_substring(text, grouping, ""), ",", ".")


def in_iso_form(text: pa.Array, day_first: bool) -> pa.Array:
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
