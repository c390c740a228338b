"""Reads and validates Parquet footers: pyarrow reads the schema, and compiled code the column chunks."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.io.parquet import spec, thrift
from headrace.io.parquet.leaves import ColumnLeaves, place_columns
from headrace.io.remote import RemotePath
from headrace.io.text.limits import MAX_COLUMNS, MAX_NESTING, check_columns, check_nesting
from headrace.kernels.cpu.primitives import Array, Bytes, record
from headrace.runtime.device import CPU
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema

METADATA_KEY = b"headrace"
FORMAT_VERSION = 1
ENCRYPTED = "it is encrypted"

_CHUNK_FIELDS = {
    "encodings": thrift.path(4, 1, 3, 2),
    "codec": thrift.path(4, 1, 3, 4),
    "slots": thrift.path(4, 1, 3, 5),
    "inflated": thrift.path(4, 1, 3, 6),
    "stored": thrift.path(4, 1, 3, 7),
    "at": thrift.path(4, 1, 3, 9),
    "dictionary_at": thrift.path(4, 1, 3, 11),
    "other_file": thrift.path(4, 1, 1),
    "encryption": thrift.path(4, 1, 8),
}
CHUNK = record(*_CHUNK_FIELDS)

_OUR_ENCODINGS = (spec.PLAIN, spec.PLAIN_DICTIONARY, spec.RLE, spec.BIT_PACKED, spec.RLE_DICTIONARY)
_NOT_OUR_ENCODINGS = ~sum(1 << encoding for encoding in _OUR_ENCODINGS)
_TAIL = 4 + len(spec.MAGIC)
_FOOTERS_AHEAD = 64
REMOTE_TAIL_BYTES = 64 << 10

# What pyarrow raises on a file that it cannot make sense of.
ARROW_ERRORS = (pa.ArrowException, OSError, ValueError)


@dataclass(frozen=True, eq=False)
class ParquetLayout:
    """A schema and the way it is stored. The files of a dataset mostly share one."""

    schema: Schema
    columns: dict[str, ColumnLeaves]
    described: Schema | None
    """What Headrace's own metadata says, which includes the keys of hive folders."""
    int96: frozenset[str]
    """The columns that hold times in the old form that Spark writes, which has no unit."""
    int96_unit: str | None
    """The unit that their writer had, if it is known. Otherwise `schema` has them in microseconds."""
    arrow: pa.Schema
    """The columns as they are stored, with their field ids."""
    declared: Schema | None = None
    """For the file of a table, all the table's columns. The other fields then go by the table's names."""
    stored_names: dict[str, str] = field(default_factory=dict)
    reshapes: dict[str, Any] = field(default_factory=dict)
    """For each column with structs in it, a function that brings an array to the table's type."""

    @property
    def is_ours(self) -> bool:
        return self.described is not None


@dataclass(frozen=True, eq=False)
class ParquetFile:
    """An input file and what its footer says."""

    file: InputFile
    layout: ParquetLayout
    group_rows: list[int]
    chunks: Array
    """A CHUNK for each row group and leaf, where `at` is the first page."""
    obstacles: dict[str, str]
    """Why the kernels cannot decode a column of this file."""
    page_indexes: dict[tuple[int, int], Any] = field(default_factory=dict)
    constants: dict[str, pa.Scalar] = field(default_factory=dict)
    """What its table gives in place of null for a column that the file lacks."""


def damaged(file: InputFile, column: str | None, fault: str) -> HeadraceError:
    place = "" if column is None else f" in column {column!r}"
    return HeadraceError(f"{file} is damaged{place}: {fault}. Restore it, or leave it out of the dataset.")


def encrypted(file: InputFile, column: str | None = None) -> HeadraceError:
    what, instead = (file, "") if column is None else (f"Column {column!r} of {file}", ", or leave it out")
    return HeadraceError(
        f"{what} is encrypted, and Headrace takes no keys. "
        f"Write a decrypted copy with the tool that made it{instead}."
    )


def footer_metadata(schema: Schema) -> dict[bytes, bytes]:
    """What Headrace adds to the footers it writes. Some readers fail on a side file."""
    return {METADATA_KEY: json.dumps({"format": FORMAT_VERSION, "schema": schema.to_json()}).encode()}


def read_footer_bytes(file: InputFile, read: Callable[[int, int], Bytes]) -> Bytes:
    """The footer, its length and the closing magic."""
    # On a store, one request for a generous tail mostly gets the whole footer.
    wanted = REMOTE_TAIL_BYTES if isinstance(file.path, RemotePath) else _TAIL
    end = read(max(file.size - wanted, 0), wanted)
    tail = end[-_TAIL:].tobytes()
    if tail.endswith(spec.ENCRYPTED_MAGIC):
        raise encrypted(file)
    if not tail.endswith(spec.MAGIC) or file.size < _TAIL + len(spec.MAGIC):
        raise damaged(file, None, "it does not end as a Parquet file does, so it may be cut short")
    length = int.from_bytes(tail[:4], "little") + _TAIL
    if length > file.size:
        raise damaged(file, None, "its footer is longer than the file")
    return end[-length:].copy() if length <= len(end) else read(file.size - length, length)


