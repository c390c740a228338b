"""Spill files: rows on disk, as blocks end to end, each of them one batch in Arrow's IPC format."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from headrace.execution.stores import Provenance, Store
from headrace.runtime.mapped_files import drop_pages, lightly_mapped_files, mapped_files
from headrace.runtime.scratch import Scratch, spill_errors
from headrace.schema import Schema, is_list_type
from headrace.table import Column, Strings, Table
from headrace.table.arrow import to_arrow
from headrace.table.dtypes import bytes_per_value, is_bytes, is_opaque, is_text, storage_dtype

# Sizes are known block by block, so a block is short enough to show where the long rows are.
_UNEVEN_BLOCK_ROWS = 1 << 15
_EVEN_BLOCK_ROWS = 1 << 18
# Touching a mapped file can bring in this much around the place, so a smaller block is read instead.
_MAX_READ_BYTES = 2 << 20
_WRITE_BUFFER_BYTES = 1 << 20


class SpillBlock(NamedTuple):
    """Where one batch of rows lies in a spill file. Any process that sees the file can read it."""

    file: Path
    offset: int
    nbytes: int
    rows: int
    uneven_bytes: tuple[int, ...]
    """The size of each column whose rows differ in size."""


class _Wanted(NamedTuple):
    block: SpillBlock
    skipped: int
    rows: int


class _Format:
    """A block is a bare batch, unless some struct or map has a dictionary, which takes a whole stream."""

    def __init__(self, schema: Schema) -> None:
        self.stored = pa.schema([(column.name, _stored_type(column.dtype)) for column in schema])
        self._is_bare = not any("dictionary<" in str(dtype) for dtype in self.stored.types)

    def encoded(self, batch: pa.RecordBatch) -> pa.Buffer:
        if self._is_bare:
            return batch.serialize()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.stored) as stream:
            stream.write_batch(batch)
        return sink.getvalue()

    def decoded(self, buffer: pa.Buffer) -> pa.RecordBatch:
        """The block at the start of `buffer`, which is not copied."""
        if self._is_bare:
            return pa.ipc.read_record_batch(buffer, self.stored)
        return pa.ipc.open_stream(buffer).read_next_batch()


class PackedRows:
    """A few rows as one block in memory. As a table they would be dozens of scattered allocations."""

    __slots__ = ("_block", "_format")

    def __init__(self, table: Table) -> None:
        schema, self._format = _layout_of(table.to_arrow().schema.serialize().to_pybytes())
        self._block = self._format.encoded(as_batch(table, schema)).to_pybytes()

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_batches([self._format.decoded(pa.py_buffer(self._block))])


@lru_cache
def _layout_of(columns: bytes) -> tuple[Schema, _Format]:
    """It takes a serialised schema, since not every type can be hashed."""
    schema = Schema.from_arrow(pa.ipc.read_schema(pa.py_buffer(columns)))
    return schema, _Format(schema)


def spill(scratch: Scratch, schema: Schema, batches: Iterable[pa.RecordBatch]) -> list[list[SpillBlock]]:
    """Write one new file, unless there are no rows, and return the blocks of each batch."""
    path, layout, uneven = scratch.new_file(), _Format(schema), _uneven_columns(schema)
    rows, offset, found = _UNEVEN_BLOCK_ROWS if uneven else _EVEN_BLOCK_ROWS, 0, list[list[SpillBlock]]()
    with spill_errors(scratch.path):
        with path.open("wb", _WRITE_BUFFER_BYTES) as file:
            for batch in batches:
                found.append([])
                for first in range(0, batch.num_rows, rows):
                    part = batch if batch.num_rows <= rows else batch.slice(first, rows)
                    sizes = tuple(part.column(index).nbytes for index in uneven)
                    nbytes = file.write(layout.encoded(part))
                    found[-1].append(SpillBlock(path, offset, nbytes, part.num_rows, sizes))
                    offset += nbytes
        if not offset:
            path.unlink()
    return found


def spill_table(scratch: Scratch, schema: Schema, table: Table) -> list[SpillBlock]:
    return spill(scratch, schema, [as_batch(table, schema)])[0]


def discard(blocks: Iterable[SpillBlock]) -> None:
    """Delete their files, which must hold no other block that is still needed."""
    for file in {block.file for block in blocks}:
        file.unlink()


def as_batch(table: Table, schema: Schema) -> pa.RecordBatch:
    """The columns of `schema` on the host, ready to be spilled."""
    stored = _Format(schema).stored
    return pa.record_batch([to_arrow(table[field.name], field.type) for field in stored], schema=stored)


class Spilled(Store):
    """A store whose rows are in spill files. It keeps their folder alive."""

    def __init__(
        self, schema: Schema, provenance: Provenance, blocks: Sequence[SpillBlock], scratch: Scratch
    ) -> None:
        self.blocks, self.scratch, self._format = blocks, scratch, _Format(schema)
        marks = np.cumsum([0, *(block.rows for block in blocks)])
        sizes = {column.name: marks * bytes_per_value(column.value_dtype) for column in schema}
        for place, index in enumerate(_uneven_columns(schema)):
            sizes[schema.names[index]] = np.cumsum([0, *(block.uneven_bytes[place] for block in blocks)])
        super().__init__(schema, provenance, marks, sizes)

    @property
    def nbytes(self) -> int:
        return sum(int(sizes[-1]) for sizes in self._bytes_before.values())

    def read_runs(self, runs: Sequence[range], names: Sequence[str], device: torch.device) -> Table:
        rows = sum(map(len, runs))
        if not names:
            return Table({}, rows, device)
        wanted, stored = self._wanted(runs), pa.schema(map(self._format.stored.field, names))
        with spill_errors(self.scratch.path):
            large = mapped_files({block.file for block, _, _ in wanted if block.nbytes > _MAX_READ_BYTES})
            batches = [self._fetched(each, stored, large) for each in wanted]
        # The copy lets go of the files' pages, and gives the reader memory that it may write to.
        copied = (
            pa.Table.from_batches([pa.concat_batches(batches)])
            if batches
            else Schema.from_arrow(stored).empty_table()
        )
        del large, batches
        columns = Table.from_arrow(copied, device).columns
        return Table({name: self._as_declared(name, columns[name]) for name in names}, rows, device)

    def mapped(self, runs: Sequence[range], names: Sequence[str], *, lightly: bool = False) -> pa.Table:
        """The rows where they lie in the files. Pages that are touched take memory, briefly if `lightly`."""
        wanted = self._wanted(runs)
        with spill_errors(self.scratch.path):
            paths = {block.file for block, _, _ in wanted}
            files = lightly_mapped_files(paths) if lightly else mapped_files(paths)
        batches = []
        for block, skipped, rows in wanted:
            batches.append(self._format.decoded(files[block.file].slice(block.offset)).slice(skipped, rows))
            if lightly:  # Touching a header can map a megabyte around it.
                drop_pages(files[block.file])
        return pa.Table.from_batches(batches, self._format.stored).select(list(names))

    def mapped_blocks(self) -> Iterator[tuple[pa.RecordBatch, pa.Buffer]]:
        """Each block where it lies, with its whole file."""
        with spill_errors(self.scratch.path):
            files = mapped_files({block.file for block in self.blocks})
        for block in self.blocks:
            yield self._format.decoded(files[block.file].slice(block.offset)), files[block.file]

    def _wanted(self, runs: Sequence[range]) -> list[_Wanted]:
        wanted = []
        for run in filter(None, runs):
            first, last = self._marks.searchsorted([run.start + 1, run.stop]).tolist()
            starts = self._marks[first - 1 : last].tolist()
            for block, start in zip(self.blocks[first - 1 : last], starts, strict=True):
                skipped = max(0, run.start - start)
                wanted.append(_Wanted(block, skipped, run.stop - start - skipped))
        return wanted

    def _fetched(self, wanted: _Wanted, stored: pa.Schema, large: Mapping[Path, pa.Buffer]) -> pa.RecordBatch:
        block, skipped, rows = wanted
        is_large = block.nbytes > _MAX_READ_BYTES
        batch = self._format.decoded(large[block.file].slice(block.offset) if is_large else _read(block))
        if not skipped and rows >= block.rows and stored.equals(self._format.stored):
            return batch
        part = batch.select(stored.names).slice(skipped, rows)
        return part if is_large else pa.concat_batches([part])  # The rest of the block is freed at once.

    def _as_declared(self, name: str, column: Column) -> Column:
        """Strings are spilled with 64-bit offsets, whatever their type."""
        declared = self.schema[name]
        if is_opaque(declared.dtype) or not is_bytes(declared.value_dtype):
            return column
        return column.map_values(
            lambda values: (
                replace(values, dtype=declared.value_dtype) if isinstance(values, Strings) else values
            )
        )


def _read(block: SpillBlock) -> pa.Buffer:
    buffer, file = pa.allocate_buffer(block.nbytes), os.open(block.file, os.O_RDONLY)
    try:
        if os.preadv(file, [buffer], block.offset) < block.nbytes:
            raise OSError("a file was cut short")
    finally:
        os.close(file)
    return buffer


def _stored_type(dtype: pa.DataType) -> pa.DataType:
    """With 64-bit offsets, as a column has them."""
    if is_opaque(dtype):
        return dtype
    if is_list_type(dtype):
        return pa.large_list(_stored_type(dtype.value_type))
    return (pa.large_string() if is_text(dtype) else pa.large_binary()) if is_bytes(dtype) else dtype


def _uneven_columns(schema: Schema) -> list[int]:
    return [index for index, column in enumerate(schema) if storage_dtype(column.dtype) is None]
