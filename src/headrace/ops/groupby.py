"""Groupby, which aggregates the rows of each key into one row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError, unknown_column
from headrace.ops.aggregates import (
    AGGREGATIONS,
    SELECTING,
    aggregate,
    aggregate_schema,
    spread_of,
    stored_as,
    sum_of,
    sum_type,
    warn_of_overflow,
)
from headrace.ops.arguments import by_column, names_in, one_of
from headrace.ops.base import KeyedOp, Unit
from headrace.ops.conversion import converted, numbers_of, zero_where_missing
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.text_times import warn_if_misordered
from headrace.runtime.threads import spread_on
from headrace.schema import Schema
from headrace.table import Column, Numbers, Opaque, Table
from headrace.table.concat import concat
from headrace.table.groups import Groups
from headrace.table.numbers import quantities_of
from headrace.table.ordering import sort_fields
from headrace.table.table import KeyInParts

# The aggregations that can be merged from parts, for a key whose rows do not fit in memory.
_MERGEABLE = ("count", "sum", "mean", "min", "max", "std", "var")

_PartTotals = tuple[Column, ...]


@dataclass(frozen=True)
class Groupby(KeyedOp, ReadsIds):
    """Aggregate the rows of each key over the whole dataset, into columns named `<column>_<agg>`.

    Keys come out in ascending order, and a null key is one more group, the last.

    Args:
        groupby_cols: The key. Its columns are in the output if they are in the op's input.
        sort_cols: The order within a group. Nulls go last, and ties keep the dataset's order.
        aggs: "list", "first", "last", "count", "nunique", "sum", "mean", "median", "min", "max", "std"
            or "var"; a list of those; or a dict of either by column. All but the first three skip nulls.
        name_sep: What joins a column's name to the aggregation's.
        ascending: False reverses the lists. As in NVTabular, "first" is still the lowest by `sort_cols`.

    >>> from headrace import Workflow
    >>> rows = pa.table({"user": [1, 2, 1], "time": [9, 5, 3], "item": ["a", "b", "c"]})
    >>> Workflow(["user", "item"] >> Groupby("user", sort_cols="time")).transform(rows).to_pydict()
    {'user': [1, 2], 'item_list': [['c', 'a'], ['b']]}
    """

    groupby_cols: str | Sequence[str]
    sort_cols: str | Sequence[str] | None = None
    aggs: str | Sequence[str] | Mapping[str, str | Sequence[str]] = "list"
    name_sep: str = "_"
    ascending: bool = True

    def __post_init__(self) -> None:
        self._settle("groupby_cols", names_in("Groupby's groupby_cols", self.groupby_cols, required=True))
        self._settle("sort_cols", names_in("Groupby's sort_cols", self.sort_cols))
        self._settle("aggs", by_column(self.aggs, _checked_aggregations))
        if self.ascending not in (True, False):
            raise HeadraceError(f"Groupby's ascending must be True or False, not {self.ascending!r}.")

    @property
    def changes_rows(self) -> bool:
        return True

    def keys(self) -> Unit:
        return tuple(self.groupby_cols)

    def id_columns(self) -> Unit:
        return self.keys()

    def also_reads(self) -> Unit:
        return (*self.groupby_cols, *(self.sort_cols or ()))

    def sources(self, output: str, inputs: Unit) -> Unit:
        return self.also_reads() + tuple(column for name, column, _ in self._outputs() if name == output)

    def origin(self, output: str) -> str | None:
        selected = {name: column for name, column, aggregation in self._outputs() if aggregation in SELECTING}
        return output if output in self.keys() else selected.get(output)

    def describe(self, inputs: Schema, state: None) -> Schema:
        for name in self.also_reads():
            self._require_readable(inputs[name], lists=False)
        own = self.binding.columns
        if isinstance(self.aggs, dict) and (strangers := [name for name in self.aggs if name not in own]):
            raise unknown_column(strangers[0], own, "the input of Groupby, for its aggs")
        aggregates = [aggregate_schema(inputs[column], how, name) for name, column, how in self._outputs()]
        return Schema([*(inputs[name] for name in self.keys() if name in own), *aggregates])

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        outputs = self._of_large_key(inputs) if isinstance(inputs, KeyInParts) else self._of_keys(inputs)
        dtypes = dict(zip(self.binding.columns, self.binding.dtypes, strict=True))
        for name, column, how in self._outputs():
            if how == "list" and isinstance(nested := outputs.get(name), Opaque):
                outputs[name] = Opaque(nested.array.cast(pa.list_(pa.list_(dtypes[column]))))
            elif name in outputs:
                warn_of_overflow(self, name, how, dtypes[column], outputs[name])
        return outputs

    def _of_keys(self, inputs: Table) -> dict[str, Column]:
        groups = self._groups(inputs)
        ends = self._ends(groups)

        def aggregates(column: str) -> dict[str, Column]:
            wanted = {name: aggregation for name, source, aggregation in self._outputs() if source == column}
            made = {name: ends[how](inputs[column]) for name, how in wanted.items() if how in ends}
            if len(made) < len(wanted):
                arranged = groups.arranged(inputs[column])
                made |= {
                    name: aggregate(groups, arranged, how, name)
                    for name, how in wanted.items()
                    if how not in ends
                }
            return made

        outputs = {name: groups.first(inputs[name]) for name in self.keys()}
        for made in spread_on(inputs.device, aggregates, list(inputs.columns)):
            outputs |= made
        return outputs

    def _groups(self, inputs: Table) -> Groups:
        if self.sort_cols:
            warn_if_misordered(self, self.sort_cols[0], inputs[self.sort_cols[0]])
        ascending = self.ascending or not self.sort_cols
        then_by = [
            field for name in self.sort_cols or () for field in sort_fields(inputs[name], ascending=ascending)
        ]
        return Groups([inputs[name] for name in self.keys()], then_by)

    def _ends(self, groups: Groups) -> dict[str, Callable[[Column], Column]]:
        if self.ascending or not self.sort_cols:
            return {"first": groups.first, "last": groups.last}
        return {"first": groups.last, "last": groups.first}

    def _of_large_key(self, key: KeyInParts) -> dict[str, Column]:
        wanted = [output for output in self._outputs() if output[1] in key.columns]
        if unbounded := [how for _, _, how in wanted if how not in (*_MERGEABLE, "first", "last")]:
            raise HeadraceError(f"For the aggregation {unbounded[0]!r}, {key.refusal}")

        def reduced(part: Table) -> tuple[Table, dict[str, _PartTotals]]:
            groups = self._groups(part)
            ends = {
                name: concat([groups.first(column), groups.last(column)]).expanded()
                for name, column in part.columns.items()
            }
            return Table(ends, 2, part.device), {
                name: _totals_of(groups, groups.arranged(part[column]), how, name)
                for name, column, how in wanted
                if how in _MERGEABLE
            }

        ends, totals = zip(*key.each_part(reduced), strict=True)
        # The key's first and last rows are among those of its parts.
        candidates = Table.concat(ends)
        pick = self._ends(self._groups(candidates))
        parts = Groups([candidates[name].slice(0, len(ends)) for name in self.keys()])
        outputs = {name: parts.first(candidates[name]) for name in self.keys()}
        for name, column, how in wanted:
            if how in pick:
                outputs[name] = pick[how](candidates[column])
            else:
                outputs[name] = _merged_totals(parts, [each[name] for each in totals], key[column], how, name)
        return outputs

    def _outputs(self) -> list[tuple[str, str, str]]:
        """Each aggregate's name, column and aggregation."""
        aggs: Any = self.aggs
        if not isinstance(aggs, dict):
            aggs = {column: aggs for column in self.binding.columns if column not in self.keys()}
        return [(f"{column}{self.name_sep}{how}", column, how) for column in aggs for how in aggs[column]]


