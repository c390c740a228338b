"""Which byte separates the fields."""

import re
from collections import Counter

# The comma is last because it is the likeliest to be part of a value.
_CANDIDATES = "\t;|,"
_QUOTED = re.compile(r'(?<![^\t;|,\n])"(?:[^"]++|"")*+(?:"|\Z)')
_LINES_SNIFFED = 50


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
