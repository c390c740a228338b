"""Only committed data is read: a table through its log, and none whose format is unknown."""

import datetime
import json
import sys
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr


@pytest.fixture
def deltalake():
    return pytest.importorskip("deltalake")


@pytest.fixture
def table(deltalake, tmp_path):
    """It had the rows 1 to 4, and the file that held the deleted 2 is still there."""
    path = tmp_path / "lake" / "t"
    deltalake.write_deltalake(path, pa.table({"x": [1, 2, 3, 4], "day": [7, 7, 7, 8]}), partition_by="day")
    deltalake.DeltaTable(path).delete("x = 2")
    assert len(list(path.glob("day=7/*.parquet"))) == 2
    return path


def write(path, *values):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": list(values)}), path)


def xs(source, **options):
    return sorted(hr.Dataset(source, **options).to_arrow()["x"].to_pylist())


def in_memory(folder):
    url, system = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        system.pipe_file(f"{url}/{file.relative_to(folder)}", file.read_bytes())
    return url


def test_deleted_rows_are_gone_and_the_kernels_read_the_rest(deltalake, device, tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"x": [1, 2, 3], "s": ["a", "b", "c"]}))
    deltalake.DeltaTable(tmp_path).delete("x = 2")
    rows = hr.Dataset(tmp_path, device=device)
    assert rows.to_arrow().to_pydict() == {"x": [1, 3], "s": ["a", "c"]}
    assert "pyarrow" not in {path.decoder for path in rows.read_paths().values()}


@pytest.mark.parametrize("remote", [False, True])
def test_no_way_into_a_table_bypasses_its_log(deltalake, table, remote):
    deltalake.DeltaTable(table).create_checkpoint()
    deltalake.write_deltalake(table, pa.table({"x": [5], "day": [8]}), mode="append")
    lake = in_memory(table.parent) if remote else table.parent
    for way in ("", "/t", "/*", "/t/*", "/t/**", "/t/*/*.parquet", "/**/*.parquet"):
        assert xs(f"{lake}{way}") == [1, 3, 4, 5], way
    for way in ("/t/day=7", "/t/day=7/*.parquet"):
        assert hr.Dataset(f"{lake}{way}").to_arrow().to_pydict() == {"x": [1, 3]}, way
    assert xs(f"{lake}/t", filters=[("day", "=", 8)]) == [4, 5]


def test_a_link_or_the_working_folder_does_not_bypass_it_either(table, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(table / "day=7")
    monkeypatch.chdir(table / "day=7")
    assert xs(tmp_path / "link") == xs(".") == xs("*.parquet") == [1, 3]


def test_files_that_are_named_are_read(table):
    write(table / "_exports" / "a.parquet", 9)
    assert xs(table / "_exports") == [9]
    assert xs(list(table.glob("day=7/*.parquet"))) == [1, 1, 2, 3, 3]


def test_partition_values_have_the_types_of_the_log(deltalake, device, tmp_path):
    noon = datetime.datetime(2024, 3, 1, 12, tzinfo=datetime.UTC)
    keys = {"code": ["007", "a/b %20é:", None], "small": pa.array([1, 2, None], pa.int16()), "at": [noon] * 3}
    rows = pa.table(keys | {"x": [1, 2, 3]})
    deltalake.write_deltalake(tmp_path, rows, partition_by=list(keys))
    assert hr.Dataset(tmp_path, device=device).to_arrow().sort_by("x").equals(rows)


def test_added_columns_are_null_in_older_files(deltalake, device, tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"x": [1], "s": [{"a": 1}]}))
    newer = pa.table({"x": [2], "s": [{"a": 2, "b": "c"}], "tags": [["a"]], "n": [0.5]})
    deltalake.write_deltalake(tmp_path, newer, mode="append", schema_mode="merge")
    assert hr.Dataset(tmp_path, device=device).to_arrow().sort_by("x").to_pylist() == [
        {"x": 1, "s": {"a": 1, "b": None}, "tags": None, "n": None},
        *newer.to_pylist(),
    ]
    assert xs(tmp_path, filters=[("n", "in", [None])], device=device) == [1]


def test_a_table_without_files_has_its_columns(deltalake, table):
    deltalake.DeltaTable(table).delete()
    assert hr.Dataset(table).to_arrow().to_pydict() == {"x": [], "day": []}


