"""Reads the metadata and the manifests of an Iceberg table, through pyiceberg."""

from __future__ import annotations

import gzip
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError, install_hint
from headrace.io.lakehouse.deletion_vectors import rows_in_record
from headrace.io.lakehouse.snapshot import (
    Rows,
    Snapshot,
    TableFile,
    Terms,
    Version,
    first_ranks_choice,
    log_errors,
    milliseconds_in,
    number_in,
    on_same_store,
    time_text,
    unsupported,
)
from headrace.io.parquet.projection import FIELD_ID, Field, Stored
from headrace.io.remote import AnyPath, RemotePath, StorageOptions, as_path, redacted
from headrace.runtime.threads import on_all_cores
from headrace.table.casts import CAST_ERRORS
from headrace.table.dtypes import is_text

METADATA_FILE = re.compile(r"(?P<number>v[0-9]+(?=\.)|[0-9]{5,}(?=-))?.*\.metadata\.json(\.gz)?")

_POSITION_DELETES, _EQUALITY_DELETES = 1, 2
_KNOWN_TRANSFORM = re.compile(r"identity|year|month|day|hour|(bucket|truncate)\[[0-9]+\]")
_SCHEME = re.compile(r"^([\w+]+:)?/*")
_COMPACT = "Apply them with the procedure rewrite_data_files in Spark"


class _Entry(NamedTuple):
    """A data file or a delete file, as a manifest lists it."""

    location: str
    content: int
    format: str
    sequence: int
    partition: tuple[int, tuple[Any, ...]]
    """The id of a partition spec, and a value for each of its fields."""


@dataclass(frozen=True)
class _Locations:
    """Where the files are that the metadata names. A table that was moved or copied names its old place."""

    root: AnyPath
    recorded_root: str

    def name_of(self, location: str) -> str:
        """Writers spell one scheme in several ways, such as s3:// and s3a://."""
        path, root = (_SCHEME.sub("", each) for each in (location, self.recorded_root.rstrip("/") + "/"))
        return path.removeprefix(root) if path.startswith(root) else location

    def path_of(self, location: str) -> AnyPath:
        name = self.name_of(location)
        return on_same_store(location, self.root) if name == location else self.root / name

    def new_input(self, location: str) -> _AvroInput:
        """With this, it serves pyiceberg as a FileIO."""
        from pyiceberg.avro.file import AvroFile

        file: Any = _AvroInput(self.path_of(location).read_bytes())
        # pyiceberg would take the end of a file that was cut short for the end of its records.
        with AvroFile[Any](file) as avro:
            if not file.content.endswith(avro.header.sync):
                raise ValueError(f"{location} is cut short")
        return file  # type: ignore[no-any-return]


class _AvroInput(NamedTuple):
    content: bytes

    def open(self) -> io.BytesIO:
        return io.BytesIO(self.content)


