"""What kind of value a field holds. Kinds are bits, and a column's are those of all its fields."""

import numpy as np

from headrace.kernels.cpu.fields import MINUS, QUOTE, ZERO
from headrace.kernels.cpu.primitives import Bytes, compiled, load8, load64

EMPTY = 1 << 0
NULL_WORD = 1 << 1
BOOLEAN = 1 << 2
INTEGER = 1 << 3
NEGATIVE = 1 << 4  # This and the next two come with INTEGER.
BEYOND_FLOAT64 = 1 << 5
BEYOND_INT64 = 1 << 6
DECIMAL = 1 << 7
BARE_EXPONENT = 1 << 8  # 12345e67, which may as well be hexadecimal.
DECIMAL_COMMA = 1 << 9
DATE = 1 << 10
LOCAL_TIME = 1 << 11
ZONED_TIME = 1 << 12
NANOSECONDS = 1 << 13
DISTANT_YEAR = 1 << 14  # Outside the years that nanoseconds reach.
TEXT = 1 << 15
UNDECIDED = 1 << 16

# None may end in a digit, which is how the kernels tell them from integers.
NULL_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "Null", "null", "None", "NaN", "NAN", "nan", "\\N")

_KIND_OF_WORD = {
    **dict.fromkeys(NULL_WORDS, NULL_WORD),
    **dict.fromkeys(("true", "True", "TRUE", "false", "False", "FALSE"), BOOLEAN),
    **dict.fromkeys(("inf", "Inf", "INF", "Infinity"), DECIMAL),
}
_WORDS = np.array([(int.from_bytes(word.encode(), "little"), kind) for word, kind in _KIND_OF_WORD.items()])
_DAYS_IN_MONTH = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_POINT, _COMMA, _PLUS, _COLON, _SPACE, _LOWER_E, _UPPER_E, _UPPER_T, _UPPER_Z = b".,+: eETZ"
_LARGEST_FLOAT_DIGITS = 17976931348623157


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
def _after_digits(text: Bytes, at: int, stop: int) -> int:
    while at < stop and ZERO <= load8(text, at) <= ZERO + 9:
        at += 1
    return at


@compiled
def kind_of(text: Bytes, start: int, stop: int) -> int:
    if stop > start and load8(text, start) == QUOTE:
        start, stop = start + 1, stop - 1
    if start == stop:
        return EMPTY
    negative = load8(text, start) == MINUS
    first = start + negative
    at = _after_digits(text, first, stop)
    following = load8(text, at) if at < stop else 0
    if at == first and following != _POINT:
        kind = _word_kind(text, first, stop)
        return TEXT if negative and kind != DECIMAL else kind
    if following == MINUS and at - start == 4 and not negative:
        return _time_kind(text, start, stop)
    if at - first > 1 and load8(text, first) == ZERO:
        return TEXT
    if at == stop:
        return _integer_kind(text, first, stop, negative)
    if following == _COMMA:
        return DECIMAL_COMMA if at + 1 < stop == _after_digits(text, at + 1, stop) else TEXT
    return _decimal_kind(text, first, at, stop)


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
    hundreds, rest = _number(text, start, stop - start - 2), _number(text, stop - 2, 2)
    if (hundreds, rest) <= (2**53 // 100, 2**53 % 100):
        return kind
    if (hundreds, rest) <= (92233720368547758, 7 + negative):
        return kind | BEYOND_FLOAT64
    if (hundreds, rest) <= (184467440737095516, 15) and not negative:
        return kind | BEYOND_FLOAT64 | BEYOND_INT64
    return TEXT


@compiled
def _decimal_kind(text: Bytes, start: int, point: int, stop: int) -> int:
    has_point = load8(text, point) == _POINT
    end = _after_digits(text, point + 1, stop) if has_point else point
    if end - start == has_point:
        return TEXT
    if end == stop:
        return DECIMAL if stop - start < 300 or _fits_float64(text, start, point, end, 0) else TEXT
    sign = load8(text, end + 1)
    has_sign = sign in (MINUS, _PLUS)
    first = end + 1 + has_sign
    exponent = _number(text, first, stop - first) if 0 < stop - first <= 4 else -1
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
def _number(text: Bytes, start: int, digits: int) -> int:
    """The value of so many digits, or -1 if there is anything else among them."""
    value = 0
    for at in range(start, start + digits):
        digit = load8(text, at) - ZERO
        if not 0 <= digit <= 9:
            return -1
        value = value * 10 + digit
    return value


@compiled
def _is_clock(text: Bytes, at: int) -> bool:
    hours, minutes = _number(text, at, 2), _number(text, at + 3, 2)
    return 0 <= hours < 24 and load8(text, at + 2) == _COLON and 0 <= minutes < 60


@compiled
def _time_kind(text: Bytes, start: int, stop: int) -> int:
    """ISO 8601: 2024-02-29, then perhaps 23:59, :59, a fraction, and Z or an offset such as +01:00."""
    year, month, day = _number(text, start, 4), _number(text, start + 5, 2), _number(text, start + 8, 2)
    if stop - start < 10 or load8(text, start + 7) != MINUS or year < 1 or not 1 <= month <= 12:
        return TEXT
    leap_day = month == 2 and year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if not 1 <= day <= _DAYS_IN_MONTH[month] + leap_day:
        return TEXT
    kind = 0 if 1678 <= year <= 2261 else DISTANT_YEAR
    if stop - start == 10:
        return kind | DATE
    at = start + 16
    if at > stop or load8(text, start + 10) not in (_SPACE, _UPPER_T) or not _is_clock(text, start + 11):
        return TEXT
    if at + 3 <= stop and load8(text, at) == _COLON and 0 <= _number(text, at + 1, 2) < 60:
        at += 3
        if at < stop and load8(text, at) == _POINT:
            digits = _after_digits(text, at + 1, stop) - at - 1
            if not 1 <= digits <= 9:
                return TEXT
            at, kind = at + 1 + digits, kind | NANOSECONDS * (digits > 6)
    if at == stop:
        return kind | LOCAL_TIME
    is_utc = at + 1 == stop and load8(text, at) == _UPPER_Z
    has_offset = at + 6 == stop and load8(text, at) in (_PLUS, MINUS) and _is_clock(text, at + 1)
    return kind | ZONED_TIME if is_utc or has_offset else TEXT
