"""The kind of a field, in compiled code."""

import numpy as np

from headrace.io.text.csv.digits import after_digits, number_at
from headrace.io.text.csv.kinds import (
    BARE_EXPONENT,
    BEYOND_FLOAT64,
    BEYOND_INT64,
    BOOLEAN,
    COMMA,
    DECIMAL,
    DOTTED,
    EMPTY,
    INTEGER,
    NEGATIVE,
    NULL_WORD,
    NULL_WORDS,
    NULLS_AMONG_TEXT,
    PADDED,
    SURE_COMMA,
    SURE_POINT,
    TEXT,
    TEXT_NULL,
    UNDECIDED,
)
from headrace.io.text.csv.time_kinds import time_kind
from headrace.kernels.cpu.fields import MINUS, QUOTE, ZERO
from headrace.kernels.cpu.primitives import Bytes, compiled, load8, load64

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
    if stop > start and load8(text, start) == QUOTE:
        start, stop = start + 1, stop - 1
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
    at = after_digits(text, first, stop)
    following = load8(text, at) if at < stop else 0
    if at == first and following != _POINT:
        kind = _word_kind(text, first, stop)
        return TEXT if negative and not kind & DECIMAL else kind
    if at > first and not negative and following in (MINUS, _SLASH, _POINT):
        kind = time_kind(text, start, stop)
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
    while at < stop and load8(text, at) == mark and after_digits(text, at + 1, stop) == at + 4:
        at, groups = at + 4, groups + 1
    if not 1 <= groups <= 4:  # More would not be exact as a float.
        return TEXT
    if at == stop:
        if groups == 1:
            return COMMA if mark == _COMMA else DECIMAL
        return COMMA | SURE_POINT if mark == _COMMA else DOTTED
    if load8(text, at) == _COMMA + _POINT - mark and at + 1 < stop == after_digits(text, at + 1, stop):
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
    hundreds, rest = number_at(text, start, stop - start - 2), number_at(text, stop - 2, 2)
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
    end = after_digits(text, point + 1, stop) if has_point else point
    if end - start == has_point or (load8(text, point) == _COMMA and end == point + 1):
        return TEXT
    if end == stop:
        return DECIMAL if stop - start < 300 or _fits_float64(text, start, point, end, 0) else TEXT
    sign = load8(text, end + 1)
    has_sign = sign in (MINUS, _PLUS)
    first = end + 1 + has_sign
    exponent = number_at(text, first, stop - first) if 0 < stop - first <= 4 else -1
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
