"""The layout of a CSV file: its dialect, the names of its columns, and where its rows start."""

import codecs
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from headrace.errors import HeadraceError, repeated_name
from headrace.io.files import InputFile
from headrace.io.text import limits
from headrace.io.text.csv import records
from headrace.io.text.csv.dialect import Dialect, in_standard_grammar, sniff_dialect, sniff_separator
from headrace.io.text.csv.titles import MAX_TITLE_LINES, VALUE, first_records, is_padded, title_lines
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import TextSettings
from headrace.io.text.unpacking import Unpacker
from headrace.kernels.cpu.fields import LF, PADDING

_log = logging.getLogger(__name__)

_EDGE_BYTES, _HEAD_BYTES, _SNIFFED_BYTES = 1 << 12, 1 << 16, 1 << 22
_TOTAL = re.compile(r"(?i)(?:grand )?(?:totals?|sum):?")
_BLANK_LINES = re.compile(rb"(?: *+\r?\n)*+(?: *+\Z)?")
_NUMBER_OR_EMPTY = re.compile(r"(?:-?\d+(?:\.\d+)?)?")
# What pandas calls its own index when it reads that back.
_INDEX = re.compile(r"Unnamed: 0(?:\.\d+)?")
_NAME = r'"?[a-z]\w*"?'
_NO_HEADER = "If the file has no header, name its columns with names=[...] (--names)."
_OTHER_FORMATS = {
    rb"\xfd7zXZ": "is compressed with xz. Decompress it first.",
    rb"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV.",
    rb"\x04\x22\x4d\x18": "is compressed with LZ4. Decompress it first.",
    rb"\xd0\xcf\x11\xe0": "is an Excel workbook. Save it as CSV.",
    rb"(?s)ORC.*\0": "is in the ORC format, which Headrace does not read. Save it as Parquet.",
    rb"Obj\x01": "is in the Avro format, which Headrace does not read. Save it as Parquet.",
    rb"ARROW1\0": "is an Arrow or Feather file. Save it as Parquet, or pass its table from pyarrow.",
    rb"SQLite format 3\0": "is an SQLite database. Export its table as CSV or Parquet.",
    rb"(?i)\s*+<(?:!doctype html|html\b|\?xml )": "is HTML or XML, as a failed download may be. Give CSV.",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the file itself with git lfs pull.",
    rb"\[\s*+\[\s*+[-\d\"]": "is JSON whose rows are arrays. Save an object for each row.",
    rb"\[?\{'[^'\n]*+': ": "holds Python's dictionaries, which are not JSON. Write each with json.dumps.",
    rb"PAR1\x15": "is Parquet, not CSV. Give it a name that ends in .parquet.",
    rb'(?:(?://|#|```).*+\n\s*+)++\[?\s*+\{\s*+"[^"\n]*+"\s*+:': (
        "is JSON under a comment or a code fence, which JSON does not allow. Delete every such line."
    ),
    rb"```\w*\r?\n": "starts with a code fence. Delete that line, and the one that closes it.",
}


@dataclass(frozen=True)
class CsvLayout:
    """The rows of `file` start at byte `start`, on line `first_line`, with `names` in this order.

    `file` is in the standard grammar, so it is a copy if the user's file has another dialect.
    """

    file: InputFile
    dialect: Dialect
    names: tuple[str, ...]
    start: int
    first_line: int
    has_header: bool
    skipped: tuple[str, ...]
    """The lines above the header or the first row."""
    is_trimmed: bool
    """False where fields are still padded with spaces, since the first rows hold only numbers."""
    row_numbers: frozenset[str] = frozenset()
    """The columns in which pandas or R saved an index without a name."""
    has_found_title: bool = False
    """Whether the skipped lines were taken for a title without the user's word."""

    @property
    def separator(self) -> str:
        return self.dialect.delimiter

    def settings(self, others: TextSettings) -> TextSettings:
        return replace(
            others,
            **self.dialect._asdict(),
            names=None if self.has_header else self.names,
            skip_lines=len(self.skipped),
            skipped_checksum=_checksum(self.skipped[-1]) if self.skipped else None,
        )


