"""History and SinceLast, which look at each key's latest events."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.gather import gather_ranges, offsets_from_lengths, range_positions
from headrace.ops.arguments import integer
from headrace.ops.base import Unit
from headrace.ops.graph import Node, Standalone
from headrace.ops.temporal.base import Answers, TemporalOp, value_name
from headrace.ops.temporal.durations import seconds_per_unit
from headrace.ops.temporal.past import DROPPED_SINCE, Past, dropped_since
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table import Column, Lists, Numbers, Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.casts import CAST_ERRORS, cast_array
from headrace.table.concat import concat
from headrace.table.dtypes import is_bytes, is_text
from headrace.table.events import Events, Queries, Ranges, as_column, kept_rows, value_at

# Positions within a column are int32.
_MAX_ELEMENTS = 2**31 - 1
# Among History's answers, the times of the lists' elements. No column has this name.
_TIMES = "\0times"


class _LatestEvents(TemporalOp):
    """An op that needs no more than the `length` latest events before each moment."""

    length: int

    def shifts(self) -> Sequence[float]:
        return (0,)

    @property
    def rows_to_carry(self) -> int:
        return 2 * self.length

    def first_needed(self, events: Events, ranges: Ranges, latest: Tensor) -> Tensor:
        (stops,) = events.edges(Queries((), latest), ranges, (0,))
        return torch.maximum(stops - self.length, ranges.starts)

    def without_unreachable(self, events: Events) -> Events:
        """Of the events that share a key's latest time, only the last `length` can ever be seen."""
        starts, stops = events.offsets[:-1].int(), events.offsets[1:].int()
        (ties,) = events.edges(Queries((), events.time_at(stops - 1)), Ranges(starts, stops, starts), (0,))
        ties = torch.maximum(ties, starts + dropped_since(events, starts)[1])
        lengths = (stops - self.length - ties).clamp_(min=0)
        offsets = offsets_from_lengths(lengths)
        if not (size := int(offsets[-1])):
            return events
        kept = torch.ones(len(events), dtype=torch.bool, device=events.device)
        kept[range_positions(ties.long(), offsets, size)] = False
        return Events(kept_rows(events.table, kept))

    def stand_in(self, events: Events) -> Table:
        table = events.table.select(name for name in events.table.columns if name != DROPPED_SINCE)
        return table.slice(max(0, len(events) - self.length), len(events))


