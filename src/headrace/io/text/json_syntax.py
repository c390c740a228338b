"""Rewriting JSON as other programs save it into the JSON Lines that pyarrow parses.

pyarrow takes neither one top-level array, nor Python's NaN, nor a key whose values are of several kinds.
"""

import codecs
import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.kernels.cpu.primitives import Array, Bytes, compiled

_PIECE_BYTES = 1 << 20
_QUOTE, _BACKSLASH, _OPEN, _CLOSE, _COMMA, _LF, _SPACE = b'"\\{},\n '
_KEY = re.compile(rb'("(?:[^"\\]++|\\.)*+")\s*+:')
_BARE = rb"-?(?:\d[-+.\deE]*+|Infinity)|true|false|[\[{]"


class Quoted(NamedTuple):
    """JSON in which some keys have only strings, and those of them that had decimals, or lists or objects."""

    text: bytes
    with_decimals: set[str]
    with_nesting: set[str]


def one_object_per_line(file: InputFile, *, is_array: bool) -> Iterator[bytes]:
    """The bytes of a top-level array, or of a run of indented objects, with a line for each object."""
    state = np.zeros(3, np.int64)
    first = len(codecs.BOM_UTF8) if file.read(0, 3).tobytes() == codecs.BOM_UTF8 else 0
    for start in range(first, file.size, _PIECE_BYTES):
        text = file.read(start, _PIECE_BYTES)
        depths = _depths(text, state)
        text[(text == _LF) & (depths >= (not is_array))] = _SPACE
        if is_array:
            text[(text == ord("[")) & (depths == 0)] = _SPACE
            text[((text == ord("]")) & (depths == 0)) | ((text == _COMMA) & (depths == 1))] = _LF
        yield text.tobytes()
    if state.any():
        raise HeadraceError(f"{file} is cut short: its JSON is never closed. Restore it, or leave it out.")


def without_nan(text: bytes) -> bytes:
    """With null for each NaN, which is what Python writes for a missing value."""
    if b"NaN" not in text:
        return text
    depths = depths_of(text)
    return re.sub(rb"NaN", lambda found: b"null" if depths[found.start()] > 0 else found[0], text)


def keys_with_infinity(text: bytes) -> set[str]:
    if b"Infinity" not in text:
        return set()
    depths, found = depths_of(text), re.finditer(_KEY.pattern + rb"\s*+-?Infinity", text)
    return {_key(each[1]) for each in found if depths[each.start()] == 1}


def keys_in(text: bytes) -> dict[bytes, str]:
    """The keys at any depth, by their spellings."""
    return {spelling: _key(spelling) for spelling in set(_KEY.findall(text))}


def with_quoted_values(text: bytes, keys: Collection[str]) -> Quoted:
    """Each value of these top-level keys, unless it is null, becomes a string of its own characters."""
    spellings = {spelling: key for spelling, key in keys_in(text).items() if key in keys} if keys else {}
    quoted = Quoted(text, set(), set())
    if not spellings:
        return quoted
    depths, pieces, done = depths_of(text), [], 0
    closings = np.flatnonzero((depths == 1) & (np.frombuffer(text, np.uint8) | 0x20 == _CLOSE))
    for found in re.finditer(rb"(%b)\s*+:\s*+(%b)" % (b"|".join(map(re.escape, spellings)), _BARE), text):
        if depths[found.start()] != 1:
            continue
        key, (start, stop), value = spellings[found[1]], found.span(2), b'"%b"' % found[2]
        if found[2] in (b"[", b"{"):
            if (closing := closings.searchsorted(start)) == len(closings):
                break
            stop = int(closings[closing]) + 1
            value = json.dumps(text[start:stop].decode()).encode() + b"\n" * text.count(b"\n", start, stop)
            quoted.with_nesting.add(key)
        elif found[2].strip(b"-0123456789") not in (b"", b"true", b"false"):
            quoted.with_decimals.add(key)
        pieces += [text[done:start], value]
        done = stop
    return quoted._replace(text=b"".join([*pieces, text[done:]]))


def line_of_row(text: bytes, row: int) -> int:
    """How many lines come before a top-level object."""
    starts = np.flatnonzero((depths_of(text) == 0) & (np.frombuffer(text, np.uint8) == _OPEN))
    return text.count(b"\n", 0, starts[min(row, len(starts) - 1)])


def depths_of(text: bytes) -> Array:
    """For each byte, how many brackets are around it; or -1 if it follows the opening quote of a string."""
    return _depths(np.frombuffer(bytearray(text), np.uint8), np.zeros(3, np.int64))


def _key(spelling: bytes) -> str:
    try:
        return str(json.loads(spelling))
    except ValueError:  # The parser will say what is wrong, and where.
        return ""


@compiled
def _depths(text: Bytes, state: Array) -> Array:
    """`state` carries the depth, and whether a string or an escape is open, from one piece to the next."""
    depths = np.empty(len(text), np.int32)
    depth, in_string, is_escaped = state[0], state[1] != 0, state[2] != 0
    for at in range(len(text)):
        byte = text[at]
        if in_string:
            depths[at] = -1
            in_string = is_escaped or byte != _QUOTE
            is_escaped = not is_escaped and byte == _BACKSLASH
        else:
            depth -= byte | 0x20 == _CLOSE  # Square brackets become curly ones.
            depths[at] = depth
            depth += byte | 0x20 == _OPEN
            in_string = byte == _QUOTE
    state[0], state[1], state[2] = depth, in_string, is_escaped
    return depths
