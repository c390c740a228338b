"""Blocks of JSON lines: cutting a file into them, and parsing and surveying one with pyarrow."""

import codecs
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.json

from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.io.text import json_syntax
from headrace.io.text import value_kinds as kind
from headrace.io.text.limits import MAX_LINE_BYTES, MAX_NESTING, check_columns, check_line, check_nesting
from headrace.io.text.unpacking import NotUtf8Error, Unpacker

BLOCK_BYTES = 4 << 20

_START = re.compile(
    rb'(?:\xef\xbb\xbf)?\s*+(?P<array>\[\s*+)?\{(?P<indented>\r?\n)?\s*+(?:\}|"(?:[^"\\\n]|\\.)*+"\s*+:)'
)
_EMPTY_ARRAY = re.compile(rb"(?P<array>\[)\s*+\]\s*+\Z")
_KEY = re.compile(rb'"([^"\\]*+)"\s*+:')
_LONG_INTEGER = re.compile(rb"[:,\[\s]-?\d{16,}\s*+[,}\]]")
_CHANGED = re.compile(r"(?s)Column\(/(.*)\) changed from \w+ to \w+(?: in row (\d+))?")
_FIXES = {
    "64 bits": "Put it in quotes",
    "parsing a number": "Write a finite number, or null",
    "specified twice": "Give each key once",
    "parsing a string": "Mend its backslash escapes",
}
# Every key takes a value in every row, if only a null.
_MAX_CELLS_PER_BYTE = 16


class JsonBlock(NamedTuple):
    """Whole lines of a file, by their range of bytes."""

    file: InputFile
    start: int
    stop: int
    first_line: int
    unit: str
    """What a line is in the user's file: a line, or an item of its array."""

    def text(self) -> bytes:
        text = self.file.read(self.start, self.stop - self.start).tobytes()
        return json_syntax.without_nan(text if self.start else text.removeprefix(codecs.BOM_UTF8))

    def place(self, row: int) -> str:
        return f"{self.file}, {self.unit} {self.first_line + json_syntax.line_of_row(self.text(), row)}"


class _Survey(NamedTuple):
    schema: pa.Schema
    rows: int
    sizes: dict[str, int]
    checksum: int
    has_long_integers: bool
    kinds: dict[str, int]
    """Those of the keys whose values are strings, or were quoted."""
    quoted: dict[str, int]
    """The keys whose values were quoted, each with the row at which its kind first changes, or 0."""
    nested: set[str]
    """Those of them that have lists or objects."""


def is_json(file: InputFile) -> bool:
    return _start_of(file) is not None


def _start_of(file: InputFile) -> re.Match[bytes] | None:
    head = file.read(0, 1 << 12).tobytes()
    return _START.match(head) or _EMPTY_ARRAY.match(head)


def blocks_of(file: InputFile, unpacker: Unpacker) -> Iterator[JsonBlock]:
    unit, found = "line", _start_of(file)
    if found and (found["array"] or (found["indented"] and file.size > BLOCK_BYTES)):
        lines = json_syntax.one_object_per_line(file, is_array=bool(found["array"]))
        file, unit = unpacker.copy(file, lines), "item"
    start, line, size = 0, 1, BLOCK_BYTES
    while start < file.size:
        text = file.read(start, size).tobytes()
        if length := len(text) if start + size >= file.size else text.rfind(b"\n") + 1:
            yield JsonBlock(file, start, start + length, line, unit)
            start, line, size = start + length, line + text.count(b"\n"), BLOCK_BYTES
        else:
            check_line(f"{file}, line {line}", size)
            size = min(4 * size, MAX_LINE_BYTES + 1)