@dataclass(frozen=True, eq=False)
class IcebergSnapshot(Snapshot):
    """A snapshot of an Iceberg table. Its `specs`, by their ids, and its `types` are pyiceberg's."""

    locations: _Locations
    deletes: Sequence[_Entry]
    specs: Mapping[int, Any]
    types: Any

    def deleted_rows(self, files: Sequence[TableFile]) -> list[Rows]:
        entries: dict[str, _Entry] = {file.entry.location: file.entry for file in files}
        self._refuse_equality_deletes(entries.values())
        unread = {file.entry.partition for file in self.files.values()}
        unread -= {entry.partition for entry in entries.values()}
        # One Puffin file may be listed for each of its vectors.
        deletes = {
            (each.location, each.sequence): each
            for each in self.deletes
            if each.content == _POSITION_DELETES and each.partition not in unread
        }

        def applying(delete: _Entry) -> list[tuple[str, Rows]]:
            return [
                (location, rows)
                for location, rows in self._positions_in(delete)
                if location in entries and entries[location].sequence <= delete.sequence
            ]

        found = {location: [np.empty(0, np.int64)] for location in entries}
        with log_errors(f"Iceberg table {self.root}"):
            for pairs in on_all_cores(applying, list(deletes.values())):
                for location, rows in pairs:
                    found[location].append(rows)
        return [np.unique(np.concatenate(found[file.entry.location])) for file in files]

    def may_match(self, files: Sequence[TableFile], terms: Terms) -> list[bool]:
        tests = {spec: list(self._tests(spec, terms)) for spec in {file.entry.partition[0] for file in files}}
        partitions = (file.entry.partition for file in files)
        return [all(passes(values[place]) for place, passes in tests[spec]) for spec, values in partitions]

    def _tests(self, spec: int, terms: Terms) -> Iterator[tuple[int, Callable[[Any], bool]]]:
        """What the terms ask of the partition values, each with its place among them."""
        columns = {column.name: column for column in self.types.fields}
        for (name, operation, value), (place, part) in product(terms, enumerate(self.specs[spec].fields)):
            is_source = name in columns and columns[name].field_id == part.source_id
            if is_source and _KNOWN_TRANSFORM.fullmatch(str(part.transform)):
                # A value that the column's type does not hold exactly rules nothing out.
                with suppress(*CAST_ERRORS, OverflowError):
                    values = _as_stored(
                        value if operation.endswith("in") else [value], self.schema[name].dtype
                    )
                    if values:
                        yield place, _test(part.transform, columns[name].field_type, operation, values)

    def _refuse_equality_deletes(self, data: Iterable[_Entry]) -> None:
        """They apply to older files of their partition. After a compaction some linger that apply to none."""
        # By the text of the partition, since NaN equals nothing.
        newest: defaultdict[str | None, int] = defaultdict(int)
        for each in self.deletes:
            if each.content == _EQUALITY_DELETES:
                scope = None if self.specs[each.partition[0]].is_unpartitioned() else repr(each.partition)
                newest[scope] = max(newest[scope], each.sequence)
        if any(each.sequence < max(newest[None], newest[repr(each.partition)]) for each in data):
            raise unsupported(f"Iceberg table {self.root}", "equality deletes", _COMPACT)

    def _positions_in(self, delete: _Entry) -> Iterator[tuple[str, Rows]]:
        """The deleted rows of each data file."""
        from pyiceberg.table.puffin import PuffinFile

        if delete.format not in ("PARQUET", "PUFFIN"):
            raise unsupported(f"Iceberg table {self.root}", f"delete files in {delete.format}", _COMPACT)
        content = self.locations.path_of(delete.location).read_bytes()
        if delete.format == "PUFFIN":
            for blob in PuffinFile(content).footer.blobs:
                if blob.type == "deletion-vector-v1":
                    yield blob.properties["referenced-data-file"], rows_in_record(content, blob.offset)
            return
        with pq.ParquetFile(pa.BufferReader(content), read_dictionary=["file_path"]) as parquet:
            table = parquet.read(["file_path", "pos"], use_threads=False).unify_dictionaries()
        grouped = table.group_by("file_path", use_threads=False).aggregate([("pos", "list")])
        for location, rows in zip(grouped["file_path"].to_pylist(), grouped["pos_list"], strict=True):
            yield location, rows.values.to_numpy()


def is_metadata_file(path: AnyPath) -> bool:
    """A name such as items.metadata.json may also be that of JSON Lines."""
    name = METADATA_FILE.fullmatch(path.name)
    return bool(name and (name["number"] or path.parent.name == "metadata") and path.is_file())


def read_iceberg(root: AnyPath, version: Version = None) -> Snapshot:
    """From the table's folder."""
    _require_pyiceberg(root)
    with log_errors(f"Iceberg table {root}"):
        name = first_ranks_choice([root], _current_metadata(root))
        return _snapshot(_read_metadata(root / "metadata" / name), root, version)


