"""Delta tables are read as deltalake reads them."""

import json
import os
import pickle
import random
from datetime import date, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

import headrace as hr
from headrace.dataset import lazy_table_of
from headrace.io.lakehouse.delta import _from_z85
from tests.dataset.test_table_formats import in_memory
from tests.lakehouse.tables import START, DeltaLog, assert_same_rows, deltalake, ids, random_rows

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "key": pa.string(),
        "count": pa.int32(),
        "price": pa.float32(),
        "tags": pa.list_(pa.string()),
        "size": pa.struct({"width": pa.int32(), "height": pa.int32()}),
        "offers": pa.list_(pa.struct({"shop": pa.string(), "stock": pa.int32()})),
    }
)
VECTORS = {"delta.enableDeletionVectors": "true"}


def write(root, *values, **options):
    deltalake.write_deltalake(root, pa.table({"id": pa.array(values, pa.int64())}), mode="append", **options)
    return DeltaLog(root)


def as_deltalake_reads(root, version=None):
    return pa.table(deltalake.DeltaTable(root, version=version).scan())


class History:
    """The steps that a table may take."""

    def __init__(self, root, seed, mapping):
        self.root, self.log, self.random, self.count = root, DeltaLog(root), random.Random(seed), 0
        self.deleted, configuration = {}, VECTORS | {"delta.columnMapping.mode": mapping}
        self.write(SCHEMA, "error", partition_by=["key"][: seed % 2] or None, configuration=configuration)

    def write(self, schema, mode, **options):
        self.count += 40
        rows = random_rows(schema, range(self.count - 40, self.count), self.random)
        groups = deltalake.WriterProperties(max_row_group_size=6)
        deltalake.write_deltalake(self.root, rows, mode=mode, writer_properties=groups, **options)

    def append(self, mode="append"):
        self.write(pa.schema(deltalake.DeltaTable(self.root).schema().to_arrow()), mode)

    def overwrite(self):
        self.append("overwrite")

    def rewrite(self):
        deltalake.DeltaTable(self.root).delete(f"id % 31 = {self.random.randrange(31)}")

    def checkpoint(self):
        deltalake.DeltaTable(self.root).create_checkpoint()

    def mark_deleted(self):
        file = self.random.choice(self.log.files())
        count, deleted = json.loads(file["stats"])["numRecords"], self.deleted.setdefault(file["path"], set())
        first = self.random.randrange(count)
        deleted.update(range(first, min(first + 8, count)), self.random.sample(range(count), count // 4))
        self.log.set_deleted(file, deleted, self.random.choice("iu"))

    def rename(self):
        def swap_and_rename(fields, metadata):
            width, height = fields[-2]["type"]["fields"][:2]
            for one, other in ((width, height), fields[2:4]):
                one["name"], other["name"] = other["name"], one["name"]
            fields[-1]["type"]["elementType"]["fields"][0]["name"] += "s"
            fields[1]["name"] += " x"
            metadata["partitionColumns"] = [name + " x" for name in metadata["partitionColumns"]]

        self.log.change_fields(swap_and_rename)

    def drop_and_add(self):
        def replace(fields, metadata):
            for field in (fields[4], fields[-2]["type"]["fields"][0]):
                number = int(metadata["configuration"]["delta.columnMapping.maxColumnId"]) + 1
                metadata["configuration"]["delta.columnMapping.maxColumnId"] = str(number)
                field["metadata"] = {"delta.columnMapping.id": number}
                field["metadata"]["delta.columnMapping.physicalName"] = f"col-{number}"

        self.log.change_fields(replace)


@pytest.mark.parametrize(("seed", "mapping"), [(0, "none"), (1, "none"), (2, "id"), (3, "name")])
def test_every_version_of_a_history_is_read_as_deltalake_reads_it(device, tmp_path, seed, mapping):
    history = History(tmp_path, seed, mapping)
    steps = ["append", "overwrite", "rewrite", "checkpoint", *["mark_deleted"] * 3]
    steps += ["rename", "drop_and_add"] * (mapping != "none")
    for step in history.random.sample(steps, len(steps)):
        getattr(history, step)()
    for version in range(deltalake.DeltaTable(tmp_path).version() + 1):
        rows = hr.Dataset(tmp_path, version=version, device=device)
        assert_same_rows(rows, as_deltalake_reads(tmp_path, version))
    assert_same_rows(pickle.loads(pickle.dumps(rows)), as_deltalake_reads(tmp_path))
    for name in rows.schema.names[2:4]:
        assert rows.read_paths()[name].decoder == rows.device.type.replace("cuda", "gpu")
    url = in_memory(tmp_path)
    for version in (None, 1):
        assert_same_rows(hr.Dataset(url, version=version), as_deltalake_reads(tmp_path, version))


def test_z85_is_read_as_in_the_example_of_the_protocol():
    assert _from_z85("^-aqEH.-t@S}K{vb[*k^").hex() == "d2c639aa8816431aaaf6d3fe2512ff61"


def test_widened_columns_have_their_new_types(tmp_path):
    old = pa.table(
        {"id": pa.array([7], pa.int16()), "n": pa.array([3], pa.int32()), "day": [date(2024, 1, 2)]}
    )
    deltalake.write_deltalake(tmp_path, old)
    log, types = DeltaLog(tmp_path), ["long", "decimal(12,2)", "timestamp_ntz"]
    log.add_feature("typeWidening")
    log.add_feature("timestampNtz")
    log.change_fields(lambda fields, _: [each.update(type=types.pop(0)) for each in fields])
    wide = pa.schema({"id": pa.int64(), "n": pa.decimal128(12, 2), "day": pa.timestamp("us")})
    assert hr.Dataset(tmp_path).to_arrow() == old.cast(wide)


def test_a_shallow_clone_reads_the_files_of_its_original(tmp_path):
    (file,) = write(tmp_path / "the original", 1, 2, 3).files()
    clone, file["path"] = (
        write(tmp_path / "clone", 4, configuration=VECTORS),
        f"the%20original/{file['path']}",
    )
    clone.commit({"add": (file := file | {"path": f"file:{tmp_path}/{file['path']}"})})
    clone.set_deleted(file, [1], "p")
    assert ids(clone.root) == [1, 3, 4]
    with pytest.raises(hr.HeadraceError, match="another kind of storage"):
        hr.Dataset(in_memory(clone.root))


def test_a_version_is_chosen_by_number_time_or_object(tmp_path):
    root = tmp_path / "a@b"
    for number in range(3):
        log = write(root, number)
        os.utime(log.folder / f"{number:020}.json", ((START + timedelta(number)).timestamp(),) * 2)
    assert ids(root) == ids(root, version=START + timedelta(9)) == [0, 1, 2]
    for version in (
        1,
        "v1",
        "2024-03-02",
        "2024-03-03T01:59:59+02:00",
        date(2024, 3, 2),
        START + timedelta(1),
    ):
        assert ids(root, version=version) == ids(f"{root}@{version}") == [0, 1], version
    table = deltalake.DeltaTable(root)
    table.load_as_version("2024-03-02T12:00:00Z")
    assert ids(table) == [0, 1]
    assert ids(table, version=0) == [0]
    assert ids([f"{root}@v0", table]) == [0, 0, 1]
    log.commit({"commitInfo": {"inCommitTimestamp": int((START + timedelta(4)).timestamp() * 1000)}})
    assert lazy_table_of(hr.Dataset(f"{root}@2024-03-06")).table_version == "Delta version 3"


@pytest.mark.parametrize(
    ("suffix", "version", "message"),
    [
        ("@v9", None, "no version 'v9'. Give a number from 0 to 0"),
        ("", -1, "no version -1"),
        ("", True, "no version True"),
        ("", "main", "no version 'main'"),
        ("@2001-01-01", None, "no version as of 2001-01-01.* earliest, version 0"),
        ("@v0", 0, "only one of them"),
        ("/*.parquet", 0, "is not a Delta or Iceberg table"),
        ("s@v0", None, "does not exist"),
    ],
)
def test_a_version_that_is_not_there_is_refused(tmp_path, suffix, version, message):
    write(tmp_path / "t", 1)
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Dataset(f"{tmp_path}/t{suffix}", version=version)


def test_a_version_whose_log_was_cleaned_up_is_refused(tmp_path):
    for number in range(3):
        log = write(tmp_path, number)
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    (log.folder / f"{0:020}.json").unlink()
    assert ids(tmp_path) == [0, 1, 2]
    with pytest.raises(hr.HeadraceError, match="from 2 to 2"):
        hr.Dataset(tmp_path, version=1)
    with pytest.raises(hr.HeadraceError, match="a frame is not a Delta"):
        hr.Dataset(pa.table({"id": [1]}), version=1)


def test_two_versions_of_one_file_keep_their_own_rows(tmp_path):
    log = write(tmp_path, 1, 2, 3, configuration=VECTORS)
    log.set_deleted(log.files()[0], [0, 2], "u")
    assert ids([f"{tmp_path}@v1", f"{tmp_path}@v0"]) == [1, 2, 2, 3]
    log.set_deleted(log.files()[0], [0, 1, 2], "i")
    assert ids(tmp_path) == []


def test_a_damaged_deletion_vector_is_refused(tmp_path):
    log = write(tmp_path, 1, 2, 3, configuration=VECTORS)
    log.set_deleted(log.files()[0], [3], "i")
    with pytest.raises(hr.HeadraceError, match=r"deletes rows that .* does not have"):
        hr.Dataset(tmp_path)
    log.set_deleted(log.files()[0], [1], "u")
    (file,) = tmp_path.glob("ab/*.bin")
    file.write_bytes(file.read_bytes()[:-6] + b"\2" + file.read_bytes()[-5:])
    with pytest.raises(hr.HeadraceError, match="checksum"):
        hr.Dataset(tmp_path)


@pytest.mark.parametrize("feature", ["madeUp", "catalogManaged", "variantType"])
def test_other_reader_features_are_refused_by_name(tmp_path, feature):
    log = write(tmp_path, 1)
    log.add_feature(feature)
    if feature == "variantType":
        assert ids(tmp_path) == [1]
        log.change_fields(lambda fields, _: fields.append(fields[0] | {"name": "v", "type": "variant"}))
    with pytest.raises(hr.HeadraceError, match=f"(?si)Delta table.*{feature.replace('M', '.?M')}"):
        hr.Dataset(tmp_path)


def test_a_percent_sign_in_the_folder_does_not_lead_to_another_log(tmp_path):
    write(tmp_path / "a b", 1)
    (tmp_path / "a b").rename(tmp_path / "a%20b")
    write(tmp_path / "a b", 2)
    assert ids(tmp_path / "a%20b") == [1]


def test_odd_partition_values_are_read_as_they_were_written(tmp_path):
    keys = {
        "text": ["é/%20 =", "", None],
        "time": [START + timedelta(microseconds=1), START, None],
        "day": [date.min, date.max, None],
        "flag": [True, False, None],
        "price": [Decimal("1.50"), Decimal("0.00"), None],
    }
    deltalake.write_deltalake(tmp_path, pa.table(keys | {"id": range(3)}), partition_by=list(keys))
    keys["text"][1] = None  # So says the protocol.
    assert_same_rows(hr.Dataset(tmp_path), pa.table(keys | {"id": range(3)}))


def test_nothing_is_written_among_the_files_of_a_table(tmp_path):
    write(tmp_path, 1)
    rows = hr.Dataset(pa.table({"id": [2]}))
    with pytest.raises(hr.HeadraceError, match=r"day=9 lies in the table .* outside it"):
        rows.to_parquet(tmp_path / "new" / "day=9")
    assert not (tmp_path / "new").exists()
    assert rows.to_parquet(tmp_path / "_hidden").num_rows == 1
