"""Windows of time, and the sessions within each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError
from headrace.ops.conversion import both
from headrace.recipes.next_item.sessions import Sessions
from headrace.schema import ColumnSchema
from headrace.table import Column, Lists, Table
from headrace.table.numbers import number_schema, quantities_of

_DAY = 86_400
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY}
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MAX_WINDOWS = 1000


@dataclass(frozen=True)
class Windows:
    """Divides a column of times into numbered windows of `ticks`, in the unit in which it is stored."""

    column: ColumnSchema
    ticks: int | float

    @classmethod
    def of(cls, column: ColumnSchema, length: str) -> "Windows":
        column = number_schema(column)
        dtype = column.value_dtype
        if pa.types.is_integer(dtype) or pa.types.is_floating(dtype):
            is_whole = pa.types.is_integer(dtype)
            if re.fullmatch(r"\d{1,18}" if is_whole else r"\d+\.?\d*", length) and float(length) > 0:
                return cls(column, int(length) if is_whole else float(length))
            wanted = "a number in the column's own unit, such as 86400 for a day of seconds"
        elif pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
            match = re.fullmatch(r"(\d{1,4}) ?(s|min|h|d|w)", length)
            seconds = int(match[1]) * _SECONDS[match[2]] if match else 0
            if seconds and pa.types.is_timestamp(dtype):
                return cls(column, min(seconds * _TICKS_PER_SECOND[dtype.unit], 2**63 - 1))
            if seconds and seconds % _DAY == 0:
                return cls(column, seconds // _DAY if dtype == pa.date32() else seconds * 1000)
            wanted = "a length such as 1d or 2w" + (", 6h or 30min" if pa.types.is_timestamp(dtype) else "")
        else:
            wanted = "a column of numbers, dates or timestamps as the time"
        raise HeadraceError(
            f"A window of {length} does not suit {column.name!r}, which is {dtype}. Give {wanted}."
        )

    def cut(self, sessions: Sessions) -> Sessions:
        """The sessions, with each that goes on into another window cut into one session for each window."""

        def is_first(times: Lists) -> Tensor:
            numbers = self._numbers_of(times.elements)
            return numbers != numbers.roll(1)

        if self.column.name not in sessions.lists:
            return sessions
        return sessions.divided(f"cut at windows of {self.ticks}", self.column.name, is_first)

    def numbers_in(self, sessions: Sessions) -> list[int]:
        """The numbers, in order, of the windows that have a `cut` session of two or more events."""
        with lazy_table_of(
            sessions.to_evaluate(shortest=2).dataset.select([self.column.name])
        ).scan() as scan:
            found = scan.map("Finding windows", lambda table, _: self._numbers(table).unique().tolist())
            numbers = sorted(set().union(*found))
        if len(numbers) > _MAX_WINDOWS:
            raise HeadraceError(
                f"The sessions start in {len(numbers):,} windows of {self.column.name!r}, but there may be "
                f"at most {_MAX_WINDOWS:,}. Give a longer window."
            )
        return numbers

    def by_window(self, sessions: Sessions, numbers: Sequence[int]) -> dict[str, Dataset]:
        """The `cut` sessions of two or more events in each of these windows, by the text of its start."""
        long = sessions.to_evaluate(shortest=2)
        return {self._start_of(each): self.within(range(each, each + 1), long).dataset for each in numbers}

    def within(self, windows: range, sessions: Sessions) -> Sessions:
        def keeps(table: Table) -> Tensor:
            own = self._numbers(table)
            return (own >= windows.start) & (own < windows.stop)

        return sessions.filtered(f"in the windows {windows} of {self.ticks}", self.column.name, keeps)

    def _numbers(self, sessions: Table) -> Tensor:
        times = sessions[self.column.name]
        return self._numbers_of(
            times.elements.take(times.offsets[:-1]) if isinstance(times, Lists) else times
        )

    def _numbers_of(self, column: Column) -> Tensor:
        times = quantities_of(column, self.column.name)
        values = times.values.double() if times.values.is_floating_point() else times.values.long()
        is_known = both(values.isfinite(), times.valid)
        if is_known is not None and not is_known.all():
            raise HeadraceError(
                f"Some events have an empty or infinite {self.column.name!r}, and so are in no window. "
                "Drop them before the sessions are made."
            )
        return torch.div(values, self.ticks, rounding_mode="floor").long()

    def _start_of(self, window: int) -> str:
        start, dtype = window * self.ticks, self.column.value_dtype
        if not pa.types.is_temporal(dtype):
            return f"{start:.15g}" if isinstance(start, float) else str(start)
        return str(pa.scalar(start, dtype).as_py()).removesuffix(" 00:00:00")
