"""The dialect of a CSV file: its separator, quote and escape, and whether spaces pad its fields.

The survey and the kernels know one grammar, with a separator of one byte and doubled quotes. A file in any
other dialect is rewritten into that grammar, line for line, so that plain files pay nothing for the others.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headrace.io.files import InputFile
from headrace.io.text import limits
from headrace.io.text.csv.records import FINE, STRAY_CR, TEXT_AFTER_QUOTE, UNFINISHED, malformed
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import TextSettings
from headrace.kernels.cpu.fields import CR, LF, PADDING, QUOTE, is_blank
from headrace.kernels.cpu.primitives import Bytes, compiled, load8

# The comma follows the other characters because it is the likeliest to be part of a value.
_CANDIDATES = ("\t", ";", "|", ",")
_MOVIELENS, _HIVE = "::", "\x01"
_LINES_SNIFFED = 50
_PIECE_BYTES = 1 << 20
_SPACE = ord(" ")


class Dialect(NamedTuple):
    """How fields are written. An empty `quote` or `escape` means that there is none."""

    sep: str
    quote: str = '"'
    escape: str = ""
    trim_spaces: bool = False

    @property
    def delimiter(self) -> str:
        """The byte that separates fields once the file is in the standard grammar."""
        return self.sep if len(self.sep.encode()) == 1 else "\x1f"

    @property
    def is_standard(self) -> bool:
        return self == Dialect(self.delimiter)


def sniff_dialect(head: str, options: TextOptions, remembered: TextSettings) -> Dialect:
    """The dialect of the lines in `head`, which start with the header or, given `names`, the first row."""

    def with_quoting(known: TextSettings) -> tuple[Dialect, list[str]]:
        quote = next(each for each in (options.quote, known.quote, '"') if each is not None)
        escape = (known.escape or "") if options.escape is None else options.escape
        lines = _bare_lines(head, quote, escape)
        sep = options.sep or _separator(lines, len(options.names or ()), remembered)
        return Dialect(sep, quote, "" if escape == quote else escape), lines

    dialect, lines = with_quoting(remembered)
    if remembered.sep and not _is_quoted_as_remembered(head, dialect, options, remembered):
        dialect, lines = with_quoting(TextSettings())
    if remembered.is_version_1 or " " in dialect.sep:
        return dialect
    rows, sep = "\n".join(lines[options.names is None :]), re.escape(dialect.sep)
    if remembered.trim_spaces:
        return dialect._replace(trim_spaces=bool(re.search(rf"(?m)(?:^|{sep}) | (?:{sep}|\r?$)", head)))
    # In a file of one column, a line of spaces is a null, as an empty line is.
    has_blank_value = dialect.sep not in lines[0] and re.search(r"(?m)^ +\r?$", head)
    is_spaced = f"{dialect.sep} " in rows and not re.search(rf"(?m){sep}(?! |{sep}|\r?$)", rows)
    return dialect._replace(trim_spaces=bool(is_spaced or has_blank_value))


def sniff_separator(head: str) -> str:
    return _separator(_bare_lines(head, '"', ""), 0, TextSettings())


def _is_quoted_as_remembered(
    head: str, dialect: Dialect, options: TextOptions, remembered: TextSettings
) -> bool:
    """Another separator or the usual quotes show that another program wrote the file."""
    if dialect.sep != remembered.sep:
        return False
    if dialect.quote == '"':
        return True
    if dialect.quote:
        return not re.search(rf'(?m)(?:^|{re.escape(dialect.sep)})"', head)
    return options.names is not None or not head.startswith('"')


def _bare_lines(head: str, quote: str, escape: str) -> list[str]:
    """The first lines that are not blank, with a plain word in place of whatever is quoted or escaped."""
    if escape and escape != quote:
        head = re.sub(f"(?s){re.escape(escape)}.", "x", head)
    if mark := re.escape(quote):
        head = re.sub(
            rf"(?<![^\t;|,:\n])( *+){mark}(?:[^{mark}]++|{mark}{mark})*+(?:{mark}|\Z)", r"\1x", head
        )
    *lines, last = head.split("\n")
    return [line for line in lines if line.strip("\r ")][:_LINES_SNIFFED] or [last]


def _separator(lines: list[str], width: int, remembered: TextSettings) -> str:
    """The one that best explains the lines, which should have `width` fields unless that is 0."""
    more = [] if remembered.is_version_1 else [_MOVIELENS, _HIVE, *filter(None, [remembered.sep])]
    widths = {each: [line.count(each) + 1 for line in lines] for each in (*_CANDIDATES, *more)}

    def merit(each: str) -> tuple[bool, bool, bool, bool, int, bool]:
        first, is_steady = widths[each][0], len(set(widths[each])) == 1
        is_remembered = each == remembered.sep and 2 * first > len(remembered.columns)
        is_movielens = each == _MOVIELENS and first > 2
        return first == width, is_steady, is_remembered, is_steady and each == "\t", first, is_movielens

    in_first_line = [each for each in widths if widths[each][0] > 1]
    if _MOVIELENS in in_first_line and (width == 1 or len(set(widths[_MOVIELENS])) > 1):
        in_first_line.remove(_MOVIELENS)
    if in_first_line:
        return max(in_first_line, key=merit)
    if remembered.sep and len(remembered.columns) == 1:
        return remembered.sep
    # One column, or a title. Under a title most lines agree, and their separator gets the file refused.
    for candidate in _CANDIDATES:
        usual, count = Counter(widths[candidate]).most_common(1)[0]
        if usual > 1 and 2 * count > len(lines):
            return candidate
    return min(_CANDIDATES, key=lambda candidate: sum(widths[candidate]))


def in_standard_grammar(file: InputFile, start: int, line: int, dialect: Dialect) -> Iterator[bytes]:
    """The bytes of a file, with the records from `start` on rewritten. The first of those is on `line`."""
    yield file.read(0, start).tobytes()
    sep = np.frombuffer(bytearray(dialect.sep.encode()), np.uint8)
    marks = [ord(each) if each else -1 for each in (dialect.delimiter, dialect.quote, dialect.escape)]
    size = _PIECE_BYTES
    while start < file.size:
        piece, is_last = file.read(start, size).tobytes(), start + size >= file.size
        piece = piece + b"\n" * (not piece.endswith(b"\n")) if is_last else piece[: piece.rfind(b"\n") + 1]
        text = np.frombuffer(bytearray(piece + bytes(PADDING + len(sep))), np.uint8)
        target = np.empty(3 * len(text), np.uint8)
        problem, read, written, field = _rewrite(
            text, len(piece), target, sep, marks[0], marks[1], marks[2], dialect.trim_spaces
        )
        line += piece.count(b"\n", 0, read)
        is_stuck = not read and (is_last or size >= limits.MAX_LINE_BYTES)
        if is_stuck or problem not in (FINE, UNFINISHED):
            raise malformed(file, line, problem or UNFINISHED, field, ())
        yield target[:written].tobytes()
        start, size = start + read, _PIECE_BYTES if read else 4 * size


@compiled
def _rewrite(
    text: Bytes, size: int, target: Bytes, sep: Bytes, delimiter: int, quote: int, escape: int, trims: bool
) -> tuple[int, int, int, int]:
    """Rewrite the records in `text[:size]`, which ends in a line feed.

    Returns a problem or FINE, the bytes read and written for whole records, and the fields begun after them.
    """
    value = np.empty(size, np.uint8)
    at = end = read = written = fields = 0
    while at < size:
        fields += 1
        while trims and load8(text, at) == _SPACE:
            at += 1
        is_quoted = in_quotes = load8(text, at) == quote
        at, length = at + is_quoted, 0
        while at < size and (in_quotes or not (is_quoted or _ends_field(text, at, sep))):
            byte, following = load8(text, at), load8(text, at + 1)
            if byte == escape and following in (quote, escape, load8(sep, 0), int(LF)):
                byte, at = following, at + 1
            elif in_quotes and byte == quote:
                in_quotes = following == quote
                at += in_quotes
            if in_quotes or not is_quoted:
                value[length] = byte
                length += 1
            at += 1
        while trims and length and not is_quoted and value[length - 1] == _SPACE:
            length -= 1
        while trims and load8(text, at) == _SPACE:
            at += 1
        if at >= size:
            return UNFINISHED, read, written, fields
        if not _ends_field(text, at, sep):
            return TEXT_AFTER_QUOTE, read, written, fields
        end = _write_field(target, end, value[:length], delimiter) + 1
        if is_blank(text, at):
            target[end - 1] = LF
            at += 1 + (load8(text, at) == CR)
            read, written, fields = at, end, 0
        elif load8(text, at) == CR:
            return STRAY_CR, read, written, fields
        else:
            target[end - 1] = delimiter
            at += len(sep)
    return FINE, read, written, fields


@compiled
def _ends_field(text: Bytes, at: int, sep: Bytes) -> bool:
    matched = 0
    while matched < len(sep) and load8(text, at + matched) == load8(sep, matched):
        matched += 1
    return matched == len(sep) or load8(text, at) in (LF, CR)


@compiled
def _write_field(target: Bytes, at: int, value: Bytes, delimiter: int) -> int:
    needs_quotes = len(value) > 0 and value[0] == QUOTE
    for byte in value:
        needs_quotes |= (byte == delimiter) | (byte == LF) | (byte == CR)
    target[at] = QUOTE
    at += needs_quotes
    for byte in value:
        target[at] = target[at + 1] = byte
        at += 1 + (needs_quotes and byte == QUOTE)
    target[at] = QUOTE
    return at + needs_quotes
