"""Graphs that change the rows, through everything that takes a Dataset."""

import os
import pickle
import subprocess
import sys
from itertools import count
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
from tests.ops.harness import chunks_of
from tests.tables import assert_same, write_files

col = hr.col
ROWS = 12_000


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("events")
    table = pa.table(
        {
            "session": random.integers(0, 3000, ROWS),
            "time": random.permutation(ROWS),
            "item": random.zipf(1.5, ROWS).astype(str),
            "click": random.integers(0, 2, ROWS),
        }
    )
    for part in range(3):
        pq.write_table(table.slice(part * 4000, 4000), folder / f"{part}.parquet", row_group_size=2500)
    return folder


def sessions():
    """A lag, a filter, a grouping and another filter, with statistics before, between and after."""
    gaps = ["time"] >> ops.DifferenceLag("session") >> ops.FillMissing() >> ops.Rename(name="gap")
    clicks = ["click"] >> ops.AddTags(["target"])
    rows = ["session", "time"] + gaps + clicks + (["item"] >> ops.Categorify()) >> ops.Filter(
        col("time") % 3 > 0
    )
    aggs = {"item": ["list", "count"], "gap": "sum", "click": "max"}
    scaled = rows - "gap" + (rows["gap"] >> ops.NormalizeMinMax())
    grouped = scaled >> ops.Groupby("session", "time", aggs) >> ops.Filter(col("item_count") >= 2)
    lengths = grouped["item_count"] >> ops.Normalize()
    return grouped["session", "gap_sum", "click_max"] + (grouped["item_list"] >> ops.ListSlice(-3)) + lengths


