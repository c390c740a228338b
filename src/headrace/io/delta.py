"""Reads the log of a Delta table: its schema, its current files and their partition values.

The files themselves are then read as any Parquet files are.
"""

import json
import tempfile
from bisect import bisect_left, bisect_right
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.remote import AnyPath, RemotePath
from headrace.runtime.threads import on_all_cores
from headrace.schema import Schema

DELTA_LOG = "_delta_log"

# The reader features that leave each file's rows and column names as they seem.
_HANDLED_FEATURES = {"timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
# These may be switched on without being used, as Databricks leaves them.
_HANDLED_IF_UNUSED = {"columnMapping", "deletionVectors"}
_DELETED_ROWS = "deletion_vector.cardinality"
_VERSION_DIGITS = 20


@dataclass(frozen=True, eq=False)
class DeltaSnapshot:
    """The latest version of a Delta table."""

    schema: Schema
    partition_columns: list[str]
    files: dict[str, dict[str, str | None]]
    """Each file's partition values as text, by its path within the table."""

    @cached_property
    def stored(self) -> Schema:
        """The columns that come from the files. An older file lacks those that were added since."""
        return self.schema.excluding_by_name(self.partition_columns)

    def paths_from(self, start: str) -> list[str]:
        """The paths that begin with `start`."""
        low, high = (
            find(self._paths, start, key=lambda path: path[: len(start)])
            for find in (bisect_left, bisect_right)
        )
        return self._paths[low:high]

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(self.files)


def read_snapshot(folder: AnyPath) -> DeltaSnapshot:
    if isinstance(folder, Path):
        return _read_log(folder, folder)
    # deltalake has file systems and credentials of its own. From a copy, it needs none.
    with tempfile.TemporaryDirectory(prefix="headrace-delta-") as copy:
        _copy_log(folder / DELTA_LOG, Path(copy, DELTA_LOG))
        return _read_log(Path(copy), folder)


def _read_log(local: Path, folder: AnyPath) -> DeltaSnapshot:
    try:
        from deltalake import DeltaTable
    except ImportError as error:
        raise HeadraceError(
            f"{folder} is a Delta table, whose log says which files count. "
            "To read it, install the extra 'headrace[delta]'."
        ) from error
    try:
        table = DeltaTable(local.absolute().as_uri())
        keys, actions = table.metadata().partition_columns, pa.table(table.get_add_actions(flatten=True))
        _check_features(table, actions, folder)
        schema = Schema.from_arrow(pa.schema(table.schema().to_arrow()))
        paths = list(map(unquote, actions["path"].to_pylist()))
        values = {key: actions[f"partition.{key}"].cast(pa.string()).to_pylist() for key in keys if paths}
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:  # deltalake raises bare Exceptions too.
        raise HeadraceError(
            f"The log of the Delta table {folder} cannot be read: {str(error).strip().rstrip('.')}. "
            "Restore it, or export the table as Parquet with the tool that wrote it."
        ) from error
    if any(path.startswith("/") or ":/" in path for path in paths):
        raise _unhandled(folder, "files outside its folder, as a shallow clone does")
    files = {path: {key: values[key][row] for key in keys} for row, path in enumerate(paths)}
    return DeltaSnapshot(schema, keys, files)


def _check_features(table: Any, actions: pa.Table, folder: AnyPath) -> None:
    features = set(table.protocol().reader_features or ())
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise _unhandled(folder, "column mapping (columnMapping)")
    if others := sorted(features - _HANDLED_FEATURES - _HANDLED_IF_UNUSED):
        raise _unhandled(folder, " and ".join(others))
    if _DELETED_ROWS in actions.column_names:
        if any(actions[_DELETED_ROWS].to_pylist()):
            raise HeadraceError(
                f"The Delta table {folder} marks deleted rows with deletion vectors, which Headrace does not "
                "read. Apply them with REORG TABLE ... APPLY (PURGE) in Spark, or export it as Parquet."
            )
    elif "deletionVectors" in features and actions.num_rows:
        raise HeadraceError(
            f"The Delta table {folder} may have deletion vectors, which the installed deltalake does not "
            "list. Upgrade deltalake."
        )


def _unhandled(folder: AnyPath, feature: str) -> HeadraceError:
    return HeadraceError(
        f"The Delta table {folder} uses {feature}, which Headrace does not read. "
        "Export it as Parquet with the tool that wrote it."
    )


def _copy_log(log: RemotePath, target: Path) -> None:
    """Copies the last checkpoint and all that follows it."""
    first = 0
    if (last := log / "_last_checkpoint").is_file():
        # It is only a hint, and the whole log serves as well.
        with suppress(ValueError, LookupError, TypeError):
            first = int(json.loads(last.read_bytes())["version"])
    copies = []
    for entry in log.iterdir():
        if entry.name == "_sidecars":
            copies += [(file, target / entry.name / file.name) for file in entry.iterdir()]
        elif (version := entry.name[:_VERSION_DIGITS]).isdecimal() and int(version) >= first:
            copies.append((entry, target / entry.name))
    (target / "_sidecars").mkdir(parents=True)
    on_all_cores(lambda copy: copy[1].write_bytes(copy[0].read_bytes()), copies)
