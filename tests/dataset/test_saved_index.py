"""The unnamed index of a frame is no column unless it is named: it often gives away the label."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import headrace as hr

INDEX = "__index_level_0__"
SHUFFLED = pd.DataFrame({"x": [10, 20, 30]}, index=[2, 0, 1])


@pytest.fixture
def path(tmp_path):
    SHUFFLED.to_parquet(tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def test_it_is_left_out_of_files_and_frames(path, tmp_path):
    pl.read_parquet(path).write_parquet(tmp_path / "rewritten.parquet")
    pl.read_parquet(path).write_csv(tmp_path / "a.csv")
    SHUFFLED.rename_axis("__null_dask_index__").to_parquet(tmp_path / "dask.parquet")
    for source in (*tmp_path.iterdir(), SHUFFLED, pa.table(SHUFFLED), pl.read_parquet(path)):
        assert hr.Dataset(source).to_arrow().to_pydict() == {"x": [10, 20, 30]}, source


def test_the_named_levels_of_an_index_are_columns(tmp_path):
    index = pd.MultiIndex.from_arrays([[7, 7, 9], [2, 0, 1]], names=["user", None])
    SHUFFLED.set_axis(index).to_parquet(tmp_path / "a.parquet")
    assert hr.Dataset(tmp_path).schema.names == ["x", "user"]


def test_only_some_files_need_have_one(device, tmp_path):
    for day, frame in enumerate([SHUFFLED.reset_index(drop=True), SHUFFLED]):
        (tmp_path / f"day={day}").mkdir()
        frame.to_parquet(tmp_path / f"day={day}" / "a.parquet")
    assert hr.Dataset(tmp_path, device=device).schema.names == ["x", "day"]
    assert hr.Dataset(tmp_path, columns=[INDEX], device=device).to_arrow()[INDEX].to_pylist() == [
        None
    ] * 3 + [2, 0, 1]


def test_it_is_there_for_whoever_names_it(path, tmp_path):
    assert hr.Dataset(path, filters=[(INDEX, "<", 2)]).to_arrow().to_pydict() == {"x": [20, 30]}
    assert hr.Dataset(path).slice(1).select([INDEX]).to_arrow().to_pydict() == {INDEX: [0, 1]}
    written = hr.Dataset(path, columns=["x", INDEX]).to_parquet(tmp_path / "out")
    assert written.schema.names == ["x", INDEX]
    hr.Workflow([INDEX] >> hr.ops.Clip(max_value=1)).fit(hr.Dataset(path)).save(tmp_path / "workflow")
    workflow = hr.Workflow.load(tmp_path / "workflow")
    assert workflow.transform(hr.Dataset(path)).to_arrow().to_pydict() == {INDEX: [1, 0, 1]}
