"""Rolling, which aggregates each key's earlier events over windows of time."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from functools import partial

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.gather import offsets_from_lengths
from headrace.kernels.windows import RangeTotals, decayed_sums
from headrace.ops.arguments import names_in, one_of
from headrace.ops.base import Unit
from headrace.ops.conversion import numbers_of, zero_where_missing
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.ops.temporal.base import Answers, TemporalOp, value_name
from headrace.ops.temporal.durations import Duration, duration, in_units
from headrace.ops.temporal.past import Past
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table import Column, Numbers, Table
from headrace.table.events import Events, Queries, Ranges, as_column, earlier_by, value_at
from headrace.table.ordering import present_rows

_PARTS = {
    "count": ("count",),
    "sum": ("sum",),
    "mean": ("count", "sum"),
    "min": ("count", "min"),
    "max": ("count", "max"),
    "decayed": ("decayed",),
}
"""What each aggregation is made from."""
_COMBINE = {"min": torch.minimum, "max": torch.maximum}


@dataclass(frozen=True)
class Rolling(TemporalOp, ReadsNumbers):
    """Aggregates of each key's events with t - delay - window <= t' < t - delay.

    The outputs are `<by>_<column>_<agg>_<window>`. Nulls are skipped. An empty window gives 0 for counts
    and sums, and otherwise null.

    Args:
        by: The key's columns.
        time: A column of timestamps, dates or numbers.
        windows: Lengths such as "7d" and "1h", timedeltas, or numbers in the time column's unit.
        aggs: Any of "count", "sum", "mean", "min", "max" and "decayed". The last is a sum over all the
            events before t - delay, in which the weight of each halves with every window that it lies back.
        delay: How long an event takes to become known.
        where: A column that says which rows are events. The others get values but count for nobody.
        keep_all: Save every event, so that a row of any past moment can be scored alone.

    >>> from headrace import Workflow
    >>> rows = pa.table({"user": [1, 1, 1], "time": [1, 5, 9], "price": [2.0, 3.0, 4.0]})
    >>> graph = ["price"] >> Rolling("user", "time", windows=[5], aggs=["sum"])
    >>> Workflow(graph).fit_transform(rows).to_pydict()
    {'user_price_sum_5': [0.0, 2.0, 3.0]}
    """

    by: str | Sequence[str]
    time: str
    _: KW_ONLY
    windows: Duration | timedelta | Sequence[Duration | timedelta]
    aggs: str | Sequence[str]
    delay: Duration = 0
    where: str | None = None
    keep_all: bool = False

    def __post_init__(self) -> None:
        self._check_arguments()
        windows = self.windows if isinstance(self.windows, list | tuple) else [self.windows]
        if not windows:
            raise HeadraceError("Rolling's windows is empty. Give at least one, such as '7d'.")
        self._settle("windows", tuple(dict.fromkeys(duration("Rolling's window", each) for each in windows)))
        aggs = names_in("Rolling's aggs", self.aggs, required=True)
        self._settle("aggs", tuple(one_of("One of Rolling's aggs", each, _PARTS) for each in aggs))
        self._settle("delay", duration("Rolling's delay", self.delay, may_be_zero=True))
        self._settle("_parts", tuple(dict.fromkeys(part for agg in aggs for part in _PARTS[agg])))

    def number_columns(self, own: Schema, others: Unit) -> Unit:
        return () if self._only_counts else tuple(name for name in own.names if name not in self.keys)

    def outputs(self, inputs: Schema, state: Past | None) -> Schema:
        assert isinstance(self.windows, tuple)
        lengths = {each: in_units("Rolling's window", each, self.time_column) for each in self.windows}
        delay, ascending = (
            in_units("Rolling's delay", self.delay, self.time_column),
            sorted({*lengths.values()}),
        )
        self._settle("_lengths", ascending)
        self._settle("_shifts", (delay, *(delay + length for length in ascending)))
        columns, plan = [], dict[tuple[str, str, pa.DataType], dict[str, int]]()
        for name in self.values:
            if not self._only_counts:
                self._require_numbers(inputs[name])
            own = inputs[name].dtype if state is None else state.schema.field(value_name(name)).type
            for agg in self.aggs:
                dtype = pa.int32() if agg == "count" else _float_type(own)
                for window, length in lengths.items():
                    output = f"{'_'.join(self.keys)}_{name}_{agg}_{window}"
                    columns.append(ColumnSchema(output, dtype, frozenset({Tags.CONTINUOUS})))
                    plan.setdefault((name, agg, dtype), {})[output] = ascending.index(length)
        self._settle("_outputs", plan)
        return Schema(columns)

    def shifts(self) -> Sequence[float]:
        shifts: Sequence[float] = vars(self)["_shifts"]
        return shifts if self._has_windows else shifts[:1]

    @property
    def found_bytes(self) -> int:
        decayed_sums = len(self._half_lives) * ("decayed" in self._totals)
        return 8 * len(self.values) * ((len(self._half_lives) + 1) * len(self._totals) + decayed_sums)

    @property
    def answer_bytes(self) -> int:
        return 6 * len(self._half_lives) * (2 + len(self.values) * (len(self._totals) + len(self.aggs)))

    def stored_value(self, name: str, column: Column) -> Column:
        if self._only_counts:
            ones = torch.ones(len(column), dtype=torch.bool, device=column.device)
            return Numbers(pa.bool_(), ones, present_rows(column))
        numbers = numbers_of(column)
        if _float_type(numbers.dtype) == pa.float32():
            return Numbers(pa.float32(), numbers.values.float(), numbers.valid)
        return Numbers(pa.float64(), numbers.as_float64(), numbers.valid)

    def found(self, events: Events, queries: Queries, ranges: Ranges) -> dict[str, Tensor]:
        """A tensor of [windows, queries] for each column and total."""
        edges, answers = events.edges(queries, ranges, self.shifts()), {}
        if "decayed" in self._totals:
            has_past, last = edges[0] > ranges.starts, edges[0] - 1
            ages = (queries.times - events.time_at(last)).double() - self.shifts()[0]
            weights = (ages / as_column(tuple(self._half_lives), ages.dtype, ages.device)).neg_().exp2_()
            counted = has_past & (weights > 0)
        for name in self.values:
            for total in self._totals:
                if total == "count":
                    found = _counts(events, name, edges)
                elif total == "decayed":
                    sums = torch.stack([value_at(each, last) for each in self._decayed(events, name)])
                    found = torch.where(counted, sums * weights, 0.0)
                else:
                    tree = events.prepared(f"{total} {name}", partial(_range_totals, events, name, total))
                    found = tree.of(edges)
                answers[f"{total} {name}"] = found
        return answers

    def combine(self, earlier: Answers, later: Answers) -> Answers:
        return {
            name: _COMBINE.get(name.partition(" ")[0], torch.add)(totals, later[name])
            for name, totals in earlier.items()
        }

    def columns_of(self, answers: Answers) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for (name, agg, dtype), outputs in vars(self)["_outputs"].items():
            values, valid = answers[f"{_PARTS[agg][-1]} {name}"], None
            if len(_PARTS[agg]) > 1:
                counts = answers[f"count {name}"]
                values, valid = values / counts if agg == "mean" else values, (counts > 0).unbind()
            values = (values.float() if dtype == pa.float32() else values).unbind()
            for output, window in outputs.items():
                columns[output] = Numbers(dtype, values[window], valid and valid[window])
        return columns

    def first_needed(self, events: Events, ranges: Ranges, latest: Tensor) -> Tensor:
        """The one before the longest window, which stands for all that came before it."""
        (inside,) = events.edges(Queries((), latest), ranges, self.shifts()[-1:])
        return torch.maximum(inside - 1, ranges.starts)

    def looks_before(self, answers: Answers, queries: Queries, times: Tensor) -> Tensor:
        return earlier_by(queries.times, tuple(self.shifts()[-1:]))[0] <= times

    def totals_to_keep(self, events: Events, rows: Tensor, stands_for_more: Tensor) -> dict[str, Column]:
        return {
            _decayed_name(name, number): Numbers(
                pa.float64(), zero_where_missing(sums.index_select(0, rows), stands_for_more), stands_for_more
            )
            for name in (self.values if "decayed" in self._totals else ())
            for number, sums in enumerate(self._decayed(events, name))
        }

    def stand_in(self, events: Events) -> Table:
        """The last event, with the totals of all of them."""
        size = len(events)
        edges = torch.tensor([[size], [0]], dtype=torch.int32, device=events.device)
        kept = events.with_columns({}).table.slice(size - 1, size).columns
        for name in self.values:
            kept[value_name(name)] = events.table[value_name(name)].slice(size - 1, size)
            for total in self._totals:
                if total == "count":
                    kept[f"count of {name}"] = Numbers(pa.int32(), _counts(events, name, edges)[0])
                elif total != "decayed":
                    totals = _range_totals(events, name, total).of(edges)[0]
                    kept[f"{total} of {name}"] = Numbers(pa.float64(), totals)
        kept |= self.totals_to_keep(events, edges[0] - 1, edges[0] > 0)
        return Table(kept, 1, events.device)

    @property
    def _totals(self) -> tuple[str, ...]:
        totals: tuple[str, ...] = vars(self)["_parts"]
        return totals

    @property
    def _half_lives(self) -> list[float]:
        lengths: list[float] = vars(self)["_lengths"]
        return lengths

    @property
    def _only_counts(self) -> bool:
        return self._totals == ("count",)

    @property
    def _has_windows(self) -> bool:
        return self._totals != ("decayed",)

    def _decayed(self, events: Events, name: str) -> list[Tensor]:
        """For each half-life, the decayed sum at each event's own time, that event included."""

        def build() -> list[Tensor]:
            numbers, times, found = numbers_of(events.table[value_name(name)]), events.times, []
            values = zero_where_missing(numbers.values.double(), numbers.present())
            gaps = times.diff(prepend=times[:1]).double().index_fill_(0, events.offsets[:-1], torch.inf)
            for number, length in enumerate(self._half_lives):
                own = events.table.columns.get(_decayed_name(name, number))
                if not isinstance(own, Numbers):
                    sums = values.clone()
                else:
                    sums = own.values.clone() if own.valid is None else own.values.where(own.valid, values)
                found.append(decayed_sums(sums, torch.exp2(gaps / -length)))
            return found

        return events.prepared(f"decayed {name}", build)


def _float_type(dtype: pa.DataType) -> pa.DataType:
    return pa.float32() if dtype in (pa.float16(), pa.float32()) else pa.float64()


def _decayed_name(column: str, window: int) -> str:
    return f"decayed {window} of {column}"


def _range_totals(events: Events, name: str, total: str) -> RangeTotals:
    columns = events.table.columns
    numbers = numbers_of(columns.get(f"{total} of {name}") or columns[value_name(name)])
    # The sum of both infinities is NaN, which must not pass for a missing value.
    return RangeTotals(numbers.values, None if f"{total} of {name}" in columns else numbers.present(), total)


def _counts(events: Events, name: str, edges: Tensor) -> Tensor:
    def running_counts() -> Tensor | None:
        if f"count of {name}" in events.table.columns:
            return offsets_from_lengths(events.table.tensor(f"count of {name}")).int()
        present = present_rows(events.table[value_name(name)])
        return None if present is None or present.all() else offsets_from_lengths(present).int()

    if (running := events.prepared(f"count {name}", running_counts)) is not None:
        edges = running.index_select(0, edges.view(-1)).view(edges.shape)
    return edges[0] - edges[1:]
