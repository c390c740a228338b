"""`split_at`: dividing rows at a moment, to learn from the past and be tested on what follows."""

import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta, tzinfo
from fractions import Fraction
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from headrace.dataset import lazy_table_of
from headrace.distributed.world import is_later_rank
from headrace.errors import HeadraceError, unknown_column
from headrace.ops.conversion import numbers_of
from headrace.recipes.arguments import option
from headrace.recipes.checks import check_times
from headrace.recipes.splits import Split, rows_where
from headrace.table import Column, Numbers, Strings
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.casts import cast_array
from headrace.table.dtypes import is_decimal, is_numeric, is_text, is_time

_log = logging.getLogger(__name__)

Moment = str | float | date
"""A date, a time with or without a zone, or a number. Any of them may be text."""

_UP_TO_SECONDS = r"^(\d{4}).(\d\d).(\d\d(?:[T ]\d\d(?::\d\d){0,2})?).*"
_TYPED = re.compile(
    r"(?P<year>\d{4})[-/](?P<month>\d\d?)(?:[-/](?P<day>\d\d?))?"
    r"(?:[T ]+(?P<clock>\d\d?(?::\d\d){0,2})(?:[.,](?P<fraction>\d+))?)? *(?P<zone>Z|UTC|[+-][\d:]+)?",
    re.IGNORECASE,
)
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCH, _SECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(seconds=1)


@dataclass(frozen=True)
class TimeCut:
    """A moment, in the unit in which a column of times is stored. Text counts in seconds."""

    ticks: Fraction

    def side(self, times: Column, *, is_after: bool) -> Tensor:
        """Whether each time is before the moment, or else at it or later. A null is on neither side."""
        numbers = _as_numbers(times)
        values = numbers.values
        if values.is_floating_point():
            values, first = values.double(), float(self.ticks)
        else:
            values, first = values.long(), min(max(math.ceil(self.ticks), -(2**63)), 2**63 - 1)
        kept, present = values >= first if is_after else values < first, numbers.present()
        return kept if present is None else kept & present


class TimeSplit(NamedTuple):
    """The rows before a cut, and those from it on, each in their own order."""

    before: Split
    after: Split
    cut: TimeCut


def split_at_time(data: Split, time: str | None, moment: Moment, **instead: object) -> TimeSplit:
    """Divide `data` by its column `time`. `instead` has the arguments that cannot be given beside this.

    >>> from headrace.dataset import Dataset
    >>> days = Split(Dataset(pa.table({"day": [date(2024, 5, day) for day in (9, 7, 8)]})), "the log")
    >>> [part.dataset.num_rows for part in split_at_time(days, "day", "2024-05-08")[:2]]
    [1, 2]
    """
    flag, schema = option("split_at"), data.dataset.schema
    if time is None:
        raise HeadraceError(f"{flag} needs the time of each row. Name its column with {option('time')}.")
    if given := [name for name, value in instead.items() if value is not None]:
        raise HeadraceError(f"{flag} and {option(given[0])} both say which rows are held out. Keep one.")
    if time not in schema:
        raise unknown_column(time, schema.names, f"{data.origin}, but {option('time')} names it")
    check_times(data, time)
    text = moment.isoformat() if isinstance(moment, date) else str(moment).strip()
    cut = TimeCut(_ticks_of(text, data, time))

    def side(words: str, *, is_after: bool) -> Split:
        label = f"{words} {text}"
        rows = rows_where(data.dataset, label, time, lambda table: cut.side(table[time], is_after=is_after))
        if rows.num_rows == 0:
            raise HeadraceError(
                f"{flag} is {text}, which leaves no rows to {'test' if is_after else 'train'} on: "
                f"{_range_of(data, time)}. Give a time between the two."
            )
        return replace(data, dataset=rows, origin=f"{data.origin} {label}", first_row=0)

    before, after = side("before", is_after=False), side("from", is_after=True)
    missing = data.dataset.num_rows - before.dataset.num_rows - after.dataset.num_rows
    if missing and not is_later_rank():
        _log.warning("%s rows of %s lack %r, and are left out.", f"{missing:,}", data.origin, time)
    return TimeSplit(before, after, cut)


def as_instants(times: Column) -> Tensor:
    """Times of any type that `check_times` accepts, as float64 numbers in the same order."""
    return _as_numbers(times).values.double()


