"""Recognises the folders of table formats, in which a log and not the listing says which files count."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from headrace.errors import HeadraceError
from headrace.io.delta import DELTA_LOG
from headrace.io.remote import AnyPath

# For each format: a folder at its root, and if that name is a common one, a file in the folder.
_SIGNS = {
    "an Apache Iceberg table": ("metadata", r".*\.metadata\.json(\.gz)?"),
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


def is_delta_table(folder: AnyPath, names: Collection[str] | None) -> bool:
    """Refuses the root of any other table format. `names` are the folder's entries, if they are known."""
    # Permission to read data need not extend to the folders above it, and stores refuse in various ways.
    denied = OSError if names is None else PermissionError

    def has(name: str) -> bool:
        with suppress(denied):
            return (names is None or name in names) and (folder / name).is_dir()
        return False

    # Delta's UniForm tables carry the metadata of Iceberg or Hudi too.
    if has(DELTA_LOG):
        return True
    for kind, (name, pattern) in _SIGNS.items():
        with suppress(denied):
            if has(name) and (
                pattern is None or any(re.fullmatch(pattern, each.name) for each in (folder / name).iterdir())
            ):
                raise _unread(folder, kind)
    for kind, own_name in _OWN_NAMES.items():
        if own_name.fullmatch(folder.name):
            raise _unread(folder.parent, kind)
        if any(map(own_name.fullmatch, names or ())):
            raise _unread(folder, kind)
    return False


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
        "Export it as plain Parquet or as a Delta table with the tool that wrote it."
    )
