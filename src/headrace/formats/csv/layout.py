"""The start of a file: whether it is delimited text at all, its separator, its names and its first row."""

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from headrace.errors import HeadraceError
from headrace.formats.csv import records
from headrace.formats.csv.problems import malformed
from headrace.formats.csv.separators import sniff_separator
from headrace.formats.files import InputFile
from headrace.kernels.cpu.fields import LF, PADDING
from headrace.kernels.cpu.primitives import Bytes

_HEAD_BYTES = 1 << 16
_BLANK_LINES = re.compile(rb"(?:\r?\n)*+")
_NUMBER_OR_EMPTY = re.compile(r"(?:-?\d+(?:\.\d+)?)?")
_OTHER_FORMATS = {
    rb"\x1f\x8b": "is compressed with gzip. Decompress it first.",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd. Decompress it first.",
    rb"BZh\d1AY&SY": "is compressed with bzip2. Decompress it first.",
    rb"\xfd7zXZ": "is compressed with xz. Decompress it first.",
    rb"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV.",
    rb"PAR1\x15": "is Parquet, not CSV. Give it a name that ends in .parquet.",
    rb"\xff\xfe|\xfe\xff": "is UTF-16 or UTF-32. Save it as UTF-8.",
    rb'(?:\xef\xbb\xbf)?\s*+(?:\[\s*+)?\{\s*+"[^"\n]*+"\s*+:': "is JSON. Convert it to CSV or Parquet.",
}


@dataclass(frozen=True)
class Layout:
    """The rows of `file` start at byte `start`, on line `first_line`, with `names` in this order."""

    file: InputFile
    separator: str
    names: tuple[str, ...]
    start: int
    first_line: int


def read_layout(file: InputFile, names: Sequence[str] | None, sep: str | None) -> Layout | None:
    """The layout, or None if the file has nothing but blank lines."""
    size = _HEAD_BYTES
    while True:
        head = file.read(0, size).tobytes()
        _refuse_other_formats(file, head)
        is_whole = size >= file.size
        bom = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        blank = _BLANK_LINES.match(head, bom)
        assert blank
        start, line = blank.end(), 1 + blank[0].count(LF)
        if is_whole and start == len(head):
            return None
        # A line that is cut short could end in the middle of a character.
        lines = head[start:] + b"\n" if is_whole else head[start : head.rfind(LF) + 1]
        separator = sep or sniff_separator(lines.decode(errors="replace"), len(names) if names else None)
        text = np.frombuffer(bytearray(lines + bytes(PADDING)), np.uint8)
        problem, _, width, breaks, _ = records.split_record(
            text, 0, ord(separator), np.empty(1, np.int64), 0, 0
        )
        if problem == records.WRONG_WIDTH:  # As any finished record is, when no fields are expected.
            break
        if problem != records.UNFINISHED or is_whole or size >= records.MAX_RECORD_BYTES:
            raise malformed(file, line + breaks, problem, width, names or ())
        size = min(8 * size, records.MAX_RECORD_BYTES)

    fields, length, breaks = _first_record(text, separator, width)
    if names is None:
        _check_header(file, line, fields)
        return Layout(file, separator, fields, start + length, line + breaks)
    _check_first_row(file, line, fields, names, separator)
    return Layout(file, separator, tuple(names), bom, 1)


def repeated_name(names: Sequence[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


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
    if (name := repeated_name(header)) is not None:
        raise HeadraceError(
            f"{file}, line {line}: the header names two columns {name!r}. Rename one, or remove any title "
            f"above the header. {no_header}"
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
