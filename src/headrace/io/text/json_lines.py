"""The Source that reads JSON Lines files, which pyarrow parses on the host, a block of lines at a time.

One survey of all the bytes validates every line, and finds the types that hold the whole data. Strings, and
the values of a key that has several kinds, are typed by the code that types the fields of CSV files.
"""

import codecs
import hashlib
import json
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import torch

from headrace.errors import HeadraceError
from headrace.io.casting import cast_column, common_schema
from headrace.io.files import InputFile
from headrace.io.source import ReadPath, Span
from headrace.io.text import json_syntax
from headrace.io.text import value_kinds as kind
from headrace.io.text.column_types import inferred_type
from headrace.io.text.conversion import as_text_advice, cast_text, dtypes_advice
from headrace.io.text.limits import MAX_LINE_BYTES, MAX_NESTING, check_columns, check_line, check_nesting
from headrace.io.text.odd_values import list_spelling_warning
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import TextSettings
from headrace.io.text.source import TextSource, TextWarning
from headrace.io.text.unpacking import NotUtf8Error, Unpacker
from headrace.runtime.threads import on_all_cores, spread
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.dtypes import is_bytes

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
_SAMPLED_LISTS = 100


class _Block(NamedTuple):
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


class JsonLinesSource(TextSource):
    """The rows of JSON Lines files, or of JSON arrays of objects.

    Each key is a column, which is null where an object lacks it.
    """

    def __init__(
        self,
        files: Sequence[InputFile],
        options: TextOptions,
        dtypes: Mapping[str, pa.DataType],
        remembered: TextSettings,
        unpacker: Unpacker,
    ) -> None:
        super().__init__(options, remembered)
        survey = partial(_survey, keeps_times=remembered.is_version_1)
        blocks = [
            each for some in on_all_cores(lambda file: list(_cut(file, unpacker)), files) for each in some
        ]
        surveyed = [pair for pair in zip(blocks, on_all_cores(survey, blocks), strict=True) if pair[1].rows]
        self._blocks, self._surveys = [block for block, _ in surveyed], [each for _, each in surveyed]
        self.segment_rows = [each.rows for each in self._surveys]
        self.files = [file.original for file in files]
        self.segment_files = [block.file.original for block in self._blocks]

        self._quoted: dict[str, tuple[_Block, int]] = {}
        """The keys that are read from their characters, each with the block and row that call for that."""
        self._stored = self._stored_schema(dtypes)
        if self._quoted:
            self._surveys = on_all_cores(partial(survey, quoted=self._quoted), self._blocks)
        self._nested = set().union(*(each.nested for each in self._surveys)) - set(dtypes)
        self._type_strings(dtypes)
        typed = [
            field.with_type(self._columns[field.name].dtype) if field.name in self._columns else field
            for field in self._stored
        ]
        as_text = {each.name: pa.string() for each in typed if self._was_text(each)}
        self.schema = common_schema(
            [(str(files[0]), Schema.from_arrow(pa.schema(typed)))], as_text | dict(dtypes)
        )
        self._warn_of_nesting()

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        if not names:
            return Table({}, sum(span.rows for span in spans), device)
        wanted = self.schema.select(names)
        for name in self._nested.intersection(names):
            block, row = self._quoted[name]
            raise HeadraceError(
                f"{block.place(row)}, column {name!r}: no one type holds this value and the others. "
                f"Save them all in one form, or {as_text_advice(name)}."
            )

        def read_span(span: Span) -> pa.Table:
            rows, columns = self._text(span.segment, wanted.names).slice(span.start, span.rows), {}
            for each in wanted:
                values, column = rows[each.name], self._columns.get(each.name)
                if column and column.needs_cast:
                    text = values.combine_chunks()
                    cast = cast_text(text, column, lambda row: self._place(span.segment, span.start + row))
                    values = pa.chunked_array([cast])
                columns[each.name] = cast_column(values, each, str(self._blocks[span.segment].file))
            return pa.table(columns)

        tables = spread(read_span, spans) or [wanted.to_arrow().empty_table()]
        return Table.from_arrow(pa.concat_tables(tables), device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        def of_span(span: Span) -> int:
            rows, sizes = self.segment_rows[span.segment], self._surveys[span.segment].sizes
            return sum(max(8 * rows, 2 * sizes.get(name, 0)) for name in names) * span.rows // rows

        return list(map(of_span, spans))

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return dict.fromkeys(names, ReadPath("pyarrow", "JSON is parsed on the host"))

    def fingerprint(self) -> str:
        blocks = [(survey.rows, survey.checksum) for survey in self._surveys]
        # Saved digests hold the first two, so a column adds to them only if version 1 read it otherwise.
        conventions = [
            each.identity
            for name, each in self._columns.items()
            if name in self._quoted or each.is_localised or (is_bytes(each.dtype) and each.null_words)
        ]
        return hashlib.sha256(repr([self.schema.to_json(), blocks, *conventions]).encode()).hexdigest()

    def _text(self, segment: int, names: Sequence[str], rows: int | None = None) -> pa.Table:
        block = self._blocks[segment]
        text = block.text()
        if rows and text.count(b"\n") == self.segment_rows[segment]:
            text = b"\n".join(text.split(b"\n", rows)[:rows])
        schema = pa.schema(map(self._stored.field, names))
        try:
            return _parse_keys(text, schema, self._quoted.keys() & names)
        except pa.ArrowInvalid as error:
            raise HeadraceError(f"{block.file} changed after its Dataset was made. Make it again.") from error

    def _place(self, segment: int, row: int) -> str:
        return self._blocks[segment].place(row)

    def _warn_of_nesting(self) -> None:
        if self.segment_rows == [1] and _wraps_rows(self._stored):
            message = (
                "is one object, and is read as one row. If it holds many, save each as an object of its own"
            )
            self.warnings.append(
                TextWarning(None, f"{self.files[0]} {message}, as pandas' orient='records' does.")
            )
        if names := [each.name for each in self._stored if each.type == pa.list_(pa.string())]:
            first = self._text(0, names, _SAMPLED_LISTS)[:_SAMPLED_LISTS]
            for name in names:
                if odd := list_spelling_warning(name, first[name].combine_chunks(), partial(self._place, 0)):
                    self.warnings.append(TextWarning(name, odd))

    def _was_text(self, field: pa.Field) -> bool:
        return self._remembered.column(field.name).is_text and not pa.types.is_nested(field.type)

    def _stored_schema(self, dtypes: Mapping[str, pa.DataType]) -> pa.Schema:
        """The types in which pyarrow parses the keys. Those that have none are added to `_quoted`."""
        fields: dict[str, pa.Field] = {}
        for block, survey in zip(self._blocks, self._surveys, strict=True):
            for field in survey.schema:
                wider = _wider(fields.setdefault(field.name, field), field)
                if wider is None or field.name in survey.quoted:
                    self._quoted.setdefault(field.name, (block, survey.quoted.get(field.name, 0)))
                fields[field.name] = wider or field
            check_columns(block.file, len(fields))
        for name, field in fields.items():
            if name in self._quoted:
                continue
            exact = self._parsed_field(
                field, dtypes.get(name, pa.string() if self._was_text(field) else None)
            )
            if exact is None:
                self._quoted[name] = self._blocks[0], 0
            fields[name] = exact or field
        return pa.schema(
            each.with_type(pa.string()) if name in self._quoted else each for name, each in fields.items()
        )

    def _parsed_field(self, field: pa.Field, dtype: pa.DataType | None) -> pa.Field | None:
        """How pyarrow should parse a key, or None if that would lose something that `dtype` keeps."""
        if field.type in (pa.int64(), pa.float64()) and self._kinds_of_null_words():
            return None
        if dtype is None or not is_bytes(dtype):
            return field if "double" in str(dtype) else self._with_exact_integers(field)
        # Version 1 cast a decimal to text, which gave 9.5 for 9.50.
        is_cast = self._remembered.is_version_1 and field.type == pa.float64()
        return field if is_cast or field.type in (pa.string(), pa.int64(), pa.bool_(), pa.null()) else None

    def _with_exact_integers(self, field: pa.Field) -> pa.Field | None:
        """pyarrow takes an integer that int64 cannot hold for a decimal, and rounds it."""
        is_list = pa.types.is_list(field.type)
        if (field.type.value_type if is_list else field.type) != pa.float64():
            return field
        suspects = [
            block for block, each in zip(self._blocks, self._surveys, strict=True) if each.has_long_integers
        ]
        if all(_largest(_parse_keys(block.text(), pa.schema([field]))[0]) < 2**53 for block in suspects):
            return field
        exact = field.with_type(pa.list_(pa.uint64()) if is_list else pa.uint64())
        try:
            for block in self._blocks:
                _parse_keys(block.text(), pa.schema([exact]))
        except pa.ArrowInvalid:
            return None
        return exact

    def _type_strings(self, dtypes: Mapping[str, pa.DataType]) -> None:
        names = [field.name for field in self._stored if field.type == pa.string()]
        if self._remembered.is_version_1:
            names = [name for name in names if name in self._quoted]
        kinds = {name: np.array([each.kinds.get(name, 0) for each in self._surveys]) for name in names}
        parsed_as = {name: pa.string() for name in self._nested} | dict(dtypes)
        for name, own in kinds.items():
            of_all = int(np.bitwise_or.reduce(own))
            found = inferred_type(of_all, self._options.decimal)
            if name in dtypes and pa.types.is_temporal(found) and not is_bytes(dtypes[name]):
                # A time is cast as a stored one is, such as to its date or to seconds since 1970.
                parsed_as[name] = pa.timestamp(getattr(dtypes[name], "unit", "s"), getattr(found, "tz", None))
            elif name not in (*dtypes, *self._quoted) and self._is_quoted_id(name, found, of_all):
                parsed_as[name] = pa.string()
                self.warnings.append(TextWarning(name, self._quoted_id_warning(name, found)))
        self._type_columns(kinds, parsed_as)
        # JSON has a null of its own, so no word stands for it, unless a model was trained on CSV.
        words = self._options.null_words
        if self._remembered.sep:
            words = ["", *(kind.NULLS_AMONG_TEXT if words is None else words)]
        self._settled = replace(self._settled, null_words=words or [])
        for name, column in self._columns.items():
            if is_bytes(column.dtype):
                self._columns[name] = replace(column, null_words=tuple(words or ()))
            else:  # No kernel parses JSON's integers.
                self._columns[name] = replace(column, kinds=column.kinds | kind.PADDED)

    def _is_quoted_id(self, name: str, found: pa.DataType, kinds: int) -> bool:
        """Programs quote an id of digits on purpose, so it stays text."""
        is_digits = pa.types.is_integer(found) and not kinds & (kind.COMMA | kind.DECIMAL | kind.DOTTED)
        return is_digits and self._remembered.column(name).type in (None, "null")

    def _quoted_id_warning(self, name: str, found: pa.DataType) -> str:
        return (
            f"Column {name!r} of {self.files[0]} holds whole numbers in quotes, and is read as text. If they "
            f"are numbers, give {dtypes_advice(name, str(found))}. If they are ids, {as_text_advice(name)}."
        )


def _wraps_rows(schema: pa.Schema) -> bool:
    """As an API's {"data": [...]} does, or pandas' to_json with a key for each row."""
    has_objects = any(pa.types.is_list(each) and pa.types.is_struct(each.value_type) for each in schema.types)
    return has_objects or all(map(pa.types.is_struct, schema.types))


def _start_of(file: InputFile) -> re.Match[bytes] | None:
    head = file.read(0, 1 << 12).tobytes()
    return _START.match(head) or _EMPTY_ARRAY.match(head)


def _cut(file: InputFile, unpacker: Unpacker) -> Iterator[_Block]:
    unit, found = "line", _start_of(file)
    if found and (found["array"] or (found["indented"] and file.size > BLOCK_BYTES)):
        lines = json_syntax.one_object_per_line(file, is_array=bool(found["array"]))
        file, unit = unpacker.copy(file, lines), "item"
    start, line, size = 0, 1, BLOCK_BYTES
    while start < file.size:
        text = file.read(start, size).tobytes()
        if length := len(text) if start + size >= file.size else text.rfind(b"\n") + 1:
            yield _Block(file, start, start + length, line, unit)
            start, line, size = start + length, line + text.count(b"\n"), BLOCK_BYTES
        else:
            check_line(f"{file}, line {line}", size)
            size = min(4 * size, MAX_LINE_BYTES + 1)


def _survey(block: _Block, *, keeps_times: bool, quoted: Collection[str] = ()) -> _Survey:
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


def _check_text(block: _Block, text: bytes) -> None:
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


def _parse_keys(text: bytes, schema: pa.Schema, quoted: Collection[str] = ()) -> pa.Table:
    """Only the keys of `schema`. pyarrow refuses Infinity even in a key that it passes over."""
    keys = {*quoted, *json_syntax.keys_with_infinity(text)}
    return _parse(json_syntax.with_quoted_values(text, keys).text, schema, "ignore")


def _located(block: _Block, text: bytes, schema: pa.Schema | None) -> HeadraceError:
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


def _wider(left: pa.Field, right: pa.Field) -> pa.Field | None:
    if left == right:
        return left
    if {left.type, right.type} == {pa.string(), pa.timestamp("s")}:
        return left.with_type(pa.string())
    try:
        schemas = [pa.schema([left]), pa.schema([right])]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException:
        return None


def _largest(column: pa.ChunkedArray) -> float:
    values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return pc.max(pc.abs(values)).as_py() or 0.0
