"""Opens what a user passes as a dataset, files or a frame, as the source that reads it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.dataset.filters import Alternatives, RowFilter, columns_in
from headrace.dataset.hive import WithKeys, key_table
from headrace.dataset.listing import EmptyTableError, Listed, list_files
from headrace.dataset.table_formats import is_table_object, no_versions
from headrace.errors import HeadraceError
from headrace.execution.executor import Executor
from headrace.io.files import InputFile, keeping_heads
from headrace.io.fingerprint import Lineage, table_digest
from headrace.io.fingerprint_v1 import read_options_text
from headrace.io.frames import FrameSource, frame_to_arrow, is_frame
from headrace.io.lakehouse.snapshot import Version
from headrace.io.lakehouse.source import TableSource, files_by_snapshot, versions_of
from headrace.io.parquet import ParquetSource
from headrace.io.parquet.footer import FooterReader
from headrace.io.parquet.precompile import precompile
from headrace.io.parquet.spec import ENCRYPTED_MAGIC, MAGIC
from headrace.io.remote import AnyPath, RemotePath, StorageOptions, redacted, unredacted
from headrace.io.source import Source, frame_indexes
from headrace.io.text.csv import CsvSource
from headrace.io.text.json_lines import JsonLinesSource
from headrace.io.text.opening import open_text
from headrace.io.text.options import TextOptions
from headrace.io.views import RowRange
from headrace.kernels.cuda.preloading import preloading
from headrace.runtime.device import CPU
from headrace.runtime.threads import on_all_cores
from headrace.schema import ColumnSchema, Schema
from headrace.table import Table

_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of a Dataset that say how its data is read."""

    dtypes: Mapping[str, pa.DataType]
    text: TextOptions
    filters: Alternatives
    storage_options: StorageOptions = field(repr=False)
    executor: Executor
    remembered: Mapping[str, Any] | None = None
    """How a workflow's training text was read. The source's fingerprint covers its effect."""
    version: Version = None
    """Which version of a table to read. The source's fingerprint names it."""

    def description(self) -> str:
        return read_options_text(self.dtypes, self.text, self.filters, self.storage_options)


class Opened(NamedTuple):
    """A source and where it came from.

    `filters` are those that the choice of files has not settled. `paths` includes the files ruled out.
    `hidden` is as in `Source`. `table_version` is such as "Delta version 3", or empty.
    """

    source: Source
    filters: Alternatives
    paths: list[AnyPath]
    lineage: Lineage
    hidden: frozenset[str]
    table_version: str = ""


def open_source(source: Any, options: ReadOptions) -> Opened:
    if is_frame(source):
        if options.version is not None:
            raise no_versions("a frame")
        options.executor.check_reads_frames()
        options.text.refuse_for("a frame")
        return _open_frame(frame_to_arrow(source), options)
    entries = source if isinstance(source, list | tuple) else [source]
    if not entries or not all(
        isinstance(each, str | os.PathLike) or is_table_object(each) for each in entries
    ):
        # A dict may be the storage options, given in the wrong place.
        shown = list(source) if isinstance(source, Mapping) else source
        raise HeadraceError(
            f"A Dataset cannot be made from {type(source).__name__} {redacted(shown)[:60]}. "
            "Give a file, folder or glob, a Delta or Iceberg table, a list of those, "
            "or an Arrow, pandas or Polars frame."
        )
    try:
        listed = list_files(entries, options.storage_options, options.version)
    except EmptyTableError as empty:
        frame = _open_frame(empty.table.schema.empty_table(), replace(options, storage_options=None))
        return frame._replace(table_version=empty.table.version)
    paths = [each.path if isinstance(each.path, RemotePath) else each.path.absolute() for each in listed]
    # Credentials change between runs, and say nothing about the data.
    options = replace(options, storage_options=None)
    version, listed = versions_of([each.table for each in listed]), _not_ruled_out(listed, options)
    if any(each.keys for each in listed):
        files, opened, filters = _open_hive(listed, options)
    else:
        files = _input_files(listed)
        opened, filters = _open_files(files, listed, options), options.filters
    lineage = Lineage((partial(_versions, files), opened.fingerprint, options.description))
    return Opened(opened, filters, paths, lineage, opened.hidden, version)


def _not_ruled_out(listed: list[Listed], options: ReadOptions) -> list[Listed]:
    """Without the files whose tables know that no row meets the filters. One is kept for the schema."""
    ruled_out: set[int] = set()
    for table, files in files_by_snapshot([each.table for each in listed]).items() if options.filters else ():
        # In another type, values may compare otherwise.
        alternatives = (
            [each for each in terms if each.column not in options.dtypes] for terms in options.filters
        )
        matches = zip(*(table.may_match(list(files.values()), terms) for terms in alternatives), strict=True)
        ruled_out.update(number for number, own in zip(files, matches, strict=True) if not any(own))
    return [each for number, each in enumerate(listed) if number not in ruled_out] or listed[:1]


