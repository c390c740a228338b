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
def gather_column(words: Array, lengths: Array, text: Bytes, bounds: Array, column: int, width: int) -> None:
    """The first eight bytes and the length of a column's fields, side by side for a vectorised loop."""
    for line in range(len(words)):
        start, lengths[line] = field_at(bounds, line * (width + 1) + column)
        words[line] = load64(text, start)


@compiled
def _short_integer(word: int, length: int) -> tuple[int, bool]:
    # With the field in the top bytes, add up neighbouring digits, then pairs, then fours.
    negative = word & 0xFF == MINUS
    aligned = (word ^ negative * MINUS) << ((64 - 8 * length) & 63)
    present = (length > 0) & (aligned >> 56 >= ZERO) & (aligned >> 56 <= ZERO + 9)
    value = ((aligned & 0x0F0F0F0F0F0F0F0F) * (1 + (10 << 8))) >> 8 & 0x00FF00FF00FF00FF
    value = (value * (1 + (100 << 16))) >> 16 & 0x0000FFFF0000FFFF
    value = (value * (1 + (10000 << 32))) >> 32
    return (-value if negative else value) * present, present


@compiled
def _long_integer(text: Bytes, start: int, length: int) -> int:
    negative = load8(text, start) == MINUS
    value = np.uint64(0)  # Unsigned, so that it may wrap.
    for at in range(start + negative, start + length):
        value = value * np.uint64(10) + np.uint64(load8(text, at) & 15)
    return int(np.int64(np.uint64(0) - value if negative else value))


@compiled
def split_fields(targets: Array, text: Bytes, starts: Array, separator: int, first: int, last: int) -> None:
    width = len(targets)
    bounds, tile_lines = new_tile(width)
    words, lengths = np.empty(tile_lines, np.int64), np.empty(tile_lines, np.int64)
    unwanted = np.empty(tile_lines, np.uint8)
    for top in range(first, last, tile_lines):
        lines = min(tile_lines, last - top)
        for line in range(lines):
            base = line * (width + 1)
            if not split_line(text, starts[top + line], separator, bounds, base, width)[1]:
                bounds[base : base + width + 1] = -1  # Fields of negative length, which are null.
        for column in range(width):
            values_at, lengths_at, valid_at = targets[column, 0], targets[column, 1], targets[column, 2]
            if not values_at:
                continue
            values = bytes_at(values_at + 8 * top, 8 * lines)
            valid = bytes_at(valid_at + top, lines) if valid_at else unwanted
            if lengths_at:
                text_lengths = bytes_at(lengths_at + 8 * top, 8 * lines)
                for line in range(lines):
                    start, length = field_at(bounds, line * (width + 1) + column)
                    store64(values, 8 * line, start)
                    store64(text_lengths, 8 * line, max(length, 0))
                    valid[line] = length > 0
                continue
            gather_column(words[:lines], lengths, text, bounds, column, width)
            longest = 0
            for line in range(lines):
                value, valid[line] = _short_integer(words[line], lengths[line])
                store64(values, 8 * line, value)
                longest = max(longest, lengths[line])
            for line in range(lines if longest > 8 else 0):
                start, length = field_at(bounds, line * (width + 1) + column)
                if length > 8:
                    store64(values, 8 * line, _long_integer(text, start, length))
                    valid[line] = ZERO <= load8(text, start + length - 1) <= ZERO + 9