def read_iceberg_metadata(file: AnyPath, version: Version) -> Snapshot:
    _require_pyiceberg(file)
    with log_errors(f"Iceberg table {file}"):
        metadata = _read_metadata(file)
        is_in_table = file.parent.name == "metadata" and "write.metadata.path" not in metadata.properties
        root = file.parent.parent if is_in_table else on_same_store(metadata.location, file)
        return _snapshot(metadata, root, version)


def read_iceberg_table(table: Any, version: Version, storage_options: StorageOptions) -> Snapshot:
    """From a pyiceberg Table. Without `storage_options`, its files are read with its catalog's."""
    from pyiceberg.io.fsspec import FsspecFileIO

    metadata, location = table.metadata, table.metadata.location
    with log_errors(f"Iceberg table {redacted(location)}"):
        if location.startswith("file:") or "://" not in location:
            root = on_same_store(location, Path())
        elif storage_options is None:
            system = FsspecFileIO(table.io.properties).new_input(location)._fs
            root = RemotePath(system, system._strip_protocol(location))
        else:
            root = as_path(location, storage_options)
        first = first_ranks_choice([metadata.table_uuid], table.metadata_location)
        if first != table.metadata_location:
            metadata = _read_metadata(_Locations(root, location).path_of(first))
        return _snapshot(metadata, root, version)


def _require_pyiceberg(table: AnyPath) -> None:
    try:
        import pyiceberg  # noqa: F401
    except ImportError as error:
        raise HeadraceError(f"{table} is an Iceberg table. {install_hint('iceberg')}") from error


def _current_metadata(root: AnyPath) -> str:
    """The name of the metadata file with the highest number, unless that leaves doubt."""
    by_number = defaultdict(list)
    for entry in (root / "metadata").iterdir():
        if (name := METADATA_FILE.fullmatch(entry.name)) and name["number"]:
            by_number[int(name["number"].lstrip("v"))].append(entry)
    newest, oldest = by_number[max(by_number, default=0)], by_number[min(by_number)]
    fix = "Give the table's current metadata file, or its Table from the catalog."
    # A table that was dropped and made again starts from 0 beside the files of the old one.
    if len(newest) != 1 or len({_read_metadata(file).table_uuid for file in {*newest, *oldest}}) > 1:
        raise HeadraceError(
            f"The folder of the Iceberg table {root} does not show which metadata file is current. {fix}"
        )
    # Without a catalog, files are named v1, v2 and so on, and each appears only as it is committed.
    if not newest[0].name.startswith("v"):
        warnings.warn(
            f"Only its catalog knows the last commit of the Iceberg table {root}. It is read by its newest "
            f"metadata file, which a failed commit may have left. {fix}",
            stacklevel=1,
        )
    return str(newest[0].name)


def _read_metadata(file: AnyPath) -> Any:
    from pyiceberg.table.metadata import TableMetadataUtil

    content = file.read_bytes()
    is_compressed = content.startswith(b"\x1f\x8b")
    return TableMetadataUtil.parse_raw((gzip.decompress(content) if is_compressed else content).decode())


def _chosen(metadata: Any, root: AnyPath, version: Version) -> Any:
    """pyiceberg's snapshot, which is None for a table that was never written to."""
    if (version := metadata.current_snapshot_id if version is None else version) is None:
        return None
    if isinstance(version, str) and version in metadata.refs:
        return metadata.snapshot_by_name(version)
    number, time = number_in(version), milliseconds_in(version)
    if time is not None:
        earlier = [each.snapshot_id for each in metadata.snapshot_log if each.timestamp_ms <= time]
        number = earlier[-1] if earlier else None
    if (snapshot := metadata.snapshot_by_id(number)) is None:
        asked = repr(version) if time is None else f"as of {time_text(time)}"
        since = "".join(f" from {time_text(each.timestamp_ms)} on" for each in metadata.snapshot_log[:1])
        raise HeadraceError(
            f"The Iceberg table {root} has no snapshot {asked}. Give the id of one, "
            f"a branch or tag ({', '.join(metadata.refs) or 'it has none'}), or a time{since}."
        )
    return snapshot


