"""The footer of a file that the kernels encoded.

pyarrow writes the footer of an empty file with the same schema, and the row groups are spliced into it.
So logical types, and the Arrow schema that is stored beside them, are always as pyarrow has them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.io.parquet import spec, thrift
from headrace.io.parquet.leaves import Leaf, place_columns
from headrace.io.parquet.thrift import (
    BINARY,
    I32,
    I64,
    LIST,
    STRUCT,
    put_byte,
    put_field,
    put_integer,
    put_list_header,
    put_varint,
)
from headrace.kernels.cpu.primitives import Array, Bytes, compiled, copy_bytes, record, store64
from headrace.version import __version__

NEW_CHUNK = record(
    "physical_type",
    "width",
    "ordering",
    "codec",
    "at",
    "data_at",  # after the dictionary page, if there is one
    "stored",
    "inflated",
    "slots",
    "nulls",
    "has_range",
    "lowest",
    "highest",
)

_MAX_CHUNK_BYTES = 160


class FooterTemplate:
    """Makes the footers of files with one schema. `leaves` is None if only pyarrow can write that schema."""

    def __init__(self, schema: pa.Schema) -> None:
        sink = pa.BufferOutputStream()
        pq.ParquetWriter(sink, schema).close()
        empty_file = sink.getvalue()
        placed = place_columns(pq.ParquetFile(pa.BufferReader(empty_file)).schema, schema).values()
        leaves = [placement.leaf for placement in placed if placement.leaf]
        self.leaves = leaves if len(leaves) == len(schema) else None
        paths = [_encoded_path(leaf) for leaf in leaves]
        self._paths = np.frombuffer(bytearray().join(paths), np.uint8)
        self._path_offsets = np.cumsum([0, *map(len, paths)])

        footer = np.frombuffer(empty_file, np.uint8)[len(spec.MAGIC) : -4 - len(spec.MAGIC)].copy()
        places, fields = np.empty((1, 2), np.int64), np.array([thrift.path(4), thrift.path(6)])
        thrift.read_records(footer, 0, len(footer), thrift.ROOT, fields, places, thrift.new_stack())
        groups_at, creator_at = places[0].tolist()
        # Before the empty list of row groups stand its field header, and the row count of 0 with its own.
        self._head = footer[: groups_at - 3].tobytes()
        creator = _binary(f"headrace version {__version__}")
        after_creator = creator_at + 1 + int(footer[creator_at])
        self._tail = footer[groups_at + 1 : creator_at].tobytes() + creator + footer[after_creator:].tobytes()

    def footer(self, chunks: Array, group_rows: Sequence[int]) -> bytes:
        """All that follows the last page. `chunks` has a NEW_CHUNK for each row group and column."""
        room = (len(chunks) + 1) * (len(self._paths) + (len(self._path_offsets) + 1) * _MAX_CHUNK_BYTES)
        buffer = np.empty(room, np.uint8)
        end = _put_row_groups(buffer, chunks, np.array(group_rows, np.int64), self._paths, self._path_offsets)
        footer = self._head + buffer[:end].tobytes() + self._tail
        return footer + len(footer).to_bytes(4, "little") + spec.MAGIC


def _binary(text: str) -> bytes:
    length = np.empty(10, np.uint8)
    return length[: put_varint(length, 0, len(text.encode()))].tobytes() + text.encode()


def _encoded_path(leaf: Leaf) -> bytes:
    return bytes([len(leaf.path) << 4 | BINARY]) + b"".join(map(_binary, leaf.path))


@compiled
def _put_bound(buffer: Bytes, at: int, step: int, width: int, bits: int) -> int:
    at = put_byte(buffer, put_field(buffer, at, step, BINARY), width)
    store64(buffer, at, bits)
    return at + width


@compiled
def _put_chunk(buffer: Bytes, at: int, chunk: Any, path: Bytes) -> int:
    has_dictionary = chunk["data_at"] > chunk["at"]
    at = put_field(buffer, put_integer(buffer, at, 2, I64, 0), 1, STRUCT)
    at = put_integer(buffer, at, 1, I32, chunk["physical_type"])
    at = put_list_header(buffer, put_field(buffer, at, 1, LIST), 2 + has_dictionary, I32)
    at = put_varint(buffer, put_varint(buffer, at, spec.PLAIN << 1), spec.RLE << 1)
    if has_dictionary:
        at = put_varint(buffer, at, spec.RLE_DICTIONARY << 1)
    at = put_field(buffer, at, 1, LIST)
    copy_bytes(buffer, at, path, 0, len(path))
    at = put_integer(buffer, at + len(path), 1, I32, chunk["codec"])
    for size in (chunk["slots"], chunk["inflated"], chunk["stored"]):
        at = put_integer(buffer, at, 1, I64, size)
    at = put_integer(buffer, at, 2, I64, chunk["data_at"])
    if has_dictionary:
        at = put_integer(buffer, at, 2, I64, chunk["at"])
    at = put_integer(
        buffer, put_field(buffer, at, 1 if has_dictionary else 3, STRUCT), 3, I64, chunk["nulls"]
    )
    if chunk["has_range"]:
        at = _put_bound(buffer, at, 2, chunk["width"], chunk["highest"])
        at = _put_bound(buffer, at, 1, chunk["width"], chunk["lowest"])
    for _open_struct in range(3):
        at = put_byte(buffer, at, 0)
    return at


@compiled
def _put_row_groups(
    buffer: Bytes, chunks: Array, group_rows: Array, paths: Bytes, path_offsets: Array
) -> int:
    """Fields 3 and 4 of FileMetaData: the row count and the row groups."""
    total_rows = 0
    for rows in group_rows:
        total_rows += rows
    at = put_integer(buffer, 0, 1, I64, total_rows)
    at = put_list_header(buffer, put_field(buffer, at, 1, LIST), len(chunks), STRUCT)
    for group in range(len(chunks)):
        at = put_list_header(buffer, put_field(buffer, at, 1, LIST), chunks.shape[1], STRUCT)
        inflated = stored = 0
        for column in range(chunks.shape[1]):
            chunk = chunks[group, column]
            at = _put_chunk(buffer, at, chunk, paths[path_offsets[column] : path_offsets[column + 1]])
            inflated, stored = inflated + chunk["inflated"], stored + chunk["stored"]
        at = put_integer(buffer, put_integer(buffer, at, 1, I64, inflated), 1, I64, group_rows[group])
        at = put_integer(buffer, put_integer(buffer, at, 2, I64, chunks[group, 0]["at"]), 1, I64, stored)
        at = put_byte(buffer, at, 0)
    return at
