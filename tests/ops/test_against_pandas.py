"""The ops that sort, group and join, on seeded data of every key type, against pandas."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from headrace.ops import similarity
from headrace.table.calendar import PARTS
from tests.ops.harness import Case, check, chunks_of
from tests.tables import random_array

ROWS = 400
KEY_TYPES = [pa.bool_(), pa.int8(), pa.int64(), pa.uint64(), pa.float32(), pa.timestamp("us"), pa.string()]
by_key_type = pytest.mark.parametrize("key_type", KEY_TYPES, ids=str)


def events(key_type, seed=0, rows=ROWS):
    random = np.random.default_rng(seed)
    types = {"key": key_type, "side": pa.int64(), "time": pa.string(), "n": pa.int32(), "x": pa.float64()}
    sizes = {"key": 12, "side": 3}
    return pa.table(
        {
            name: random_array(dtype, rows, random, distinct=sizes.get(name, 30))
            for name, dtype in types.items()
        }
    )


def frame_of(table):
    return table.to_pandas(types_mapper=pd.ArrowDtype)


def lists_of(columns):
    return {
        name: [None if value is pd.NA else value for value in values.tolist()]
        for name, values in columns.items()
    }


@by_key_type
def test_groupby(device, tmp_path, key_type):
    table = events(key_type)
    reductions = ["count", "nunique", "sum", "mean", "median", "min", "max", "std", "var"]
    aggs = {"n": reductions, "x": reductions, "time": ["min", "max", "nunique"]}
    in_time = frame_of(table).sort_values(["time", "x"], kind="stable")
    grouped = in_time.groupby(["key", "side"], dropna=False)
    reduced = {f"{name}_{how}": grouped[name].agg(how) for name in aggs for how in aggs[name]}
    expected = lists_of(dict(grouped.size().reset_index()[["key", "side"]].items()) | reduced)
    expected["side_list"] = [lists_of(group)["side"] for _, group in grouped]
    expected["key_list"] = [lists_of(group)["key"] for _, group in grouped]
    op = ops.Groupby(["key", "side"], ["time", "x"], aggs | {"side": "list", "key": "list"})
    check(Case(op, table, expected), device, tmp_path)


@by_key_type
@pytest.mark.parametrize("ascending", [True, False])
def test_the_order_within_groups(device, tmp_path, key_type, ascending):
    table = events(key_type).append_column("row", [np.arange(ROWS)])
    in_order = frame_of(table).sort_values(["key", "n"], ascending=ascending, kind="stable")
    expected = {"row_list": [group["row"].tolist() for _, group in in_order.groupby("side", dropna=False)]}
    check(
        Case(["row"] >> ops.Groupby("side", ["key", "n"], ascending=ascending), table, expected),
        device,
        tmp_path,
    )


@by_key_type
def test_difference_lag(device, tmp_path, key_type):
    table = events(key_type)
    frame = frame_of(table).astype({"n": "int64[pyarrow]"})
    grouped = frame.groupby(["key", "side"])
    expected = {
        f"{name}_difference_lag_{shift}": frame[name] - grouped[name].shift(shift)
        for name in "nx"
        for shift in (1, -3)
    }
    check(
        Case(["n", "x"] >> ops.DifferenceLag(["key", "side"], [1, -3]), table, lists_of(expected)),
        device,
        tmp_path,
    )


@by_key_type
def test_join_groupby(device, tmp_path, key_type):
    table, stats = events(key_type), ["sum", "mean", "std", "var", "min", "max"]
    grouped = frame_of(table[:250]).groupby(["key", "side"], dropna=False)
    fitted = {f"key_side_{name}_{stat}": grouped[name].agg(stat) for name in "nx" for stat in stats}
    fitted = pd.DataFrame({"key_side_count": grouped.size().astype("Int64")} | fitted)
    joined = frame_of(table).merge(fitted.reset_index(), "left", ["key", "side"])
    graph = [["key", "side"]] >> ops.JoinGroupby(["n", "x"], ["count", *stats])
    check(Case(graph, table[:250], lists_of(joined[fitted.columns]), table), device, tmp_path)


@by_key_type
@pytest.mark.parametrize("how", ["left", "inner"])
def test_join_external(device, tmp_path, key_type, how):
    table = events(key_type)
    left, right = table.select(["key", "side", "n"]), table.select(["key", "side", "time"])[::9]
    joined = frame_of(left).reset_index().merge(frame_of(right).reset_index(), how, ["key", "side"])
    expected = joined.sort_values(["index_x", "index_y"])[["key", "side", "n", "time"]]
    check(Case(ops.JoinExternal(right, ["key", "side"], how), left, lists_of(expected)), device, tmp_path)


def test_fill_median(device, tmp_path):
    table = events(pa.int8()).select(["key", "n", "x"])
    frame = table.to_pandas()
    check(Case(ops.FillMedian(), table, lists_of(frame.fillna(frame.median()))), device, tmp_path)


def test_target_encoding_leaves_out_each_rows_fold(device):
    table = events(pa.string())
    frame = frame_of(table).assign(fold=np.arange(ROWS) % 4)

    def totals(*keys):
        grouped = frame.groupby(list(keys), dropna=False)["x"]
        return np.array([grouped.transform("sum"), grouped.transform("count")], float)

    sums, counts = totals("key") - totals("key", "fold")
    workflow = hr.Workflow(["key"] >> ops.TargetEncoding("x", kfold=4, fold_seed=None, p_smooth=3))
    with chunks_of(37):
        found = workflow.fit_transform(hr.Dataset(table, device=device)).compute()["TE_key_x"]
    np.testing.assert_allclose(found, (sums + 3 * frame["x"].mean()) / (counts + 3), rtol=1e-5, atol=1e-6)
    sums, counts = totals("key")
    found = workflow.transform(table, device=device)["TE_key_x"]
    np.testing.assert_allclose(found, (sums + 3 * frame["x"].mean()) / (counts + 3), rtol=1e-5, atol=1e-6)


def test_seeded_folds_hide_a_rows_target_and_ignore_chunking(device):
    def encoded(labels, seed=42):
        workflow = hr.Workflow(["key"] >> ops.TargetEncoding("y", target_mean=0.5, fold_seed=seed))
        table = pa.table({"key": np.arange(ROWS) % 5, "y": labels})
        return workflow.fit_transform(hr.Dataset(table, device=device)).compute()["TE_key_y"]

    labels = np.random.default_rng(0).integers(0, 2, ROWS)
    before, after = encoded(labels), encoded(labels ^ (np.arange(ROWS) == 5))
    assert before[5] == after[5]
    assert (before != after)[::5].mean() == pytest.approx(2 / 3, abs=0.15)
    assert not before.equals(encoded(labels, seed=1))
    with chunks_of(7):
        assert before.equals(encoded(labels))


def test_similarity_of_sparse_matrices(device, tmp_path, monkeypatch):
    sparse = pytest.importorskip("scipy.sparse")
    monkeypatch.setattr(similarity, "_FEATURES_AT_ONCE", 100)
    random = np.random.default_rng(0)
    left, right = (random.normal(size=(rows, 9)) * (random.random((rows, 9)) < 0.4) for rows in (20, 30))
    a, b = random.integers(0, 20, ROWS), random.integers(0, 30, ROWS)
    graph = [["a", "b"]] >> ops.ColumnSimilarity(sparse.coo_matrix(left), sparse.csc_array(right), "inner")
    check(Case(graph, {"a": a, "b": b}, {"a_b_sim": (left[a] * right[b]).sum(1).tolist()}), device, tmp_path)


@pytest.mark.parametrize("zone", [None, "America/St_Johns"])
def test_parts_of_timestamps(device, zone):
    # Every day from 1696 to 2243, at a time that drifts through the day.
    seconds = np.arange(-100_000 if zone is None else 15_400, 100_000 if zone is None else 24_000) * 86_399
    table = pa.table({"t": pa.array(seconds * 1000, pa.timestamp("ms", zone))})
    graph = ["t"] >> ops.Derive({part: getattr(hr.col("t"), part)() for part in PARTS})
    found, times = hr.Workflow(graph).transform(table, device=device), table.to_pandas()["t"].dt
    for part in PARTS:
        np.testing.assert_array_equal(
            found[part], getattr(times, part.replace("weekday", "day_of_week")), part
        )