class FooterReader:
    """Reads the footers of files, and works out each distinct layout only once."""

    def __init__(self) -> None:
        self._known: list[tuple[Any, pa.Schema, ParquetLayout]] = []

    def open_all(self, files: Sequence[InputFile]) -> list[ParquetFile]:
        # Only the first step lets go of the GIL. Threads would make the second slower.
        with ThreadPool(CPU) as pool:
            loaded = pool.map(_load, files, _FOOTERS_AHEAD)
            return [self._describe(file, *footer) for file, footer in zip(files, loaded, strict=True)]

    def open(self, file: InputFile) -> ParquetFile:
        return self._describe(file, *_load(file))

    def _describe(self, file: InputFile, footer: Bytes, parquet: Any) -> ParquetFile:
        with _footer_errors(file):
            metadata, layout = parquet.metadata, self._layout(file, footer, parquet)
            group_rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        # Some old writers leave the file's own count at 0.
        if min(group_rows, default=0) < 0 or metadata.num_rows not in (0, sum(group_rows)):
            raise damaged(file, None, "the row counts in its footer do not add up")
        chunks = _read_chunks(file, footer, len(group_rows), metadata.num_columns)
        return ParquetFile(file, layout, group_rows, chunks, _obstacles(file, layout, chunks, group_rows))

    def _layout(self, file: InputFile, footer: Bytes, parquet: Any) -> ParquetLayout:
        stored, arrow = parquet.metadata.schema, parquet.schema_arrow
        for known_stored, known_arrow, layout in self._known[-4:]:
            is_same = arrow.equals(known_arrow, check_metadata=True) and stored.equals(known_stored)
            if is_same and layout.int96_unit == _written_unit(parquet, layout.int96):
                return layout
        described, columns = _described(file, arrow), place_columns(stored, arrow)
        int96 = frozenset(
            name
            for name, leaves in columns.items()
            if leaves.leaf is None
            and any(stored.column(at).physical_type == "INT96" for at in leaves.indices)
        )
        written = _written_unit(parquet, int96)
        typed = _open_footer(footer, "ns").schema_arrow if written == "ns" else arrow
        schema = _schema(file, typed, described or Schema())
        layout = ParquetLayout(schema, columns, described, int96, written, arrow)
        self._known.append((stored, arrow, layout))
        return layout


def _load(file: InputFile) -> tuple[Bytes, Any]:
    try:
        footer = read_footer_bytes(file, file.peek)
        _check_limits(file, footer)
        with _footer_errors(file):
            # Nanoseconds reach from 1677 to 2262, and warehouses mark open ends with the years 1 and 9999.
            return footer, _open_footer(footer, "us")
    except HeadraceError:
        file.check_unchanged()  # A file that was replaced since it was listed only looks damaged.
        raise


def _open_footer(footer: Bytes, int96_unit: str) -> Any:
    parquet, stored = pq.ParquetReader(), pa.BufferReader(pa.py_buffer(footer))
    parquet.open(stored, arrow_extensions_enabled=True, coerce_int96_timestamp_unit=int96_unit)
    return parquet


def _written_unit(parquet: Any, names: frozenset[str]) -> str | None:
    """The unit in which the file's writer held all these INT96 columns, if that is known."""
    metadata = (parquet.metadata.metadata if names else None) or {}
    if b"ARROW:schema" not in metadata:
        return "us" if any(key.startswith(b"org.apache.spark.") for key in metadata) else None
    written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
    types = " ".join(str(each.type) for each in written if each.name in names)
    units = set(re.findall(r"timestamp\[(\w+)", types))
    return "us" if "ns" not in units else "ns" if units == {"ns"} else None


def _check_limits(file: InputFile, footer: Bytes) -> None:
    """Before pyarrow builds the schema, which it does by recursion. Damage is left for it to describe."""
    # A list has two groups above its leaf.
    children = np.empty((min(len(footer), 4 * MAX_COLUMNS), 1), np.int64)
    fields = np.array([thrift.path(2, 5)])
    _, count = thrift.read_records(
        footer, 0, len(footer) - _TAIL, thrift.path(2), fields, children, thrift.new_stack()
    )
    counts, unread = children[:count, 0], list[int]()
    check_columns(file, int((counts <= 0).sum()))
    for own in counts.tolist() if (counts > 0).sum() > MAX_NESTING else ():
        if unread:
            unread[-1] -= 1
        unread.append(own)
        check_nesting(file, len(unread) - 1)
        while unread and unread[-1] <= 0:
            unread.pop()


