"""Iceberg tables are read as pyiceberg reads them."""

import gzip
import operator
import pickle
import random
import shutil
import sys
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.dataset import lazy_table_of
from headrace.io.parquet.footer import FooterReader
from tests.dataset.test_table_formats import in_memory
from tests.lakehouse.tables import (
    EQUALITY_DELETES,
    START,
    assert_same_rows,
    commit_file,
    folder_of,
    ids,
    new_catalog,
    position_deletes,
    puffin,
    random_rows,
)

types = pytest.importorskip("pyiceberg.types")
pytestmark = pytest.mark.filterwarnings("ignore:Only its catalog", "ignore:Delete operation did not match")

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "key": pa.string(),
        "time": pa.timestamp("us", "UTC"),
        "count": pa.int32(),
        "price": pa.float32(),
        "tags": pa.list_(pa.string()),
        "size": pa.struct({"width": pa.int32(), "height": pa.int32()}),
        "offers": pa.list_(pa.struct({"shop": pa.string(), "stock": pa.int32()})),
        "stores": pa.map_(pa.string(), pa.struct({"open": pa.int32()})),
    }
)


@pytest.fixture
def catalog(tmp_path):
    return new_catalog(tmp_path)


@pytest.fixture
def table(catalog):
    """Two snapshots, which add the ids 1 and 2, and then 3."""
    table = catalog.create_table("shop.events", pa.schema({"id": pa.int64()}))
    for values in ([1, 2], [3]):
        table.append(pa.table({"id": values}))
    return table


def data_files(table):
    return sorted((task.file for task in table.scan().plan_files()), key=lambda file: file.lower_bounds[1])


