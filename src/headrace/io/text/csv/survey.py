"""The survey: one pass over CSV files, on all cores, that validates them and cuts them into blocks.

A block holds the records that start in one stretch of a file, so the cut depends on the bytes alone.
Its first record is guessed to follow the stretch's first line break. The guess is wrong if that break
is inside quotes; then the block before ends elsewhere, and the stretch is scanned again from there.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headrace.errors import HeadraceError
from headrace.io.text import limits
from headrace.io.text.csv import records
from headrace.io.text.csv.layout import CsvLayout
from headrace.io.text.csv.records import FINE, WRONG_WIDTH, after_spaces, malformed, split_record, wrong_width
from headrace.io.text.source import surveyed
from headrace.io.text.value_kinds import (
    EMPTY,
    TEXT,
    TEXT_NULL,
    UNDECIDED,
    is_text_null,
    kind_of,
    short_integer_kind,
)
from headrace.kernels.cpu.fields import (
    CR,
    LF,
    PADDING,
    field_at,
    gather_column,
    is_blank,
    new_tile,
    split_line,
)
from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load8, load64, mix

BLOCK_BYTES = 4 << 20

# Read past a stretch, for the end of its last record.
_OVERHANG_BYTES = 1 << 14

# Lines that are allowed but odd: one of only spaces, one of only separators, and one whose quotes join rows.
SPACES, SEPARATORS, JOINED_ROWS = _ODDITIES = range(3)


@dataclass(frozen=True, eq=False, slots=True)
class Block:
    """`size` bytes from `start` on, which count the line feed that a file's last line may lack."""

    layout: CsvLayout
    start: int
    size: int
    first_line: int
    rows: int
    has_quotes: bool
    checksum: int
    kinds: Array
    """The kinds of each column, in the file's order."""
    sizes: Array
    """The bytes of each column."""
    odd_lines: Array
    """For each oddity, how many lines come before the first that has it, or -1."""

    def read_into(self, target: Bytes) -> None:
        if self.odd_lines[SPACES] < 0:
            _read_lines(self.layout, self.start, target[: self.size])
        else:
            target[: self.size] = self._up_to(self.rows)[0][: self.size]

    def line_of(self, row: int) -> int:
        return self.first_line + self._up_to(row)[2]

    def first_rows(self, rows: int) -> "Block":
        return self if rows >= self.rows else replace(self, size=self._up_to(rows)[1], rows=rows)

    def _up_to(self, row: int) -> tuple[Bytes, int, int]:
        text = np.zeros(self.size + PADDING, np.uint8)
        _read_lines(self.layout, self.start, text[: self.size])
        return text, *records.find_row(
            text, self.size, ord(self.layout.separator), len(self.layout.names), row
        )


class _Stretch(NamedTuple):
    layout: CsvLayout
    start: int
    stop: int


class _Scan(NamedTuple):
    start: int
    stop: int
    problem: int
    fields: int
    lines: int
    rows: int
    has_quotes: bool
    checksum: int
    kinds: Array
    sizes: Array
    odd_lines: Array


def survey(layouts: Sequence[CsvLayout], block_bytes: int) -> list[Block]:
    """The blocks that have rows, in order. Raises for the first malformed record."""
    stretches = [
        _Stretch(layout, start, min(start + block_bytes, layout.file.size))
        for layout in layouts
        for start in range(layout.start, layout.file.size, block_bytes)
    ]
    scanner = _Scanner()
    how = [block_bytes, [(each.start, each.separator, len(each.names)) for each in layouts]]
    scans = surveyed([each.file for each in layouts], how, scanner.scan, stretches)
    blocks = []
    position = line = 0
    for stretch, scan in zip(stretches, scans, strict=True):
        layout = stretch.layout
        if stretch.start == layout.start:
            position, line = layout.start, layout.first_line
        if position >= stretch.stop:
            continue
        if scan.start != position:
            scan = scanner.scan(stretch._replace(start=position), is_at_record=True)
        if scan.problem != FINE:
            raise _error(layout, line + scan.lines, scan)
        if scan.rows:
            facts = scan.rows, scan.has_quotes, scan.checksum, scan.kinds, scan.sizes, scan.odd_lines
            blocks.append(Block(layout, position, scan.stop - position, line, *facts))
        position, line = scan.stop, line + scan.lines
    return blocks


