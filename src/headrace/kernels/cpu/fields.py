"""Lines and fields of delimited text on the CPU. `kernels/fields.py` gives the layouts.

Lines are split a tile at a time into `bounds`, where field i of a line lies strictly between its
entries i and i + 1. The tile is then read column by column, which keeps branches predictable.
"""

import numpy as np

from headrace.kernels.cpu.masks import MASK_BYTES, bytes_below, bytes_equal, count_bits, lowest_bit
from headrace.kernels.cpu.primitives import (
    Array,
    Bytes,
    bytes_at,
    compiled,
    load8,
    load64,
    shift_right,
    store8,
    store64,
)

LF, CR, QUOTE, MINUS, ZERO = b'\n\r"-0'
PADDING = 2 * MASK_BYTES

_BOUNDS_PER_TILE = 4096
_BOUNDS_AT_ONCE = 12


@compiled
def new_tile(width: int) -> tuple[Array, int]:
    """Room for the bounds of lines of `width` fields, and how many lines fit."""
    lines = max(1, _BOUNDS_PER_TILE // (width + 1))
    return np.empty(lines * (width + 1) + _BOUNDS_AT_ONCE, np.int64), lines


@compiled
def field_at(bounds: Array, index: int) -> tuple[int, int]:
    """The start and length of a field."""
    start = load64(bounds, 8 * index) + 1
    return start, load64(bounds, 8 * index + 8) - start


@compiled
def split_line(
    text: Bytes, start: int, separator: int, bounds: Array, base: int, width: int
) -> tuple[int, bool, bool]:
    """Fill `bounds[base:]`, taking quotes for ordinary bytes.

    Returns where the next line starts; whether this one ends and has `width` fields, without which
    the bounds mean nothing; and whether it is plain ASCII without a quote, a NUL or a stray CR.
    """
    store64(bounds, 8 * base, start - 1)
    fields, unusual = 1, 0
    for at in range(start, len(text) - PADDING, MASK_BYTES):
        line_feeds = bytes_equal(text, at, LF)
        in_line = (line_feeds - 1) & ~line_feeds
        others = bytes_equal(text, at, QUOTE) | bytes_equal(text, at, CR) | bytes_below(text, at, 1)
        unusual += count_bits(others & in_line)
        separators = bytes_equal(text, at, separator) & in_line
        slot = base + fields
        fields += count_bits(separators)
        # A fixed number of stores is cheaper than a mispredicted branch. Later ones overwrite the excess.
        while separators and fields <= width:
            for step in range(_BOUNDS_AT_ONCE):
                store64(bounds, 8 * (slot + step), at + lowest_bit(separators))
                separators &= separators - 1
            slot += _BOUNDS_AT_ONCE
        if line_feeds:
            end = at + lowest_bit(line_feeds)
            has_cr = end > start and load8(text, end - 1) == CR
            store64(bounds, 8 * (base + width), end - has_cr)
            return end + 1, fields == width, unusual == has_cr
    return len(text), False, False


@compiled
def is_blank(text: Bytes, start: int) -> bool:
    return load8(text, start + (load8(text, start) == CR)) == LF


@compiled
def line_starts(starts: Array, text: Bytes, keep_blank: bool) -> int:
    size, count, start = len(text) - PADDING, 0, 0
    for at in range(0, size, MASK_BYTES):
        line_feeds = bytes_equal(text, at, LF)
        while line_feeds and start < size:
            if keep_blank or not is_blank(text, start):
                if count < len(starts):
                    starts[count] = start
                count += 1
            start = at + lowest_bit(line_feeds) + 1
            line_feeds &= line_feeds - 1
    return count


@compiled
def _integer(text: Bytes, start: int, length: int) -> tuple[int, bool]:
    negative = load8(text, start) == MINUS
    digits = length - negative
    if digits <= 8:
        # Add up neighbouring digits, then pairs, then fours.
        value = (load64(text, start + negative) << ((64 - 8 * digits) & 63)) & 0x0F0F0F0F0F0F0F0F
        value = shift_right(value * (1 + (10 << 8)), 8) & 0x00FF00FF00FF00FF
        value = shift_right(value * (1 + (100 << 16)), 16) & 0x0000FFFF0000FFFF
        value = shift_right(value * (1 + (10000 << 32)), 32)
    else:
        unsigned = np.uint64(0)
        for at in range(start + negative, start + length):
            unsigned = unsigned * np.uint64(10) + np.uint64(load8(text, at) & 15)
        value = np.int64(unsigned)  # type: ignore[assignment]
    last = load8(text, start + max(length - 1, 0))
    present = (length > 0) & (last >= ZERO) & (last <= ZERO + 9)
    return ((value ^ -int(negative)) + negative) * present, present


@compiled
def split_fields(targets: Array, text: Bytes, starts: Array, separator: int, first: int, last: int) -> None:
    width, count = len(targets), len(starts)
    bounds, tile_lines = new_tile(width)
    for top in range(first, last, tile_lines):
        lines = min(tile_lines, last - top)
        for line in range(lines):
            base = line * (width + 1)
            if not split_line(text, starts[top + line], separator, bounds, base, width)[1]:
                bounds[base : base + width + 1] = -1  # Fields of negative length, which are null.
        for field in range(width):
            if not targets[field, 0]:
                continue
            values = bytes_at(targets[field, 0], 8 * count)
            lengths = bytes_at(targets[field, 1], 8 * count)
            valid = bytes_at(targets[field, 2], count)
            is_text, has_valid = targets[field, 1] != 0, targets[field, 2] != 0
            for line in range(lines):
                start, length = field_at(bounds, line * (width + 1) + field)
                if is_text:
                    value, present = start, length > 0
                    store64(lengths, 8 * (top + line), max(length, 0))
                else:
                    value, present = _integer(text, start, length)
                store64(values, 8 * (top + line), value)
                if has_valid:
                    store8(valid, top + line, present)
