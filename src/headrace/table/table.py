"""The Table: the chunk of rows that readers give and ops work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from headrace.runtime.threads import spread_on
from headrace.schema import Schema
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.column import Column, Numbers
from headrace.table.concat import concat


@dataclass(eq=False)
class Table:
    """Named columns of one length, on one device.

    >>> table = Table.from_arrow(pa.table({"item": [7, 8, 9]}), torch.device("cpu"))
    >>> table.slice(1, 3).tensor("item")
    tensor([8, 9])
    """

    columns: dict[str, Column]
    num_rows: int
    device: torch.device

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def tensor(self, name: str) -> torch.Tensor:
        """The values of a column that is known to be flat numbers without nulls."""
        column = self.columns[name]
        assert isinstance(column, Numbers)
        return column.values

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def select(self, names: Iterable[str]) -> Table:
        return Table({name: self.columns[name] for name in names}, self.num_rows, self.device)

    def slice(self, start: int, stop: int) -> Table:
        if (start, stop) == (0, self.num_rows):
            return self
        columns = {name: column.slice(start, stop) for name, column in self.columns.items()}
        return Table(columns, stop - start, self.device)

    def to_arrow(self, schema: Schema | None = None) -> pa.Table:
        """All the columns, or those of `schema` in the types that it declares."""
        if schema is None:
            return pa.table({name: to_arrow(column) for name, column in self.columns.items()})
        arrays = [to_arrow(self[column.name], column.dtype) for column in schema]
        return pa.Table.from_arrays(arrays, schema=schema.to_arrow())

    @classmethod
    def from_arrow(cls, table: pa.Table, device: torch.device) -> Table:
        columns = spread_on(device, lambda array: from_arrow(array, device), table.columns)
        return cls(dict(zip(table.column_names, columns, strict=True)), table.num_rows, device)

    @classmethod
    def concat(cls, tables: Sequence[Table]) -> Table:
        first = tables[0]
        if len(tables) == 1:
            return first
        names = list(first.columns)
        columns = spread_on(first.device, lambda name: concat([table[name] for table in tables]), names)
        return cls(
            dict(zip(names, columns, strict=True)), sum(table.num_rows for table in tables), first.device
        )


@dataclass(eq=False)
class KeyInParts(Table):
    """The rows of one very large key, which are read part by part. As a table it is only the first row."""

    each_part: Callable[[Callable[[Table], Any]], list[Any]]
    """Gives a function's results, which must be small, for the key's rows, part by part and in order."""
    refusal: str
    """What to tell the user if the work needs all the rows at once."""