class _Scanner(threading.local):
    """Each thread keeps its buffer, because fresh pages cost as much as the scan."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def scan(self, stretch: _Stretch, *, is_at_record: bool = False) -> _Scan:
        layout, start, stop = stretch
        is_guess = not is_at_record and start != layout.start
        origin = start - is_guess
        overhang = _OVERHANG_BYTES
        while True:
            end = min(stop + overhang, layout.file.size + 1)
            text = self._read(layout, origin, end - origin)
            first = _after_line_feed(text, stop - origin) if is_guess else 0
            kinds, sizes = np.zeros((2, len(layout.names)), np.int64)
            odd_lines = np.full(len(_ODDITIES), -1, np.int64)
            problem, at, fields, lines, rows, has_quotes = _scan_records(
                text, first, stop - origin, ord(layout.separator), kinds, sizes, odd_lines
            )
            # Within a character's length of the end, the verdict may rest on bytes that were not read.
            if end > layout.file.size or origin + at + 4 < end:
                break
            if overhang >= limits.MAX_LINE_BYTES:
                problem = records.UNFINISHED
                break
            overhang = min(16 * overhang, limits.MAX_LINE_BYTES)
        digest = _checksum(text[first:at])
        return _Scan(
            origin + first,
            origin + at,
            problem,
            fields,
            lines,
            rows,
            has_quotes,
            digest,
            kinds,
            sizes,
            odd_lines,
        )

    def _read(self, layout: CsvLayout, start: int, size: int) -> Bytes:
        if len(self._buffer) < size + PADDING:
            self._buffer = np.empty(size + PADDING + 1, np.uint8)
        _read_lines(layout, start, self._buffer[:size])
        return self._buffer[: size + PADDING]


def _read_lines(layout: CsvLayout, start: int, target: Bytes) -> None:
    """Read as if a line feed followed the file."""
    file = layout.file
    with file.open() as read_into:
        read_into(start, target[: file.size - start])
    if start + len(target) > file.size:
        target[-1] = LF


def _error(layout: CsvLayout, line: int, scan: _Scan) -> HeadraceError:
    if scan.problem == WRONG_WIDTH:
        return wrong_width(
            layout.file, line, scan.fields, layout.names, layout.dialect.sep, has_quotes=scan.has_quotes
        )
    return malformed(layout.file, line, scan.problem, scan.fields, layout.names)


@compiled
def _after_line_feed(text: Bytes, stop: int) -> int:
    """The position after the first LF, or `stop` if none comes before it."""
    for at in range(stop):
        if load8(text, at) == LF:
            return at + 1
    return stop


@compiled
def _scan_records(
    text: Bytes, at: int, stop: int, separator: int, kinds: Array, sizes: Array, odd_lines: Array
) -> tuple[int, int, int, int, int, bool]:
    """Validate the records that start from `at` to `stop`, and add to each column's kinds and bytes.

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
                if problem == WRONG_WIDTH and after_spaces(text, at) > at:
                    _note_line(odd_lines, SPACES, lines)
                    at, lines = after_spaces(text, at), lines + 1
                    continue
                if problem != FINE:
                    return problem, end, fields, lines + breaks, rows, quoted
                if breaks > 1 and has_width and _are_rows(text, at, end, separator, width):
                    _note_line(odd_lines, JOINED_ROWS, lines)
                any_quoted |= quoted
            if end - at <= width + 1 and width > 1 and end - at == width + (load8(text, end - 2) == CR):
                _note_line(odd_lines, SEPARATORS, lines)
            at, lines, filled = end, lines + breaks, filled + 1
        _note_kinds(text, bounds, words[:filled], lengths, kinds)
        _note_lengths(text, bounds, filled, kinds, sizes)
        rows += filled
    return FINE, at, width, lines, rows, any_quoted


@compiled
def _note_line(odd_lines: Array, oddity: int, lines: int) -> None:
    if odd_lines[oddity] < 0:
        odd_lines[oddity] = lines


@compiled
def _are_rows(text: Bytes, start: int, stop: int, separator: int, width: int) -> bool:
    """Whether each line that is not blank has `width` fields, if quotes are taken for ordinary bytes."""
    fields = 1
    for at in range(start, stop):
        fields += load8(text, at) == separator
        if load8(text, at) == LF:
            if fields != width and at - start > 1:
                return False
            fields, start = 1, at + 1
    return True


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
def _checksum(text: Bytes) -> int:
    total, words = 0, len(text) // 8
    for word in range(words):
        total ^= mix(load64(text, 8 * word) ^ word * 0x2545F4914F6CDD1D)
    for at in range(8 * words, len(text)):
        total = mix(total ^ load8(text, at))
    return total
