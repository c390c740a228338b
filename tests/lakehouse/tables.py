"""Delta and Iceberg tables for tests. What their libraries cannot write is written here by the specs."""

import base64
import io
import json
import string
import uuid
import zlib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr

deltalake = pytest.importorskip("deltalake")
pyroaring = pytest.importorskip("pyroaring")
manifests = pytest.importorskip("pyiceberg.manifest")

START = datetime(2024, 3, 1, tzinfo=UTC)
POSITION_DELETES, EQUALITY_DELETES = 1, 2

_BASE_85_TO_Z85 = str.maketrans(
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)


def random_rows(schema, ids, random):
    """The column `id` is unique. Any other value may be null, and there are only a few of each kind."""

    def value(dtype):
        if random.random() < 0.15:
            return None
        if pa.types.is_struct(dtype):
            return {field.name: value(field.type) for field in dtype}
        if pa.types.is_map(dtype):
            return [(key, value(dtype.item_type)) for key in "ab"[: random.randrange(3)]]
        if pa.types.is_nested(dtype):
            return [value(dtype.value_type) for _ in range(random.randrange(3))]
        if pa.types.is_timestamp(dtype):
            return START + timedelta(hours=12 * random.randrange(5))
        if pa.types.is_integer(dtype) or pa.types.is_floating(dtype):
            return random.randrange(-1, 3)
        return random.choice(["a", "b c", "é/%20"])

    rows = [{field.name: value(field.type) for field in schema} | {"id": each} for each in ids]
    return pa.Table.from_pylist(rows, schema)


def assert_same_rows(dataset, expected):
    """The whole, and slices that begin and end inside row groups."""
    found = dataset.to_arrow()
    assert found.column_names == expected.column_names
    assert dataset.num_rows == expected.num_rows
    assert found.sort_by("id").to_pylist() == sorted(expected.to_pylist(), key=lambda row: row["id"])
    for own, wanted in zip(found.schema.types, expected.schema.types, strict=True):
        assert own == wanted or not pa.types.is_primitive(wanted)
    for start, stop in ((1, len(found) // 2), (len(found) // 2, len(found) // 2 + 3)):
        assert dataset.slice(start, stop).to_arrow().to_pylist() == found[start:stop].to_pylist()


def ids(source, **options):
    return sorted(hr.Dataset(source, **options).to_arrow()["id"].to_pylist())


def vector_of(rows):
    return (1681511377).to_bytes(4, "little") + pyroaring.BitMap64(rows).serialize()


def record_of(vector):
    return len(vector).to_bytes(4, "big") + vector + zlib.crc32(vector).to_bytes(4, "big")


def z85(data):
    return base64.b85encode(data, pad=True).decode().translate(_BASE_85_TO_Z85)


class DeltaLog:
    """The log of a local Delta table, to which actions can be committed."""

    def __init__(self, root):
        self.root, self.folder = root, root / "_delta_log"

    def actions(self):
        for file in sorted(self.folder.glob("*.json")):
            yield from map(json.loads, file.read_text().splitlines())

    def last(self, kind):
        return [action[kind] for action in self.actions() if kind in action][-1]

    def files(self):
        live = {}
        for action in self.actions():
            if "add" in action:
                live[action["add"]["path"]] = action["add"]
            elif "remove" in action:
                live.pop(action["remove"]["path"], None)
        return list(live.values())

    def commit(self, *actions):
        number = int(max(self.folder.glob("*.json")).stem) + 1
        (self.folder / f"{number:020}.json").write_text("\n".join(map(json.dumps, actions)))

    def change_fields(self, change):
        metadata = self.last("metaData")
        schema = json.loads(metadata["schemaString"])
        change(schema["fields"], metadata)
        self.commit({"metaData": metadata | {"schemaString": json.dumps(schema)}})

    def add_feature(self, feature):
        features = {"readerFeatures": [feature], "writerFeatures": [feature]}
        features = {kind: [*self.last("protocol").get(kind, []), feature] for kind in features}
        self.commit({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})

    def set_deleted(self, file, rows, storage):
        """`storage` is "i" for inline, "u" for a file of the table, or "p" for a file by its whole path."""
        vector, name = vector_of(rows), uuid.uuid4()
        described = {"storageType": storage, "sizeInBytes": len(vector), "cardinality": len(rows)}
        if storage == "i":
            described["pathOrInlineDv"] = z85(vector)
        else:
            path, before = self.root / "ab" / f"deletion_vector_{name}.bin", b"\1" + record_of(vector_of([0]))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(before + record_of(vector))
            place = f"ab{z85(name.bytes)}" if storage == "u" else path.as_uri()
            described |= {"pathOrInlineDv": place, "offset": len(before)}
        gone = {key: file[key] for key in ("path", "dataChange", "deletionVector") if key in file}
        self.commit({"remove": gone}, {"add": file | {"deletionVector": described}})


def new_catalog(folder, **properties):
    sql = pytest.importorskip("pyiceberg.catalog.sql")
    catalog = sql.SqlCatalog("test", **{"uri": "sqlite://", "warehouse": folder.as_uri()} | properties)
    catalog.create_namespace("shop")
    return catalog


def folder_of(table):
    return Path(table.location().removeprefix("file://"))


def position_deletes(rows_by_file):
    pairs = [(file, row) for file, rows in sorted(rows_by_file.items()) for row in sorted(rows)]
    sink = io.BytesIO()
    pq.write_table(pa.table(list(zip(*pairs, strict=True)), ["file_path", "pos"]), sink, row_group_size=2)
    return sink.getvalue()


def puffin(rows_by_file):
    content, blobs = b"PFA1", []
    for file, rows in rows_by_file.items():
        record, properties = record_of(vector_of(rows)), {"referenced-data-file": file}
        blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
        blobs.append(blob | {"offset": len(content), "length": len(record), "properties": properties})
        content += record
    footer = json.dumps({"blobs": blobs}).encode()
    return content + b"PFA1" + footer + len(footer).to_bytes(4, "little") + bytes(4) + b"PFA1"


def commit_file(table, content, like, *, kind=POSITION_DELETES, form="PARQUET", location=None):
    """Add a snapshot with one more file, in the partition of the data file `like`. Data is of kind 0."""
    location = location or f"{table.location()}/data/{uuid.uuid4()}.{form.lower()}"
    with table.io.new_output(location).create(overwrite=True) as file:
        file.write(content)
    added = manifests.DataFile.from_args(
        content=manifests.DataFileContent(kind),
        file_path=location,
        file_format=manifests.FileFormat(form),
        partition=like.partition,
        record_count=1,
        file_size_in_bytes=len(content),
    )
    added.spec_id = like.spec_id

    class Writer(manifests.ManifestWriterV2):
        def content(self):
            return manifests.ManifestContent(min(kind, 1))

    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        output, spec = append.new_manifest_output(), table.specs()[like.spec_id]
        with Writer(spec, table.schema(), output, append.snapshot_id, "null") as writer:
            status = manifests.ManifestEntryStatus.ADDED
            entry = {"status": status, "snapshot_id": append.snapshot_id, "data_file": added}
            writer.add_entry(manifests.ManifestEntry.from_args(**entry))
        append._process_manifests = lambda others: [*others, writer.to_manifest_file()]
