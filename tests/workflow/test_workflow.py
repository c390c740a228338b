import json
import pickle
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.io.parquet import ParquetSource
from headrace.kernels.cpu import decode, encode, gather, hashing, sorting
from tests.tables import assert_same, random_table

SAMPLES = Path(__file__).parents[1] / "samples"


def graph():
    counts = ["count"] >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize()
    return (["user", "item"] >> ops.Categorify()) + counts + (["click"] >> ops.AddTags(["target"]))


@pytest.fixture
def logs(tmp_path):
    table = random_table([pa.string(), pa.int64(), pa.int16()], 30_000, distinct=900)
    table = table.rename_columns(["user", "item", "count"]).append_column("click", [np.arange(30_000) % 2])
    pq.write_table(table, tmp_path / "logs.parquet", row_group_size=4000)
    return tmp_path / "logs.parquet"


@pytest.fixture
def reads(monkeypatch):
    """The number of rows decoded from Parquet, by column."""
    rows, read = Counter(), ParquetSource.read

    def counting(self, spans, names, device):
        with lock:
            rows.update(dict.fromkeys(names, sum(span.rows for span in spans)))
        return read(self, spans, names, device)

    lock = threading.Lock()
    monkeypatch.setattr(ParquetSource, "read", counting)
    return rows


@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_it_agrees_with_pandas(device, logs, tmp_path, memory_limit):
    raw = hr.Dataset(logs, device=device, memory_limit=memory_limit)
    workflow = hr.Workflow(graph())
    written = workflow.fit_transform(raw).to_parquet(tmp_path / "out")
    result, frame = written.compute(), pd.read_parquet(logs, dtype_backend="pyarrow")
    logged = np.log1p(frame["count"].fillna(0).clip(lower=0).astype(float))
    np.testing.assert_allclose(result["count"], (logged - logged.mean()) / logged.std(), rtol=1e-5, atol=1e-6)
    for name in ("user", "item"):
        counts = frame[name].value_counts().sort_index().sort_values(ascending=False, kind="stable")
        ids = dict(zip(counts.index, range(3, 3 + len(counts)), strict=True))
        assert result[name].tolist() == [ids.get(value, 1) for value in frame[name].tolist()]
        assert written.schema[name] == hr.ColumnSchema(name, pa.int32(), {"categorical"}, 3 + len(counts))
    assert written.schema == workflow.output_schema
    assert written.schema.tagged("target").names == ["click"]
    assert (written.device, written.memory_limit) == (raw.device, raw.memory_limit)


def test_independent_statistics_take_one_pass(device, logs, reads):
    raw = hr.Dataset(logs, device=device, memory_limit="500kB")
    hr.Workflow(graph()).fit(raw)
    assert reads == {"user": 30_000, "item": 30_000, "count": 30_000}
    reads.clear()
    stacked = hr.Workflow(graph()["item", "count"] >> ops.Normalize()).fit(raw)
    assert reads == {"item": 60_000, "count": 60_000}
    assert stacked.transform(raw).compute()["item"].std() == pytest.approx(1, rel=1e-4)


def test_chunks_that_fit_are_kept_for_one_transform(device, logs, reads):
    raw = hr.Dataset(logs, device=device)
    transformed = hr.Workflow(graph()).fit_transform(raw)
    first = transformed.to_arrow()
    assert set(reads.values()) == {30_000}
    assert_same(transformed.to_arrow(), first)
    assert set(reads.values()) == {60_000}


@pytest.mark.gpu
def test_a_gpu_run_does_no_feature_work_on_the_cpu(logs, tmp_path, monkeypatch):
    def features(device):
        written = (
            hr.Workflow(graph()).fit_transform(hr.Dataset(logs, device=device)).to_parquet(tmp_path / device)
        )
        (batch,) = hr.Loader(written, 30_000, shuffle=True)
        return batch

    expected = features("cpu")
    for module in (decode, encode, gather, hashing, sorting):
        for name, function in list(vars(module).items()):
            if hasattr(function, "py_func") and function.__module__ == module.__name__:
                monkeypatch.setattr(module, name, lambda *_, name=name: pytest.fail(f"{name} ran on the CPU"))
    found = features("cuda")
    assert all(column.is_cuda for column in found.values())
    torch.testing.assert_close(dict(found.to("cpu")), dict(expected), rtol=1e-5, atol=1e-6)


def test_a_frame_comes_back_as_its_own_kind(device):
    frame = pd.DataFrame({"x": ["a", "b", "b"], "unused": [object()] * 3}, index=[5, 7, 9])
    workflow = hr.Workflow(["x"] >> ops.Categorify()).fit(frame[["x"]])
    expected = pd.DataFrame({"x": np.int32([4, 3, 3])}, index=[5, 7, 9])
    pd.testing.assert_frame_equal(workflow.transform(frame, device=device), expected)
    assert workflow.transform(pa.record_batch({"x": ["b"]})) == pa.record_batch(
        {"x": pa.array([3], pa.int32())}
    )
    assert workflow.transform(pa.table({"x": ["a"] * 99_999}), device=device)["x"].to_pylist() == [4] * 99_999
    polars = pytest.importorskip("polars")
    assert workflow.transform(polars.DataFrame({"x": ["a"]})).rows() == [(4,)]


