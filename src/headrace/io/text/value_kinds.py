"""What kind of value a piece of text spells: an integer, a decimal, a date, a word for null, and so on.

Kinds are bits, so the kinds of a column are the union of those of its values. The functions are compiled,
and the text that they are given ends in `PADDING` bytes.
"""

import numpy as np
import pyarrow as pa

from headrace.kernels.cpu.fields import MINUS, PADDING, QUOTE, ZERO
from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load8, load64

EMPTY = 1 << 0
NULL_WORD = 1 << 1
BOOLEAN = 1 << 2
TEXT = 1 << 3
UNDECIDED = 1 << 4
PADDED = 1 << 5  # Spaces around a value that is not text.
TEXT_NULL = 1 << 6  # One of NULLS_AMONG_TEXT.

INTEGER = 1 << 7
NEGATIVE = 1 << 8  # This and the next two come with INTEGER.
BEYOND_FLOAT64 = 1 << 9
BEYOND_INT64 = 1 << 10
DECIMAL = 1 << 11
BARE_EXPONENT = 1 << 12  # 12345e67, which may as well be hexadecimal.
COMMA = 1 << 13
DOTTED = 1 << 14  # 1.234.567, which may as well be a version.
SURE_POINT = 1 << 15  # 0.5 and 1,234,567 allow one decimal mark. 1.234 and 1,234 allow either.
SURE_COMMA = 1 << 16

DATE = 1 << 17
LOCAL_TIME = 1 << 18
ZONED_TIME = 1 << 19
NANOSECONDS = 1 << 20
DISTANT_YEAR = 1 << 21  # Outside the years that nanoseconds reach.
NOT_ISO = 1 << 22
YEAR_LAST = 1 << 23  # This and the next three come with NOT_ISO.
SHORT_YEAR = 1 << 24
SURE_DAY_FIRST = 1 << 25
SURE_MONTH_FIRST = 1 << 26

# No word of any language, and no country's code. The survey looks for them in fields of up to four bytes.
NULLS_AMONG_TEXT = ("NULL", "null", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "\\N")
# None may end in a digit, which is how the kernels tell them from integers.
NULL_WORDS: tuple[str, ...] = (*NULLS_AMONG_TEXT, "NA", "na", "Null", "None", "none", "NAN", "NaT", "-", "?")
NULL_WORDS += ("#DIV/0!", "#VALUE!", "#NUM!", "#REF!")


_NULL_TEXT = NULL_WORD | TEXT_NULL
_KIND_OF_WORD = {
    **dict.fromkeys(NULL_WORDS, NULL_WORD),
    **dict.fromkeys(NULLS_AMONG_TEXT, _NULL_TEXT),
    **dict.fromkeys(("true", "True", "TRUE", "false", "False", "FALSE"), BOOLEAN),
    **dict.fromkeys(("inf", "Inf", "INF", "Infinity"), DECIMAL),
}
_WORDS = np.array([(int.from_bytes(word.encode(), "little"), kind) for word, kind in _KIND_OF_WORD.items()])
_POINT, _COMMA, _PLUS, _SPACE, _SLASH, _LOWER_E, _UPPER_E = b".,+ /eE"
_LARGEST_FLOAT_DIGITS = 17976931348623157


_DAYS_IN_MONTH = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_COLON, _A, _M, _P, _T, _Z = b":AMPTZ"
_UTC = int.from_bytes(b" UTC", "big")


def kinds_of_each(strings: pa.Array) -> Array:
    """The kind of each string. That of a null is EMPTY."""
    return _kinds_of_strings(*_buffers(strings.fill_null("")), False)


def kinds_of_all(strings: pa.Array) -> int:
    """The union of the kinds of the strings that are not null, as far as the first that is TEXT."""
    return int(np.bitwise_or.reduce(_kinds_of_strings(*_buffers(strings.drop_null()), True)))


def _buffers(strings: pa.Array) -> tuple[Bytes, Array]:
    _, offsets, data = strings.buffers()
    text = np.concatenate([np.frombuffer(data or b"", np.uint8), np.zeros(PADDING, np.uint8)])
    return text, np.frombuffer(offsets, np.int32)[strings.offset :][: len(strings) + 1].astype(np.int64)


