"""Lines above a file's header. They are skipped only where the next line cannot well be anything else."""

import csv
import re
from contextlib import suppress
from itertools import islice

from headrace.io.text.csv.kinds import NULL_WORDS
from headrace.io.text.csv.separators import sniff_separator

_MAX_LINES, _ROWS_LOOKED_AT = 16, 20
_VALUE = re.compile(r"\s*[-+]?[\d.,][\d.,:/ TZeE+-]*\s*")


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
