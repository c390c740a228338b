"""What each kind of column becomes in a batch, and what is refused."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from tests.loader.numbered import flat, rank_loaders


@pytest.fixture(params=["parquet", "frame"])
def stored(request, tmp_path, device):
    def dataset(**columns):
        if request.param == "frame":
            return hr.Dataset(pa.table(columns), device=device)
        pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
        return hr.Dataset(tmp_path / "rows.parquet", device=device)

    return dataset


@pytest.mark.parametrize("cache", [False, True])
def test_L9_a_null_list_is_empty(stored, device, cache):
    (batch,) = hr.Loader(stored(items=[[1, 2], None, [3]]), 3, cache=cache)
    values, offsets = batch["items"].values, batch["items"].offsets
    assert (values.tolist(), offsets.tolist()) == ([1, 2, 3], [0, 2, 2, 3])
    assert values.device == offsets.device == device


@pytest.mark.parametrize("cache", [False, True])
def test_every_number_type_arrives_exactly_across_windows(stored, cache):
    columns = {"bool": pa.array([True, False, True] * 4), "float16": pa.array(np.arange(12, dtype="f2"))}
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
        columns[name] = pa.array([np.iinfo(name).min, np.iinfo(name).max, 1] * 4, name)
    columns |= {name: pa.array([0.1, -math.inf, 3.0] * 4, name) for name in ("float32", "float64")}
    columns |= {
        f"{name}s": pa.array([[value] for value in array.to_pylist()], pa.list_(array.type))
        for name, array in columns.items()
    }
    batches = list(hr.Loader(stored(**columns), 5, shuffle_window=4, cache=cache))
    for name, array in columns.items():
        assert flat(batch[name].tolist() for batch in batches) == array.to_pylist(), name


def test_a_fixed_length_list_is_dense_and_an_empty_batch_keeps_its_shapes(stored, device):
    pairs = pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2))
    dataset = stored(pair=pairs, items=[[5], []], when=pa.array([7, 8], pa.timestamp("ms")))
    empty, *others = flat(rank_loaders(dataset, 4, 3))
    assert [(each["pair"].tolist(), each["when"].tolist()) for each in others] == [
        ([[1, 2]], [7]),
        ([[3, 4]], [8]),
    ]
    assert (empty["pair"].shape, empty["pair"].dtype, empty["when"].shape) == ((0, 2), torch.int32, (0,))
    assert empty["items"].offsets.tolist() == [0]
    assert empty["when"].device == empty["items"].values.device == device


@pytest.mark.parametrize("cache", [False, True])
def test_a_float_null_is_nan(stored, cache):
    (batch,) = hr.Loader(stored(price=[1.0, None] * 5, prices=[[None, 2.0], []] * 5), 10, cache=cache)
    np.testing.assert_array_equal(batch["price"].cpu(), [1, np.nan] * 5)
    np.testing.assert_array_equal(batch["prices"].values.cpu(), [np.nan, 2] * 5)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a"], "is text.*Categorify"),
        ([["a"]], "is text.*Categorify"),
        ([1, None], "has nulls.*FillMissing"),
        ([[1, None]], "has nulls.*FillMissing"),
        ([{"x": 1}], "is struct.*leave it out"),
    ],
)
def test_what_a_tensor_cannot_hold_is_named_with_its_fix(stored, values, message):
    dataset = stored(bad=values, good=range(len(values)))
    with pytest.raises(hr.HeadraceError, match=f"'bad' {message}"):
        list(hr.Loader(dataset, 2))
    assert [list(batch) for batch in hr.Loader(dataset, 2, columns=["good"])] == [["good"]]


def test_a_null_row_of_a_fixed_length_list_is_refused(device):
    table = pa.table({"pair": pa.array([[1, 2], None], pa.list_(pa.int32(), 2))})
    with pytest.raises(hr.HeadraceError, match="'pair' is a list of fixed length with null rows"):
        list(hr.Loader(hr.Dataset(table, device=device), 2))


@pytest.mark.parametrize("cache", [False, True])
def test_a_workflow_loads_straight_from_raw_files(tmp_path, device, cache):
    rows = np.arange(600)
    words = [None, "c", "b", "b", "a", "a", "a", "a", "a", "a"]
    raw = {
        "row": rows,
        "word": words * 60,
        "tags": [["y", "x", "x"][: row % 4] for row in rows],
        "price": pa.array(rows * 1.0, mask=rows % 7 == 0),
    }
    pq.write_table(pa.table(raw), tmp_path / "raw.parquet", row_group_size=90)
    dataset = hr.Dataset(tmp_path, device=device)
    graph = (["word"] >> ops.Categorify()) + (["tags"] >> ops.Categorify()) + ["row"]
    workflow = hr.Workflow(graph + (["price"] >> ops.FillMissing() >> ops.Normalize())).fit(dataset)
    loaders = rank_loaders(workflow.transform(dataset), 64, 2, shuffle=True, shuffle_window=150, cache=cache)
    batches = flat(loaders)

    found = {name: flat(batch[name].tolist() for batch in batches) for name in raw}
    order, prices = found["row"], np.where(rows % 7, rows, 0)
    assert sorted(order) == rows.tolist()
    assert found["word"] == [{None: 1, "a": 3, "b": 4, "c": 5}[words[row % 10]] for row in order]
    assert found["tags"] == [[4, 3, 3][: row % 4] for row in order]
    np.testing.assert_allclose(
        found["price"], (prices[order] - prices.mean()) / prices.std(ddof=1), atol=1e-5
    )
    assert (batches[0].schema["word"].cardinality, batches[0]["word"].device) == (6, device)
    assert [path.name for path in tmp_path.iterdir()] == ["raw.parquet"]


@pytest.mark.parametrize("rows", [300_000, 600_000], ids=["direct", "by tiles"])
def test_a_window_read_a_few_columns_at_a_time_keeps_its_rows_whole(tmp_path, monkeypatch, rows):
    ids = np.arange(rows)
    columns = {
        "id": ids,
        "few": (ids % 7).astype(np.int8),
        "list": pa.ListArray.from_arrays(np.arange(len(ids) + 1), ids),
        "many": (ids // 4).astype(np.float32),
        "huge": ids.astype(np.uint64) + 2**63,
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    monkeypatch.setattr("headrace.loader.batching._VALUES_IN_CACHE", 2 * len(ids))
    (batch,) = hr.Loader(hr.Dataset(tmp_path, device="cpu"), len(ids), shuffle=True)
    order = batch["id"].numpy()
    assert np.array_equal(np.sort(order), ids)
    assert not np.array_equal(order, ids)
    assert np.array_equal(batch["list"].values.numpy(), order)
    for name in ("few", "many", "huge"):
        assert np.array_equal(batch[name].numpy(), columns[name][order])