@compiled
def _kinds_of_strings(text: Bytes, offsets: Array, stops_at_text: bool) -> Array:
    kinds = np.zeros(max(len(offsets) - 1, 0), np.int64)
    for row in range(len(kinds)):
        kinds[row] = _padded_kind(text, offsets[row], offsets[row + 1])
        if stops_at_text and kinds[row] & TEXT:
            break
    return kinds


@compiled
def _first_bytes(count: int) -> int:
    """A mask of up to eight bytes. One shift by 64 would be undefined."""
    return (1 << (4 * count) << (4 * count)) - 1


@compiled
def short_integer_kind(word: int, length: int) -> int:
    """Without a branch, the kind of an empty field or of an integer that fits in `word`; else UNDECIDED."""
    negative = word & 0xFF == MINUS
    digits = (word >> 8 * negative) ^ 0x3030303030303030
    above_nine = ((digits + 0x7676767676767676) | digits) >> 7 & 0x0101010101010101
    count = max(min(length, 8) - negative, 0)
    is_unpadded = (digits & 0xFF != 0) | (length == 1)
    is_integer = (above_nine & _first_bytes(count) == 0) & (count > 0) & (length <= 8) & is_unpadded
    kind = INTEGER + negative * NEGATIVE if is_integer else UNDECIDED
    return kind if length else EMPTY


@compiled
def is_text_null(text: Bytes, start: int, length: int) -> bool:
    quotes = load8(text, start) == QUOTE
    return (
        0 < length - 2 * quotes <= 4
        and _word_kind(text, start + quotes, start + length - quotes) == _NULL_TEXT
    )


@compiled
def kind_of(text: Bytes, start: int, stop: int) -> int:
    """The kind of a CSV field, which may be quoted."""
    quotes = stop > start and load8(text, start) == QUOTE
    return _padded_kind(text, start + quotes, stop - quotes)


@compiled
def _padded_kind(text: Bytes, start: int, stop: int) -> int:
    if start == stop:
        return EMPTY
    length = stop - start
    while start < stop and load8(text, start) == _SPACE:
        start += 1
    while start < stop and load8(text, stop - 1) == _SPACE:
        stop -= 1
    found = _bare_kind(text, start, stop) if start < stop else NULL_WORD
    return found if stop - start == length else found & ~TEXT_NULL | PADDED


@compiled
def _bare_kind(text: Bytes, start: int, stop: int) -> int:
    negative = load8(text, start) == MINUS and stop - start > 1
    first = start + negative
    at = _after_digits(text, first, stop)
    following = load8(text, at) if at < stop else 0
    if at == first and following != _POINT:
        kind = _word_kind(text, first, stop)
        return TEXT if negative and not kind & DECIMAL else kind
    if at > first and not negative and following in (MINUS, _SLASH, _POINT):
        kind = _time_kind(text, start, stop)
        if kind != TEXT:
            return kind
    if at - first > 1 and load8(text, first) == ZERO:
        return TEXT
    if at == stop:
        return _integer_kind(text, first, stop, negative)
    if following in (_COMMA, _POINT) and 1 <= at - first <= 3 and load8(text, first) != ZERO:
        kind = _grouped_kind(text, at, stop)
        if kind != TEXT:
            return kind
    kind = _decimal_kind(text, first, at, stop)
    if kind == DECIMAL and following in (_COMMA, _POINT):
        return DECIMAL | SURE_POINT if following == _POINT else COMMA | SURE_COMMA
    return kind


@compiled
def _grouped_kind(text: Bytes, at: int, stop: int) -> int:
    """After the first digits: groups of three behind one mark, and perhaps a fraction behind the other."""
    mark, groups = load8(text, at), 0
    while at < stop and load8(text, at) == mark and _after_digits(text, at + 1, stop) == at + 4:
        at, groups = at + 4, groups + 1
    if not 1 <= groups <= 4:  # More would not be exact as a float.
        return TEXT
    if at == stop:
        if groups == 1:
            return COMMA if mark == _COMMA else DECIMAL
        return COMMA | SURE_POINT if mark == _COMMA else DOTTED
    if load8(text, at) == _COMMA + _POINT - mark and at + 1 < stop == _after_digits(text, at + 1, stop):
        return COMMA | DECIMAL | SURE_POINT if mark == _COMMA else COMMA | SURE_COMMA
    return TEXT


