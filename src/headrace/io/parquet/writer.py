"""Writes Parquet in two stages: any thread encodes tables as row groups, and one assigns them to files."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError
from headrace.io.parquet import spec
from headrace.io.parquet.encoder import EncodedGroup, encode_groups
from headrace.io.parquet.footer import footer_metadata
from headrace.io.parquet.footer_template import NEW_CHUNK, FooterTemplate
from headrace.io.parquet.leaves import Leaf
from headrace.kernels.cpu.primitives import Array
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.dtypes import is_bytes

# The loader shuffles whole row groups of up to this many rows.
ROW_GROUP_ROWS = 1 << 17
_ROW_GROUP_BYTES = 64 << 20
_HELD_PER_GROUP, _HELD_PER_CHUNK = 2048, 256
_CODECS = {"none": spec.UNCOMPRESSED, "snappy": spec.SNAPPY, "zstd": spec.ZSTD}


class RowGroup(Protocol):
    """Rows that are ready to be added to a file."""

    @property
    def num_rows(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


Group = TypeVar("Group", bound=RowGroup)


class FileWriter(ABC, Generic[Group]):
    """Builds one Parquet file. Each method returns the file's next bytes, for any thread to write later."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._group_rows: list[int] = []

    @property
    def held_bytes(self) -> int:
        """About how much memory it takes until the footer is written."""
        return (1 + len(self._group_rows)) * (_HELD_PER_GROUP + self._columns * _HELD_PER_CHUNK)

    @abstractmethod
    def add(self, groups: Sequence[Group]) -> list[memoryview]: ...

    @abstractmethod
    def finish(self) -> list[memoryview]: ...


class ParquetWriter(ABC, Generic[Group]):
    """Encodes tables of one schema as row groups, and starts the files that take them."""

    def __init__(self, schema: Schema, file_size: int) -> None:
        self._schema = schema
        self._group_bytes = min(_ROW_GROUP_BYTES, file_size)

    @abstractmethod
    def row_groups(self, table: Table) -> list[Group]:
        """The rows of a table that is not empty."""

    @abstractmethod
    def start_file(self) -> FileWriter[Group]: ...

    def _group_count(self, table: Table) -> int:
        needed = max(-(-table.num_rows // ROW_GROUP_ROWS), -(-table.nbytes // self._group_bytes))
        return min(needed, table.num_rows)


def parquet_writer(
    schema: Schema, compression: str | None, file_size: int, keys: Sequence[str] = ()
) -> ParquetWriter[EncodedGroup] | ParquetWriter[pa.Table]:
    """The fastest writer for a schema. The columns `keys` are described in the footers, but not stored."""
    compression = compression or "none"
    if compression != "auto" and compression not in _CODECS:
        raise HeadraceError(
            f"compression={compression!r} is unknown. Use 'auto', 'none', 'snappy' or 'zstd'."
        )
    metadata = footer_metadata(schema)
    schema = Schema(column for column in schema if column.name not in keys)
    arrow_schema = schema.to_arrow().with_metadata(metadata)
    try:
        template = FooterTemplate(arrow_schema)
    except pa.ArrowException as error:
        raise HeadraceError(f"Parquet cannot store a column: {error}. Leave it out with `select`.") from error
    if template.leaves is None:
        return _ArrowWriter(
            schema, file_size, arrow_schema, "snappy" if compression == "auto" else compression
        )
    return _KernelWriter(schema, file_size, template, template.leaves, compression)


class _KernelWriter(ParquetWriter[EncodedGroup]):
    def __init__(
        self, schema: Schema, file_size: int, template: FooterTemplate, leaves: list[Leaf], compression: str
    ) -> None:
        super().__init__(schema, file_size)
        self._template, self._leaves = template, leaves
        # Packed dictionary codes hardly compress, and text does.
        automatic = [spec.SNAPPY if is_bytes(leaf.dtype) else spec.UNCOMPRESSED for leaf in leaves]
        self._codecs = automatic if compression == "auto" else [_CODECS[compression]] * len(leaves)

    def row_groups(self, table: Table) -> list[EncodedGroup]:
        return encode_groups(
            table.select(self._schema.names), self._leaves, self._codecs, self._group_count(table)
        )

    def start_file(self) -> FileWriter[EncodedGroup]:
        return _KernelFile(self._template, len(self._leaves))


class _KernelFile(FileWriter[EncodedGroup]):
    def __init__(self, template: FooterTemplate, columns: int) -> None:
        super().__init__(columns)
        self._template, self._size = template, len(spec.MAGIC)
        self._head = [memoryview(spec.MAGIC)]
        self._chunks: list[Array] = []

    def add(self, groups: Sequence[EncodedGroup]) -> list[memoryview]:
        for group in groups:
            chunks = group.chunks.copy()
            chunks["at"] += self._size
            chunks["data_at"] += self._size
            self._chunks.append(chunks.view(np.int64))
            self._group_rows.append(group.num_rows)
            self._size += group.nbytes
        head, self._head = self._head, []
        return head + [group.data.data for group in groups]

    def finish(self) -> list[memoryview]:
        chunks = np.array(self._chunks, np.int64).reshape(-1).view(NEW_CHUNK).reshape(-1, self._columns)
        return [*self._head, memoryview(self._template.footer(chunks, self._group_rows))]


class _ArrowWriter(ParquetWriter[pa.Table]):
    """For schemas with a type that the kernels do not encode. Files are sized by their decoded bytes."""

    def __init__(self, schema: Schema, file_size: int, arrow_schema: pa.Schema, compression: str) -> None:
        super().__init__(schema, file_size)
        self._arrow_schema, self._compression = arrow_schema, compression

    def row_groups(self, table: Table) -> list[pa.Table]:
        arrow, rows = table.to_arrow(self._schema), -(-table.num_rows // self._group_count(table))
        return [arrow.slice(start, rows) for start in range(0, table.num_rows, rows)]

    def start_file(self) -> FileWriter[pa.Table]:
        return _ArrowFile(self._arrow_schema, self._compression)


class _ArrowFile(FileWriter[pa.Table]):
    def __init__(self, schema: pa.Schema, compression: str) -> None:
        super().__init__(len(schema))
        self._bytes = io.BytesIO()
        self._writer = pq.ParquetWriter(self._bytes, schema, compression=compression)

    def add(self, groups: Sequence[pa.Table]) -> list[memoryview]:
        for group in groups:
            self._writer.write_table(group)
            self._group_rows.append(group.num_rows)
        return self._drained()

    def finish(self) -> list[memoryview]:
        self._writer.close()
        return self._drained()

    def _drained(self) -> list[memoryview]:
        # pyarrow counts the bytes that it writes, and does not ask the file for its position.
        written = self._bytes.getvalue()
        self._bytes.seek(0)
        self._bytes.truncate()
        return [memoryview(written)]