def read_layout(
    file: InputFile, options: TextOptions, remembered: TextSettings, unpacker: Unpacker, *, has_text: bool
) -> CsvLayout | None:
    """The layout, or None if the file has nothing but blank lines.

    Spaces do numbers no harm, so a file of numbers is not rewritten to drop them unless `has_text`.
    """
    head = file.read(0, _HEAD_BYTES).tobytes()
    for signature, advice in _OTHER_FORMATS.items():
        if re.match(signature, head):
            raise HeadraceError(f"{file} {advice}")
    first_lines = head.decode("utf-8-sig", "replace") + "\n" * (file.size <= _HEAD_BYTES)
    given, options = options, _with_remembered_header(options, remembered, first_lines)
    skipped = options.skip_lines or 0
    if options.skip_lines is None and options.names is None:
        skipped = title_lines(first_lines, options.sep)

    head, after_skipped, start = _head(file, skipped)
    if start == file.size:
        return None
    line = 1 + head.count(LF, 0, start)
    lines = head[start:] + b"\n" if len(head) == file.size else head[start : head.rfind(LF) + 1]
    first_lines = lines[:_SNIFFED_BYTES].decode(errors="replace")
    dialect = sniff_dialect(first_lines, options, remembered)
    is_trimmed = has_text or not _has_only_padded_numbers(first_lines, dialect)
    if is_trimmed and not dialect.is_standard:
        file = unpacker.copy(file, in_standard_grammar(file, start, line, dialect))

    fields, length, breaks = _first_record(file, start, line, dialect.delimiter, options.names or ())
    above = tuple(head[:after_skipped].decode("utf-8-sig", "replace").split("\n")[:-1])
    if options.names is not None:
        _check_first_row(file, line, fields, options.names, dialect.sep, is_remembered=given.names is None)
        return CsvLayout(
            file, dialect, tuple(options.names), after_skipped, 1 + skipped, False, above, is_trimmed
        )
    header = [field.strip() for field in fields]
    _check_header(file, line, header)
    if skipped and given.skip_lines is None:
        _log.info("The header of %s is on line %s, and the title above it is skipped.", file, line)
    names = tuple(name or f"column {number}" for number, name in enumerate(header, 1))
    indexes = frozenset(filter(_INDEX.fullmatch, names)) | frozenset(names[: not header[0]])
    return CsvLayout(
        file,
        dialect,
        names,
        start + length,
        line + breaks,
        True,
        above,
        is_trimmed,
        indexes,
        options.skip_lines is None,
    )


def layout_warnings(layout: CsvLayout) -> Iterator[str]:
    """For a header that may well be a row, and for rows that may well be a spreadsheet's units or totals."""
    file, header_line = layout.file, layout.first_line - 1
    values = [name for name in layout.names if VALUE.fullmatch(name)]
    if layout.has_header and values and layout.names[0] != "0":
        yield (
            f"{file}, line {header_line} is taken for the header, although {values[0]!r} looks like a value. "
            + _NO_HEADER
        )
    sep = re.escape(layout.dialect.sep)
    if (
        layout.has_found_title
        and layout.skipped
        and re.fullmatch(rf"{_NAME}(?:{sep} ?{_NAME})*\r?", layout.skipped[0])
    ):
        yield (
            f"{file}, line 1 is skipped as a title, and line {header_line} is taken for the header. "
            f"If that is right, give skip_lines={len(layout.skipped)} (--skip-lines). If not, give each row "
            "one field for each name."
        )
    if len(layout.names) == 1:
        return
    top, bottom = (
        file.read(start, _EDGE_BYTES).tobytes().decode(errors="replace")
        for start in (layout.start, max(layout.start, file.size - _EDGE_BYTES))
    )
    [first, *_] = first_records(top.partition("\n")[0], layout.separator) or [[]]
    if "-" in first and set(first) <= {"", "-"}:
        yield (
            f"{file}, line {layout.first_line} has only dashes, and is read as a row of nulls. "
            "Delete it if it is not a row."
        )
    last = bottom.rstrip().rpartition("\n")[2].partition(layout.separator)[0].strip('"')
    if _TOTAL.fullmatch(last):
        yield f"The last line of {file} starts with {last!r}, and is read as a row. Delete any totals."


def _with_remembered_header(options: TextOptions, remembered: TextSettings, head: str) -> TextOptions:
    """With the remembered `names` and `skip_lines`, as far as the first lines agree with them."""
    count = remembered.skip_lines
    if not (count or remembered.names):
        return options
    lines = head.split("\n")[: max(count + 1, MAX_TITLE_LINES)]
    sep = options.sep or remembered.sep or ","
    sep = sep if sep in head else sniff_separator(head)
    rows = [(first_records(line, sep) or [[]])[0] for line in lines]
    names = options.names or remembered.names
    if 0 < count < len(lines) and _checksum(lines[count - 1]) == remembered.skipped_checksum:
        skipped: int | None = count
    elif options.names is None and (at := _header_among(rows, remembered)) is not None:
        names, skipped = None, at if count else None
    else:
        has_title = names and all(len(row) != len(names) or is_padded(row) for row in rows[:count])
        skipped = count if has_title else None
    return replace(
        options, names=names, skip_lines=skipped if options.skip_lines is None else options.skip_lines
    )


