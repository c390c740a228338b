"""JoinGroupby, which joins fitted statistics of each key back to the rows."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.execution.large_table import LargeTable
from headrace.ops.aggregates import aggregate_schema, spread_of, stored_as, sum_of, sum_type, warn_of_overflow
from headrace.ops.arguments import columns_in, names_in, one_of
from headrace.ops.base import Unit
from headrace.ops.by_key import ByKeyOp
from headrace.ops.conversion import converted, numbers_of, zero_where_missing
from headrace.ops.graph import Columns, Node
from headrace.ops.summaries import Summary, table_of
from headrace.runtime.merlin_arguments import STATISTICS_TUNING, ignores_tuning
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table import Column, Numbers, Table
from headrace.table.concat import concat_flat
from headrace.table.groups import Groups
from headrace.table.lookup import RowIndex

_STATS = ("count", "sum", "mean", "std", "var", "min", "max")


@ignores_tuning(*STATISTICS_TUNING)
@dataclass(frozen=True)
class JoinGroupby(ByKeyOp):
    """Give each row its key's `<keys>_count` and `<keys>_<column>_<stat>`. An unseen key gives nulls.

    `stats` are some of "count", "sum", "mean", "std", "var", "min" and "max". `cont_cols` are names or a
    part of the graph, and only the fit reads them.

    >>> from headrace import Workflow
    >>> rows = pa.table({"shop": ["a", "b", "a"], "price": [1, 5, 2]})
    >>> Workflow(["shop"] >> JoinGroupby("price", ["mean"])).fit_transform(rows).to_pydict()
    {'shop_price_mean': [1.5, 5.0, 1.5]}
    """

    cont_cols: "Columns | None" = None
    stats: Sequence[str] = ("count",)
    _: KW_ONLY
    name_sep: str = "_"

    def __post_init__(self) -> None:
        self._settle("cont_cols", columns_in("JoinGroupby's cont_cols", self.cont_cols))
        stats = names_in("JoinGroupby's stats", self.stats, required=True)
        self._settle("stats", tuple(one_of("Each of JoinGroupby's stats", stat, _STATS) for stat in stats))
        if stats != ("count",) and self.cont_cols == ():
            raise HeadraceError(f"JoinGroupby has no columns for the stats {list(stats)}. Give cont_cols.")

    def also_reads(self) -> Node | Unit:
        assert isinstance(self.cont_cols, Node | tuple)
        return () if self.stats == ("count",) else self.cont_cols

    def sources(self, output: str, inputs: Unit) -> Unit:
        return self.binding.columns

    def describe(self, inputs: Schema, state: Summary | None) -> Schema:
        self._check_inputs(inputs, state)
        columns = [ColumnSchema(self._name("count"), pa.int32())] if "count" in self.stats else []
        for column, stat in self._measures():
            # The values are the fitted ones, whatever type the column has now.
            dtype = inputs[column].dtype if state is None else state.rows[f"first {column}"].type
            columns.append(aggregate_schema(ColumnSchema(column, dtype), stat, self._name(column, stat)))
        return Schema(column.with_tags(Tags.CONTINUOUS) for column in columns)

    def summarise(self, inputs: Table) -> Table:
        ones = torch.ones(inputs.num_rows, dtype=torch.int64, device=inputs.device)
        rows = self._named_keys(self._keys(inputs)) | {"rows": Numbers(pa.int64(), ones)}
        for column in self.binding.others:
            numbers = numbers_of(inputs[column])
            present = numbers.present()
            rows |= {
                f"count {column}": Numbers(pa.int64(), zero_where_missing(ones, present)),
                f"mean {column}": Numbers(pa.float64(), zero_where_missing(numbers.as_float64(), present)),
                f"squares {column}": Numbers(pa.float64(), torch.zeros_like(ones, dtype=torch.float64)),
            }
            rows |= {f"{stat} {column}": numbers for stat in ("first", "min", "max", "sum")}
        return self.merge(table_of(rows))

    def merge(self, summaries: Table) -> Table:
        groups = Groups(self._summary_keys(summaries))

        def arranged(name: str) -> Numbers:
            return numbers_of(groups.arranged(summaries[name]))

        merged = self._named_keys(self._summary_keys(summaries), groups)
        merged["rows"] = Numbers(pa.int64(), groups.add_up(arranged("rows").values))
        for column in self.binding.others:
            counts, means, squares = (
                arranged(f"{part} {column}").values for part in ("count", "mean", "squares")
            )
            count = groups.add_up(counts)
            mean = groups.add_up(means * counts) / count.clamp(min=1)
            between = (means - mean.index_select(0, groups.ids)).square_().mul_(counts)
            merged |= {
                f"count {column}": Numbers(pa.int64(), count),
                f"mean {column}": Numbers(pa.float64(), mean),
                f"squares {column}": Numbers(pa.float64(), groups.add_up(squares + between)),
                # It is there for its type, which the outputs follow.
                f"first {column}": groups.first(summaries[f"first {column}"]),
            }
            for stat in (stat for stat in self.stats if stat in ("min", "max")):
                merged[f"{stat} {column}"] = groups.extreme(
                    arranged(f"{stat} {column}"), highest=stat == "max"
                )
            if "sum" in self.stats:
                merged[f"sum {column}"] = sum_of(groups, arranged(f"sum {column}"), self._name(column, "sum"))
        return table_of(merged)

    def conclude(self, summary: Table) -> dict[str, Any]:
        return {"keys": summary.num_rows}

    def conclude_large(self, summary: LargeTable) -> dict[str, Any]:
        return {"keys": len(summary)}

    def joined(self, inputs: Table, state: Summary) -> dict[str, Column]:
        index, columns = state.prepared(inputs.device, self._lookup)
        rows = index.find(self._keys(inputs)).add_(1)
        return {name: column.take(rows) for name, column in columns.items()}

    def _lookup(self, summary: Table) -> tuple[RowIndex, dict[str, Column]]:
        columns: dict[str, Column] = {}
        if "count" in self.stats:
            refusal = f"A key of {self._name('count')!r} has over 2^31 rows. Leave out the stat 'count'."
            columns[self._name("count")] = converted(numbers_of(summary["rows"]), pa.int32(), refusal)
        for column, stat in self._measures():
            name, given = self._name(column, stat), numbers_of(summary[f"first {column}"]).dtype
            columns[name] = _statistic(summary, column, stat)
            warn_of_overflow(self, name, stat, given, columns[name])
        return RowIndex(self._summary_keys(summary)), {
            name: _after_null(each) for name, each in columns.items()
        }

    def _measures(self) -> list[tuple[str, str]]:
        return [(column, stat) for column in self.binding.others for stat in self.stats if stat != "count"]

    def _name(self, *parts: str) -> str:
        return "_".join([self.name_sep.join(self.binding.columns), *parts])


def _statistic(summary: Table, column: str, stat: str) -> Column:
    counts = summary.tensor(f"count {column}")
    if stat in ("std", "var"):
        return spread_of(stat, summary.tensor(f"squares {column}"), counts)
    if stat == "mean":
        return stored_as(pa.float32(), summary.tensor(f"mean {column}"), counts > 0)
    if stat == "sum":
        return stored_as(
            sum_type(numbers_of(summary[f"first {column}"]).dtype), summary.tensor(f"sum {column}")
        )
    return summary[f"{stat} {column}"]


def _after_null(column: Column) -> Numbers:
    """One null and then the column, so that an absent key's row of -1, plus one, finds the null."""
    numbers = numbers_of(column)
    null = Numbers(
        numbers.dtype, numbers.values.new_zeros(1), torch.zeros(1, dtype=torch.bool, device=numbers.device)
    )
    return numbers_of(concat_flat([null, numbers]))
