from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

from headrace.schema import Schema
from headrace.table import Table
from tests.tables import KERNEL_TYPES, assert_same, random_table


def every_type(rows):
    table = random_table(KERNEL_TYPES, rows)
    others = {
        "null": pa.nulls(rows),
        "half": pa.array(np.arange(rows, dtype=np.float16)),
        "large": table["string"].cast(pa.large_string()),
        "fixed": pa.array([[row, None] if row % 3 else None for row in range(rows)], pa.list_(pa.int16(), 2)),
        "struct": pa.array([{"a": row} for row in range(rows)], pa.struct([("a", pa.int64())])),
        "decimal": pa.array([Decimal(row) for row in range(rows)], pa.decimal128(9, 2)),
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | others)


@pytest.mark.parametrize("rows", [0, 1, 203])
def test_arrow_comes_back_unchanged(device, rows):
    table = every_type(rows + 3).slice(3)
    assert_same(Table.from_arrow(table, device).to_arrow(Schema.from_arrow(table.schema)), table)


def test_take_slice_and_concat_agree_with_arrow(device):
    table = every_type(100)
    schema, ours = Schema.from_arrow(table.schema), Table.from_arrow(table, device)
    rows = np.random.default_rng(0).integers(0, 100, 150)
    taken = {name: column.take(torch.tensor(rows, device=device)) for name, column in ours.columns.items()}
    joined = Table.concat(
        [ours.slice(10, 40), Table(taken, 150, device), ours.slice(7, 7), ours.slice(99, 100)]
    )
    assert_same(joined.to_arrow(schema), pa.concat_tables([table[10:40], table.take(rows), table[99:]]))


def test_dictionaries_join_with_plain_columns(device):
    plain = pa.table({"text": ["a", None, "b", "a"]})
    coded = pa.table({"text": plain["text"].dictionary_encode()})
    joined = Table.concat([Table.from_arrow(table, device) for table in (coded, plain, coded)])
    assert joined.to_arrow()["text"].to_pylist() == ["a", None, "b", "a"] * 3
