"""No op makes an infinity or a NaN in silence."""

import math
import warnings

import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops

INF = math.inf


@pytest.mark.parametrize(
    ("graph", "values"),
    [
        (["x"] >> ops.Normalize(), [1, 2, 1e300]),
        (["x"] >> ops.Normalize(), [1, INF, -INF]),
        (["x"] >> ops.NormalizeMinMax(), [1, 2, INF]),
        (["x"] >> ops.NormalizeMinMax(), [-1e308, 0, 1e308]),
        (["x"] >> ops.FillMedian(), [1, INF, INF]),
        (["key"] >> ops.TargetEncoding("x"), [1, 2, INF]),
        (["key"] >> ops.TargetEncoding("x"), [1, 2, 1e300]),
    ],
)
def test_a_fit_names_the_column_and_fixes_that_work(device, graph, values):
    table = pa.table({"key": [1, 1, 2], "x": pa.array(values, pa.float64())})
    with pytest.raises(hr.HeadraceError, match=r"column 'x'.*--ignore x.*Clip"):
        hr.Workflow(graph).fit(hr.Dataset(table, device=device))
    clipped = hr.Workflow((["x"] >> ops.Clip(-9, 9)) + "key").transform(table)
    (result,) = hr.Workflow(graph).fit_transform(hr.Dataset(clipped, device=device)).to_arrow().columns
    assert all(map(math.isfinite, result.to_pylist()))


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize(
    ("steps", "value"),
    [
        ([ops.Normalize()], 1e300),
        ([ops.Normalize()], -INF),
        ([ops.Normalize("float16")], 10**6),
        ([ops.NormalizeMinMax()], 1e300),
        ([ops.LogOp()], -1),
        ([ops.LogOp(), ops.Normalize()], -2.5),
        ([ops.Clip(min_value=0), ops.LogOp(), ops.Normalize()], INF),
        ([ops.Clip(min_value=-5), ops.LogOp()], -3),
    ],
)
def test_a_transform_warns_of_the_very_column(device, steps, value, as_dataset):
    graph, one = ["a", "x", "z"], type(value)(1)
    for op in steps:
        graph = graph >> op
    workflow = hr.Workflow(graph).fit(pa.table({name: [one, one * 2] for name in "axz"}))
    table = pa.table({"a": [one, None], "x": [one, value], "z": [one, one]})
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = workflow.transform(hr.Dataset(table) if as_dataset else table, device=device)
        result = result.to_arrow() if as_dataset else result
    assert not math.isfinite(result["x"][1].as_py())
    (warning,) = caught
    assert "infinite or NaN values for column 'x'" in str(warning.message)


@pytest.mark.parametrize("value", [1e300, INF])
@pytest.mark.parametrize(
    "graph", [["x"] >> ops.Groupby("key", aggs="mean"), ["key"] >> ops.JoinGroupby("x", ["std"])]
)
def test_an_aggregate_that_overflows_is_named(device, graph, value):
    dataset = hr.Dataset(pa.table({"key": [1, 1], "x": [1.0, value]}), device=device)
    with pytest.warns(UserWarning, match="infinite or NaN values for column '(x_mean|key_x_std)'"):
        hr.Workflow(graph).fit_transform(dataset).to_arrow()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("op", [ops.LogOp(), ops.Normalize(), ops.NormalizeMinMax()])
def test_nulls_and_unused_dictionary_entries_give_no_warning(device, op):
    column = pa.DictionaryArray.from_arrays([0, 1, None, 2], [1.0, 2.0, math.nan, -INF, 1e300])
    result = hr.Workflow(["x"] >> op).fit_transform(hr.Dataset(pa.table({"x": column}), device=device))
    assert result.to_arrow()["x"].is_null(nan_is_null=True).to_pylist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("op", "expected"), [(ops.FillMissing(1e300), [1, 1e300]), (ops.Clip(max_value=1e300), [1, None])]
)
def test_an_argument_beyond_float32_widens_the_column(device, op, expected):
    table = pa.table({"x": pa.array([1, None], pa.float32())})
    assert hr.Workflow(["x"] >> op).transform(table, device=device)["x"].to_pylist() == expected
