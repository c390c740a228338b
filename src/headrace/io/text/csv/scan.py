"""The compiled loop of the survey, over one block.

Numba's cache notices changes to this file only: after editing what it calls, delete `*.nbi`.
"""

import numpy as np

from headrace.io.text.csv.classifying import is_text_null, kind_of, short_integer_kind
from headrace.io.text.csv.kinds import EMPTY, TEXT, TEXT_NULL, UNDECIDED
from headrace.io.text.csv.records import FINE, split_record
from headrace.kernels.cpu.fields import CR, LF, field_at, gather_column, is_blank, new_tile, split_line
from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load8, load64, mix


@compiled
def after_line_feed(text: Bytes, stop: int) -> int:
    """The position after the first LF, or `stop` if none comes before it."""
    for at in range(stop):
        if load8(text, at) == LF:
            return at + 1
    return stop


@compiled
def scan_records(
    text: Bytes, at: int, stop: int, separator: int, kinds: Array, sizes: Array
) -> tuple[int, int, int, int, int, bool]:
    """Check the records that start from `at` to `stop`, and add to each column's kinds and bytes.

    Returns a problem or FINE, and how far it got: the position, the fields begun in the last record,
    the line breaks passed, the rows, and whether a field was quoted.
    """
    width = len(kinds)
    bounds, tile_rows = new_tile(width)
    words, lengths = np.empty(tile_rows, np.int64), np.empty(tile_rows, np.int64)
    lines = rows = 0
    any_quoted = False
    while at < stop:
        filled = 0
        while filled < tile_rows and at < stop:
            if width > 1 and is_blank(text, at):
                at, lines = at + 1 + (load8(text, at) == CR), lines + 1
                continue
            base = filled * (width + 1)
            end, has_width, is_plain = split_line(text, at, separator, bounds, base, width)
            breaks = 1
            if not (has_width and is_plain):
                problem, end, fields, breaks, quoted = split_record(text, at, separator, bounds, base, width)
                if problem != FINE:
                    return problem, end, fields, lines + breaks, rows, any_quoted
                any_quoted |= quoted
            at, lines, filled = end, lines + breaks, filled + 1
        _note_kinds(text, bounds, words[:filled], lengths, kinds)
        _note_lengths(text, bounds, filled, kinds, sizes)
        rows += filled
    return FINE, at, width, lines, rows, any_quoted


@compiled
def _note_lengths(text: Bytes, bounds: Array, rows: int, kinds: Array, sizes: Array) -> None:
    for row in range(rows):
        for column in range(len(kinds)):
            start, length = field_at(bounds, row * (len(kinds) + 1) + column)
            kinds[column] |= EMPTY * (length == 0)
            if kinds[column] & TEXT and np.uint64(length - 2) <= 4 and is_text_null(text, start, length):
                kinds[column] |= TEXT_NULL
            sizes[column] += length


@compiled
def _note_kinds(text: Bytes, bounds: Array, words: Array, lengths: Array, kinds: Array) -> None:
    width = len(kinds)
    for column in range(width):
        seen = kinds[column]
        if seen & TEXT:  # Nothing can change its type now.
            continue
        gather_column(words, lengths, text, bounds, column, width)
        for row in range(len(words)):
            seen |= short_integer_kind(words[row], lengths[row])
        for row in range(len(words) if seen & UNDECIDED else 0):
            start, length = field_at(bounds, row * (width + 1) + column)
            seen |= kind_of(text, start, start + length)
        kinds[column] = seen & ~UNDECIDED


@compiled
def checksum(text: Bytes) -> int:
    total, words = 0, len(text) // 8
    for word in range(words):
        total ^= mix(load64(text, 8 * word) ^ word * 0x2545F4914F6CDD1D)
    for at in range(8 * words, len(text)):
        total = mix(total ^ load8(text, at))
    return total