def _as_numbers(times: Column) -> Numbers:
    """Text gives the seconds that its clock shows, whatever its zone."""
    times = times.expanded()
    if not isinstance(times, Strings):
        return numbers_of(times)
    if is_decimal(times.dtype):
        return numbers_of(from_arrow(cast_array(to_arrow(times), pa.float64()), times.device))
    texts = pc.replace_substring_regex(to_arrow(times).cast(pa.string()), _UP_TO_SECONDS, r"\1-\2-\3")
    return numbers_of(from_arrow(texts.cast(pa.timestamp("s")).cast(pa.int64()), times.device))


def _ticks_of(text: str, data: Split, time: str) -> Fraction:
    dtype, typed = data.dataset.schema[time].dtype, _parsed(text)

    def refusal(wanted: str) -> HeadraceError:
        return HeadraceError(f"{option('split_at')} is {text}, but {_range_of(data, time)}. Give {wanted}.")

    if is_numeric(dtype) or is_decimal(dtype):
        if typed is not None:
            seconds = int(_seconds_of(*typed, UTC))
            raise refusal(f"a number in its own unit: in seconds since 1970, that moment is {seconds}")
        with suppress(ValueError, ZeroDivisionError, OverflowError):
            return Fraction(text) if math.isfinite(float(text)) else Fraction("")
        raise refusal("a number between the two")
    if not (is_time(dtype) or is_text(dtype)) or pa.types.is_time(dtype) or pa.types.is_duration(dtype):
        raise HeadraceError(
            f"{option('split_at')} cannot divide the rows by {time!r}, which is {dtype}. "
            f"Give {option('time')} a column of numbers, dates or timestamps."
        )
    if typed is None:
        raise refusal("a date or time such as 2024-05-09, '2024-05-09 13:00' or 2024-05-09T13:00+02:00")
    if pa.types.is_timestamp(dtype):
        zone = pa.scalar(0, pa.timestamp("s", dtype.tz or "UTC")).as_py().tzinfo
        return _seconds_of(*typed, zone) * _TICKS_PER_SECOND[dtype.unit]
    if pa.types.is_date(dtype):  # A day is the same day in every zone.
        seconds_in = _seconds_of(typed[0].replace(tzinfo=None), typed[1], UTC)
        return seconds_in / 86_400 if dtype == pa.date32() else seconds_in * 1000
    if typed[1]:
        raise refusal("whole seconds, or store the column as timestamps")
    clock = typed[0]
    if clock.tzinfo is not None:
        first = _parsed(str(_ends_of(data, time)[0]))
        clock = clock.astimezone((first and first[0].tzinfo) or UTC)
    return _seconds_of(clock.replace(tzinfo=None), typed[1], UTC)


def _parsed(text: str) -> tuple[datetime, Fraction] | None:
    """Up to the second, and the fraction of a second, which may be finer than a datetime's."""
    if not (found := _TYPED.fullmatch(text)):
        return None
    day = f"{found['year']}-{found['month']:0>2}-{found['day'] or 1:0>2}"
    clock = ":".join(part.zfill(2) for part in (found["clock"] or "0").split(":"))
    zone = (found["zone"] or "").upper().replace("UTC", "Z")
    try:
        return datetime.fromisoformat(f"{day}T{clock}{zone}"), Fraction(f"0.{found['fraction'] or 0}")
    except ValueError:
        return None


def _seconds_of(clock: datetime, fraction: Fraction, default_zone: tzinfo) -> Fraction:
    return (clock.replace(tzinfo=clock.tzinfo or default_zone) - _EPOCH) // _SECOND + fraction


def _ends_of(data: Split, time: str) -> tuple[object, object]:
    """The earliest and the latest time, or None twice."""
    with lazy_table_of(data.dataset.select([time])).scan() as scan:
        ends = list(
            scan.map("Finding the times", lambda table, _: pc.min_max(to_arrow(table[time].expanded())))
        )
    whole = pc.min_max(pa.array([each[end] for each in ends for end in ("min", "max")]))
    return _shown(whole["min"]), _shown(whole["max"])


def _shown(time: pa.Scalar) -> object:
    if time.is_valid and pa.types.is_timestamp(time.type):
        return re.sub(r"\.0+\b|\.0+(?=Z)", "", time.cast(pa.string()).as_py())
    return time.as_py()


def _range_of(data: Split, time: str) -> str:
    first, last = _ends_of(data, time)
    return f"{time!r} {'is empty' if first is None else f'runs from {first} to {last}'} in {data.origin}"