def test_selecting_dropping_and_tags(device):
    tagged = ["a", "b"] >> ops.AddTags(hr.Tags.CONTINUOUS)
    node = ["c"] + ((tagged + "d")[hr.Tags.CONTINUOUS] - ["a"] >> ops.Clip(0)) + tagged["a"]
    table = pa.table({name: [-1] for name in "abcde"})
    assert hr.Workflow(node).transform(table, device=device).to_pydict() == {"c": [-1], "b": [0], "a": [-1]}


def test_functions_own_tags_and_lists_of_nodes(device):
    tagged = hr.Workflow([["a"] >> ops.AddTags("mine"), "b", "c"]).transform(
        hr.Dataset(pa.table({name: [1] for name in "abc"}), device=device)
    )
    negated = hr.ColumnSelector("c", tags="mine") >> (lambda column: -column) >> ops.Rename(postfix="2")
    node = (negated - "c2") + (["a", "b"] - hr.ColumnSelector(tags=["mine"]))
    assert hr.Workflow(node).transform(tagged).to_arrow().to_pydict() == {"a2": [-1], "b": [1]}
    with pytest.raises(hr.HeadraceError, match="no column 'c' in that part"):
        hr.Workflow(negated - "c").transform(tagged)


def test_only_a_target_may_be_absent(device, logs):
    raw = hr.Dataset(logs, device=device)
    workflow = hr.Workflow(graph()).fit(raw)
    assert workflow.input_schema.names == ["user", "item", "count", "click"]
    assert workflow.transform(raw.select(["count", "item", "user"])).head().column_names == [
        "user",
        "item",
        "count",
    ]
    with pytest.raises(hr.HeadraceError, match="no column 'item'"):
        workflow.transform(raw.select(["user", "count", "click"]))


def test_mistakes_are_named(logs):
    raw, unfitted = hr.Dataset(logs), hr.Workflow(graph())
    for call in (
        lambda: unfitted.transform(raw),
        lambda: unfitted.output_schema,
        lambda: unfitted.decode("user", [3]),
    ):
        with pytest.raises(hr.HeadraceError, match="not fitted"):
            call()
    with pytest.raises(hr.HeadraceError, match=r"no column 'usr'.*Did you mean 'user'"):
        hr.Workflow(["usr"] >> ops.Categorify()).fit(raw)
    with pytest.raises(hr.HeadraceError, match="Two branches of the workflow both give a column 'item'"):
        hr.Workflow(graph() + ["item"]).fit(raw)  # noqa: RUF005
    lists = pa.table({"x": [[1, 2]]})
    with pytest.raises(hr.HeadraceError, match="Two branches of the workflow both give a column 'x'"):
        hr.Workflow((["x"] >> ops.ListSlice(1)) + "x").fit(lists)
    with pytest.raises(hr.HeadraceError, match=r"hr\.Dataset\(path\)"):
        unfitted.fit(str(logs))


def test_saving_and_loading(device, logs, tmp_path):
    raw, folder = hr.Dataset(logs, device=device), tmp_path / "workflow"
    workflow = hr.Workflow(graph()).fit(raw)
    workflow.save(folder)
    with pytest.raises(hr.HeadraceError, match="already exists"):
        workflow.save(folder)
    hr.Workflow.load(folder).save(folder, overwrite=True)
    for copy in (hr.Workflow.load(folder), pickle.loads(pickle.dumps(workflow))):
        assert (copy.input_schema, copy.output_schema) == (workflow.input_schema, workflow.output_schema)
        assert_same(copy.transform(raw).to_arrow(), workflow.transform(raw).to_arrow())

    (folder / "state-1.parquet").write_bytes(b"PAR1")
    with pytest.raises(hr.HeadraceError, match=r"state-1\.parquet is missing or damaged"):
        hr.Workflow.load(folder)
    (folder / "workflow.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(hr.HeadraceError, match="newer Headrace"):
        hr.Workflow.load(folder)
    with pytest.raises(hr.HeadraceError, match="not a saved workflow"):
        hr.Workflow.load(tmp_path)


def test_format_1_still_opens(device):
    rows = pa.table(
        {"item": ["b", "a", "?"], "tags": [[7], [9, 8], None], "price": [None, 99, 3], "click": [1, 0, 0]}
    )
    result = hr.Workflow.load(SAMPLES / "workflow_v1").transform(rows, device=device).to_pydict()
    assert result.pop("price") == pytest.approx([0, 1.5**0.5, 1.5**0.5], abs=1e-6)
    assert result == {"item": [3, 4, 2], "tags": [[3], [2, 4], None], "click": [1, 0, 0]}
