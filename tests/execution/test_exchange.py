"""Groupby and DifferenceLag under a budget that makes them spill."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.execution import exchange
from tests.tables import assert_same, random_array

ROWS = 40_000
BOUNDED = ["count", "sum", "mean", "min", "max", "std", "var", "first", "last"]


def events(keys):
    random = np.random.default_rng(1)
    return pa.table(
        {
            **keys,
            "time": random.integers(0, 50, ROWS),
            "price": pa.array(1e9 + random.normal(size=ROWS), mask=random.random(ROWS) < 0.1),
            "n": random.integers(-5, 2**40, ROWS),
            "text": random_array(pa.string(), ROWS, random, distinct=500),
        }
    )


def run(graph, data, device, memory_limit="2MB"):
    return hr.Workflow(graph).transform(hr.Dataset(data, device=device, memory_limit=memory_limit))


def random_keys(*dtypes, distinct=3000):
    random = np.random.default_rng(0)
    return {
        f"key{number}": random_array(dtype, ROWS, random, nulls=0.02, distinct=distinct)
        for number, dtype in enumerate(dtypes)
    }


KEYS = {
    "uint64": random_keys(pa.uint64()),
    "text": random_keys(pa.string(), distinct=30_000),
    "several": random_keys(pa.bool_(), pa.timestamp("ms"), pa.binary(), distinct=60),
    "sorted": {"key0": np.arange(ROWS) // 7},
    "floats": {"key0": np.resize([np.nan, -0.0, 0.0, -np.inf, *np.linspace(-1, 1, 997)], ROWS)},
}


@pytest.mark.parametrize("kind", KEYS)
def test_spilling_changes_neither_values_nor_order(device, tmp_path, spill_root, kind):
    keys = list(KEYS[kind])
    pq.write_table(events(KEYS[kind]), tmp_path / "a.parquet", row_group_size=9000)
    aggs = {"n": ["sum", "list", "median"], "text": ["list", "first", "max", "nunique"]}
    grouped = [*keys, "n", "text"] >> ops.Groupby(keys, sort_cols="time", aggs=aggs)
    for graph in (grouped, (["n", "price"] >> ops.DifferenceLag(keys, shift=[1, -2])) + "text"):
        in_memory = run(graph, tmp_path, device, None).to_arrow()
        assert not any(spill_root.iterdir())
        spilled = run(graph, tmp_path, device)
        assert_same(spilled.to_arrow(), in_memory)
        assert any(spill_root.iterdir())
        del spilled


def test_ranges_that_are_too_large_are_partitioned_again(device, monkeypatch):
    monkeypatch.setattr(exchange, "_MAX_RANGES", 2)
    table = events(KEYS["sorted"])
    lags = run(["n"] >> ops.DifferenceLag("time"), table.slice(0, ROWS), device).compute()
    expected = table.to_pandas().groupby("time")["n"].diff()
    np.testing.assert_array_equal(lags["n_difference_lag_1"].to_numpy(float, na_value=np.nan), expected)


def half_one_key(large):
    keys = np.random.default_rng(0).integers(0, 1000, ROWS)
    is_large = np.arange(ROWS) % 2 == 1
    return events({"key": pa.array(np.where(is_large, large or 0, keys), mask=is_large & (large is None))})


@pytest.mark.parametrize(("large", "ascending"), [(500, True), (None, False)])
def test_a_key_with_half_of_the_rows_has_bounded_aggregates(device, large, ascending):
    table = half_one_key(large)
    aggs = {"price": BOUNDED, "n": BOUNDED, "text": ["min", "max", "first", "last", "count"]}
    graph = ["key", *aggs] >> ops.Groupby("key", sort_cols="time", aggs=aggs, ascending=ascending)
    found = run(graph, table, device).compute()
    pd.testing.assert_frame_equal(found, run(graph, table, device, None).compute(), rtol=1e-6)
    by_key = table.to_pandas().groupby("key", dropna=False)
    for how in BOUNDED[:-2]:
        np.testing.assert_allclose(found[f"price_{how}"], by_key["price"].agg(how), rtol=1e-5)
    np.testing.assert_array_equal(found["n_sum"], by_key["n"].sum())


@pytest.mark.parametrize(
    "op", [ops.Groupby("key", aggs="list"), ops.Groupby("key", aggs="median"), ops.DifferenceLag("key")]
)
def test_a_key_that_must_be_held_and_cannot_is_refused(device, spill_root, op):
    with pytest.raises(
        hr.HeadraceError, match=r"20,0\d\d rows of the key {'key': 500}.*about 3\.\dMB.*2\.0MB"
    ):
        run(["n"] >> op, half_one_key(500), device).to_arrow()
    assert not any(spill_root.iterdir())


def test_a_failed_allocation_makes_it_spill_and_then_split(device, monkeypatch, spill_root):
    table, graph = events(KEYS["uint64"]), ["key0", "n"] >> ops.Groupby("key0", aggs=["list", "sum"])
    expected, apply = run(graph, table, device, None).to_arrow(), ops.Groupby.apply

    def with_little_memory(self, inputs, state):
        if inputs.num_rows > ROWS // 7:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return apply(self, inputs, state)

    monkeypatch.setattr(ops.Groupby, "apply", with_little_memory)
    result = run(graph, table, device, None)
    assert_same(result.to_arrow(), expected)
    assert any(spill_root.iterdir())


def test_a_spilled_result_feeds_a_fit_a_loader_and_a_copy(device):
    table = events(KEYS["sorted"])
    grouped = ["key0", "time"] >> ops.Groupby("key0", aggs=["list", "max"])
    workflow = hr.Workflow(grouped["key0", "time_list"] + (grouped["time_max"] >> ops.Categorify()))
    result = workflow.fit_transform(hr.Dataset(table, device=device, memory_limit="2MB"))
    assert_same(result.to_arrow(), workflow.fit_transform(table))
    with hr.Loader(result, 500, memory_limit="100MB") as loader:
        times = torch.cat([batch["time_list"].values.add_(1) for batch in loader])
    np.testing.assert_array_equal(times.cpu(), table["time"].to_numpy() + 1)
    spilled = run(grouped, table, device)
    expected = spilled.to_arrow()
    assert_same(pickle.loads(pickle.dumps(spilled)).to_arrow(), expected)
    assert_same(spilled.to_arrow(), expected)