class History:
    """The steps that a table may take."""

    def __init__(self, catalog, seed):
        properties = {"write.parquet.row-group-limit": "6", "format-version": "2" if seed else "1"}
        self.table = catalog.create_table("shop.events", SCHEMA, properties=properties)
        self.random, self.count = random.Random(seed), 0
        self.append()

    def rows(self):
        self.count += 30
        return random_rows(self.table.schema().as_arrow(), range(self.count - 30, self.count), self.random)

    def append(self):
        self.table.append(self.rows())

    def overwrite(self):
        self.table.overwrite(self.rows(), "id < 10")

    def partition(self):
        with self.table.update_spec() as spec:
            spec.add_field(*self.random.choice([("key", "identity"), ("time", "day")]))
        self.append()

    def mark_deleted(self):
        file = self.random.choice(data_files(self.table))
        first = self.random.randrange(count := file.record_count)
        rows = {*range(first, min(first + 8, count)), *self.random.sample(range(count), count // 4)}
        commit_file(self.table, position_deletes({file.file_path: rows, "gone.parquet": [0]}), file)

    def rename(self):
        for names in ({"count": "spare"}, {"price": "count", "offers.shop": "seller"}, {"spare": "price"}):
            with self.table.update_schema() as schema:
                for old, new in names.items():
                    schema.rename_column(old, new)
        self.table.update_schema().move_first("tags").move_first("size.height").commit()

    def drop_and_add(self):
        self.table.update_schema().delete_column("size.width").commit()
        with self.table.update_schema() as schema:
            schema.add_column(("size", "width"), types.IntegerType())
            schema.add_column(("stores", "value", "city"), types.StringType())
            schema.add_column("note", types.StringType())

    def widen(self):
        with self.table.update_schema() as schema:
            schema.update_column(self.table.schema().find_column_name(4), types.LongType())
            schema.update_column(self.table.schema().find_column_name(5), types.DoubleType())
            schema.update_column("offers.stock", types.LongType())


@pytest.mark.parametrize("seed", range(3))
def test_every_snapshot_of_a_history_is_read_as_pyiceberg_reads_it(device, catalog, seed):
    history = History(catalog, seed)
    steps = ["append", "overwrite", "partition", "rename", "drop_and_add", "widen"]
    # pyiceberg cannot rewrite a file that has deleted rows, and the format's first version has none.
    for step in history.random.sample(steps, len(steps)) + ["mark_deleted"] * 3 * bool(seed):
        getattr(history, step)()
    table = history.table
    for snapshot in [*(each.snapshot_id for each in table.snapshots()), None]:
        rows = hr.Dataset(table, version=snapshot, device=device)
        assert_same_rows(rows, expected := table.scan(snapshot_id=snapshot).to_arrow())
    assert rows.read_paths()["id"].decoder == rows.read_paths()["key"].decoder != "pyarrow"
    assert_same_rows(pickle.loads(pickle.dumps(rows)), expected)
    assert_same_rows(hr.Dataset(in_memory(folder_of(table))), expected)


def test_a_column_that_was_dropped_and_added_again_is_null(table):
    table.update_schema().add_column("other", types.LongType()).commit()
    table.append(pa.table({"id": [4], "other": [5]}))
    before = lazy_table_of(hr.Dataset(table)).source.fingerprint()
    table.update_schema().delete_column("other").commit()
    table.update_schema().add_column("other", types.LongType()).commit()
    assert hr.Dataset(table).to_arrow()["other"].null_count == 4
    assert lazy_table_of(hr.Dataset(table)).source.fingerprint() != before


def test_files_from_before_a_table_get_its_names_partition_values_and_defaults(catalog, tmp_path):
    table = catalog.create_table("shop.events", pa.schema({"id": pa.int64(), "day": pa.date32()}))
    table.update_spec().add_identity("day").commit()
    file, day = tmp_path / "elsewhere.parquet", date(2024, 3, 1)
    pq.write_table(pa.table({"id": [1, 2], "day": [day] * 2}), file)
    table.add_files([str(file)])
    pq.write_table(pa.table({"id": [1, 2]}), file)
    defaults = {
        "text": (types.StringType(), "a"),
        "time": (types.TimestamptzType(), START),
        "price": (types.DecimalType(5, 2), Decimal("1.50")),
        "uuid": (types.UUIDType(), uuid.UUID(int=7)),
    }
    with table.update_schema() as schema:
        schema.rename_column("id", "row")
        for name, (dtype, default) in defaults.items():
            schema.add_column(name, dtype, default_value=default)
    others = {"day": day} | {name: default for name, (_, default) in defaults.items()}
    assert hr.Dataset(table).to_arrow().to_pylist() == [{"row": row} | others for row in (1, 2)]
    table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    with pytest.raises(hr.HeadraceError, match=r"elsewhere\.parquet has no field ids"):
        hr.Dataset(table)


def test_filters_rule_out_partitions(catalog, monkeypatch):
    schema = pa.schema([SCHEMA.field(name) for name in ("id", "key", "time", "count")])
    table, rows = (
        catalog.create_table("shop.events", schema),
        random_rows(schema, range(60), random.Random(0)),
    )
    table.append(rows[:5])
    with table.update_spec() as spec:
        spec.add_field("time", "day").add_field("key", "identity").add_field("count", "bucket[2]")
    table.append(rows[5:])
    table.update_schema().rename_column("time", "at").commit()
    rows = rows.rename_columns({"time": "at"})

    opened, open_all = [], FooterReader.open_all
    monkeypatch.setattr(
        FooterReader, "open_all", lambda *given: opened.append(len(given[1])) or open_all(*given)
    )

    def files_read(*filters, **options):
        found = hr.Dataset(table, filters=list(filters), **options)
        expected = rows.filter(pq.filters_to_expression(list(filters)))
        assert sorted(found.to_arrow()["id"].to_pylist()) == expected["id"].to_pylist(), filters
        return opened.pop()

    def files_with(place, test):
        return 1 + sum(bool(len(each := file.partition) and test(each[place])) for file in data_files(table))

    day, second = START + timedelta(1), (START.date() - date(1970, 1, 1)).days + 1
    for sign, test in {"<": operator.lt, "<=": operator.le, ">": operator.ge, "=": operator.eq}.items():
        assert files_read(("at", sign, day)) == files_with(0, lambda own: own and test(own, second))  # noqa: B023
    assert files_read(("key", "!=", "a")) == files_with(1, lambda own: own != "a")
    assert files_read([("key", "=", "a")], [("key", ">", "c")]) == files_with(1, {"a", "é/%20"}.__contains__)
    every = len(data_files(table))
    assert files_read(("count", "in", [1]), ("id", ">", 3)) < every
    for unsure in (("count", "<", 1), ("count", "!=", 1), ("count", "!=", 0.5), ("key", "in", ["a", None])):
        assert files_read(unsure) == every
    assert files_read(("key", "=", "a"), dtypes={"key": "large_string"}) == every


def test_a_table_is_given_by_object_folder_or_metadata_file(table, tmp_path):
    folder, (first, second) = folder_of(table), table.snapshots()
    table.manage_snapshots().create_tag(first.snapshot_id, "2001-01-01").commit()
    assert ids(table) == ids(table.metadata_location) == ids(f"{tmp_path}/**/*.parquet") == [1, 2, 3]
    with pytest.warns(UserWarning, match="Only its catalog knows"):
        assert ids(folder) == ids(tmp_path) == ids(folder, version="main") == [1, 2, 3]
    just_before = datetime.fromtimestamp((second.timestamp_ms - 0.5) / 1000, UTC)
    for version in (first.snapshot_id, "2001-01-01", just_before):
        assert ids(table, version=version) == ids(f"{folder}@{version}") == [1, 2]
    assert ids(next(folder.glob("metadata/00001-*.json"))) == [1, 2]
    for version in (7, "tag", "2001-01-02"):
        with pytest.raises(hr.HeadraceError, match=r"no snapshot .* \(main, 2001-01-01\), or a time from 20"):
            hr.Dataset(table, version=version)

    moved = shutil.move(folder, tmp_path / "moved")
    for number, file in enumerate(sorted(moved.glob("metadata/*.json")), 8):
        file.with_name(f"v{number}.gz.metadata.json").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    assert ids(moved) == [1, 2, 3]


@pytest.mark.parametrize("warehouse", ["house", "file://house", "file://./house"])
def test_a_warehouse_may_be_relative(tmp_path, monkeypatch, warehouse):
    monkeypatch.chdir(tmp_path)
    rows = pa.table({"id": [1, 2]})
    table = new_catalog(tmp_path, warehouse=warehouse).create_table("shop.events", rows.schema)
    table.append(rows)
    assert ids(table) == ids(table.metadata_location) == [1, 2]


def test_a_folder_that_leaves_the_current_metadata_in_doubt_is_refused(catalog, table):
    folder = folder_of(table)
    rival = shutil.copy(next(folder.glob("metadata/00001-*.json")), folder / "metadata/00002-a.metadata.json")
    with pytest.raises(hr.HeadraceError, match="does not show which metadata file is current"):
        hr.Dataset(folder)
    rival.unlink()
    catalog.drop_table("shop.events")
    again = catalog.create_table("shop.events", pa.schema({"other": pa.int64()}))
    with pytest.raises(hr.HeadraceError, match="does not show which metadata file is current"):
        hr.Dataset(folder)
    assert hr.Dataset(again).to_arrow().to_pydict() == {"other": []}


def test_deletion_vectors_apply_to_older_files_only(table):
    first, second = data_files(table)
    later = f"{folder_of(table)}/data/later.parquet"
    commit_file(table, puffin({first.file_path: [1], later: [0]}), first, form="PUFFIN")
    assert ids(table) == sorted(table.scan().to_arrow()["id"].to_pylist()) == [1, 3]
    content = table.io.new_input(second.file_path).open().read()
    commit_file(table, content, second, kind=0, location=later)
    assert ids(table) == ids(f"{folder_of(table)}/*") == [1, 3, 3]


def test_what_is_not_read_is_refused_by_name(table):
    file = data_files(table)[0]
    before = table.current_snapshot().snapshot_id
    for options, named in (
        ({"kind": EQUALITY_DELETES}, "equality deletes"),
        ({"form": "ORC"}, "delete files in ORC"),
        ({"kind": 0, "form": "AVRO"}, "data files in AVRO"),
    ):
        commit_file(table, b"unread", file, **options)
        with pytest.raises(hr.HeadraceError, match=f"Iceberg table .* uses {named}"):
            hr.Dataset(table)
        table.manage_snapshots().create_branch(before, "main").commit()


def test_a_manifest_that_was_cut_short_is_refused(table):
    file = folder_of(table) / "metadata" / table.current_snapshot().manifest_list.rpartition("/")[2]
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(hr.HeadraceError, match=r"log of the Iceberg table .* is cut short"):
        hr.Dataset(table)


def test_without_pyiceberg_the_extra_is_named(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyiceberg", None)
    with pytest.raises(hr.HeadraceError, match=r"Iceberg table.*headrace\[iceberg\]"):
        hr.Dataset(table.metadata_location)
