"""Reads the log of a Delta table, through deltalake."""

import base64
import json
import re
import string
import tempfile
import uuid
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError, install_hint
from headrace.io.lakehouse.deletion_vectors import rows_in_record, rows_in_vector
from headrace.io.lakehouse.snapshot import (
    Rows,
    Snapshot,
    TableFile,
    Version,
    first_ranks_choice,
    log_errors,
    milliseconds_in,
    number_in,
    on_same_store,
    time_text,
    unsupported,
)
from headrace.io.parquet.projection import Field, Stored
from headrace.io.remote import AnyPath, RemotePath, StorageOptions, as_path, redacted
from headrace.runtime.threads import on_all_cores

DELTA_LOG = "_delta_log"

_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
# Writers switch these on for tables that have no such column.
_VARIANT_FEATURES = {"variantType", "variantType-preview", "variantShredding", "variantShredding-preview"}
_LOG_FILE = re.compile(
    r"(?P<version>[0-9]{20})\.(json|(?P<checkpoint>checkpoint)(\.[0-9]{10}\.(?P<parts>[0-9]{10})|\.[\w-]+)?"
    r"\.(parquet|json))"
)
_Z85_TO_BASE_85 = str.maketrans(
    string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#",
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)
_UUID_LETTERS = 20


class DeltaSnapshot(Snapshot):
    """A version of a Delta table. A file's `entry` describes its deletion vector, if it has one."""

    def deleted_rows(self, files: Sequence[TableFile]) -> list[Rows]:
        with log_errors(f"Delta table {self.root}"):
            places = [self._file_of(file.entry) for file in files]
            paths = list(set(filter(None, places)))
            contents = dict(zip(paths, on_all_cores(lambda path: path.read_bytes(), paths), strict=True))
            return [
                _deleted_rows(file.entry, contents[place] if place else None)
                for file, place in zip(files, places, strict=True)
            ]

    def _file_of(self, vector: Mapping[str, Any] | None) -> AnyPath | None:
        if vector is None or vector["storageType"] == "i":
            return None
        text: str = vector["pathOrInlineDv"]
        if vector["storageType"] == "p":
            return _path_of(unquote(text), self.root)
        name = uuid.UUID(bytes=_from_z85(text[-_UUID_LETTERS:]))
        return self.root / text[:-_UUID_LETTERS] / f"deletion_vector_{name}.bin"


def read_delta(root: AnyPath, version: Version = None) -> Snapshot:
    try:
        import pyroaring  # noqa: F401
        from deltalake import DeltaTable
    except ImportError as error:
        raise HeadraceError(f"{root} is a Delta table. {install_hint('delta')}") from error
    with log_errors(f"Delta table {root}"), tempfile.TemporaryDirectory(prefix="headrace-delta-") as copy:
        log = _Log(root)
        own = log.number_of(version)
        if (number := int(first_ranks_choice([root, version], str(own)))) > own:
            # A path remembers its listings.
            log = _Log(root if isinstance(root, Path) else RemotePath(root.system, root.key))
        if isinstance(root, RemotePath):
            # deltalake has file systems and credentials of its own. For a copy, it needs none.
            log.copy(number, Path(copy, DELTA_LOG))
        else:
            # However the folder `a%20b` is escaped, deltalake would read the log of `a b`.
            Path(copy, DELTA_LOG).symlink_to(root.absolute() / DELTA_LOG)
        return _snapshot(DeltaTable(Path(copy).as_uri(), version=number), root)


def read_delta_table(table: Any, version: Version, storage_options: StorageOptions) -> Snapshot:
    """From a DeltaTable, by default at the version that it has loaded."""
    is_local = table.table_uri.startswith("file:")
    if table._storage_options and storage_options is None and not is_local:
        raise HeadraceError(
            f"The DeltaTable of {redacted(table.table_uri)} has storage_options, but Headrace reads files "
            "through fsspec, whose options have other names. Give the Dataset storage_options of its own."
        )
    root = as_path(unquote(table.table_uri), storage_options)
    if version is None:
        version = first_ranks_choice([root, "loaded"], str(table.version()))
    return read_delta(root, version)


