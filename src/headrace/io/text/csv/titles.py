"""Finding a file's separator, and the lines of title above its header, from its first lines."""

import csv
import re
from collections import Counter
from contextlib import suppress
from itertools import islice

from headrace.io.text.value_kinds import NULL_WORDS

_MAX_LINES, _ROWS_LOOKED_AT = 16, 20
_VALUE = re.compile(r"\s*[-+]?[\d.,][\d.,:/ TZeE+-]*\s*")


# The comma is last because it is the likeliest to be part of a value.
_CANDIDATES = "\t;|,"
_QUOTED = re.compile(r'(?<![^\t;|,\n])"(?:[^"]++|"")*+(?:"|\Z)')
_LINES_SNIFFED = 50


def title_lines(head: str, sep: str | None) -> int:
    """How many of the whole lines in `head` come before the header."""
    lines = head.split("\n")
    for count in range(min(_MAX_LINES, len(lines) - 1)):
        body = "\n".join(lines[count:])
        separator = sep or sniff_separator(body, None)
        header, *rows = _records(body, separator) or [[]]
        if not lines[count].strip() or len(header) < 2 or not rows or _is_padded(header):
            continue
        if len(rows[0]) == len(header):
            above = [_records(line, separator) for line in lines[:count]]
            return (
                count
                if count and _are_titles([each[0] if each else [] for each in above], header, rows)
                else 0
            )
    return 0


def _records(text: str, separator: str) -> list[list[str]]:
    found: list[list[str]] = []
    with suppress(csv.Error):
        for record in islice(
            filter(None, csv.reader(text.split("\n"), delimiter=separator)), _ROWS_LOOKED_AT
        ):
            found.append(record)
    return found


def _is_padded(fields: list[str]) -> bool:
    """As a spreadsheet saves a title: in the first of several fields."""
    return len(fields) > 1 and not any(field.strip() for field in fields[1:])


def _are_titles(above: list[list[str]], header: list[str], rows: list[list[str]]) -> bool:
    if any(len(fields) == len(header) and not _is_padded(fields) for fields in above):
        return False
    if any(_VALUE.fullmatch(name) or name in NULL_WORDS for name in header) or not all(header[1:]):
        return False
    is_set_apart = not any(above[-1]) or _is_padded(above[-1])
    columns = ([value for value in column if value] for column in zip(*rows, strict=False))
    return is_set_apart or any(values and all(map(_VALUE.fullmatch, values)) for values in columns)


def sniff_separator(head: str, width: int | None) -> str:
    """The separator that best explains the first lines, which should have `width` fields if it is given."""
    *lines, last = _QUOTED.sub('""', head).split("\n")
    lines = [line for line in lines if line.strip("\r")][:_LINES_SNIFFED] or [last]
    widths = {candidate: [line.count(candidate) + 1 for line in lines] for candidate in _CANDIDATES}

    def merit(candidate: str) -> tuple[bool, bool, bool, int]:
        first, is_steady = widths[candidate][0], len(set(widths[candidate])) == 1
        return first == width, is_steady, is_steady and candidate == "\t", first

    if in_first_line := [candidate for candidate in _CANDIDATES if widths[candidate][0] > 1]:
        return max(in_first_line, key=merit)
    # One column, or a title. Under a title most lines agree, and their separator gets the file refused.
    for candidate in _CANDIDATES:
        usual, count = Counter(widths[candidate]).most_common(1)[0]
        if usual > 1 and 2 * count > len(lines):
            return candidate
    return min(_CANDIDATES, key=lambda candidate: sum(widths[candidate]))
