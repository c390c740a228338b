"""A few rows at once, where like steps of many columns run as one, against the batch path."""

import pickle
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import headrace as hr
from benchmarks import transform_row
from headrace import ops
from headrace.workflow import fitted_graph
from tests.ops.harness import approximately
from tests.tables import random_array

NUMBERS = {f"n{n}": dtype for n, dtype in enumerate([pa.int8(), pa.float32(), pa.uint64()] * 2)}
KEYS = {f"k{n}": dtype for n, dtype in enumerate([pa.string(), pa.int64(), pa.list_(pa.int8())] * 3)}


def assert_equal_values(found, expected):
    assert found.schema == expected.schema
    assert found.to_pydict() == {name: approximately(each) for name, each in expected.to_pydict().items()}


@pytest.mark.parametrize(
    "categorify",
    [ops.Categorify(), ops.Categorify(3, num_buckets={"k0": 5, "k3": 5}), ops.Categorify(single_table=True)],
    ids=["plain", "buckets", "single table"],
)
def test_a_few_rows_equal_the_batch(device, categorify):
    random = np.random.default_rng(0)
    table = pa.table({name: random_array(dtype, 400, random) for name, dtype in (NUMBERS | KEYS).items()})
    filled = list(NUMBERS) >> ops.FillMissing(1) >> ops.Clip(min_value=0)
    graph = [
        filled >> ops.LogOp() >> ops.Normalize() >> ops.AddTags("a"),
        filled[["n3", "n0"]] + "k1"
        >> ops.HashBucket({"n3": 9, "n0": 9, "k1": 4})
        >> ops.Rename(postfix="_h"),
        ["n1", "n4"] >> ops.Rename(postfix="_z") >> ops.Normalize("float64"),
        filled >> ops.Derive(both=hr.col("n1") + hr.col("n4")),
        list(KEYS) >> categorify >> ops.Rename(postfix="_id"),
        ["k0", "k2"],
    ]
    workflow = hr.Workflow(
        [each if not isinstance(each, list) else hr.ColumnSelector(each) for each in graph]
    )
    batch = workflow.fit(table[:200]).transform(hr.Dataset(table, device=device)).to_arrow()
    coded = table.set_column(6, "k0", table["k0"].dictionary_encode())
    for rows in [slice(0, 1), slice(333, 334), slice(190, 260)]:
        for given in (table, coded):
            assert_equal_values(workflow.transform(given[rows], device=device), batch[rows])
    assert_equal_values(pickle.loads(pickle.dumps(workflow)).transform(table[:1]), batch[:1])


def test_like_columns_take_one_call_and_every_pattern_of_nulls_one_plan():
    fitted_on = pa.table({name: pa.array([1, 2], pa.int32()) for name in "abc"} | {"s": [*"xy"]})
    workflow = hr.Workflow((["a", "b", "c"] >> ops.FillMissing(9)) + (["s"] >> ops.Categorify())).fit(
        fitted_on
    )
    for make in (pa.Table.from_pylist, pd.DataFrame, pl.DataFrame):
        workflow.transform(make([{"a": 1, "b": 2, "c": 3, "s": "y"}]))
        with (
            mock.patch.object(fitted_graph, "Plan", side_effect=AssertionError),
            mock.patch.object(
                ops.FillMissing, "apply", autospec=True, side_effect=ops.FillMissing.apply
            ) as apply,
        ):
            result = workflow.transform(make([{"a": None, "b": 2, "c": None, "s": None}]))
        assert (pa.table(result).to_pylist(), apply.call_count) == ([{"a": 9, "b": 2, "c": 9, "s": 1}], 1)


PANDAS_COLUMNS = {
    "numbers": {"i": np.int8([1, 2]), "f": [0.5, np.nan], "j": np.int8([3, 4]), "u": np.uint64([2**63, 0])},
    "nullable": {"i": pd.array([2**60 + 1, None], "Int64"), "f": [0.5, 1.5]},
    "text and lists": {"text": ["a", None], "lists": [[1], None], "words": [["a"], []], "f": [0.5, 1.5]},
    "others": {
        "text": ["a", None],
        "objects": pd.Series(["a", None], dtype=object, index=[7, 5]),
        "category": pd.Categorical(["a", "b"]),
        "zoned": [datetime(2024, 1, 1, tzinfo=UTC), None],
        "naive": [datetime(2024, 1, 1), None],
        "lists": [[1], []],
        "flags": [True, False],
    },
}


@pytest.mark.parametrize("columns", PANDAS_COLUMNS.values(), ids=PANDAS_COLUMNS)
def test_a_small_pandas_frame_comes_back_as_a_large_one_does(columns):
    frame = pd.DataFrame(columns, index=[7, 5])
    workflow, before = hr.Workflow(list(columns)), frame.copy()
    result = workflow.transform(frame)
    pd.testing.assert_frame_equal(result, workflow.transform(pd.concat([frame] * 4200))[:2])
    result.iloc[0, 0] = result.iloc[1, 0]
    result.columns.name = result.index.name = "changed"
    pd.testing.assert_frame_equal(frame, before)
    assert workflow.transform(frame).columns.name is None


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pa.table([[1], [2]], names=["x", "x"]), "Two columns are named 'x'"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "one name and type"),
        (pd.DataFrame({"x": [1, "a"]}), "column x"),
        (pa.table({"y": [1]}), "no column 'x'"),
    ],
)
def test_a_bad_row_is_refused(frame, message):
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Workflow(["x"] >> ops.Normalize()).fit(pa.table({"x": [1]})).transform(frame)


@pytest.mark.parametrize(("target", "status"), [("inf", 0), ("0", 1)])
def test_the_benchmark_checks_its_results_and_its_target(monkeypatch, capsys, target, status):
    arguments = ["--values=20", "--calls=3", "--keys=text", f"--target-ms={target}"]
    monkeypatch.setattr("sys.argv", ["transform_row", *arguments])
    assert transform_row.main() == status
    printed = capsys.readouterr().out
    assert (printed.count("MISSES"), printed.count("DIFFERS")) == (4 * status, 0)
