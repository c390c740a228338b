"""The workers give what one process gives."""

import gc
import subprocess
import sys

import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops
from headrace.dataset import lazy_table_of
from headrace.execution.dask import aggregate
from tests.cluster.comparing import assert_equal, features

pytestmark = pytest.mark.timeout(120)


def test_fit_transform_and_write(client, logs, events, tmp_path):
    workflow = features()
    written = workflow.fit_transform(hr.Dataset(logs, client=client)).to_parquet(
        tmp_path / "out", file_size="500kB"
    )
    assert_equal(pq.read_table(tmp_path / "out"), features().fit_transform(hr.Dataset(logs)).to_arrow())
    assert lazy_table_of(written).placement.client is client
    sizes = [file.stat().st_size for file in (tmp_path / "out").iterdir()]
    assert len(sizes) > 2
    assert 250_000 < max(sizes) < 800_000
    counts = pc.value_counts(events["item"].drop_null()).to_pylist()
    ranked = sorted((-each["counts"], each["values"]) for each in counts if each["counts"] >= 2)
    assert workflow.decode("item", range(3, 3 + len(ranked))).tolist() == [value for _, value in ranked]


def test_summaries_merge_by_ranges_in_several_waves(client, logs, monkeypatch):
    def fitted(dataset):
        # The rows are in order, so a later wave has keys beyond all the bounds of the first.
        ids = (["row", "item"] >> ops.Categorify()) + (
            [["user", "click"]] >> ops.Categorify(encode_type="combo")
        )
        prices = ["price"] >> ops.FillMedian()
        rates = (["user"] >> ops.TargetEncoding("click")) + (["click"] >> ops.Normalize())
        return hr.Workflow(ids + prices + rates).fit(dataset).transform(hr.Dataset(logs)).to_arrow()

    def merge(self):
        merge_all(self)
        waves.append([{part.statistic for part in each.sizes} for each in self._remote])
        assert max(each.nbytes for each in self._remote) < 1.3 * min(each.nbytes for each in self._remote)

    waves, merge_all = [], aggregate._Summaries._merge
    monkeypatch.setattr(aggregate._Summaries, "_merge", merge)
    monkeypatch.setattr(aggregate, "_MIN_GROUP_BYTES", 1)
    monkeypatch.setattr(aggregate, "_TASKS_PER_WAVE", 1)
    monkeypatch.setattr("headrace.execution.dask.tasks._BYTES_PER_TASK", 1)
    assert_equal(fitted(hr.Dataset(logs, client=client)), fitted(hr.Dataset(logs)))
    assert len(waves) > 1
    assert all(len(first & second) >= 2 for first, second in waves)


def test_partial_fit(client, logs):
    def fitted(**settings):
        workflow = hr.Workflow(
            (["item"] >> ops.Categorify(freq_threshold=3)) + (["price"] >> ops.Normalize())
        )
        for day in (0, 1):
            workflow.partial_fit(hr.Dataset(logs / f"day_{day}.parquet", **settings))
        return workflow.transform(hr.Dataset(logs)).to_arrow()

    assert_equal(fitted(client=client), fitted())


def test_groupby(client, logs, events):
    grouped = ["user", "row"] >> ops.Groupby("user", aggs={"row": ["list", "sum"]})
    actual = hr.Workflow(grouped).fit_transform(hr.Dataset(logs, client=client)).to_arrow()
    rows = events.group_by("user", use_threads=False).aggregate([("row", "list"), ("row", "sum")])
    assert actual.to_pydict() == rows.sort_by("user").to_pydict()


def test_lag_and_then_a_fit_on_its_rows(client, logs):
    lags = ["price"] >> ops.DifferenceLag("user") >> ops.Normalize()
    actual, expected = (
        hr.Workflow(lags + ["row"]).fit_transform(hr.Dataset(logs, client=each)).to_arrow()  # noqa: RUF005
        for each in (client, None)
    )
    assert_equal(actual, expected)


