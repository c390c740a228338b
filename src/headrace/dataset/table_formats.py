"""Recognises the folders of table formats, in which a log and not the listing says which files count."""

import json
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from headrace.errors import HeadraceError
from headrace.io.lakehouse.delta import DELTA_LOG, read_delta, read_delta_table
from headrace.io.lakehouse.iceberg import (
    METADATA_FILE,
    is_metadata_file,
    read_iceberg,
    read_iceberg_metadata,
    read_iceberg_table,
)
from headrace.io.lakehouse.snapshot import Snapshot, Version
from headrace.io.remote import AnyPath, StorageOptions, as_path

_TABLE_CLASSES = {
    ("deltalake", "DeltaTable"): read_delta_table,
    ("pyiceberg.table", "Table"): read_iceberg_table,
}
# For each other format: a folder at its root, and if that name is a common one, a file in the folder.
_SIGNS = {
    "an Apache Hudi table": (".hoodie", None),
    "an Apache Paimon table": ("schema", r"schema-\d+"),
    "a Lance table": ("_versions", r".*\.manifest"),
    "the output of Spark Structured Streaming (_spark_metadata)": ("_spark_metadata", None),
}
# These formats are known by the names of their own folders and files.
_OWN_NAMES = {
    "a Hive ACID table": re.compile(r"((delete_)?delta_\d{7}_\d{7}(_\d+)?|base_\d{7})(_v\d+)?"),
    "a DuckLake table": re.compile(r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet"),
}


def is_table_object(candidate: object) -> bool:
    """Whether it is deltalake's DeltaTable or pyiceberg's Table."""
    return _reader_of(candidate) is not None


def named_snapshot(given: Any, version: Version, storage_options: StorageOptions) -> Snapshot | None:
    """The table that is given as an object, as a metadata file, or with a version, as in `events@v3`."""
    if read := _reader_of(given):
        return read(given, version, storage_options)  # type: ignore[no-any-return]
    path = as_path(given, storage_options)
    name, _, suffix = path.name.rpartition("@")
    if name and not path.exists():
        if version is not None:
            raise HeadraceError(f"{path} names a version, and so does version=. Give only one of them.")
        return _snapshot_of(path.parent / name, suffix)
    if version is None and not is_metadata_file(path):
        return None
    if (table := _snapshot_of(path, version)) is None and version is not None:
        raise no_versions(path)
    return table


def no_versions(source: object) -> HeadraceError:
    return HeadraceError(
        f"A version was asked for, but {source} is not a Delta or Iceberg table. Give the table's own folder."
    )


def _snapshot_of(path: AnyPath, version: Version) -> Snapshot | None:
    if is_metadata_file(path):
        return read_iceberg_metadata(path.resolve(), version)
    return snapshot_at(path.resolve(), None, version)


def _reader_of(candidate: object) -> Any:
    for (module, name), read in _TABLE_CLASSES.items():
        if isinstance(candidate, getattr(sys.modules.get(module), name, ())):
            return read
    return None


def snapshot_at(folder: AnyPath, names: Collection[str] | None, version: Version = None) -> Snapshot | None:
    """The table whose root this is. Other formats are refused. `names` are its entries, if they are known."""
    # Permission to read data need not extend to the folders above it, and stores refuse in various ways.
    denied = OSError if names is None else PermissionError

    def has(name: str, pattern: str | re.Pattern[str] | None = None) -> bool:
        with suppress(denied):
            if (names is None or name in names) and (folder / name).is_dir():
                return not pattern or any(
                    re.fullmatch(pattern, each.name) for each in (folder / name).iterdir()
                )
        return False

    # Delta's UniForm tables carry the metadata of Iceberg or Hudi too, and Paimon's that of Iceberg.
    if has(DELTA_LOG):
        return read_delta(folder, version)
    for kind, sign in _SIGNS.items():
        if has(*sign):
            raise _unread(folder, kind)
    if has("metadata", METADATA_FILE):
        return read_iceberg(folder, version)
    for kind, own_name in _OWN_NAMES.items():
        if own_name.fullmatch(folder.name):
            raise _unread(folder.parent, kind)
        if any(map(own_name.fullmatch, names or ())):
            raise _unread(folder, kind)
    return None


def uncommitted_files(folder: AnyPath, names: Collection[str]) -> set[str]:
    """Those of a folder's `names` that Databricks' markers show to be of an unfinished write, or replaced."""
    found: set[str] = set()
    for marker in names:
        write = marker.removeprefix("_started_")
        if marker.startswith("_started_") and f"_committed_{write}" not in names:
            found.update(name for name in names if f"-tid-{write}-" in name)
        elif marker.startswith("_committed_"):
            try:
                found.update(json.loads((folder / marker).read_bytes())["removed"])
            except (ValueError, LookupError, TypeError):
                raise HeadraceError(
                    f"{folder / marker} should list the files that a write replaced, but cannot be read. "
                    "Restore it, or name the files to read."
                ) from None
    return found


def _unread(folder: AnyPath, kind: str) -> HeadraceError:
    return HeadraceError(
        f"{folder} is {kind}, which Headrace does not read: its files may hold deleted or uncommitted rows. "
        "Export it as Parquet, Delta or Iceberg with the tool that wrote it."
    )