@compiled
def _word_kind(text: Bytes, start: int, stop: int) -> int:
    if stop - start <= 8:
        word = load64(text, start) & _first_bytes(stop - start)
        for index in range(len(_WORDS)):
            if _WORDS[index, 0] == word:
                return int(_WORDS[index, 1])
    return TEXT


@compiled
def _integer_kind(text: Bytes, start: int, stop: int, negative: bool) -> int:
    if negative and load8(text, start) == ZERO:
        return DECIMAL  # Only a float has a negative zero.
    kind = INTEGER + negative * NEGATIVE
    if stop - start < 16:
        return kind
    if stop - start > 20:
        return TEXT
    # The magnitude is 100 * hundreds + rest, so that nothing overflows.
    hundreds, rest = _number_at(text, start, stop - start - 2), _number_at(text, stop - 2, 2)
    if (hundreds, rest) <= (2**53 // 100, 2**53 % 100):
        return kind
    if (hundreds, rest) <= (92233720368547758, 7 + negative):
        return kind | BEYOND_FLOAT64
    if (hundreds, rest) <= (184467440737095516, 15) and not negative:
        return kind | BEYOND_FLOAT64 | BEYOND_INT64
    return TEXT


@compiled
def _decimal_kind(text: Bytes, start: int, point: int, stop: int) -> int:
    has_point = load8(text, point) in (_POINT, _COMMA)
    end = _after_digits(text, point + 1, stop) if has_point else point
    if end - start == has_point or (load8(text, point) == _COMMA and end == point + 1):
        return TEXT
    if end == stop:
        return DECIMAL if stop - start < 300 or _fits_float64(text, start, point, end, 0) else TEXT
    sign = load8(text, end + 1)
    has_sign = sign in (MINUS, _PLUS)
    first = end + 1 + has_sign
    exponent = _number_at(text, first, stop - first) if 0 < stop - first <= 4 else -1
    if exponent < 0 or load8(text, end) not in (_LOWER_E, _UPPER_E):
        return TEXT
    if not _fits_float64(text, start, point, end, -exponent if sign == MINUS else exponent):
        return TEXT
    return DECIMAL if has_point or has_sign else BARE_EXPONENT


@compiled
def _fits_float64(text: Bytes, start: int, point: int, end: int, exponent: int) -> bool:
    """Whether the number would become neither infinite nor, wrongly, zero."""
    leading, taken, power = 0, 0, exponent + point - start - 1
    for at in range(start, end):
        if at != point and taken < 17:
            leading = leading * 10 + load8(text, at) - ZERO
            taken += leading != 0
            power -= leading == 0
    for _ in range(taken, 17):
        leading *= 10
    return leading == 0 or (-324, 3 * 10**16) <= (power, leading) <= (308, _LARGEST_FLOAT_DIGITS)


@compiled
def _time_kind(text: Bytes, start: int, stop: int) -> int:
    """Three numbers with one of `-/.` between them and the year at either end, and then perhaps a time."""
    first_end = _after_digits(text, start, stop)
    second_end = _after_digits(text, first_end + 1, stop)
    mark, end = load8(text, first_end), _after_digits(text, second_end + 1, stop)
    lengths = first_end - start, second_end - first_end - 1, end - second_end - 1
    if second_end >= stop or load8(text, second_end) != mark or not 1 <= lengths[1] <= 2 or max(lengths) > 4:
        return TEXT
    first, second = _number_at(text, start, lengths[0]), _number_at(text, first_end + 1, lengths[1])
    third = _number_at(text, second_end + 1, lengths[2])
    if lengths[0] == 4 and 1 <= lengths[2] <= 2:
        is_padded = lengths[1] + lengths[2] == 4
        if not _is_date(first, second, third) or not (is_padded or mark == _SLASH):
            return TEXT
        year, found = first, 0 if mark == MINUS else NOT_ISO
    elif lengths[0] <= 2 and (lengths[2] == 4 or (lengths[2] == 2 and mark == _SLASH)):
        year = third if lengths[2] == 4 else 2000 + third
        day_first = _is_date(year, second, first)
        month_first = _is_date(year, first, second) and mark != _POINT
        if not (day_first or month_first):
            return TEXT
        found = NOT_ISO | YEAR_LAST | SHORT_YEAR * (lengths[2] == 2)
        found |= SURE_DAY_FIRST * (not month_first) | SURE_MONTH_FIRST * (not day_first)
    else:
        return TEXT
    found |= 0 if 1678 <= year <= 2261 else DISTANT_YEAR
    if end == stop:
        return found | DATE
    clock = _clock_kind(text, end + 1, stop, found == found & DISTANT_YEAR)
    return found | clock if clock != TEXT and load8(text, end) in (_SPACE, _T) else TEXT


@compiled
def _is_date(year: int, month: int, day: int) -> bool:
    leap_day = month == 2 and year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    return year >= 1 and 1 <= month <= 12 and bool(1 <= day <= _DAYS_IN_MONTH[month] + leap_day)


@compiled
def _clock_kind(text: Bytes, start: int, stop: int, may_have_zone: bool) -> int:
    """23:59, then perhaps :59 and a fraction, and then AM or PM, or a zone."""
    at = _after_digits(text, start, stop)
    if not 1 <= at - start <= 2 or not _is_sixtieth(text, at, stop):
        return TEXT
    hours, found, at = _number_at(text, start, at - start), NOT_ISO * (at - start == 1), at + 3
    if _is_sixtieth(text, at, stop):
        at += 3
        if at < stop and load8(text, at) == _POINT:
            digits = _after_digits(text, at + 1, stop) - at - 1
            if not 1 <= digits <= 9:
                return TEXT
            at, found = at + 1 + digits, found | NANOSECONDS * (digits > 6)
    if at + 2 + (load8(text, at) == _SPACE) == stop and load8(text, stop - 1) == _M:
        is_half_day = load8(text, stop - 2) in (_A, _P) and 1 <= hours <= 12
        return found | LOCAL_TIME | NOT_ISO if is_half_day else TEXT
    if hours >= 24:
        return TEXT
    if at == stop:
        return found | LOCAL_TIME
    zone = _zone_kind(text, at, stop)
    return found | zone if zone != TEXT and may_have_zone and not found & NOT_ISO else TEXT


@compiled
def _is_sixtieth(text: Bytes, at: int, stop: int) -> bool:
    return at + 3 <= stop and load8(text, at) == _COLON and 0 <= _number_at(text, at + 1, 2) < 60


@compiled
def _zone_kind(text: Bytes, at: int, stop: int) -> int:
    """Z, UTC after a space, +01, +0100 or +01:00."""
    length, lead = stop - at, load8(text, at)
    if lead in (_PLUS, MINUS) and length in (3, 5, 6) and 0 <= _number_at(text, at + 1, 2) < 24:
        has_minutes = 0 <= _number_at(text, stop - 2, 2) < 60 and (
            length < 6 or load8(text, at + 3) == _COLON
        )
        return ZONED_TIME if has_minutes else TEXT
    word = 0
    for place in range(at, at + min(length, 5)):
        word = word << 8 | load8(text, place)
    return ZONED_TIME if word == _Z else ZONED_TIME | NOT_ISO if word == _UTC else TEXT


@compiled
def _after_digits(text: Bytes, at: int, stop: int) -> int:
    while at < stop and ZERO <= load8(text, at) <= ZERO + 9:
        at += 1
    return at


@compiled
def _number_at(text: Bytes, start: int, digits: int) -> int:
    """The value of so many digits, or -1 if there is anything else among them."""
    value = 0
    for at in range(start, start + digits):
        digit = load8(text, at) - ZERO
        if not 0 <= digit <= 9:
            return -1
        value = value * 10 + digit
    return value
