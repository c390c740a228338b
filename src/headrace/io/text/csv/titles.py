"""Finding the lines of title above a file's header.

They are skipped only where the next line cannot well be a row, and none of them can well be the header.
"""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from headrace.io.text.csv.dialect import sniff_separator
from headrace.io.text.value_kinds import NULL_WORDS

MAX_TITLE_LINES = 16
VALUE = re.compile(r"\s*[-+]?[\d.,][\d.,:/ TZeE+-]*\s*")
"""A number, a date or a time, as opposed to a name."""

_ROWS_LOOKED_AT = 20


def title_lines(head: str, sep: str | None) -> int:
    """How many of the whole lines in `head` come before the header."""
    lines = head.split("\n")
    for count in range(min(MAX_TITLE_LINES, len(lines) - 1)):
        body = "\n".join(lines[count:])
        separator = sep or sniff_separator(body)
        header, *rows = first_records(body, separator) or [[]]
        if not lines[count].strip() or len(header) < 2 or not rows or is_padded(header):
            continue
        if len(rows[0]) == len(header):
            above = [(first_records(line, separator) or [[]])[0] for line in lines[:count]]
            return count if count and _are_titles(above, header, rows) else 0
    return 0


def first_records(text: str, separator: str) -> list[list[str]]:
    """The fields of the first lines that are not blank, as far as they can be split."""
    found: list[list[str]] = []
    lines = text.replace(separator, "\x1f").split("\n")
    with suppress(csv.Error):
        records = (
            each for each in csv.reader(lines, delimiter="\x1f") if len(each) > 1 or "".join(each).strip()
        )
        for record in islice(records, _ROWS_LOOKED_AT):
            found.append(record)
    return found


def is_padded(fields: Sequence[str]) -> bool:
    """As a spreadsheet saves a title: in the first of several fields."""
    return len(fields) > 1 and not any(field.strip() for field in fields[1:])


def _are_titles(above: list[list[str]], header: list[str], rows: list[list[str]]) -> bool:
    if any(len(fields) == len(header) and not is_padded(fields) for fields in above):
        return False
    if any(VALUE.fullmatch(name) or name in NULL_WORDS for name in header) or not all(header[1:]):
        return False
    columns = [[value for value in column if value] for column in zip(*rows, strict=False)]
    if any(_shape(name) in map(_shape, values) for name, values in zip(header, columns, strict=False)):
        return False
    if not any(above[-1]) or is_padded(above[-1]):
        return True
    has_numbers = any(values and all(map(VALUE.fullmatch, values)) for values in columns)
    return has_numbers and not any(_may_be_header(fields, header) for fields in above)


def _shape(text: str) -> str:
    """The same for u1 and u23."""
    return re.sub(r"\d+", "0", text)


def _may_be_header(fields: list[str], next_line: list[str]) -> bool:
    """A title may hold the separator too, but as prose does, or before a value such as a date."""
    if len(fields) < 2 or is_padded(fields) or any(map(VALUE.fullmatch, fields)):
        return False
    is_prose = all(field.startswith(" ") for field in fields[1:]) and not next_line[1].startswith(" ")
    return not is_prose