def test_a_damaged_log_or_a_lost_file_is_refused(table):
    next(table.glob("day=8/*.parquet")).unlink()
    with pytest.raises(hr.HeadraceError, match=r"Could not read .*day=8"):
        hr.Dataset(table)
    max(table.glob("_delta_log/*.json")).write_text("{")
    with pytest.raises(hr.HeadraceError, match="log of the Delta table"):
        hr.Dataset(table)


def test_without_deltalake_the_extra_is_named(tmp_path, monkeypatch):
    write(tmp_path / "a.parquet", 1)
    (tmp_path / "_delta_log").mkdir()
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(hr.HeadraceError, match=r"Delta table.*headrace\[delta\]"):
        hr.Dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "sign", "folder"),
    [
        ("Hudi", ".hoodie/hoodie.properties", "2024/01"),
        ("Paimon", "schema/schema-0", "bucket-0"),
        ("Structured Streaming", "_spark_metadata/0", "day=1"),
        ("Hive ACID", "base_0000001/_orc_acid_version", "delta_0000002_0000002_0000"),
    ],
)
def test_other_table_formats_are_refused_by_name(tmp_path, name, sign, folder):
    write(tmp_path / "t" / folder / "a.parquet", 1)
    (tmp_path / "t" / sign).parent.mkdir()
    (tmp_path / "t" / sign).touch()
    for lake in (tmp_path, in_memory(tmp_path)):
        for way in ("", "/t", f"/t/{folder}", f"/t/{folder}/*.parquet", "/**/*.parquet"):
            with pytest.raises(hr.HeadraceError, match=name):
                hr.Dataset(f"{lake}{way}")
        assert xs(f"{lake}/t/{folder}/a.parquet") == [1]


def test_folders_that_only_sound_like_a_format_are_read(tmp_path):
    for value, folder in enumerate(["metadata", "schema", "base_20240101"]):
        write(tmp_path / folder / "a.parquet", value)
    assert xs(tmp_path) == [0, 1, 2]
    (tmp_path / "2024-items.metadata.json").write_text('{"x": 3}\n')
    assert xs(tmp_path / "2024-items.metadata.json") == [3]


@pytest.mark.parametrize("remote", [False, True])
def test_a_glob_skips_what_a_folder_skips(tmp_path, remote):
    job = tmp_path / ".cache" / "_runs" / "t"
    write(job / "h=0" / "a.parquet", 1)
    write(job / "_temporary" / "0" / "h=0" / "b.parquet", 2)
    write(job / ".spark-staging-7" / "h=0" / "c.parquet", 3)
    write(job / "h=0" / "d.parquet._COPYING_", 4)
    for marker in ("h=0_$folder$", "_SUCCESS"):
        (job / marker).touch()
    top = in_memory(tmp_path) if remote else tmp_path
    for way in ("", "/*", "/**", "/**/*.parquet", "/*/*"):
        assert hr.Dataset(f"{top}/.cache/_runs/t{way}").to_arrow().to_pydict() == {"x": [1], "h": [0]}, way
    for named in (".cache/_runs/t/_temporary", ".cache/_runs/*/_temporary/**/*.parquet", ".c*/_r*/t/_t*/0"):
        assert xs(f"{top}/{named}") == [2], named


@pytest.mark.parametrize("remote", [False, True])
def test_files_of_unfinished_or_replaced_writes_are_skipped(tmp_path, remote):
    for write_id in (1, 2, 3):
        write(tmp_path / f"part-0-tid-{write_id}-a.parquet", write_id)
        (tmp_path / f"_started_{write_id}").touch()
    for write_id, removed in ((1, []), (2, ["part-0-tid-1-a.parquet"])):
        (tmp_path / f"_committed_{write_id}").write_text(json.dumps({"added": [], "removed": removed}))
    for suffix in ("tmp", "inprogress", "crdownload"):
        write(tmp_path / f"more.parquet.{suffix}", 4)
    folder = in_memory(tmp_path) if remote else tmp_path
    assert xs(folder) == xs(f"{folder}/*") == xs(f"{folder}/**/*.parquet") == [2]


def test_a_hive_key_may_begin_with_an_underscore(tmp_path):
    write(tmp_path / "_c0=5" / "a.parquet", 1)
    assert hr.Dataset(tmp_path).to_arrow().to_pydict() == {"x": [1], "_c0": [5]}