def test_a_shuffle_into_exactly_three_files(client, logs, events, tmp_path):
    for name, each in [("workers", client), ("alone", None)]:
        hr.Dataset(logs, client=each).to_parquet(tmp_path / name, shuffle=True, seed=3, output_files=3)
    shuffled = pq.read_table(tmp_path / "workers")
    assert_equal(shuffled, pq.read_table(tmp_path / "alone"))
    assert_equal(shuffled.sort_by("row"), events)
    assert [pq.read_metadata(file).num_rows for file in (tmp_path / "workers").iterdir()] == [80_000] * 3


def test_filters_and_hive_folders(client, logs, events, tmp_path):
    few = hr.Dataset(logs, filters=[("user", "<", 100)], client=client)
    expected = events.filter(pc.field("user") < 100)
    assert few.num_rows == len(expected)
    assert_equal(few.to_parquet(tmp_path / "out", partition_on="click").to_arrow().sort_by("row"), expected)


def test_no_rows(client, logs, tmp_path):
    nothing = hr.Dataset(logs, client=client).slice(0, 0)
    graph = ["user", "item"] >> ops.Categorify() >> ops.Groupby("user", aggs={"item": "list"})
    written = hr.Workflow(graph).fit_transform(nothing).to_parquet(tmp_path / "out", shuffle=True)
    assert (written.num_rows, written.schema.names) == (0, ["user", "item_list"])


def test_text_files(client, events, tmp_path):
    rows = events.select(["row", "user"])
    pyarrow.csv.write_csv(rows, tmp_path / "rows.csv")
    assert hr.Dataset(tmp_path / "rows.csv", client=client).to_arrow().to_pydict() == rows.to_pydict()


def test_the_command_line(client, logs, tmp_path):
    workflow = features().fit(hr.Dataset(logs))
    workflow.save(tmp_path / "workflow")
    line = ["transform", "workflow", str(logs), "--out", "out", "--scheduler", client.scheduler.address]
    ended = subprocess.run(
        [sys.executable, "-m", "headrace", *line], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert ended.returncode == 0, ended.stderr
    assert "workers" in ended.stdout
    assert_equal(pq.read_table(tmp_path / "out"), workflow.transform(hr.Dataset(logs)).to_arrow())
    # The command's client is gone, and so is what it sent.
    kept = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    assert [name for names in kept for name in names if "headrace" in name and client.id not in name] == []


def test_statistics_that_fit_no_worker_stay_on_disk(client, logs, tmp_path, monkeypatch):
    def workflow():
        ids = ["row", "user"] >> ops.Categorify()
        rare = ["price"] >> ops.Categorify(freq_threshold=2) >> ops.Rename(name="rare")
        rare += ["price"] >> ops.FillMedian()
        return hr.Workflow(ids + rare + ([["user", "item"]] >> ops.JoinGroupby("click", ["count", "sum"])))

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    small, alone = hr.Dataset(logs, client=client, memory_limit="8MB"), hr.Dataset(logs, device="cpu")
    fitted, expected = (
        workflow().fit(small),
        workflow().fit(alone).transform(alone.slice(0, 30_000)).to_arrow(),
    )
    (folder,) = tmp_path.iterdir()
    assert sum(file.stat().st_size for file in folder.rglob("*")) > 8 * 10**6
    fitted.save(tmp_path / "saved")
    loaded = hr.Workflow.load(tmp_path / "saved", memory_limit="8MB")
    for each, rows in ((fitted, small), (fitted, alone), (loaded, small)):
        assert_equal(each.transform(rows.slice(0, 30_000)).to_arrow(), expected)
    del fitted, loaded, each
    gc.collect()
    assert [entry.name for entry in tmp_path.iterdir()] == ["saved"]


def test_workers_score_rows(client, logs, events, tmp_path):
    workflow = hr.Workflow((["user", "item"] >> ops.Categorify()) + (["price"] >> ops.Normalize())).fit(
        events
    )
    recommender = hr.Recommender(workflow, hr.models.DLRM(workflow.output_schema, width=4, top_layers=[4]))
    recommender.predict_to_parquet(hr.Dataset(logs, client=client), tmp_path, keep=["row"])
    assert_equal(pq.read_table(tmp_path), recommender.predict(events, keep=["row"]))
    assert len(list(tmp_path.iterdir())) == 1
