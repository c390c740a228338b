"""A function whose result depends on the chunk gets a warning, and a row-wise one never does."""

import warnings
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from tests.ops import own_code
from tests.ops.harness import chunks_of

ROWS = 600
random = np.random.default_rng(0)
TABLE = pa.table(
    {
        # Each chunk of 200 rows lies within one day.
        "time": [datetime(2024, 1, 1) + timedelta(days=row // 200, seconds=row) for row in range(ROWS)],
        "x": random.normal(size=ROWS),
        "gaps": [None if row == 101 else float(row) for row in range(ROWS)],
        "n": [None if row % 7 == 0 else row % 5 for row in range(ROWS)],
        "id": range(ROWS),
        "text": [None if row % 9 == 0 else f"a b{row % 11}" for row in range(ROWS)],
    }
)


class Centred(ops.TensorOp):
    def transform(self, values):
        return values - values.mean()


class Running(own_code.Centre):
    def transform(self, values, statistics):
        return values.cumsum(0) / statistics["count"]


def run(graph, device, chunk_rows=200):
    with chunks_of(chunk_rows), warnings.catch_warnings(record=True, action="always") as caught:
        workflow = hr.Workflow(graph)
        result = workflow.fit_transform(hr.Dataset(TABLE, device=device)).to_arrow()
        workflow.transform(TABLE, device=device)
    return result, [str(each.message) for each in caught if "depends on the chunk" in str(each.message)]


@pytest.mark.parametrize(
    ("columns", "op", "name"),
    [
        (["time"], ops.LambdaOp(lambda c: (c - c.min()).dt.days + 1), "LambdaOp(<lambda>) on 'time'"),
        (["x", "gaps"], ops.LambdaOp(lambda c: c / c.max(), label="peak"), "LambdaOp(peak)"),
        (["gaps"], ops.LambdaOp(lambda c: c.fillna(c.mean())), "on 'gaps'"),
        (["x"], ops.LambdaOp(lambda c: c.clip(upper=c.quantile(0.99))), "on 'x'"),
        (["x"], ops.LambdaOp(lambda c: c.shift()), "on 'x'"),
        (["id"], ops.LambdaOp(lambda c: c.rank()), "on 'id'"),
        (["text"], ops.LambdaOp(lambda c: c.astype("category").cat.codes), "on 'text'"),
        (["x"], ops.LambdaOp(lambda c, df: c.groupby(df["text"]).transform("sum"), "text"), "on 'x'"),
        (["x"], ops.Filter(lambda df: df["x"] > df["x"].median()), "Filter(<lambda>) on 'x'"),
        (["id"], ops.Filter(lambda df: df.drop_duplicates()), "Filter"),
        (["id"], ops.Filter(lambda df: df.groupby("id")["id"].transform("size") < 2), "Filter"),
        (["x"], Centred(), "Centred on 'x'"),
        (["x"], Running(), "Running on 'x'"),
    ],
)
def test_a_result_that_depends_on_the_chunk_gets_one_warning(device, columns, op, name):
    (message,) = run(columns >> op, device)[1]
    assert name in message


@pytest.mark.parametrize(
    ("columns", "op"),
    [
        (["x", "gaps", "n"], ops.LambdaOp(lambda c: np.exp(c / 1000))),
        (["n", "gaps"], ops.LambdaOp(lambda c: c.fillna(0) % 3)),
        (["time"], ops.LambdaOp(lambda c: c.dt.floor("h"))),
        (["time"], ops.LambdaOp(lambda c: (c - pd.Timestamp("2024-01-01")).dt.days)),
        (["text"], ops.LambdaOp(lambda c: c.str.split())),
        (["text"], ops.LambdaOp(lambda c: c.str.len())),
        (["x"], ops.LambdaOp(lambda c, df: c * df["n"], "n")),
        (["x"], ops.LambdaOp(lambda c: c + random.normal(size=len(c)))),
        (["x", "text"], ops.Filter(lambda df: df[df["text"].notna() & (df["x"] > 0)])),
        (["n"], own_code.Power(2)),
        (["gaps"], own_code.Centre()),
    ],
)
def test_a_row_wise_function_gets_no_warning(device, columns, op):
    assert run(columns >> op, device)[1] == []


def test_the_check_does_not_grow_with_the_chunks_or_change_the_result(device):
    def extra_calls(chunk_rows):
        calls = []
        graph = ["id"] >> ops.LambdaOp(lambda c: calls.append(1) or c + 1, dtype="int64")
        assert run(graph, device, chunk_rows)[0]["id"].to_pylist() == list(range(1, ROWS + 1))
        return len(calls) - ROWS // chunk_rows

    assert extra_calls(3) == extra_calls(6) < 30


@pytest.mark.parametrize(
    "function", [lambda c: c - c.mean(), lambda c: c / c.max(), lambda c: c > 3 * c.std()]
)
def test_dependence_that_only_rare_values_show_is_found(device, function):
    rows = hr.Dataset(pa.table({"x": (np.arange(5000) == 1234) * 1.0}), device=device)
    with pytest.warns(UserWarning, match="depends on the chunk"):
        hr.Workflow(["x"] >> ops.LambdaOp(function)).transform(rows).to_arrow()
