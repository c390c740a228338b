"""Thrift's compact protocol, in which Parquet writes its footer and page headers.

A field is named by its path of field numbers from the root struct, as `parquet.thrift` gives them.
"""

import numpy as np

from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load8, shift_right, store8, varint

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT, UUID = range(1, 14)
MISSING = -(1 << 62)
ROOT = 1

_MAX_DEPTH = 24
_FIELD_BITS = 6
_UNWANTED = 0


def path(*numbers: int) -> int:
    key = ROOT
    for number in numbers:
        key = key << _FIELD_BITS | number
    return key


def new_stack() -> Array:
    """Room for `read_records` to work in. A kernel that allocates is far slower to compile and to load."""
    return np.empty((3, _MAX_DEPTH), np.int64)


@compiled
def _signed(zigzag: int) -> int:
    return shift_right(zigzag, 1) ^ -(zigzag & 1)


@compiled
def read_records(
    buffer: Bytes, at: int, end: int, record: int, fields: Array, table: Array, stack: Array
) -> tuple[int, int]:
    """Walk the struct at `at`, and fill a row of `table` with `fields` for each struct at the path `record`.

    A number gives its value, a list of small numbers a bit for each, and anything else its position.
    Returns the end of the struct, or -1 if it is damaged or has too many records, and the rows filled.
    """
    # For each open struct or list: its path, then the last field number or the items left, and their types.
    keys, counters, item_types = stack[0], stack[1], stack[2]
    depth, rows, kind, key = -1, 0, STRUCT, ROOT
    while True:
        value, in_list = at, depth >= 0 and item_types[depth] != 0
        if LIST <= kind <= STRUCT:
            depth += 1
            if depth == _MAX_DEPTH:
                return -1, rows
            keys[depth], counters[depth], item_types[depth] = key, 0, 0
            if kind == STRUCT and key == record:
                if rows == len(table):
                    return -1, rows
                for column in range(len(fields)):  # An assignment to the row takes far longer to compile.
                    table[rows, column] = MISSING
                rows += 1
            elif kind != STRUCT:
                at, counters[depth], item_types[depth] = _open_collection(buffer, at, end, kind)
                if item_types[depth] == I32 << 4 | I32:
                    value = 0
        elif TRUE <= kind <= FALSE and not in_list:
            value = FALSE - kind
        elif I16 <= kind <= I64:
            value, at = varint(buffer, at, end, 10)
            value = _signed(value)
        elif kind == BINARY:
            length, at = varint(buffer, at, end, 10)
            at = at + length if 0 <= length <= end - at else end + 1
        elif TRUE <= kind <= UUID:
            at += 8 if kind == DOUBLE else 16 if kind == UUID else 1
        else:
            return -1, rows
        if at > end:
            return -1, rows

        for column in range(len(fields) if rows else 0):
            if fields[column] == key and not in_list:
                table[rows - 1, column] = value
            elif fields[column] == key and kind == I32:
                table[rows - 1, column] |= 1 << (value if 0 <= value < 62 else 62)

        while True:  # Find the next value, closing whatever ends here.
            if item_types[depth] != 0 and counters[depth] > 0:
                counters[depth] -= 1
                kind, key = (item_types[depth] >> 4 * (counters[depth] & 1)) & 15, keys[depth]
                break
            if item_types[depth] == 0:
                if at >= end:
                    return -1, rows
                header = load8(buffer, at)
                at += 1
                if header:
                    number, kind = counters[depth] + (header >> 4), header & 15
                    if header >> 4 == 0:
                        number, at = varint(buffer, at, end, 10)
                        number = _signed(number)
                    counters[depth] = number
                    wanted = 0 < number < 1 << _FIELD_BITS and _UNWANTED < keys[depth] < 1 << 48
                    key = keys[depth] << _FIELD_BITS | number if wanted else _UNWANTED
                    break
            depth -= 1
            if depth < 0:
                return at, rows


@compiled
def _open_collection(buffer: Bytes, at: int, end: int, kind: int) -> tuple[int, int, int]:
    """The position of the first item, the number of items, and the two types that they alternate between."""
    if kind == MAP:
        pairs, at = varint(buffer, at, end, 10)
        if pairs == 0:
            return at, 0, 0xFF
        if not 0 < pairs < end - at or load8(buffer, at) == 0:
            return end + 1, 0, 0xFF
        return at + 1, 2 * pairs, load8(buffer, at)
    if at >= end:
        return end + 1, 0, 0xFF
    header = load8(buffer, at)
    count, at = (header >> 4, at + 1) if header >> 4 < 15 else varint(buffer, at + 1, end, 10)
    return at if count >= 0 else end + 1, count, (header & 15) * 0x11 or 0xFF


@compiled
def put_byte(buffer: Bytes, at: int, value: int) -> int:
    """Like each `put_` function, writes at `at` and returns the position after."""
    store8(buffer, at, value)
    return at + 1


@compiled
def put_varint(buffer: Bytes, at: int, value: int) -> int:
    while value >= 0x80:
        at, value = put_byte(buffer, at, value & 0x7F | 0x80), value >> 7
    return put_byte(buffer, at, value)


@compiled
def put_field(buffer: Bytes, at: int, step: int, kind: int) -> int:
    """A field's header. `step` is its number less that of the field before it."""
    return put_byte(buffer, at, step << 4 | kind)


@compiled
def put_integer(buffer: Bytes, at: int, step: int, kind: int, value: int) -> int:
    return put_varint(buffer, put_field(buffer, at, step, kind), (value << 1) ^ (value >> 63))


@compiled
def put_list_header(buffer: Bytes, at: int, count: int, kind: int) -> int:
    if count < 15:
        return put_byte(buffer, at, count << 4 | kind)
    return put_varint(buffer, put_byte(buffer, at, 0xF0 | kind), count)