def _checked_aggregations(given: Any) -> tuple[str, ...]:
    several = given if isinstance(given, list | tuple) else [given]
    return tuple(
        dict.fromkeys(
            one_of("Groupby's aggs", "list" if how is list else how, AGGREGATIONS) for how in several
        )
    )


def _totals_of(groups: Groups, arranged: Column, aggregation: str, name: str) -> _PartTotals:
    """The partial aggregate of one part of a large key. The part is one group."""
    if aggregation in ("min", "max"):
        return (aggregate(groups, arranged, aggregation, name).expanded(),)
    counts = Numbers(pa.int64(), groups.count(arranged))
    if aggregation == "count":
        return (counts,)
    numbers = quantities_of(arranged, name)
    if aggregation == "sum":
        return (sum_of(groups, numbers, name),)
    present = numbers.present()
    values = zero_where_missing(numbers.as_float64(), present)
    total = values.sum(0, keepdim=True)
    squares = zero_where_missing(values - total / counts.values.clamp(min=1), present).square_()
    return counts, Numbers(pa.float64(), total), Numbers(pa.float64(), squares.sum(0, keepdim=True))


def _merged_totals(
    parts: Groups, totals: Sequence[_PartTotals], like: Column, aggregation: str, name: str
) -> Column:
    """The aggregate of a large key, from the totals of its parts.

    `parts` is one group with a row for each part, and `like` has the type of the aggregated column.
    """
    first, *others = (concat(columns) for columns in zip(*totals, strict=True))
    if aggregation in ("min", "max"):
        return aggregate(parts, first, aggregation, name)
    numbers = numbers_of(first)
    if aggregation == "sum":
        # A part whose infinities cancel has the sum NaN, which `sum_of` would skip.
        is_float = numbers.values.is_floating_point()
        total = parts.add_up(numbers.values) if is_float else sum_of(parts, numbers, name).values
        return stored_as(sum_type(quantities_of(like, name).dtype), total)
    counts, count = numbers.values, parts.add_up(numbers.values)
    if aggregation == "count":
        refusal = f"A key of {name!r} has over 2^31 rows. Leave out the aggregation 'count'."
        return converted(Numbers(pa.int64(), count), pa.int32(), refusal)
    sums, squares = (numbers_of(column).values for column in others)
    mean = parts.add_up(sums) / count.clamp(min=1)
    if aggregation == "mean":
        return stored_as(pa.float32(), mean, count > 0)
    between = (sums / counts.clamp(min=1) - mean).square_().mul_(counts)
    return spread_of(aggregation, parts.add_up(squares + between), count)
