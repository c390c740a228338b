"""The parts of timestamps and dates, in integer arithmetic on their device."""

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from headrace.kernels.buffers import upload
from headrace.table.column import Numbers

PARTS = ("year", "month", "day", "day_of_year", "weekday", "hour", "minute", "second")

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY = 86_400
# Time zones change their offset only on the quarter hour.
_QUARTER_HOUR = 900
_DAYS_FROM_YEAR_1_TO_1970 = 719_162
_DAYS_IN_400_YEARS = 146_097


def part_of(times: Numbers, part: str) -> Tensor:
    """In the column's own time zone. Monday is weekday 0, and the other parts of a date count from 1."""
    seconds = _local_seconds(times)
    if part in ("hour", "minute", "second"):
        length, count = {"hour": (3600, 24), "minute": (60, 60), "second": (1, 60)}[part]
        return seconds // length % count
    days = seconds // _DAY + _DAYS_FROM_YEAR_1_TO_1970
    if part == "weekday":
        return days % 7
    # The mean length of a year gives the right year or the one before it.
    years = days * 400 // _DAYS_IN_400_YEARS
    years += _days_in(years + 1) <= days
    day = days - _days_in(years)
    if part in ("year", "day_of_year"):
        return (years if part == "year" else day) + 1
    # With a February of 30 days, month m begins on day (367 * m + 5) // 12.
    february = _days_in(years + 1) - _days_in(years) - 337
    day += (day >= 31 + february) * (30 - february)
    month = (12 * day + 6) // 367
    return (month if part == "month" else day - (367 * month + 5) // 12) + 1


def _days_in(years: Tensor) -> Tensor:
    return years * 365 + years // 4 - years // 100 + years // 400


def _local_seconds(times: Numbers) -> Tensor:
    values = times.values.long() if times.valid is None else times.values.long() * times.valid
    if pa.types.is_date(times.dtype):
        return values * _DAY if pa.types.is_date32(times.dtype) else values // 1000
    seconds = values // _PER_SECOND[times.dtype.unit]
    if times.dtype.tz in (None, "UTC"):
        return seconds
    quarters, which = torch.unique(seconds // _QUARTER_HOUR, return_inverse=True)
    moments = quarters.cpu().numpy() * _QUARTER_HOUR
    local = pc.local_timestamp(pa.array(moments, pa.timestamp("s", times.dtype.tz))).cast(pa.int64())
    return seconds + upload(local.to_numpy() - moments, times.device)[which]