class _Log:
    """The files in the log of a table, by version."""

    def __init__(self, root: AnyPath) -> None:
        self._root, self._entries = root, {entry.name: entry for entry in (root / DELTA_LOG).iterdir()}
        self._names = list(filter(None, map(_LOG_FILE.fullmatch, self._entries)))
        self._commits = sorted(int(name["version"]) for name in self._names if not name["checkpoint"])
        parts = Counter((name["version"], name["parts"]) for name in self._names if name["checkpoint"])
        self._checkpoints = {int(number) for (number, of), count in parts.items() if count >= int(of or 1)}

    def number_of(self, version: Version) -> int:
        """The number of a version that can be read."""
        first = 0 if 0 in self._commits else min(self._checkpoints, default=None)
        if first is None:
            raise ValueError("it has neither its first commit nor a checkpoint")
        last = max([*self._commits, *self._checkpoints])
        number, time = last if version is None else number_in(version), milliseconds_in(version)
        if time is not None:
            commits, time_of = [each for each in self._commits if each >= first], cache(self._time_of)
            if not (count := bisect_right(commits, time, key=time_of)):
                raise HeadraceError(
                    f"The Delta table {self._root} has no version as of {time_text(time)}. "
                    f"Its earliest, version {commits[0]}, is of {time_text(time_of(commits[0]))}."
                )
            number = commits[count - 1]
        if number is None or not first <= number <= last:
            raise HeadraceError(
                f"The Delta table {self._root} has no version {version!r}. "
                f"Give a number from {first} to {last}, or a time such as 2024-05-01T12:00."
            )
        return number

    def copy(self, number: int, target: Path) -> None:
        """Copy what a version needs: its last checkpoint and the commits from there on."""
        first = max((each for each in self._checkpoints if each <= number), default=0)
        names = [name[0] for name in self._names if first <= int(name["version"]) <= number]
        copies = [(self._entries[name], target / name) for name in names]
        if sidecars := self._entries.get("_sidecars"):
            copies += [(file, target / sidecars.name / file.name) for file in sidecars.iterdir()]
        (target / "_sidecars").mkdir(parents=True)
        on_all_cores(lambda copy: copy[1].write_bytes(copy[0].read_bytes()), copies)

    def _time_of(self, number: int) -> int:
        """When a commit was made: by its own word if the table has in-commit timestamps, else by its file."""
        file = self._entries[f"{number:020}.json"]
        info = json.loads(file.read_bytes().partition(b"\n")[0]).get("commitInfo", {})
        if "inCommitTimestamp" in info:
            return int(info["inCommitTimestamp"])
        if isinstance(file, Path):
            return file.stat().st_mtime_ns // 10**6
        return int(file.system.modified(file.key).timestamp() * 1000)


def _snapshot(table: Any, root: AnyPath) -> Snapshot:
    metadata, protocol, described = table.metadata(), table.protocol(), table.schema()
    features = set(protocol.reader_features or ())
    unused = set() if re.search(r'ype":\s*"variant"', described.to_json()) else _VARIANT_FEATURES
    if others := sorted(features - _READER_FEATURES - unused):
        raise unsupported(f"Delta table {root}", " and ".join(others))
    is_mapped = protocol.min_reader_version == 2 or "columnMapping" in features
    mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower() if is_mapped else "none"
    fields = [Field.of(each, partial(_stored_as, mode)) for each in pa.schema(described.to_arrow())]

    keys, actions, files = metadata.partition_columns, pa.table(table.get_add_actions()), {}
    if count := actions.num_rows:
        partitions = actions["partition"].combine_chunks() if keys else None
        values = {key: partitions.field(key).cast(pa.string()).to_pylist() for key in keys if partitions}
        # A version of deltalake that does not list the vectors fails here.
        vectors = actions["deletion_vector"].to_pylist() if "deletionVectors" in features else [None] * count
        for row, path in enumerate(map(unquote, actions["path"].to_pylist())):
            own = {key: values[key][row] for key in keys}
            files[path] = TableFile(_path_of(path, root), own, {}, vectors[row])
    return DeltaSnapshot(root, f"Delta version {table.version()}", fields, keys, files)


def _stored_as(mode: str, field: pa.Field) -> Stored:
    """The elements of a list or a map have no mapping."""
    mapping = field.metadata or {}
    if mode == "none" or b"delta.columnMapping.id" not in mapping:
        return Stored(None, [field.name])
    if mode == "id":
        return Stored(int(mapping[b"delta.columnMapping.id"]), None)
    return Stored(None, [mapping[b"delta.columnMapping.physicalName"].decode()])


def _path_of(path: str, root: AnyPath) -> AnyPath:
    """A shallow clone names the files of another table in full."""
    return on_same_store(path, root) if re.match(r"(\w+:)?/", path) else root / path


def _deleted_rows(vector: Mapping[str, Any] | None, file: bytes | None) -> Rows:
    if vector is None:
        return np.empty(0, np.int64)
    if file is None:
        rows = rows_in_vector(_from_z85(vector["pathOrInlineDv"])[: vector["sizeInBytes"]])
    else:
        # The file's first byte is its version.
        rows = rows_in_record(file, vector["offset"] or 1)
    if len(rows) != vector["cardinality"]:
        raise ValueError(f"a deletion vector has {len(rows):,} rows, and not {vector['cardinality']:,}")
    return rows


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_Z85_TO_BASE_85))
