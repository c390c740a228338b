"""Parquet output in two stages: any thread turns tables into row groups, and one assigns them to files."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError
from headrace.formats.parquet import spec
from headrace.formats.parquet.encoder import EncodedGroup, encode_groups
from headrace.formats.parquet.footer import footer_metadata
from headrace.formats.parquet.leaves import Leaf
from headrace.formats.parquet.new_footer import NEW_CHUNK, FooterTemplate
from headrace.kernels.cpu.primitives import Array
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.dtypes import is_bytes

# The loader shuffles whole row groups when they are no longer than this.
ROW_GROUP_ROWS = 1 << 17
_ROW_GROUP_BYTES = 64 << 20
_CODECS = {"none": spec.UNCOMPRESSED, "snappy": spec.SNAPPY, "zstd": spec.ZSTD}


class RowGroup(Protocol):
    @property
    def num_rows(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


Group = TypeVar("Group", bound=RowGroup)


@dataclass(frozen=True)
class Write:
    """Bytes whose place in a file is settled, so that any thread may write them at any time."""

    path: Path
    at: int
    buffers: Sequence[memoryview]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def run(self) -> None:
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self.at)
            file.writelines(self.buffers)


class FileWriter(ABC, Generic[Group]):
    """Each method returns the writes that are still to be run."""

    @abstractmethod
    def add(self, groups: Sequence[Group]) -> list[Write]: ...

    @abstractmethod
    def finish(self) -> list[Write]: ...


class ParquetWriter(ABC, Generic[Group]):
    def __init__(self, schema: Schema, file_size: int) -> None:
        self._schema = schema
        self._group_bytes = min(_ROW_GROUP_BYTES, file_size)

    @abstractmethod
    def row_groups(self, table: Table) -> list[Group]:
        """The rows of a table that is not empty."""

    @abstractmethod
    def start_file(self, path: Path) -> FileWriter[Group]: ...

    def _group_count(self, table: Table) -> int:
        needed = max(-(-table.num_rows // ROW_GROUP_ROWS), -(-table.nbytes // self._group_bytes))
        return min(needed, table.num_rows)


def parquet_writer(
    schema: Schema, compression: str | None, file_size: int
) -> ParquetWriter[EncodedGroup] | ParquetWriter[pa.Table]:
    compression = compression or "none"
    if compression != "auto" and compression not in _CODECS:
        raise HeadraceError(
            f"compression={compression!r} is unknown. Use 'auto', 'none', 'snappy' or 'zstd'."
        )
    arrow_schema = schema.to_arrow().with_metadata(footer_metadata(schema))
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

    def start_file(self, path: Path) -> FileWriter[EncodedGroup]:
        return _KernelFile(path, self._template, len(self._leaves))


class _KernelFile(FileWriter[EncodedGroup]):
    def __init__(self, path: Path, template: FooterTemplate, columns: int) -> None:
        self._path, self._template, self._columns = path, template, columns
        self._size = 0
        self._chunks: list[Array] = []
        self._group_rows: list[int] = []

    def add(self, groups: Sequence[EncodedGroup]) -> list[Write]:
        at = max(self._size, len(spec.MAGIC))
        for group in groups:
            chunks = group.chunks.copy()
            chunks["at"] += at
            chunks["data_at"] += at
            self._chunks.append(chunks.view(np.int64))
            self._group_rows.append(group.num_rows)
            at += group.nbytes
        return self._append([group.data.data for group in groups])

    def finish(self) -> list[Write]:
        chunks = np.array(self._chunks, np.int64).reshape(-1).view(NEW_CHUNK).reshape(-1, self._columns)
        return self._append([memoryview(self._template.footer(chunks, self._group_rows))])

    def _append(self, buffers: list[memoryview]) -> list[Write]:
        write = Write(self._path, self._size, buffers if self._size else [memoryview(spec.MAGIC), *buffers])
        self._size += write.nbytes
        return [write]


class _ArrowWriter(ParquetWriter[pa.Table]):
    """For schemas with a type that the kernels do not encode. Files are sized by their decoded bytes."""

    def __init__(self, schema: Schema, file_size: int, arrow_schema: pa.Schema, compression: str) -> None:
        super().__init__(schema, file_size)
        self._arrow_schema, self._compression = arrow_schema, compression

    def row_groups(self, table: Table) -> list[pa.Table]:
        arrow, rows = table.to_arrow(self._schema), -(-table.num_rows // self._group_count(table))
        return [arrow.slice(start, rows) for start in range(0, table.num_rows, rows)]

    def start_file(self, path: Path) -> FileWriter[pa.Table]:
        return _ArrowFile(pq.ParquetWriter(path, self._arrow_schema, compression=self._compression))


class _ArrowFile(FileWriter[pa.Table]):
    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer

    def add(self, groups: Sequence[pa.Table]) -> list[Write]:
        for group in groups:
            self._writer.write_table(group)
        return []

    def finish(self) -> list[Write]:
        self._writer.close()
        return []