@dataclass(frozen=True)
class History(_LatestEvents):
    """The values of each key's latest events with t' < t, oldest first, as `<column>_history`.

    Events of the same time keep the dataset's order. Nulls stay, so that the lists of several columns match.

    Args:
        by: The key's columns.
        time: A column of timestamps, dates or numbers.
        length: The most values in a list.
        where: A column that says which rows are events. The others get lists but appear in none.
        keep_all: Save every event, so that a row of any past moment can be scored alone.

    >>> from headrace import Workflow
    >>> rows = pa.table({"user": [1, 1, 1], "time": [9, 1, 5], "item": ["c", "a", "b"]})
    >>> Workflow(["item"] >> History("user", "time", length=5)).fit_transform(rows).to_pydict()
    {'item_history': [['a', 'b'], [], ['a']]}
    """

    by: str | Sequence[str]
    time: str
    _: KW_ONLY
    length: int
    where: str | None = None
    keep_all: bool = False

    def __post_init__(self) -> None:
        self._check_arguments()
        self._settle("length", integer("History's length", self.length))
        if not 0 < self.length <= _MAX_ELEMENTS // 2:
            raise HeadraceError(f"History's length is {self.length}. Give from 1 to {_MAX_ELEMENTS // 2:,}.")

    def id_columns(self) -> Unit:
        return (*self.keys, *self.values)

    def outputs(self, inputs: Schema, state: Past | None) -> Schema:
        columns, dtypes = [], {}
        for column in inputs.select(self.values):
            saved = pa.null() if state is None else state.schema.field(value_name(column.name)).type
            dtypes[column.name] = _common_type(column.dtype, saved)
            properties = {**column.properties, "value_count": {"min": 0, "max": self.length}}
            if column.cardinality is not None:
                properties["history_of"] = column.name
            tags = column.tags - {Tags.TARGET, Tags.BINARY, Tags.REGRESSION}
            dtype = pa.list_(dtypes[column.name])
            columns.append(
                replace(column, name=f"{column.name}_history", dtype=dtype, tags=tags, properties=properties)
            )
        self._settle("_dtypes", dtypes)
        return Schema(columns)

    @property
    def answer_bytes(self) -> int:
        return 16 + 8 * self.length * len(self.values)

    def found(self, events: Events, queries: Queries, ranges: Ranges) -> dict[str, Tensor]:
        """Where each list starts, above its length."""
        stops = events.edges(queries, ranges, (0,))
        lengths = (stops - ranges.starts).clamp_(max=self.length)
        return {"runs": (stops - lengths).long() << 32 | lengths}

    def completed(self, events: Events, found: dict[str, Tensor]) -> Answers:
        """Lists for each column, all with the same offsets."""
        starts, offsets = found["runs"][0] >> 32, offsets_from_lengths(found["runs"][0] & _MAX_ELEMENTS)
        size = _checked_size(offsets)
        values = {name: events.prepared(name, lambda: self._typed(events, name)) for name in self.values}  # noqa: B023
        return {name: Lists(offsets, _runs(each, starts, offsets, size)) for name, each in values.items()}

    def answer_in_any_order(self, events: Events, queries: Queries, ranges: Ranges) -> Answers:
        found = self.found(events, queries, ranges)
        answers = self.completed(events, found)
        lists = answers[self.values[0]]
        places = range_positions(found["runs"][0] >> 32, lists.offsets, len(lists.elements))
        return {**answers, _TIMES: events.times.index_select(0, places)}

    def combine(self, earlier: Answers, later: Answers) -> Answers:
        first, second = earlier[self.values[0]], later[self.values[0]]
        if not len(first.elements) or not len(second.elements):
            return earlier if len(first.elements) else later
        if _TIMES in earlier and _TIMES in later:
            return self._merged_by_time(earlier, later)
        later_lengths = second.offsets.diff()
        earlier_lengths = torch.minimum(first.offsets.diff(), self.length - later_lengths)
        starts = torch.stack(
            [first.offsets[1:] - earlier_lengths, second.offsets[:-1] + len(first.elements)], 1
        )
        offsets = offsets_from_lengths(torch.stack([earlier_lengths, later_lengths], 1).view(-1))
        size, joined = _checked_size(offsets), {}
        for name in self.values:
            elements = concat([earlier[name].elements, later[name].elements])
            joined[name] = Lists(offsets[::2].contiguous(), _runs(elements, starts.view(-1), offsets, size))
        return joined

    def columns_of(self, answers: Answers) -> dict[str, Column]:
        return {f"{name}_history": answers[name] for name in self.values}

    def looks_before(self, answers: Answers, queries: Queries, times: Tensor) -> Tensor:
        lengths: Tensor = answers[self.values[0]].offsets.diff()
        return lengths < self.length

    def _merged_by_time(self, earlier: Answers, later: Answers) -> Answers:
        first, second = (each[self.values[0]].offsets for each in (earlier, later))
        owners = torch.cat(
            [
                torch.repeat_interleave(offsets.diff(), output_size=len(each[_TIMES]))
                for offsets, each in ((first, earlier), (second, later))
            ]
        )
        times, ends = torch.cat([earlier[_TIMES], later[_TIMES]]), first + second
        order = times.argsort(stable=True)
        order = order[owners[order].argsort(stable=True)]
        offsets = offsets_from_lengths(lengths := ends.diff().clamp_(max=self.length))
        kept = order[range_positions((ends[1:] - lengths).long(), offsets, _checked_size(offsets))]
        merged: Answers = {_TIMES: times[kept]}
        for name in self.values:
            merged[name] = Lists(offsets, concat([earlier[name].elements, later[name].elements]).take(kept))
        return merged

    def _typed(self, events: Events, name: str) -> Column:
        column, dtype = events.table[value_name(name)], vars(self)["_dtypes"][name]
        own = column.dtype  # type: ignore[attr-defined]
        if own == dtype or (is_bytes(own) and is_bytes(dtype)):
            return column
        try:
            return from_arrow(cast_array(_without_nan(to_arrow(column), dtype), dtype), events.device)
        except CAST_ERRORS as error:
            raise HeadraceError(
                f"History has saved column {name!r} as {dtype}, and its {own} values cannot be read so: "
                f"{str(error).rstrip('.')}. Fit the workflow on a type that holds them all."
            ) from error


