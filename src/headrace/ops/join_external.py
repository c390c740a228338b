"""JoinExternal, which joins the rows to a table that fits in memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.kernels.gather import offsets_from_lengths, range_positions
from headrace.ops.arguments import names_in, one_of
from headrace.ops.base import RowOp, Unit
from headrace.ops.by_key import require_comparable
from headrace.ops.conversion import both
from headrace.ops.given_keys import check_precision, differ_only_in_unit, in_unit_of
from headrace.ops.mixins.ids import ReadsIds
from headrace.runtime.device import CPU
from headrace.runtime.merlin_arguments import ignores_tuning
from headrace.runtime.prepared import Prepared
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.table.groups import Groups
from headrace.table.lookup import RowIndex

# The table carries its tags and cardinalities with it when it is saved.
_SCHEMA = b"headrace.external"


class _Side(NamedTuple):
    """The external table, indexed and sorted by key.

    Key k has `counts[k + 1]` rows from `starts[k + 1]`. An absent key, -1, finds a row of nulls.
    """

    keys: RowIndex
    starts: Tensor
    counts: Tensor
    columns: dict[str, Column]


@ignores_tuning("kind_ext", "cache")
@dataclass(frozen=True, eq=False)
class JoinExternal(RowOp, ReadsIds):
    """Add the columns of another table, which is read at once and saved with the workflow.

    Rows keep their order, and a key that the table has several times repeats its row. Null matches null.
    A left join on distinct keys leaves the rows as they are, so it can be joined to other branches.

    Args:
        df_ext: A Dataset, or anything that one can be made from.
        on: The key's columns.
        how: "left" gives nulls where the key is absent, and "inner" drops the row.
        on_ext: The key's columns in the table, if they have other names.
        columns_ext: The columns to take from the table. By default, all.
        drop_duplicates_ext: Keep only the first of rows that are equal in all of those columns.

    >>> from headrace import Workflow
    >>> rows = pa.table({"item": [7, 8]})
    >>> graph = ["item"] >> JoinExternal(pa.table({"item": [7], "price": [2.5]}), on="item")
    >>> Workflow(graph).transform(rows).to_pydict()
    {'item': [7, 8], 'price': [2.5, None]}
    """

    df_ext: Any
    on: str | Sequence[str]
    how: str = "left"
    on_ext: str | Sequence[str] | None = None
    columns_ext: Sequence[str] | None = None
    drop_duplicates_ext: bool | None = None

    def __post_init__(self) -> None:
        one_of("JoinExternal's how", self.how, ("left", "inner"))
        self._settle("on", names_in("JoinExternal's on", self.on, required=True))
        self._settle("on_ext", names_in("JoinExternal's on_ext", self.on_ext) or self.on)
        self._settle("columns_ext", names_in("JoinExternal's columns_ext", self.columns_ext))
        if len(self._external_keys) != len(self.on):
            raise HeadraceError(
                f"JoinExternal's on is {self.on} but on_ext is {self.on_ext}. Give as many of each."
            )
        self._settle("df_ext", self._read_table())
        self._settle("_prepared", Prepared())

    @property
    def changes_rows(self) -> bool:
        return self.how == "inner" or len(self._side(CPU).counts) - 1 < self.df_ext.num_rows

    def id_columns(self) -> Unit:
        return tuple(self.on)

    def also_reads(self) -> Unit:
        return tuple(self.on)

    def deciding(self, inputs: Unit) -> Unit:
        return tuple(self.on)

    def origin(self, output: str) -> str | None:
        return output if output in self.binding.columns else None

    def describe(self, inputs: Schema, state: None) -> Schema:
        rescaled = {}
        for name, external in zip(self.on, self._external_keys, strict=True):
            self._require_readable(inputs[name], lists=False)
            keys = self.df_ext[external]
            if not differ_only_in_unit(inputs[name].dtype, keys.type):
                require_comparable(inputs[name], keys.type, "JoinExternal's table has")
                check_precision(inputs[name], keys, "JoinExternal's table")
            else:
                rescaled[name] = keys.type
        self._settle("_rescaled", rescaled)
        if clashes := [name for name in self._added.names if name in inputs]:
            raise HeadraceError(
                f"JoinExternal's table and its input both have a column {clashes[0]!r}. "
                "Rename one, or leave it out with columns_ext."
            )
        return Schema([*inputs.select(self.binding.columns), *self._added])

    def repeats(self, inputs: Table) -> Tensor:
        return self._side(inputs.device).counts.index_select(0, self._groups(inputs))

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        side, groups, own = self._side(inputs.device), self._groups(inputs), inputs.columns
        rows = side.starts.index_select(0, groups)
        if self.changes_rows:
            counts = side.counts.index_select(0, groups)
            offsets = offsets_from_lengths(counts)
            size = int(offsets[-1])
            rows, repeated = (
                range_positions(rows, offsets, size),
                torch.repeat_interleave(counts, output_size=size),
            )
            own = {name: column.take(repeated) for name, column in own.items()}
        return own | {name: column.take(rows) for name, column in side.columns.items()}

    @property
    def _external_keys(self) -> Unit:
        return tuple(self.on_ext or ())

    @property
    def _added(self) -> Schema:
        shared = [
            name for name, external in zip(self.on, self._external_keys, strict=True) if name == external
        ]
        schema = Schema.from_json(json.loads(self.df_ext.schema.metadata[_SCHEMA]))
        return Schema(column for column in schema if column.name not in shared)

    def _groups(self, inputs: Table) -> Tensor:
        keys, exact = {name: inputs[name] for name in self.on}, None
        for name, dtype in vars(self)["_rescaled"].items():
            keys[name], fits = in_unit_of(dtype, keys[name])
            exact = both(exact, fits)
        groups = self._side(inputs.device).keys.find(list(keys.values())).add_(1)
        return groups if exact is None else groups.masked_fill_(~exact, 0)

    def _read_table(self) -> pa.Table:
        given = self.df_ext
        dataset = given if isinstance(given, Dataset) else Dataset(given, device=CPU)
        schema = dataset.schema
        if isinstance(given, pa.Table) and _SCHEMA in (given.schema.metadata or {}):
            schema = Schema.from_json(json.loads(given.schema.metadata[_SCHEMA]))
        names = list(dict.fromkeys([*self._external_keys, *(self.columns_ext or schema.names)]))
        if strangers := [name for name in names if name not in schema]:
            raise unknown_column(strangers[0], schema.names, "JoinExternal's table")
        for name in names if self.drop_duplicates_ext else self._external_keys:
            self._require_readable(schema[name], lists=False)
        table = dataset.select(names).to_arrow()
        if self.drop_duplicates_ext:
            groups = Groups(list(Table.from_arrow(table, CPU).columns.values()))
            table = table.take(groups.order[groups.offsets[:-1]].sort().values.numpy())
        return table.replace_schema_metadata({_SCHEMA: json.dumps(schema.select(names).to_json())})

    def _side(self, device: torch.device) -> _Side:
        prepared: Prepared = vars(self)["_prepared"]
        return prepared.get("side", device, lambda: self._build_side(device))

    def _build_side(self, device: torch.device) -> _Side:
        keys = list(Table.from_arrow(self.df_ext.select(self._external_keys), device).columns.values())
        groups, added = Groups(keys), self.df_ext.select(self._added.names)
        nulls = pa.Table.from_arrays(
            [pa.nulls(1, dtype) for dtype in added.schema.types], schema=added.schema
        )
        columns = Table.from_arrow(pa.concat_tables([nulls, added]), device).columns
        order = torch.cat([groups.order.new_zeros(1), groups.order + 1])
        starts = torch.cat([groups.offsets.new_zeros(1), groups.offsets[:-1] + 1])
        counts = torch.cat([groups.offsets.new_full((1,), int(self.how == "left")), groups.offsets.diff()])
        arranged = {name: column.take(order) for name, column in columns.items()}
        return _Side(RowIndex([groups.first(key) for key in keys]), starts, counts, arranged)
