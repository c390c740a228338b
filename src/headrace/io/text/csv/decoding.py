"""Decoding rows of CSV blocks into columns.

The bytes of a block without quoted fields go to the device, where Headrace's kernels split them.
A block with quoted fields is split by pyarrow's parser, on the host.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.io.text import value_kinds as kind
from headrace.io.text.column_types import TextColumn
from headrace.io.text.conversion import cast_text, misfit
from headrace.io.text.csv.survey import Block
from headrace.kernels.buffers import empty, send, staging, upload
from headrace.kernels.cpu.fields import LF
from headrace.kernels.fields import PADDING, Field, Wanted, line_starts, split_fields
from headrace.kernels.gather import range_positions
from headrace.runtime.threads import spread, spread_on
from headrace.table import Column, Numbers, Strings, Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.dtypes import storage_dtype

_STAGED_BYTES = 64 << 20
_ROWS_PER_CAST = 1 << 17


class BlockRows(NamedTuple):
    """Rows `start` to `stop` of a block."""

    block: Block
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


def _place_of(parts: Sequence[BlockRows], row: int) -> str:
    """The file and line of a row, which is counted through all `parts`."""
    for part in parts:
        if row < part.rows:
            break
        row -= part.rows
    return f"{part.block.layout.file}, line {part.block.line_of(part.start + row)}"


def _changed(parts: Sequence[BlockRows]) -> HeadraceError:
    """The error for bytes that are not those of the survey, although sizes and times are the same."""
    files = " or ".join(dict.fromkeys(str(part.block.layout.file) for part in parts))
    return HeadraceError(f"{files} changed after its Dataset was made. Make the Dataset again.")


def read_unquoted(parts: Sequence[BlockRows], columns: Sequence[TextColumn], device: torch.device) -> Table:
    """All `parts` must have one separator and one order of columns."""
    fields = _split_by_kernels(parts, columns, device)
    pairs = list(zip(fields, columns, strict=True))
    typed = spread_on(device, lambda pair: _typed(*pair, parts), pairs)
    names = [column.name for column in columns]
    return Table(dict(zip(names, typed, strict=True)), sum(part.rows for part in parts), device)


def batches(parts: Sequence[BlockRows], limit: int) -> Iterator[Sequence[BlockRows]]:
    """Runs of parts whose blocks take at most `limit` bytes, or are one block."""
    first = size = 0
    for index, part in enumerate(parts):
        if size and size + part.block.size > limit:
            yield parts[first:index]
            first, size = index, 0
        size += part.block.size
    yield parts[first:]


def _split_by_kernels(
    parts: Sequence[BlockRows], columns: Sequence[TextColumn], device: torch.device
) -> list[Field]:
    layout = parts[0].block.layout
    width = len(layout.names)
    text = _load(parts, device)
    starts = line_starts(text, sum(part.block.rows for part in parts), keep_blank=width == 1)
    if starts is None:
        raise _changed(parts)

    kinds = np.bitwise_or.reduce([part.block.kinds for part in parts]).tolist()
    positions = {name: position for position, name in enumerate(layout.names)}
    wanted = []
    for column in columns:
        position, is_text = positions[column.name], not column.is_parsed_as_integers
        nulls = kind.EMPTY if is_text else kind.EMPTY | kind.NULL_WORD
        wanted.append(Wanted(position, is_text, bool(kinds[position] & nulls)))
    return split_fields(text, _asked_for(starts, parts), ord(layout.separator), width, wanted)


def _load(parts: Sequence[BlockRows], device: torch.device) -> Tensor:
    """The parts' blocks, end to end."""
    text = empty(sum(part.block.size for part in parts) + PADDING, torch.uint8, device)
    at = 0
    for piece in batches(parts, _STAGED_BYTES):
        size = sum(part.block.size for part in piece)
        target = text[at : at + size]
        if text.is_cuda:
            send(_filled(staging(size, device), piece), target)
        else:
            _filled(target, piece)
        at += size
    return text


def _filled(buffer: Tensor, parts: Sequence[BlockRows]) -> Tensor:
    target = buffer.numpy()
    offsets = list(accumulate((part.block.size for part in parts), initial=0))
    spread(lambda index: parts[index].block.read_into(target[offsets[index] :]), range(len(parts)))
    return buffer


def _asked_for(starts: Tensor, parts: Sequence[BlockRows]) -> Tensor:
    """Of the starts of all the blocks' lines, those within `parts`."""
    offsets = np.cumsum([0, *(part.rows for part in parts)])
    if offsets[-1] == len(starts):
        return starts
    firsts = np.cumsum([0, *(part.block.rows for part in parts[:-1])]) + [part.start for part in parts]
    rows = range_positions(upload(firsts, starts.device), upload(offsets, starts.device), int(offsets[-1]))
    return starts.index_select(0, rows)


def _typed(field: Field, column: TextColumn, parts: Sequence[BlockRows]) -> Column:
    if field.offsets is None:
        return _from_integers(field, column, parts)
    if not column.needs_cast:
        return Strings(column.dtype, field.values, field.offsets, field.valid)
    text = to_arrow(Strings(pa.string(), field.values, field.offsets, field.valid))
    pieces = spread(
        lambda first: cast_text(
            text.slice(first, _ROWS_PER_CAST), column, lambda row: _place_of(parts, first + row)
        ),
        range(0, len(text), _ROWS_PER_CAST),
    )
    return from_arrow(pa.chunked_array(pieces), field.values.device)


def _from_integers(field: Field, column: TextColumn, parts: Sequence[BlockRows]) -> Numbers:
    values, dtype = field.values, column.dtype
    if pa.types.is_integer(dtype) and dtype.bit_width < 64:
        limits = np.iinfo(str(dtype))
        outside = ((values < limits.min) | (values > limits.max)).nonzero()
        if len(outside):
            row = int(outside[0])
            raise misfit(_place_of(parts, row), column, str(int(values[row])))
    return Numbers(dtype, values.to(storage_dtype(dtype)), field.valid)


def read_quoted(parts: Sequence[BlockRows], columns: Sequence[TextColumn], device: torch.device) -> Table:
    def read(part: BlockRows) -> pa.Table:
        text = split_by_arrow(part, [column.name for column in columns])
        return pa.table(
            {
                column.name: cast_text(text[column.name].combine_chunks(), column, partial(_place_of, [part]))
                for column in columns
            }
        )

    return Table.from_arrow(pa.concat_tables(spread(read, parts)), device)


def split_by_arrow(part: BlockRows, names: list[str]) -> pa.Table:
    """The characters of some columns, without their quotes."""
    block, layout = part.block, part.block.layout
    # A line to skip comes first, or pyarrow would take a value's leading U+FEFF for a byte order mark.
    text = np.empty(1 + block.size, np.uint8)
    text[0] = LF
    block.read_into(text[1:])
    try:
        table = csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, skip_rows=1, column_names=layout.names
            ),
            csv.ParseOptions(
                delimiter=layout.separator, newlines_in_values=True, ignore_empty_lines=len(layout.names) > 1
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                include_columns=names,
            ),
        )
    except pa.ArrowInvalid as error:
        raise _changed([part]) from error
    if table.num_rows != block.rows:
        raise _changed([part])
    return table.slice(part.start, part.rows)
