"""The layout of a CSV file: its separator, the names of its columns, and where its rows start."""

import codecs
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from headrace.errors import HeadraceError, repeated_name
from headrace.io.files import InputFile
from headrace.io.text import limits
from headrace.io.text.csv import records
from headrace.io.text.csv.records import malformed
from headrace.io.text.csv.titles import sniff_separator, title_lines
from headrace.io.text.options import TextOptions
from headrace.kernels.cpu.fields import LF, PADDING
from headrace.kernels.cpu.primitives import Bytes

_log = logging.getLogger(__name__)

_HEAD_BYTES, _SNIFFED_BYTES = 1 << 16, 1 << 22
_BLANK_LINES = re.compile(rb"(?:\r?\n)*+")
_NUMBER_OR_EMPTY = re.compile(r"(?:-?\d+(?:\.\d+)?)?")
_OTHER_FORMATS = {
    rb"\xfd7zXZ": "is compressed with xz. Decompress it first.",
    rb"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV.",
    rb"PAR1\x15": "is Parquet, not CSV. Give it a name that ends in .parquet.",
    rb'(?:\xef\xbb\xbf)?\s*+\[\s*+\{\s*+"[^"\n]*+"\s*+:': "is one JSON array. Save it as JSON Lines.",
}


@dataclass(frozen=True)
class CsvLayout:
    """The rows of `file` start at byte `start`, on line `first_line`, with `names` in this order."""

    file: InputFile
    separator: str
    names: tuple[str, ...]
    start: int
    first_line: int


def read_layout(file: InputFile, options: TextOptions) -> CsvLayout | None:
    """The layout, or None if the file has nothing but blank lines."""
    names, sep, size = options.names, options.sep, _HEAD_BYTES
    while True:
        head = file.read(0, size).tobytes()
        _refuse_other_formats(file, head)
        is_whole = size >= file.size
        bom = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        skipped = options.skip_lines or 0
        if options.skip_lines is None and names is None:
            first_lines = head[bom:_HEAD_BYTES].decode(errors="replace") + "\n" * (file.size <= _HEAD_BYTES)
            skipped = title_lines(first_lines, sep)
        blank = _BLANK_LINES.match(head, _after_lines(head, bom, skipped))
        assert blank
        start, line = blank.end(), 1 + skipped + blank[0].count(LF)
        if is_whole and start == len(head):
            return None
        # A line that is cut short could end in the middle of a character.
        lines = head[start:] + b"\n" if is_whole else head[start : head.rfind(LF) + 1]
        first_lines = lines[:_SNIFFED_BYTES].decode(errors="replace")
        separator = sep or sniff_separator(first_lines, len(names) if names else None)
        text = np.frombuffer(bytearray(lines + bytes(PADDING)), np.uint8)
        problem, _, width, breaks, _ = records.split_record(
            text, 0, ord(separator), np.empty(1, np.int64), 0, 0
        )
        if problem == records.WRONG_WIDTH:  # As any finished record is, when no fields are expected.
            break
        if problem != records.UNFINISHED or is_whole or size >= limits.MAX_LINE_BYTES:
            raise malformed(file, line + breaks, problem, width, names or ())
        size = min(8 * size, limits.MAX_LINE_BYTES)

    limits.check_columns(file, width)
    fields, length, breaks = _first_record(text, separator, width)
    if names is None:
        header = [field.strip() for field in fields]
        _check_header(file, line, header)
        if skipped and options.skip_lines is None:
            _log.info("The header of %s is on line %s, and the title above it is skipped.", file, line)
        named = tuple(name or f"column {number}" for number, name in enumerate(header, 1))
        return CsvLayout(file, separator, named, start + length, line + breaks)
    _check_first_row(file, line, fields, names, separator)
    return CsvLayout(file, separator, tuple(names), blank.start(), 1 + skipped)


def _after_lines(head: bytes, start: int, count: int) -> int:
    """Where the lines that follow so many begin, or the end of `head`."""
    for _ in range(min(count, len(head))):
        start = head.find(LF, start) + 1 or len(head)
    return start


def _refuse_other_formats(file: InputFile, head: bytes) -> None:
    for signature, advice in _OTHER_FORMATS.items():
        if re.match(signature, head):
            raise HeadraceError(f"{file} {advice}")


def _first_record(text: Bytes, separator: str, width: int) -> tuple[tuple[str, ...], int, int]:
    """Its fields, its length and its line breaks."""
    bounds = np.empty(width + 1, np.int64)
    _, length, _, breaks, _ = records.split_record(text, 0, ord(separator), bounds, 0, width)
    fields = [text[before + 1 : stop].tobytes().decode() for before, stop in pairwise(bounds)]
    unquoted = tuple(field[1:-1].replace('""', '"') if field.startswith('"') else field for field in fields)
    return unquoted, length, breaks


def _check_header(file: InputFile, line: int, header: Sequence[str]) -> None:
    no_header = "If the file has no header, name its columns with names=[...] (--names)."
    if (name := repeated_name(filter(None, header))) is not None:
        raise HeadraceError(
            f"{file}, line {line}: the header names two columns {name!r}. Rename one, or pass over a title "
            f"with skip_lines (--skip-lines). {no_header}"
        )
    # pandas numbers the columns that have no names.
    is_numbering = list(header) == [str(position) for position in range(len(header))]
    if all(map(_NUMBER_OR_EMPTY.fullmatch, header)) and not is_numbering:
        raise HeadraceError(f"{file}, line {line} holds numbers where a header should be. {no_header}")


def _check_first_row(
    file: InputFile, line: int, fields: Sequence[str], names: Sequence[str], separator: str
) -> None:
    if len(fields) != len(names):
        raise HeadraceError(
            f"{file}, line {line} has {len(fields)} field{'s' * (len(fields) != 1)} separated by "
            f"{separator!r}, but names has {len(names)}. Give one name for each field, or the right sep."
        )
    if set(fields) == set(names):
        raise HeadraceError(
            f"{file}, line {line} is a header, but names is for files that have none. Leave names out."
        )
