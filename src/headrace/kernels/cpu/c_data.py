"""Columns of a record batch put end to end, from the structs of Arrow's C data interface."""

import numpy as np

from headrace.kernels.cpu.primitives import Array, Bytes, bytes_at, compiled, copy_bytes, load32, load64

# Where an ArrowArray has these fields, in words of 64 bits.
_OFFSET, _BUFFERS, _CHILDREN = 2, 5, 6


@compiled
def _word(address: int, index: int) -> int:
    return load64(bytes_at(address + 8 * index, 8), 0)


@compiled
def _buffer(batch: int, column: int, number: int) -> tuple[int, int]:
    """The address of one of a column's buffers, and the column's first row in it."""
    child = _word(_word(batch, _CHILDREN), column)
    return _word(_word(child, _BUFFERS), number), _word(child, _OFFSET) + _word(batch, _OFFSET)


@compiled
def _fill_valid(valid: Array, batch: int, columns: Array, rows: int) -> bool:
    """Whether any row is null."""
    has_nulls = False
    for place, column in enumerate(columns):
        bitmap, first = _buffer(batch, column, 0)
        for row in range(first, first + rows):
            is_valid = bitmap == 0 or (bytes_at(bitmap + (row >> 3), 1)[0] >> (row & 7)) & 1 == 1
            valid[place * rows + row - first], has_nulls = is_valid, has_nulls or not is_valid
    return has_nulls


@compiled
def stack_numbers(values: Bytes, valid: Array, batch: int, columns: Array, rows: int, width: int) -> bool:
    """Whether any row is null."""
    size = rows * width
    for place, column in enumerate(columns):
        address, first = _buffer(batch, column, 1)
        copy_bytes(values, place * size, bytes_at(address + first * width, size), 0, size)
    return _fill_valid(valid, batch, columns, rows)


@compiled
def _string_start(batch: int, column: int, row: int, width: int) -> int:
    address, first = _buffer(batch, column, 1)
    stored = bytes_at(address + (first + row) * width, width)
    return load64(stored, 0) if width == 8 else load32(stored, 0)


@compiled
def stack_strings(
    offsets: Array, valid: Array, batch: int, columns: Array, rows: int, width: int
) -> tuple[Bytes, bool]:
    """Their bytes, and whether any row is null. `width` is that of the batch's own offsets."""
    offsets[0] = 0
    for place, column in enumerate(columns):
        shift = offsets[place * rows] - _string_start(batch, column, 0, width)
        for row in range(1, rows + 1):
            offsets[place * rows + row] = _string_start(batch, column, row, width) + shift
    data = np.empty(offsets[len(columns) * rows], np.uint8)
    for place, column in enumerate(columns):
        at = offsets[place * rows]
        size = offsets[(place + 1) * rows] - at
        if size:
            start = _buffer(batch, column, 2)[0] + _string_start(batch, column, 0, width)
            copy_bytes(data, at, bytes_at(start, size), 0, size)
    return data, _fill_valid(valid, batch, columns, rows)
