import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.tables import FLAT_TYPES, assert_same, random_table, write_files


@pytest.mark.parametrize("dtype", FLAT_TYPES, ids=str)
def test_rows_are_those_that_pyarrow_keeps(device, tmp_path, dtype):
    name, file = str(dtype), tmp_path / "rows.parquet"
    table = random_table([dtype], 300).append_column("id", [np.arange(300)])
    pq.write_table(table, file, row_group_size=100)
    one, other = table[name].drop_null().unique()[:2]
    cases = [[(name, operation, one)] for operation in ("=", "!=", "<", "<=", ">", ">=")]
    for values in ([one], [one, other, pa.scalar(None, dtype)]):
        cases += [[(name, operation, pa.array(values, dtype))] for operation in ("in", "not in")]
    cases.append([[(name, "=", other), ("id", "<", 150)], [("id", ">=", 290)]])
    for filters in cases:
        expected = table.filter(pq.filters_to_expression(filters))
        assert_same(hr.Dataset(file, filters=filters, device=device).to_arrow(), expected)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (("small", "<", 2.5), [0, 1]),
        (("small", ">", 2.5), [2]),
        (("small", "<", 1e30), [0, 1, 2]),
        (("small", "in", {2.0, 3.5, 300}), [1]),
        (("small", "not in", []), [0, 1, 2, 3]),
        (("large", ">", 2**63), [2]),
        (("large", ">", -1), [0, 1, 2]),
        (("x", "!=", 0), [1, 2]),
        (("x", ">=", np.float32(0)), [0, 2]),
        (("x", "in", [None]), [3]),
        (("at", ">", "2024-01-02"), [2]),
        (("at", "=", datetime.date(2024, 1, 2)), [1]),
        (("at_ns", ">=", pd.Timestamp(2)), [2, 3]),
        (("nothing", "=", 1), []),
    ],
)
def test_values_of_another_type_compare_exactly(device, term, expected):
    columns = {
        "id": range(4),
        "small": pa.array([1, 2, 3, None], pa.int8()),
        "large": pa.array([0, 2**63, 2**63 + 1, None], pa.uint64()),
        "x": [-0.0, np.nan, 1.5, None],
        "at": [datetime.datetime(2024, 1, day) for day in (1, 2, 3)] + [None],
        "at_ns": pa.array(range(4), pa.timestamp("ns")),
        "nothing": [None] * 4,
    }
    dataset = hr.Dataset(pa.table(columns), columns=["id"], filters=[term], device=device)
    assert (dataset.num_rows, dataset.to_arrow().to_pydict()) == (len(expected), {"id": expected})


def test_filtered_rows_are_written_evenly_and_loaded(device, tmp_path):
    dataset = hr.Dataset(write_files(tmp_path / "in", [3000] * 3), filters=[("id", ">", 3999)], device=device)
    dataset.to_parquet(tmp_path / "out", output_files=2)
    assert pq.read_table(tmp_path / "out/part-00001.parquet")["id"].to_pylist() == list(range(6500, 9000))
    with hr.Loader(dataset, 999, shuffle=True) as loader:
        assert sorted(row for batch in loader for row in batch["id"].tolist()) == list(range(4000, 9000))


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ("id > 1", "Give a list such as"),
        (("id", ">", 1), "Give a list such as"),
        ([("id", "~", 1)], "operator '~'"),
        ([("di", "=", 1)], "no column 'di'"),
        ([("id", "=", "1")], "does not suit column 'id'"),
        ([("text", "=", 1)], "does not suit column 'text'"),
        ([("day", "<", datetime.datetime(2024, 1, 1, 12))], "does not suit column 'day'"),
        ([("text", "in", "abc")], "needs a list"),
        ([("id", "=", None)], "For nulls"),
        ([("list", "=", 1)], "cannot use column 'list'"),
    ],
)
def test_mistakes_are_named(filters, message):
    table = pa.table({"id": [1], "text": ["1"], "list": [[1]], "day": [datetime.date(2024, 1, 1)]})
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Dataset(table, filters=filters)
