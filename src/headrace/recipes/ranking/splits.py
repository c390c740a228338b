"""How a ranking run divides its rows: by time if they have one, and otherwise by their order."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import pyarrow as pa
import torch

from headrace.dataset import dataset_of, lazy_table_of
from headrace.distributed.world import is_later_rank
from headrace.errors import HeadraceError
from headrace.recipes.arguments import option
from headrace.recipes.features import SAMPLE_ROWS
from headrace.recipes.splits import Split, Splits, rows_where, split_in_order
from headrace.recipes.time_split import TimeCut, as_instants
from headrace.reporting.results import log_line
from headrace.runtime.device import CPU
from headrace.table import Table
from headrace.table.arrow import from_arrow
from headrace.table.groups import Groups
from headrace.table.ordering import present_rows

_log = logging.getLogger(__name__)

_MAX_SAMPLED_TIMES = 1 << 17


class TimeRange(NamedTuple):
    """The earliest and the latest time of some rows, as `as_instants` gives them."""

    first: float
    last: float


def split_without_times(data: Split, held_out: Mapping[str, Split], user: str | None, seed: int) -> Splits:
    """From the end, unless the rows are grouped by user: the end would then hold only strangers."""
    if (
        user is not None
        and len(held_out) < 2
        and _is_grouped(data.dataset.select([user]).slice(0, SAMPLE_ROWS).to_arrow())
    ):
        log_line(f"The rows are grouped by {user!r}, so random ones are held out.")
        data = replace(data, dataset=dataset_of(lazy_table_of(data.dataset).shuffle(seed)))
    return split_in_order(data, **held_out)


def split_by_times(data: Split, held_out: Mapping[str, Split], time: str) -> Splits:
    """Take each part that is not given as the latest tenth of `data`. Rows of one moment stay together."""
    wanted = [name for name in ("valid", "test") if name not in held_out]
    if not wanted:
        return Splits(data, **held_out)
    times, count = _sampled_times(data, time)
    _warn_of_missing(data, time, count)
    moments, repeats = times.unique_consecutive(return_counts=True)
    if len(moments) <= len(wanted):
        raise HeadraceError(
            f"{time!r} has {len(moments)} different values in {data.origin}, too few to hold out the latest "
            f"rows. Leave out {option('time')}, or give later rows as {option('valid')} and {option('test')}."
        )
    shares_from = repeats.flip(0).cumsum(0).flip(0) / len(times)
    cuts: list[TimeCut | None] = [None]
    place = len(moments)
    for tenths in range(1, len(wanted) + 1):
        lowest = len(wanted) - tenths + 1
        place = lowest + int((shares_from[lowest:place] - tenths / 10).abs().argmin())
        cuts.insert(0, TimeCut(Fraction(float(moments[place]))))
    bounds = zip(["train", *wanted], [None, *cuts[:-1]], cuts, strict=True)
    return Splits(**{name: _between(data, time, *ends) for name, *ends in bounds}, **held_out)


def rows_with_time(data: Split, time: str) -> Split:
    """Those that training would keep."""
    count = _sampled_times(data, time)[1]
    if count == data.dataset.num_rows:
        return data
    if not count:
        raise _no_times(data, time)
    _warn_of_missing(data, time, count)

    def keeps(table: Table) -> torch.Tensor:
        present = present_rows(table[time])
        return (
            torch.ones(table.num_rows, dtype=torch.bool, device=table.device) if present is None else present
        )

    kept = rows_where(data.dataset, f"with a {time}", time, keeps)
    return replace(data, dataset=kept, origin=f"{data.origin} with a {time!r}")


def time_range(part: Split, time: str) -> TimeRange:
    def ends(table: Table, first_row: int) -> list[float]:
        times = _known_times(table, time)
        return [float(each) for each in times.aminmax()] if len(times) else []

    with lazy_table_of(part.dataset.select([time])).scan() as scan:
        found = [each for own in scan.map("Finding the times", ends) for each in own]
    if not found:
        raise _no_times(part, time)
    return TimeRange(min(found), max(found))


def _no_times(part: Split, time: str) -> HeadraceError:
    return HeadraceError(f"{time!r} is empty in every row of {part.origin}. Give rows that have a time.")


def _warn_of_missing(data: Split, time: str, with_time: int) -> None:
    if (missing := data.dataset.num_rows - with_time) and with_time and not is_later_rank():
        _log.warning("%s rows of %s lack %r, and are left out.", f"{missing:,}", data.origin, time)


def _between(data: Split, time: str, start: TimeCut | None, stop: TimeCut | None) -> Split:
    def keeps(table: Table) -> torch.Tensor:
        sides = [cut.side(table[time], is_after=cut is start) for cut in (start, stop) if cut is not None]
        return sides[0] & sides[-1]

    return replace(data, dataset=rows_where(data.dataset, f"from {start} until {stop}", time, keeps))


def _sampled_times(data: Split, time: str) -> tuple[torch.Tensor, int]:
    """The times of an even sample of the rows, in order, and how many of all the rows have one."""
    step = math.ceil(max(1, data.dataset.num_rows) / _MAX_SAMPLED_TIMES)

    def sample(table: Table, first_row: int) -> tuple[list[float], int]:
        rows = torch.arange(
            -first_row % step, max(table.num_rows, -first_row % step), step, device=table.device
        )
        chosen = Table({time: table[time].take(rows)}, len(rows), table.device)
        return _known_times(chosen, time).tolist(), len(_known_times(table, time))

    with lazy_table_of(data.dataset.select([time])).scan() as scan:
        found = list(scan.map("Finding the times", sample))
    times = torch.tensor([each for own, _ in found for each in own], dtype=torch.float64)
    return times.sort().values, sum(count for _, count in found)


def _known_times(table: Table, time: str) -> torch.Tensor:
    times, present = as_instants(table[time]), present_rows(table[time])
    times = times if present is None else times[present]
    if times.isinf().any():
        raise HeadraceError(
            f"{option('time')} names {time!r}, which has infinite values. Mend or empty them."
        )
    return times


def _is_grouped(users: pa.Table) -> bool:
    """Whether each user's rows lie together, and most users have several."""
    groups = Groups([from_arrow(users.column(0), CPU)]) if users.num_rows else None
    if groups is None or 2 * len(groups) > users.num_rows:
        return False
    is_same_user = groups.ids.diff() == 0
    return bool((groups.order.diff()[is_same_user] == 1).all())