@dataclass(frozen=True)
class SinceLast(_LatestEvents, Standalone):
    """The time since each key's latest event with t' < t, or null, as `<by>_since_last`.

    It is a float64: seconds for timestamps and dates, and otherwise in the time column's unit. The op
    needs no columns on its left, so it can also be added to a graph as it is.

    Args:
        by: The key's columns.
        time: A column of timestamps, dates or numbers.
        where: A column that says which rows are events. The others get values but count for nobody.
        keep_all: Save every event, so that a row of any past moment can be scored alone.

    >>> from headrace import Workflow
    >>> rows = pa.table({"user": [1, 2, 1], "time": [3, 5, 9]})
    >>> Workflow(["user"] + SinceLast("user", "time")).fit_transform(rows).to_pydict()
    {'user': [1, 2, 1], 'user_since_last': [None, None, 6.0]}
    """

    by: str | Sequence[str]
    time: str
    _: KW_ONLY
    where: str | None = None
    keep_all: bool = False

    length = 1

    def __post_init__(self) -> None:
        self._check_arguments()

    def as_node(self) -> Node:
        return [self.time] >> self

    @property
    def values(self) -> Unit:
        return ()

    def sources(self, output: str, inputs: Unit) -> Unit:
        return tuple(name for name in self.also_reads() if name not in self.absent)

    def outputs(self, inputs: Schema, state: Past | None) -> Schema:
        return Schema([ColumnSchema(self._output, pa.float64(), frozenset({Tags.CONTINUOUS}))])

    def found(self, events: Events, queries: Queries, ranges: Ranges) -> dict[str, Tensor]:
        (stops,) = events.edges(queries, ranges, (0,))
        ages = (queries.times - value_at(events.times, stops - 1)).double()
        return {"ages": ages.masked_fill_(stops == ranges.starts, torch.inf)[None]}

    def combine(self, earlier: Answers, later: Answers) -> Answers:
        return {"ages": torch.minimum(earlier["ages"], later["ages"])}

    def columns_of(self, answers: Answers) -> dict[str, Column]:
        ages, unit = answers["ages"][0], seconds_per_unit(self.time_column.dtype)
        seconds = ages * unit.numerator if unit and unit > 1 else ages
        if unit and unit < 1:
            # Given a plain number, a GPU would multiply by its inverse, and so miss whole seconds.
            seconds = ages / as_column((unit.denominator,), ages.dtype, ages.device)[0]
        return {self._output: Numbers(pa.float64(), seconds, ages != torch.inf)}

    def looks_before(self, answers: Answers, queries: Queries, times: Tensor) -> Tensor:
        return queries.times <= times

    @property
    def _output(self) -> str:
        return f"{'_'.join(self.keys)}_since_last"


def _common_type(given: pa.DataType, saved: pa.DataType) -> pa.DataType:
    """The saved type, so that a model gets the lists that it was trained on."""
    if saved == pa.null() or (is_bytes(saved) and is_bytes(given)):
        return given
    return (pa.string() if is_text(saved) else pa.binary()) if is_bytes(saved) else saved


def _without_nan(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """pandas has NaN for a missing integer."""
    if pa.types.is_floating(values.type) and not pa.types.is_floating(dtype):
        return pa.array(values.to_numpy(zero_copy_only=False), from_pandas=True)
    return values


def _checked_size(offsets: Tensor) -> int:
    if (size := int(offsets[-1])) > _MAX_ELEMENTS:
        raise HeadraceError(
            f"History would give {len(offsets) - 1:,} rows {size:,} values at once, which is too many. "
            "Lower its length, or give the rows as a Dataset."
        )
    return size


def _runs(column: Column, starts: Tensor, offsets: Tensor, size: int) -> Column:
    """The column's values from each of `starts` on, end to end at `offsets`."""
    if not isinstance(column, Numbers) or column.valid is not None or not size:
        return column.take(range_positions(starts, offsets, size))
    width, data = column.values.itemsize, column.values.view(torch.uint8)
    copied = gather_ranges(data, starts * width, offsets * width, size * width)
    return Numbers(column.dtype, copied.view(column.values.dtype))