def _header_among(rows: Sequence[Sequence[str]], remembered: TextSettings) -> int | None:
    for number, row in enumerate(rows):
        known = [field for field in row if field.strip() in remembered.columns]
        if 2 * len(known) > min(len(row), len(remembered.columns)):
            return number
    return None


def _checksum(line: str) -> int:
    return zlib.crc32(line.rstrip("\r").encode())


def _head(file: InputFile, skipped: int) -> tuple[bytes, int, int]:
    """Enough bytes for one more line, where the skipped lines end, and where the blank ones after them do."""
    size = _HEAD_BYTES
    while True:
        head = file.read(0, size).tobytes()
        end = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        for _ in range(min(skipped, len(head))):
            end = head.find(LF, end) + 1 or len(head)
        blank = _BLANK_LINES.match(head, end)
        assert blank
        if size >= min(file.size, limits.MAX_LINE_BYTES) or head.find(LF, blank.end()) >= 0:
            return head, end, blank.end()
        size = min(8 * size, limits.MAX_LINE_BYTES)


def _has_only_padded_numbers(lines: str, dialect: Dialect) -> bool:
    if not (dialect.trim_spaces and dialect._replace(trim_spaces=False).is_standard) or '"' in lines:
        return False
    return bool(re.fullmatch(rf"[-+\d\s.:/eETZ{re.escape(dialect.sep)}]*", lines.partition("\n")[2]))


def _first_record(
    file: InputFile, start: int, line: int, separator: str, names: Sequence[str]
) -> tuple[list[str], int, int]:
    """Its fields, its length and its line breaks."""
    size = _HEAD_BYTES
    while True:
        head, is_whole = file.read(start, size).tobytes(), start + size >= file.size
        # A line that is cut short could end in the middle of a character.
        lines = head + b"\n" if is_whole else head[: head.rfind(LF) + 1]
        text = np.frombuffer(bytearray(lines + bytes(PADDING)), np.uint8)
        problem, _, width, breaks, _ = records.split_record(
            text, 0, ord(separator), np.empty(1, np.int64), 0, 0
        )
        if problem == records.WRONG_WIDTH:  # As any finished record is, when no fields are expected.
            break
        if problem != records.UNFINISHED or is_whole or size >= limits.MAX_LINE_BYTES:
            raise records.malformed(file, line + breaks, problem, width, names)
        size = min(8 * size, limits.MAX_LINE_BYTES)
    limits.check_columns(file, width)
    bounds = np.empty(width + 1, np.int64)
    _, length, _, breaks, _ = records.split_record(text, 0, ord(separator), bounds, 0, width)
    fields = [text[before + 1 : stop].tobytes().decode() for before, stop in pairwise(bounds)]
    return (
        [each[1:-1].replace('""', '"') if each.startswith('"') else each for each in fields],
        length,
        breaks,
    )


def _check_header(file: InputFile, line: int, header: Sequence[str]) -> None:
    if (name := repeated_name(filter(None, header))) is not None:
        raise HeadraceError(
            f"{file}, line {line}: the header names two columns {name!r}. Rename one, or pass over a title "
            f"with skip_lines (--skip-lines). {_NO_HEADER}"
        )
    # pandas numbers the columns that have no names.
    is_numbering = list(header) == [str(position) for position in range(len(header))]
    if all(map(_NUMBER_OR_EMPTY.fullmatch, header)) and not is_numbering:
        raise HeadraceError(f"{file}, line {line} holds numbers where a header should be. {_NO_HEADER}")


def _check_first_row(
    file: InputFile, line: int, fields: Sequence[str], names: Sequence[str], sep: str, *, is_remembered: bool
) -> None:
    if len(fields) != len(names):
        expected = (
            "the model was trained on files without a header that have" if is_remembered else "names has"
        )
        raise HeadraceError(
            f"{file}, line {line} has {len(fields)} field{'s' * (len(fields) != 1)} separated by {sep!r}, "
            f"but {expected} {len(names)}. Give one name for each field in names (--names), "
            "or the right sep (--sep)."
        )
    if {field.strip() for field in fields} == set(names):
        raise HeadraceError(
            f"{file}, line {line} is a header, but names (--names) is for files that have none. Leave it out."
        )
