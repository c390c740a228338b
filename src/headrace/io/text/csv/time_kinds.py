"""The kind of a field that may be a date, with or without a time."""

import numpy as np

from headrace.io.text.csv import kinds as kind
from headrace.io.text.csv.digits import after_digits, number_at
from headrace.kernels.cpu.fields import MINUS
from headrace.kernels.cpu.primitives import Bytes, compiled, load8

_DAYS_IN_MONTH = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_POINT, _PLUS, _COLON, _SPACE, _SLASH, _A, _M, _P, _T, _Z = b".+: /AMPTZ"
_UTC = int.from_bytes(b" UTC", "big")


@compiled
def time_kind(text: Bytes, start: int, stop: int) -> int:
    """Three numbers with one of `-/.` between them and the year at either end, and then perhaps a time."""
    first_end = after_digits(text, start, stop)
    second_end = after_digits(text, first_end + 1, stop)
    mark, end = load8(text, first_end), after_digits(text, second_end + 1, stop)
    lengths = first_end - start, second_end - first_end - 1, end - second_end - 1
    if second_end >= stop or load8(text, second_end) != mark or not 1 <= lengths[1] <= 2 or max(lengths) > 4:
        return kind.TEXT
    first, second = number_at(text, start, lengths[0]), number_at(text, first_end + 1, lengths[1])
    third = number_at(text, second_end + 1, lengths[2])
    if lengths[0] == 4 and 1 <= lengths[2] <= 2:
        is_padded = lengths[1] + lengths[2] == 4
        if not _is_date(first, second, third) or not (is_padded or mark == _SLASH):
            return kind.TEXT
        year, found = first, 0 if mark == MINUS else kind.NOT_ISO
    elif lengths[0] <= 2 and (lengths[2] == 4 or (lengths[2] == 2 and mark == _SLASH)):
        year = third if lengths[2] == 4 else 2000 + third
        day_first = _is_date(year, second, first)
        month_first = _is_date(year, first, second) and mark != _POINT
        if not (day_first or month_first):
            return kind.TEXT
        found = kind.NOT_ISO | kind.YEAR_LAST | kind.SHORT_YEAR * (lengths[2] == 2)
        found |= kind.SURE_DAY_FIRST * (not month_first) | kind.SURE_MONTH_FIRST * (not day_first)
    else:
        return kind.TEXT
    found |= 0 if 1678 <= year <= 2261 else kind.DISTANT_YEAR
    if end == stop:
        return found | kind.DATE
    clock = _clock_kind(text, end + 1, stop, found == found & kind.DISTANT_YEAR)
    return found | clock if clock != kind.TEXT and load8(text, end) in (_SPACE, _T) else kind.TEXT


@compiled
def _is_date(year: int, month: int, day: int) -> bool:
    leap_day = month == 2 and year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    return year >= 1 and 1 <= month <= 12 and bool(1 <= day <= _DAYS_IN_MONTH[month] + leap_day)


@compiled
def _clock_kind(text: Bytes, start: int, stop: int, may_have_zone: bool) -> int:
    """23:59, then perhaps :59 and a fraction, and then AM or PM, or a zone."""
    at = after_digits(text, start, stop)
    if not 1 <= at - start <= 2 or not _is_sixtieth(text, at, stop):
        return kind.TEXT
    hours, found, at = number_at(text, start, at - start), kind.NOT_ISO * (at - start == 1), at + 3
    if _is_sixtieth(text, at, stop):
        at += 3
        if at < stop and load8(text, at) == _POINT:
            digits = after_digits(text, at + 1, stop) - at - 1
            if not 1 <= digits <= 9:
                return kind.TEXT
            at, found = at + 1 + digits, found | kind.NANOSECONDS * (digits > 6)
    if at + 2 + (load8(text, at) == _SPACE) == stop and load8(text, stop - 1) == _M:
        is_half_day = load8(text, stop - 2) in (_A, _P) and 1 <= hours <= 12
        return found | kind.LOCAL_TIME | kind.NOT_ISO if is_half_day else kind.TEXT
    if hours >= 24:
        return kind.TEXT
    if at == stop:
        return found | kind.LOCAL_TIME
    zone = _zone_kind(text, at, stop)
    return found | zone if zone != kind.TEXT and may_have_zone and not found & kind.NOT_ISO else kind.TEXT


@compiled
def _is_sixtieth(text: Bytes, at: int, stop: int) -> bool:
    return at + 3 <= stop and load8(text, at) == _COLON and 0 <= number_at(text, at + 1, 2) < 60


@compiled
def _zone_kind(text: Bytes, at: int, stop: int) -> int:
    """Z, UTC after a space, +01, +0100 or +01:00."""
    length, lead = stop - at, load8(text, at)
    if lead in (_PLUS, MINUS) and length in (3, 5, 6) and 0 <= number_at(text, at + 1, 2) < 24:
        has_minutes = 0 <= number_at(text, stop - 2, 2) < 60 and (length < 6 or load8(text, at + 3) == _COLON)
        return kind.ZONED_TIME if has_minutes else kind.TEXT
    word = 0
    for place in range(at, at + min(length, 5)):
        word = word << 8 | load8(text, place)
    return kind.ZONED_TIME if word == _Z else kind.ZONED_TIME | kind.NOT_ISO if word == _UTC else kind.TEXT