def _open_frame(table: pa.Table, options: ReadOptions) -> Opened:
    source = FrameSource(table, options.dtypes)
    lineage = Lineage((partial(table_digest, table), options.description))
    return Opened(source, options.filters, [], lineage, frame_indexes(source.schema))


def _input_files(listed: Sequence[Listed]) -> list[InputFile]:
    paths = [each.path for each in listed]
    is_remote = isinstance(paths[0], RemotePath)
    as_listed = partial(InputFile.at, as_listed=True)
    return on_all_cores(as_listed, paths) if is_remote else list(map(as_listed, paths))


def _versions(files: Sequence[InputFile]) -> str | None:
    """Only a digest of this is kept, so it may hold the secrets of a URL."""
    stamps = [(unredacted(file.path), file.size, file.version) for file in files]
    return None if any(file.version == "" for file in files) else repr(stamps)


def _open_files(
    files: Sequence[InputFile], listed: Sequence[Listed], options: ReadOptions
) -> CsvSource | JsonLinesSource | ParquetSource | TableSource:
    with keeping_heads(files):
        parquet = [file for file, each in zip(files, listed, strict=True) if each.table or _is_parquet(file)]
        if not parquet:
            text: CsvSource | JsonLinesSource = options.executor.call(
                "Surveying text",
                partial(open_text, files, options.text, options.dtypes, remembered=options.remembered),
            )
            text.hidden |= frame_indexes(text.schema)
            return text
    if len(parquet) < len(files):
        other = next(file for file in files if file not in parquet)
        raise HeadraceError(f"{parquet[0]} is Parquet but {other} is not. Pick one kind with a glob.")
    options.text.refuse_for(f"the Parquet file {files[0]}")
    precompile(options.executor.driver_device)
    with preloading(options.executor.driver_device):
        if any(places := [each.table for each in listed]):
            return TableSource(files, places, options.dtypes)
        return ParquetSource(files, options.dtypes)


def _open_hive(
    listed: Sequence[Listed], options: ReadOptions
) -> tuple[list[InputFile], Source, Alternatives]:
    """Of the files that the filters rule out, only the first may be opened, for its schema."""
    first = InputFile.at(listed[0].path, as_listed=True)
    stored, described = Schema(), Schema()
    if place := listed[0].table:
        described = place.snapshot.schema
        stored = described.excluding_by_name(place.snapshot.key_columns)
    elif _is_parquet(first):
        layout = FooterReader().open(first).layout
        stored, described = layout.schema, layout.described or Schema()
    dtypes = {column.name: column.dtype for column in (*described, *stored)} | dict(options.dtypes)
    # Some writers keep the keys in the files too. The folders then serve only to rule files out.
    unused = set(stored.names) - set(columns_in(options.filters))
    keys = key_table([(each.path, each.keys) for each in listed], dtypes, unused)

    chosen = [True] * len(listed)
    if options.filters and keys.num_columns:
        on_keys = [[term for term in terms if term.column in keys.schema.names] for terms in options.filters]
        chosen = (
            RowFilter(on_keys, Schema.from_arrow(keys.schema)).keeps(Table.from_arrow(keys, CPU)).tolist()
        )
    numbers = list(compress(range(len(listed)), chosen)) or [0]
    kept = [listed[number] for number in numbers]
    files = _input_files(kept)
    own_types = {
        name: each for name, each in options.dtypes.items() if name in stored or name not in listed[0].keys
    }
    inner = _open_files(files, kept, replace(options, dtypes=own_types))
    # Only now is it known which keys text files hold too.
    if (held := {name: each for name, each in options.dtypes.items() if name in inner.schema}) != own_types:
        inner = _open_files(files, kept, replace(options, dtypes=held))

    added = Schema(
        replace(described[key.name], dtype=key.type)
        if key.name in described
        else ColumnSchema(key.name, key.type)
        for key in keys.schema
        if key.name not in inner.schema
    )
    source: Source = inner
    if added:
        number_of = dict(zip(files, numbers, strict=True))
        values = keys.take(pa.array([number_of[file] for file in inner.segment_files], pa.int64()))
        source = WithKeys(inner, added, values)
        if set(described.names) == set(source.schema.names):
            source.schema = source.schema.select(described.names)
    is_settled = all(name in added for name in columns_in(options.filters))
    source = source if any(chosen) else RowRange(source, range(0))
    source.hidden = inner.hidden
    return files, source, [] if is_settled else options.filters


def _is_parquet(file: InputFile) -> bool:
    if file.path.suffix.lower() in _PARQUET_SUFFIXES:
        return True
    ends = (file.read(at, len(MAGIC)).tobytes() for at in (0, max(file.size - len(MAGIC), 0)))
    return all(end in (MAGIC, ENCRYPTED_MAGIC) for end in ends)
