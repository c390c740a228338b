import json
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.dataset import lazy_table_of
from tests.tables import assert_same, random_table, write_files


def ids(dataset):
    return dataset.to_arrow()["id"].to_pylist()


def test_files_folders_globs_and_lists(device, tmp_path):
    folder = write_files(tmp_path / "data", [2] * 11 + [0, 3])
    for side_file in ("_SUCCESS", ".0.parquet.crc"):
        (folder / side_file).write_text("x")
    for source in (folder, str(folder / "*.parquet"), [folder / f"{n}.parquet" for n in range(13)]):
        assert ids(hr.Dataset(source, device=device)) == list(range(25))
    dataset = hr.Dataset(folder, device=device)
    assert (dataset.num_rows, dataset.head(3)["id"].to_pylist()) == (25, [0, 1, 2])
    assert ids(dataset.slice(3, -2).slice(4)) == list(range(7, 23))


def test_frames_keep_large_integers_beside_nulls(device):
    values = [2**62 + 1, None]
    frames = [pa.table({"id": values}), pa.record_batch({"id": values})]
    for frame in [*frames, pd.DataFrame({"id": pd.array(values, "Int64")}, index=[7, 9])]:
        assert ids(hr.Dataset(frame, device=device)) == values
        assert hr.Dataset(frame, device=device).compute()["id"][0] == 2**62 + 1


def test_polars_frames(device):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"id": ["a", None, "a"], "list": [[1], [], None]})
    frame = frame.with_columns(kind=polars.col("id").cast(polars.Categorical))
    assert hr.Dataset(frame, device=device).to_arrow().to_pylist() == frame.to_dicts()


def test_files_may_differ_in_column_order_and_width(device, tmp_path):
    pq.write_table(pa.table({"id": pa.array([1], pa.int8()), "x": [None]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": ["text"], "id": [2**40]}), tmp_path / "b.parquet")
    assert hr.Dataset(tmp_path, device=device).to_arrow().to_pydict() == {
        "id": [1, 2**40],
        "x": [None, "text"],
    }


def test_a_conflict_names_both_files_and_dtypes_settles_it(device, tmp_path):
    pq.write_table(pa.table({"id": [7]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": ["x"]}), tmp_path / "b.parquet")
    with pytest.raises(hr.HeadraceError, match=r"'id' is int64 in .*a\.parquet but string in .*b\.parquet"):
        hr.Dataset(tmp_path)
    assert ids(hr.Dataset(tmp_path, dtypes={"id": str}, device=device)) == ["7", "x"]
    with pytest.raises(hr.HeadraceError, match=r"'id' of .*b\.parquet cannot be read as int64"):
        ids(hr.Dataset(tmp_path, dtypes={"id": "int64"}, device=device))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nowhere.parquet", {}, "nowhere.parquet does not exist"),
        ("data/*.csv", {}, "no data files"),
        ("data", {"columns": ["ID"]}, "no column 'ID'.*Did you mean 'id'"),
        ("data", {"dtypes": {"x": "int8"}}, "no column 'x'"),
        ("data", {"dtypes": {"id": "huge"}}, "unknown type 'huge'"),
        ("data", {"sep": ","}, "applies to CSV and TSV files"),
        ({"id": [1]}, {}, r"cannot be made from dict \['id'\]\. "),
        (pd.DataFrame({"id": [1, "a"]}), {}, "column id"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, source, options, message):
    write_files(tmp_path / "data", [1])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Dataset(source, **options)


def test_a_file_that_changes_is_refused(device, tmp_path):
    dataset = hr.Dataset(write_files(tmp_path, [5]), device=device)
    write_files(tmp_path, [50])
    with pytest.raises(hr.HeadraceError, match=r"0\.parquet changed"):
        dataset.to_arrow()


@pytest.mark.parametrize("in_file", [True, False])
def test_chunks_stay_within_the_budget(device, tmp_path, in_file):
    lengths = np.where(np.arange(200_000) < 20_000, 30, 0)
    lists = pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), np.arange(lengths.sum()))
    table = pa.table({"id": np.arange(200_000), "skewed": lists})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, data_page_size=50_000)
    dataset = hr.Dataset(tmp_path if in_file else table, device=device, memory_limit="4MB")
    with lazy_table_of(dataset).start_pass(range(dataset.num_rows)) as scan:
        assert max(scan.map("", lambda chunk, _: chunk.nbytes)) < 1_000_000
    assert_same(dataset.to_arrow(), table)


def test_a_row_that_cannot_fit_is_refused(device):
    dataset = hr.Dataset(pa.table({"id": [[1], np.arange(1_000_000)]}), device=device, memory_limit="1MB")
    with pytest.raises(hr.HeadraceError, match=r"needs 8\.0MB.*memory_limit"):
        dataset.to_arrow()


def test_format_1_still_opens(device):
    dataset = hr.Dataset(Path(__file__).parents[1] / "samples/dataset_v1", device=device)
    assert dataset.to_arrow().to_pydict() == {
        "item": [3, 4, 3, 1],
        "tags": [[3], [], None, [4, 3]],
        "click": [1, 0, 0, 1],
    }
    assert (dataset.schema["item"].cardinality, dataset.schema["click"].tags) == (5, {"target"})


def test_a_newer_format_is_refused(tmp_path):
    table = random_table([pa.int8()], 1).replace_schema_metadata({"headrace": json.dumps({"format": 99})})
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(hr.HeadraceError, match="newer Headrace"):
        hr.Dataset(tmp_path)


def test_files_open_while_another_thread_is_halfway_through_importing_pandas(tmp_path, monkeypatch):
    folder = write_files(tmp_path / "data", [2, 3])
    monkeypatch.setitem(sys.modules, "pandas", ModuleType("pandas"))
    assert hr.Dataset(folder, device="cpu").num_rows == 5


def test_a_subclass_and_its_attributes_outlast_every_lazy_step():
    class Named(hr.Dataset):
        name = None

    raw, workflow = Named(pa.table({"a": [5, 6], "b": [1, 2]})), hr.Workflow(["a"] >> hr.ops.Categorify())
    raw.name = "clicks"
    steps = [raw.select(["a"]), raw.slice(1), raw.with_device("cpu"), workflow.fit_transform(raw)]
    for each in (*steps, workflow.transform(raw)):
        assert (type(each), each.name) == (Named, "clicks")