@contextmanager
def _footer_errors(file: InputFile) -> Iterator[None]:
    try:
        yield
    except ARROW_ERRORS as error:
        raise damaged(file, None, f"its footer cannot be read ({str(error).strip()})") from error


def _described(file: InputFile, arrow: pa.Schema) -> Schema | None:
    if METADATA_KEY not in (arrow.metadata or {}):
        return None
    try:
        saved = json.loads(arrow.metadata[METADATA_KEY])
        if saved["format"] > FORMAT_VERSION:
            raise HeadraceError(f"{file} was written by a newer Headrace. Upgrade Headrace to read it.")
        return Schema.from_json(saved["schema"])
    except (KeyError, TypeError) as error:
        raise damaged(file, None, "its Headrace metadata is incomplete") from error


def _schema(file: InputFile, arrow: pa.Schema, described: Schema) -> Schema:
    try:
        schema = Schema.from_arrow(arrow)
    except HeadraceError as error:
        raise HeadraceError(f"{file}: {error}") from None
    # Another tool may have changed the columns and kept the metadata.
    return Schema(
        described[column.name]
        if column.name in described and described[column.name].dtype == column.dtype
        else column
        for column in schema
    )


def _read_chunks(file: InputFile, footer: Bytes, groups: int, leaves: int) -> Array:
    if groups * leaves > len(footer):
        raise damaged(file, None, "its footer lacks some column chunks")
    table = np.empty((groups * leaves, len(_CHUNK_FIELDS)), np.int64)
    fields = np.array(list(_CHUNK_FIELDS.values()))
    end, count = thrift.read_records(
        footer, 0, len(footer) - _TAIL, thrift.path(4, 1), fields, table, thrift.new_stack()
    )
    if end < 0 or count != len(table):
        raise damaged(file, None, "its footer does not list each column chunk once")
    chunks = table.reshape(-1).view(CHUNK).reshape(groups, leaves)
    has_dictionary = (chunks["dictionary_at"] > 0) & (chunks["dictionary_at"] < chunks["at"])
    chunks["at"] = np.where(has_dictionary, chunks["dictionary_at"], chunks["at"])
    return chunks


def _obstacles(
    file: InputFile, layout: ParquetLayout, all_chunks: Array, group_rows: list[int]
) -> dict[str, str]:
    rows: Any = np.array(group_rows, np.int64)[:, None]
    chunks, rows = all_chunks[rows[:, 0] > 0], rows[rows[:, 0] > 0]
    outside = (chunks["at"] < len(spec.MAGIC)) | (chunks["at"] > file.size) | (chunks["stored"] <= 0)
    outside |= (
        (chunks["stored"] > file.size - chunks["at"]) | (chunks["slots"] < 0) | (chunks["inflated"] < 0)
    )
    misplaced = outside.any(0).tolist()
    too_few, too_many = (chunks["slots"] < rows).any(0).tolist(), (chunks["slots"] > rows).any(0).tolist()
    elsewhere = (chunks["other_file"].max(0, initial=thrift.MISSING) > thrift.MISSING).tolist()
    is_encrypted = (all_chunks["encryption"].max(0, initial=thrift.MISSING) > thrift.MISSING).tolist()
    if is_encrypted and all(is_encrypted):
        raise encrypted(file)
    encodings = (np.bitwise_or.reduce(chunks["encodings"], 0) & _NOT_OUR_ENCODINGS).tolist()
    codec = chunks["codec"]
    is_ours = (codec == spec.UNCOMPRESSED) | (codec == spec.SNAPPY) | (codec == spec.ZSTD)
    codecs = np.where(is_ours, 0, codec.clip(0, 99) + 1).max(0, initial=0).tolist()

    obstacles = {}
    for name, placement in layout.columns.items():
        index = placement.indices.start
        if any(is_encrypted[index : placement.indices.stop]):
            obstacles[name] = ENCRYPTED
        elif name in layout.int96:
            obstacles[name] = "it holds INT96 times"
        elif placement.leaf is None:
            obstacles[name] = f"its type, {layout.schema[name].dtype}, is not one that the kernels decode"
        elif elsewhere[index]:
            obstacles[name] = "its pages are in another file"
        elif misplaced[index] or too_few[index] or (too_many[index] and not placement.leaf.is_list):
            raise damaged(file, name, "the footer gives it an impossible place or length")
        elif encodings[index]:
            encoding = spec.OTHER_ENCODINGS.get(encodings[index].bit_length() - 1, "an unknown encoding")
            obstacles[name] = f"it is encoded with {encoding}"
        elif codecs[index]:
            other = spec.OTHER_CODECS.get(codecs[index] - 1, "an unknown codec")
            obstacles[name] = f"it is compressed with {other}"
    return obstacles
