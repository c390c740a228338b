import datetime
import os
import resource

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops
from tests.tables import assert_same, random_table

TEXTS = ["a/b", "x=y", "50%", "%2F", "é ü", "..", "007", "a+b", "*?[", None]


def test_other_readers_see_the_same_rows(device, tmp_path):
    table = pa.table({"id": range(40), "text": TEXTS * 4, "day": [1, -2, None, 1] * 10})
    out = tmp_path / "out"
    written = hr.Dataset(table, device=device).to_parquet(out, partition_on=["day", "text"])
    assert (out / "day=1/text=a%2Fb").is_dir()
    assert_same(written.to_arrow().sort_by("id"), table)
    found = [
        ds.dataset(out, partitioning="hive").to_table(),
        duckdb.sql(f"from read_parquet('{out}/**/*.parquet', hive_partitioning=true)").to_arrow_table(),
        pytest.importorskip("polars").read_parquet(out).to_arrow(),
    ]
    for each in found:
        assert each.sort_by("id").select(table.column_names).to_pylist() == table.to_pylist()


@pytest.mark.parametrize(
    "dtype",
    [
        pa.bool_(),
        pa.int8(),
        pa.uint64(),
        pa.string(),
        pa.date32(),
        pa.timestamp("ns"),
        pa.timestamp("us", "UTC"),
    ],
    ids=str,
)
def test_key_types_round_trip(device, tmp_path, dtype):
    table = random_table([dtype, pa.list_(pa.string())], 200, distinct=6).append_column(
        "id", [np.arange(200)]
    )
    written = hr.Dataset(table, device=device).to_parquet(tmp_path / "out", partition_on=str(dtype))
    assert_same(written.to_arrow().sort_by("id"), table)


def test_keys_keep_their_tags_and_structs_pass_through(device, tmp_path):
    table = pa.table({"item": ["a", "b", "a"], "code": ["1", "1", "1"], "s": [{"x": 1}, None, {"x": 3}]})
    workflow = hr.Workflow((["item"] >> ops.Categorify()) + ["code", "s"])
    features = workflow.fit_transform(hr.Dataset(table, device=device))
    written = features.to_parquet(tmp_path / "out", partition_on=["item", "code"])
    assert written.schema == features.schema
    assert_same(written.to_arrow(), features.to_arrow().take([0, 2, 1]))
    empty = features.slice(0, 0).to_parquet(tmp_path / "out", partition_on="item", overwrite=True)
    assert (empty.schema, empty.num_rows) == (features.schema, 0)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["part-00000.parquet"]


@pytest.mark.parametrize(("memory_limit", "one_file_each"), [("100MB", True), ("1MB", False)])
def test_many_keys_need_few_descriptors_and_little_memory(device, tmp_path, memory_limit, one_file_each):
    table = pa.table({"id": np.arange(16_000), "key": np.arange(16_000) % 150})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=4000)
    dataset = hr.Dataset(tmp_path / "in.parquet", device=device, memory_limit=memory_limit)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 80, limits[1]))  # noqa: PTH208
    try:
        written = dataset.to_parquet(tmp_path / "out", partition_on="key")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (len(list((tmp_path / "out").rglob("*.parquet"))) == 150) == one_file_each
    assert_same(written.to_arrow(), table.sort_by([("key", "ascending"), ("id", "ascending")]))


def test_pyarrows_folders_are_read_and_pruned(device, tmp_path):
    days = [datetime.date(2024, 1, day) for day in (1, 2, 2, 3)]
    table = pa.table(
        {"id": range(4), "day": days, "zip": ["007", "7", "a b", None], "n": [5, 5, 2**40, None]}
    )
    pq.write_to_dataset(table, tmp_path, partition_cols=["day", "zip", "n"])
    for source in (tmp_path, f"{tmp_path}/*/*/*/*.parquet"):
        assert_same(hr.Dataset(source, device=device).to_arrow(), table)
    assert hr.Dataset(tmp_path / "day=2024-01-02").schema.names == ["id", "zip", "n"]
    assert hr.Dataset(tmp_path, dtypes={"day": str}).head(1)["day"].to_pylist() == ["2024-01-01"]

    next(tmp_path.glob("day=2024-01-03/**/*.parquet")).write_text("A file that is ruled out is not opened.")
    for filters, expected in [
        ([("day", "<", "2024-01-03"), ("n", "=", 5)], [0, 1]),
        ([[("zip", "=", "007")], [("day", "=", days[1]), ("id", ">", 1)]], [0, 2]),
        ([("n", "<", 0)], []),
    ]:
        assert hr.Dataset(tmp_path, filters=filters, device=device).to_arrow()["id"].to_pylist() == expected


def test_folders_in_sparks_layout_and_of_text_files(device, tmp_path):
    for number, name in enumerate(["at=10%3A30 am", "at=__HIVE_DEFAULT_PARTITION__"]):
        for kind in ("spark", "text"):
            (tmp_path / kind / name).mkdir(parents=True)
        pq.write_table(pa.table({"id": [number]}), tmp_path / "spark" / name / "part-0.c000.snappy.parquet")
        (tmp_path / "spark" / name / ".part-0.c000.snappy.parquet.crc").write_text("x")
        (tmp_path / "text" / name / "rows.csv").write_text(f"id\n{number}\n")
    (tmp_path / "spark/_SUCCESS").touch()
    for kind in ("spark", "text"):
        found = hr.Dataset(tmp_path / kind, device=device).to_arrow().to_pydict()
        assert found == {"id": [0, 1], "at": ["10:30 am", None]}


def test_dtypes_reach_a_key_that_text_files_hold_too(tmp_path):
    (tmp_path / "key=1").mkdir()
    (tmp_path / "key=1/rows.csv").write_text("id,key\n0,1\n")
    assert hr.Dataset(tmp_path, dtypes={"key": str}).to_arrow().to_pydict() == {"id": [0], "key": ["1"]}


def test_keys_that_the_files_hold_too_are_read_once(device, tmp_path):
    frame = pytest.importorskip("polars").DataFrame({"key": [1, 2, 2], "id": [0, 1, 2]})
    frame.write_parquet(tmp_path / "out", partition_by="key")
    found = hr.Dataset(tmp_path / "out", filters=[("key", "=", 2)], device=device).to_arrow()
    assert found.to_pydict() == {"key": [2, 2], "id": [1, 2]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition_on": "x"}, "cannot use column 'x'"),
        ({"partition_on": "nope"}, "no column 'nope'"),
        ({"partition_on": "_id"}, "would skip"),
        ({"partition_on": "text"}, "means null"),
        ({"partition_on": "text", "output_files": 2}, "output_files cannot be met"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(tmp_path, options, message):
    table = pa.table({"x": [0.5], "_id": [1], "text": ["__HIVE_DEFAULT_PARTITION__"]})
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Dataset(table).to_parquet(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_stray_file_is_neither_read_nor_deleted(tmp_path):
    dataset = hr.Dataset(pa.table({"id": [1], "key": [1]}))
    dataset.to_parquet(tmp_path, partition_on="key")
    pq.write_table(pa.table({"id": [2]}), tmp_path / "mine.parquet")
    with pytest.raises(hr.HeadraceError, match=r"Only one of .*mine\.parquet.*'key'"):
        hr.Dataset(tmp_path)
    (tmp_path / "mine.parquet").rename(tmp_path / "key=1/mine.parquet")
    with pytest.raises(hr.HeadraceError, match=r"key=1 holds mine\.parquet"):
        dataset.to_parquet(tmp_path, overwrite=True)
    assert pq.read_table(tmp_path)["id"].to_pylist() == [2, 1]