def _snapshot(metadata: Any, root: AnyPath, version: Version) -> Snapshot:
    from pyiceberg.manifest import read_manifest_list

    snapshot, types, specs = _chosen(metadata, root, version), metadata.schema(), metadata.specs()
    if version is not None and snapshot.schema_id is not None:
        types = metadata.schema_by_id(snapshot.schema_id)
    locations: Any = _Locations(root, metadata.location)
    manifests = list(read_manifest_list(locations.new_input(snapshot.manifest_list))) if snapshot else []
    names = {field.field_id: field.name for field in types.fields}
    files, deletes = {}, []
    for entries in on_all_cores(lambda manifest: _entries(manifest, locations), manifests):
        for entry in entries:
            if entry.content:
                deletes.append(entry)
                continue
            if entry.format != "PARQUET":
                raise unsupported(f"Iceberg table {root}", f"data files in {entry.format}")
            if (name := locations.name_of(entry.location)) in files:
                raise unsupported(f"Iceberg table {root}", f"one file twice ({redacted(name)})")
            spec, values = entry.partition
            # The files of a table that was migrated from Hive lack the partition columns.
            constants = {
                names[part.source_id]: value
                for part, value in zip(specs[spec].fields, values, strict=True)
                if part.source_id in names and str(part.transform) == "identity"
            }
            files[name] = TableFile(locations.path_of(entry.location), {}, constants, entry)
    # A change of schema makes no snapshot.
    described = f"Iceberg snapshot {snapshot and snapshot.snapshot_id} with schema {types.schema_id}"
    fields = _fields(types, metadata.name_mapping())
    return IcebergSnapshot(root, described, fields, (), files, locations, deletes, specs, types)


def _entries(manifest: Any, locations: _Locations) -> list[_Entry]:
    return [
        _Entry(
            (file := each.data_file).file_path,
            int(file.content or 0),
            file.file_format.value,
            each.sequence_number or 0,
            (manifest.partition_spec_id, tuple(file.partition[at] for at in range(len(file.partition)))),
        )
        for each in manifest.fetch_manifest_entry(locations, discard_deleted=True)
    ]


def _fields(types: Any, name_mapping: Any) -> list[Field]:
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    names, unvisited = {}, list(name_mapping or ())
    while unvisited:
        mapped = unvisited.pop()
        names[mapped.field_id] = mapped.names
        unvisited += mapped.fields

    def stored_as(field: pa.Field) -> Stored:
        own = types.find_field(int(field.metadata[FIELD_ID]))
        own_names = None if name_mapping is None else names.get(own.field_id, ())
        return Stored(own.field_id, own_names, own.initial_default)

    return [Field.of(field, stored_as) for field in schema_to_pyarrow(types)]


def _as_stored(values: Sequence[Any], dtype: pa.DataType) -> list[Any]:
    """A filter's values as manifests hold them, or none unless all are integers, times or text."""
    given, is_time = pa.array(values), pa.types.is_timestamp(dtype) or pa.types.is_date(dtype)
    if given.null_count or not (is_time or pa.types.is_integer(dtype) or is_text(dtype)):
        return []
    cast = given.cast(dtype)
    return list((cast.view(f"int{dtype.bit_width}") if is_time else cast).to_pylist())


def _test(transform: Any, source_type: Any, operation: str, values: list[Any]) -> Callable[[Any], bool]:
    """Whether a partition may hold a row that meets the comparison."""
    partition_of = transform.transform(source_type)
    if operation in ("=", "==", "in"):
        return set(map(partition_of, values)).__contains__
    if operation in ("!=", "not in"):
        excluded = set(values if str(transform) == "identity" else ())
        return lambda own: own not in excluded
    if not transform.preserves_order:
        return lambda own: True
    # With the step, a day is ruled out that begins just at the bound.
    step = {"<": -1, ">": 1}.get(operation, 0)
    bound = partition_of(values[0] + step if isinstance(values[0], int) else values[0])
    return lambda own: own is not None and (own <= bound if operation[0] == "<" else own >= bound)