def test_a_session_workflow_agrees_with_pandas(device, events, tmp_path):
    frame = pd.read_parquet(events)
    frame["gap"] = frame.groupby("session")["time"].diff().fillna(0)
    frame = frame[frame["time"] % 3 > 0].sort_values("time")
    frame["gap"] = (frame["gap"] - frame["gap"].min()) / (frame["gap"].max() - frame["gap"].min())
    grouped = frame.groupby("session").agg(items=("item", list), n=("item", "count"), gap=("gap", "sum"))
    expected = grouped[grouped["n"] >= 2]

    workflow, raw = hr.Workflow(sessions()), hr.Dataset(events, device=device)
    with chunks_of(700):
        transformed = workflow.fit_transform(raw.shuffle_by_keys(keys=["session"], npartitions=2))
        written = transformed.to_parquet(tmp_path / "out", output_files=3)
    result = written.compute()
    assert transformed.num_rows == len(expected)
    assert result["session"].tolist() == expected.index.tolist()
    assert [workflow.decode("item_list", ids).tolist() for ids in result["item_list"]] == [
        each[-3:] for each in expected["items"]
    ]
    np.testing.assert_allclose(result["gap_sum"], expected["gap"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(
        result["item_count"],
        (expected["n"] - expected["n"].mean()) / expected["n"].std(),
        rtol=1e-5,
        atol=1e-6,
    )

    whole = written.to_arrow()
    assert_same(workflow.transform(pq.read_table(events), device=device), whole)
    assert_same(
        pickle.loads(pickle.dumps(workflow)).transform(raw).slice(1500, -7).to_arrow(), whole[1500:-7]
    )
    assert_same(transformed.with_device("cpu").to_arrow(), whole)
    assert_same(
        workflow.transform(raw.select(["session", "time", "item"])).to_arrow(),
        whole.drop_columns("click_max"),
    )
    second = hr.Workflow(["session"] >> ops.Groupby("click_max", aggs="count")).fit_transform(transformed)
    assert second.compute()["session_count"].tolist() == result.groupby("click_max").size().tolist()


def test_f12_dropped_rows_stay_dropped(device, tmp_path):
    raw = hr.Dataset(write_files(tmp_path, [300, 300, 300]), device=device)
    transformed = hr.Workflow(["id"] >> ops.Filter(col("id") >= 300) >> ops.Normalize()).fit_transform(raw)
    kept = np.arange(300, 900)
    assert transformed.num_rows == 600
    np.testing.assert_allclose(
        transformed.to_arrow()["id"], (kept - kept.mean()) / kept.std(ddof=1), atol=1e-6
    )


def test_nothing_is_read_until_the_rows_are_asked_for(events, monkeypatch):
    reads, read = [], ParquetSource.read
    monkeypatch.setattr(
        ParquetSource,
        "read",
        lambda self, spans, names, device: reads.append(names) or read(self, spans, names, device),
    )
    raw = hr.Dataset(events)
    grouped = hr.Workflow(["session", "time"] >> ops.Groupby("session")).fit_transform(raw)
    again = hr.Workflow(["session"] >> ops.Dropna()).fit_transform(grouped.select(["session"]))
    filtered = hr.Workflow(["item", "time"] >> ops.Filter(col("time") < 9)).transform(raw)
    assert "not yet counted" in repr(again)
    assert reads == []
    assert (filtered.num_rows, reads) == (9, [["time"]])
    assert again.num_rows == grouped.to_arrow().num_rows
    assert len(reads) == 2


@pytest.mark.parametrize(
    "graph",
    [
        ["time"] >> ops.Filter((col("time") % 7 < 2) & (col("click") == 1)),
        ["time"] >> ops.JoinExternal(pa.table({"click": [1, 1, 1], "copy": [0, 1, 2]}), "click", "inner"),
        ["time"] + (["time"] >> ops.DifferenceLag("session") >> ops.FillMissing()),
        ["session", "time"] >> ops.Groupby("session", "time"),
    ],
    ids=["filter", "join", "lag", "groupby"],
)
def test_a_loader_gives_every_row_once_in_an_order_that_ignores_chunking(device, events, graph):
    def epoch(**options):
        transformed = hr.Workflow(graph).transform(hr.Dataset(events, device=device))
        with hr.Loader(transformed, 100, **options) as loader:
            batches = [[as_rows(column) for column in batch.values()] for batch in loader]
            assert len(batches) == len(loader)
        return [row for columns in batches for row in zip(*columns, strict=True)]

    def as_rows(column):
        if isinstance(column, torch.Tensor):
            return column.tolist()
        return [each.tolist() for each in column.values.cpu().split(column.offsets.diff().tolist())]

    expected = [
        tuple(row.values()) for row in hr.Workflow(graph).transform(pq.read_table(events)).to_pylist()
    ]
    assert epoch() == expected
    shuffled = epoch(shuffle=True, shuffle_window=500)
    assert shuffled != expected
    with chunks_of(333):
        assert epoch(shuffle=True, shuffle_window=500) == shuffled
    by_rank = [epoch(shuffle=True, shuffle_window=500, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(by_rank[0] + by_rank[1]) == sorted(expected)


def write_encoded_sessions(events, out, device):
    """Every kind of summary goes between the ranks, and folds are drawn after the rows have changed."""
    grouped = sessions()
    maxima = grouped["click_max"] >> ops.JoinGroupby("gap_sum", ["max"]) >> ops.FillMedian()
    graph = (
        grouped + maxima + (grouped["item_count"] >> ops.Bucketize([0, 1]) >> ops.TargetEncoding("click_max"))
    )
    hr.Workflow(graph).fit_transform(hr.Dataset(events, device=device)).to_parquet(out, output_files=2)


@pytest.mark.slow
def test_two_ranks_write_what_one_process_does(device, events, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launcher, *loopback, "-m", "tests.workflow.test_rows", events, tmp_path / "ranks", str(device)],
        check=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    write_encoded_sessions(events, tmp_path / "alone", device)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "ranks"), pd.read_parquet(tmp_path / "alone"), rtol=1e-5, atol=1e-6
    )


def test_what_cannot_be_grouped_within_the_budget_is_refused(device, events):
    raw = hr.Dataset(events, device=device, memory_limit="1MB")
    grouped = hr.Workflow(["item"] >> ops.Groupby("session")).transform(raw)
    with pytest.raises(
        hr.HeadraceError, match=r"Groupby.*12,000 rows.*about [12]\.\dMB.*budget is 1.0MB.*memory_limit"
    ):
        grouped.to_arrow()
    filtered = hr.Workflow(["item", "time"] >> ops.Filter(col("time") < 500)).transform(
        hr.Dataset(events, device=device, memory_limit="100kB")
    )
    assert filtered.to_arrow().num_rows == 500


def test_branches_with_different_rows_are_refused_at_once():
    filtered = ["a"] >> ops.Dropna()
    for build in (
        lambda: filtered + "b",
        lambda: filtered + (["b"] >> ops.Dropna()),
        lambda: (["a"] >> ops.Groupby("k")) + (["b"] >> ops.DifferenceLag("k")),
        lambda: filtered >> ops.TargetEncoding(["y"] >> ops.Clip(0)),
        lambda: (["a"] >> ops.JoinExternal(pa.table({"a": [1, 1]}), "a")) + "b",
    ):
        with pytest.raises(hr.HeadraceError, match="different rows"):
            build()


def test_a_filter_that_changes_its_mind_is_caught(events):
    calls = count()
    filtered = hr.Workflow(["time"] >> ops.Filter(lambda df: df["time"] > 99 * next(calls))).transform(
        hr.Dataset(events)
    )
    with pytest.raises(hr.HeadraceError, match="other rows than when they were counted"):
        filtered.to_arrow()


def test_a_pandas_frame_with_other_rows_gets_a_new_index():
    frame = pd.DataFrame({"x": [1.0, None, 3.0]}, index=[7, 8, 9])
    workflow = hr.Workflow(["x"] >> ops.Dropna())
    for result in (workflow.transform(frame), workflow.fit_transform(frame)):
        pd.testing.assert_frame_equal(result, pd.DataFrame({"x": [1.0, 3.0]}))


if __name__ == "__main__":
    write_encoded_sessions(*sys.argv[1:])