def survey_block(block: JsonBlock, *, keeps_times: bool, quoted: Collection[str] = ()) -> _Survey:
    """With `keeps_times`, the strings that pyarrow takes for times have its type, as in version 1."""
    text = block.text()
    if not text.strip():
        return _Survey(pa.schema([]), 0, {}, 0, False, {}, {}, set())
    _check_text(block, text)
    changes = dict.fromkeys([*quoted, *json_syntax.keys_with_infinity(text)], 0)
    first = {} if keeps_times else _first_object(text)
    # Most strings are known from the first line, which spares parsing their times and then their text.
    strings = [key for key, value in first.items() if isinstance(value, str)]
    while True:
        rewritten = json_syntax.with_quoted_values(text, changes)
        schema = pa.schema([(key, pa.string()) for key in strings]) if strings else None
        try:
            table = _parse(rewritten.text, schema)
        except pa.ArrowInvalid as error:
            change = _change_of_kind(error, text)
            if change is None or change[0] in changes:
                raise _located(block, rewritten.text, schema) from None
            changes[change[0]] = change[1]
            continue
        first |= dict.fromkeys(table.column_names)
        times = [each.name for each in table.schema if pa.types.is_timestamp(each.type)]
        if not (times := [name for name in times if name in changes or not keeps_times]):
            break
        strings += times
    table = table.select(list(first))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    kinds = {name: _kinds(each) for name, each in columns.items() if each.type == pa.string()}
    for (
        name
    ) in rewritten.with_decimals:  # JSON's own numbers have a decimal point, whatever its strings have.
        kinds[name] |= kind.DECIMAL | kind.SURE_POINT
    has_long = "double" in str(table.schema.types) or "int64" in str(table.schema.types)
    has_long = has_long and bool(_LONG_INTEGER.search(text))
    sizes = {name: column.nbytes for name, column in columns.items()}
    return _Survey(
        table.schema, len(table), sizes, zlib.crc32(text), has_long, kinds, changes, rewritten.with_nesting
    )


def _kinds(strings: pa.ChunkedArray) -> int:
    """An empty string is no null to pyarrow, so among numbers and times it is a word for one."""
    kinds = kind.kinds_of_all(strings.combine_chunks())
    return kinds & ~kind.EMPTY | kind.NULL_WORD if kinds & kind.EMPTY else kinds


def _first_object(text: bytes) -> dict[str, object]:
    with suppress(ValueError):
        first = json.loads(text.lstrip().partition(b"\n")[0])
        if isinstance(first, dict) and "".join(first).encode():
            return first
    return {}


def _change_of_kind(error: pa.ArrowInvalid, text: bytes) -> tuple[str, int] | None:
    """The top-level key and the row, if the error is that a value is of another kind than those before."""
    if (found := _CHANGED.search(str(error))) is None:
        return None
    keys = [key for key in json_syntax.keys_in(text).values() if f"{found[1]}/".startswith(f"{key}/")]
    return (max(keys, key=len), int(found[2] or 0)) if keys else None


def _check_text(block: JsonBlock, text: bytes) -> None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        number = block.first_line + text.count(b"\n", 0, error.start)
        raise NotUtf8Error(f"{block.file}, {block.unit} {number}") from None
    keys, lines = len(set(_KEY.findall(text))), text.split(b"\n")
    check_columns(block.file, keys)
    if keys * len(lines) > _MAX_CELLS_PER_BYTE * max(len(text), BLOCK_BYTES):
        raise HeadraceError(
            f"{block.file} has {keys:,} different keys near {block.unit} {block.first_line}, "
            "and few in each. Each key is a column, so keep ids in lists, not in keys."
        )
    for number, line in enumerate(lines, block.first_line):
        if line.count(b"[") + line.count(b"{") > MAX_NESTING:
            check_nesting(f"{block.file}, {block.unit} {number}", int(json_syntax.depths_of(line).max()))


def _parse(text: bytes, schema: pa.Schema | None, other_keys: str = "infer") -> pa.Table:
    table = pyarrow.json.read_json(
        pa.BufferReader(text + b"\n"),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 2),
        pyarrow.json.ParseOptions(schema, unexpected_field_behavior=other_keys),
    )
    table.validate(full=True)
    return table


def parse_keys(text: bytes, schema: pa.Schema, quoted: Collection[str] = ()) -> pa.Table:
    """Only the keys of `schema`. pyarrow refuses Infinity even in a key that it passes over."""
    keys = {*quoted, *json_syntax.keys_with_infinity(text)}
    return _parse(json_syntax.with_quoted_values(text, keys).text, schema, "ignore")


def _located(block: JsonBlock, text: bytes, schema: pa.Schema | None) -> HeadraceError:
    """The error for the first line at which the text cannot be parsed."""
    lines, cause = text.split(b"\n"), ""
    fine, faulty = 0, len(lines) + 1
    while faulty - fine > 1:
        middle = (fine + faulty) // 2
        try:
            _parse(b"\n".join(lines[:middle]), schema)
            fine = middle
        except pa.ArrowInvalid as error:
            faulty, cause = middle, str(error)
    cause = re.sub(r"^.*(?:parse error|_ERROR): |\.? in row \d+$|\.\s.*", "", cause).rstrip(".")
    fix = next(
        (each for sign, each in _FIXES.items() if sign in cause), f"Make each {block.unit} one JSON object"
    )
    return HeadraceError(f"{block.file}, {block.unit} {block.first_line + fine}: {cause}. {fix}.")
