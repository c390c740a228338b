"""The distinct keys of some rows, such as the items of a log, and where keys are in a table."""

import pyarrow as pa
import torch

from headrace.dataset import Dataset, lazy_table_of
from headrace.runtime.device import CPU
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.arrow import from_arrow
from headrace.table.groups import Groups
from headrace.table.lookup import RowIndex
from headrace.table.ordering import present_rows


def first_rows(rows: Dataset, key: str) -> pa.Table:
    """The first row of each `key` that is not null, in the keys' order. Only these rows are held."""
    schema = rows.schema.to_arrow()
    held = [schema.empty_table()]

    def merged() -> pa.Table:
        return _first_of_each(Table.from_arrow(pa.concat_tables(held), CPU), key, schema)

    with lazy_table_of(rows).scan() as scan:
        for found in scan.map("Listing the keys", lambda table, _: _first_of_each(table, key, schema)):
            held.append(found)
            if sum(map(len, held)) > 3 * len(held[0]):
                held[:] = [merged()]
    return merged()


def rows_with_keys(keys: pa.ChunkedArray, among: pa.ChunkedArray) -> torch.Tensor:
    """The row of `among` that has each key, or -1."""
    return RowIndex([from_arrow(among, CPU)]).find([from_arrow(keys, CPU)])


def _first_of_each(table: Table, key: str, schema: pa.Schema) -> pa.Table:
    if not table.num_rows:
        return schema.empty_table()
    groups, present = Groups([table[key]]), present_rows(table[key])
    rows = groups.order.index_select(0, groups.offsets[:-1])
    rows = rows if present is None else rows[present[rows]]
    columns = {name: column.take(rows) for name, column in table.columns.items()}
    return Table(columns, len(rows), table.device).to_arrow(Schema.from_arrow(schema))
