"""JSON Lines, parsed by pyarrow on the host, as a Source whose segments are blocks of whole lines.

One survey of all the bytes checks every line, and finds the types that hold the whole data.
"""

import codecs
import hashlib
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import torch

from headrace.errors import HeadraceError
from headrace.io.casting import cast_column, common_schema
from headrace.io.files import InputFile
from headrace.io.source import ReadPath, Source, Span
from headrace.io.text.limits import MAX_LINE_BYTES, MAX_NESTING, check_columns, check_line, check_nesting
from headrace.runtime.threads import on_all_cores, spread
from headrace.schema import Schema
from headrace.table import Table

BLOCK_BYTES = 4 << 20

_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*+\{\s*+(?:\}|"(?:[^"\\\n]|\\.)*+"\s*+:)')
_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_KEY = re.compile(rb'"([^"\\]*+)"\s*+:')
_LONG_INTEGER = re.compile(rb"[:,\[\s]-?\d{16,}\s*+[,}\]]")
# Every key takes a value in every row, if only a null.
_MAX_CELLS_PER_BYTE = 16


class _Block(NamedTuple):
    file: InputFile
    start: int
    stop: int
    first_line: int

    def text(self) -> bytes:
        text = self.file.read(self.start, self.stop - self.start).tobytes()
        return text if self.start else text.removeprefix(codecs.BOM_UTF8)


class _Survey(NamedTuple):
    schema: pa.Schema
    rows: int
    sizes: dict[str, int]
    checksum: int
    has_long_integers: bool


def is_json_lines(file: InputFile) -> bool:
    return bool(_START.match(file.read(0, 1 << 12).tobytes()))


class JsonLinesSource(Source):
    """The rows of JSON Lines files. Each key is a column, which is null where a line lacks it."""

    def __init__(
        self, files: Sequence[InputFile], dtypes: Mapping[str, pa.DataType], block_bytes: int = BLOCK_BYTES
    ) -> None:
        blocks = [
            block
            for some in on_all_cores(lambda file: list(_cut(file, block_bytes)), files)
            for block in some
        ]
        surveyed = [pair for pair in zip(blocks, on_all_cores(_survey, blocks), strict=True) if pair[1].rows]
        self._blocks, self._surveys = [block for block, _ in surveyed], [survey for _, survey in surveyed]
        self._stored = self._with_exact_integers(_common(surveyed), dtypes)
        self.schema = common_schema([(str(files[0]), Schema.from_arrow(self._stored))], dtypes)
        self.segment_rows = [survey.rows for survey in self._surveys]
        self.files = [file.original for file in files]
        self.segment_files = [block.file.original for block in self._blocks]

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        if not names:
            return Table({}, sum(span.rows for span in spans), device)
        wanted = self.schema.select(names)

        def read_span(span: Span) -> pa.Table:
            block = self._blocks[span.segment]
            rows = _parsed(block, pa.schema(map(self._stored.field, wanted.names))).slice(
                span.start, span.rows
            )
            return pa.table(
                {each.name: cast_column(rows[each.name], each, str(block.file)) for each in wanted}
            )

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
        return hashlib.sha256(repr([self.schema.to_json(), blocks]).encode()).hexdigest()

    def _with_exact_integers(self, schema: pa.Schema, dtypes: Mapping[str, pa.DataType]) -> pa.Schema:
        """pyarrow takes an integer that int64 cannot hold for a decimal, and rounds it."""
        suspects = [
            block
            for block, survey in zip(self._blocks, self._surveys, strict=True)
            if survey.has_long_integers
        ]
        for place, field in enumerate(schema if suspects else ()):
            is_list = pa.types.is_list(field.type)
            if (field.type.value_type if is_list else field.type) != pa.float64():
                continue
            if field.name in dtypes and "double" in str(dtypes[field.name]):
                continue
            if any(_largest(_parsed(block, pa.schema([field]))[0]) > 2**53 for block in suspects):
                exact = field.with_type(pa.list_(pa.uint64()) if is_list else pa.uint64())
                advice = (
                    f"Save such numbers as text, or accept rounding with dtypes={{{field.name!r}: 'double'}}."
                )
                for block in self._blocks:
                    _parsed(
                        block, pa.schema([exact]), f"No one type holds the column's long numbers. {advice}"
                    )
                schema = schema.set(place, exact)
        return schema


def _cut(file: InputFile, block_bytes: int) -> Iterator[_Block]:
    start, line, size = 0, 1, block_bytes
    while start < file.size:
        text = file.read(start, size).tobytes()
        if length := len(text) if start + size >= file.size else text.rfind(b"\n") + 1:
            yield _Block(file, start, start + length, line)
            start, line, size = start + length, line + text.count(b"\n"), block_bytes
        else:
            check_line(f"{file}, line {line}", size)
            size = min(4 * size, MAX_LINE_BYTES + 1)


def _survey(block: _Block) -> _Survey:
    text = block.text()
    if not text.strip():
        return _Survey(pa.schema([]), 0, {}, 0, False)
    _check_limits(block, text)
    table = _parsed(block, None, text=text)
    sizes = {name: column.nbytes for name, column in zip(table.column_names, table.columns, strict=True)}
    has_long = "double" in str(table.schema.types) or "int64" in str(table.schema.types)
    return _Survey(
        table.schema, len(table), sizes, zlib.crc32(text), has_long and bool(_LONG_INTEGER.search(text))
    )


def _check_limits(block: _Block, text: bytes) -> None:
    keys, lines = len(set(_KEY.findall(text))), text.split(b"\n")
    check_columns(block.file, keys)
    if keys * len(lines) > _MAX_CELLS_PER_BYTE * max(len(text), BLOCK_BYTES):
        raise HeadraceError(
            f"{block.file} has {keys:,} different keys near line {block.first_line}, and few in each line. "
            "Each key is a column, so keep ids in lists, not in keys."
        )
    for number, line in enumerate(lines, block.first_line):
        if line.count(b"[") + line.count(b"{") > MAX_NESTING:
            bare = np.frombuffer(_TEXT.sub(b"", line), np.uint8) | 0x20  # Square brackets become curly ones.
            depths = ((bare == ord("{")).astype(np.int32) - (bare == ord("}"))).cumsum(dtype=np.int32)
            check_nesting(f"{block.file}, line {number}", int(depths.max(initial=0)))


def _parsed(
    block: _Block,
    schema: pa.Schema | None,
    advice: str = "Each line must be one JSON object, in which a key has values of one kind.",
    *,
    text: bytes | None = None,
) -> pa.Table:
    def parse(lines: bytes) -> pa.Table:
        table = pyarrow.json.read_json(
            pa.BufferReader(lines + b"\n"),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 2),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore" if schema else "infer"),
        )
        table.validate(full=True)
        return table

    text = block.text() if text is None else text
    try:
        return parse(text)
    except pa.ArrowInvalid as error:
        lines, fault = text.split(b"\n"), error
    fine, faulty = 0, len(lines)
    while faulty - fine > 1:
        middle = (fine + faulty) // 2
        try:
            parse(b"\n".join(lines[:middle]))
            fine = middle
        except pa.ArrowInvalid as error:
            faulty, fault = middle, error
    cause = re.sub(r"^JSON parse error: |\.? in row \d+$", "", str(fault)).rstrip(".")
    raise HeadraceError(f"{block.file}, line {block.first_line + fine}: {cause}. {advice}")


def _common(surveyed: Sequence[tuple[_Block, _Survey]]) -> pa.Schema:
    fields: dict[str, tuple[pa.Field, _Block]] = {}
    for block, survey in surveyed:
        for field in survey.schema:
            known, origin = fields.setdefault(field.name, (field, block))
            if (wider := _wider(known, field)) is None:
                raise HeadraceError(
                    f"Column {field.name!r} is {known.type} in {origin.file} from line {origin.first_line}, "
                    f"but {field.type} in {block.file} from line {block.first_line}. Save it in one type."
                )
            fields[field.name] = wider, origin if wider == known else block
        check_columns(block.file, len(fields))
    return pa.schema(field for field, _ in fields.values())


def _wider(left: pa.Field, right: pa.Field) -> pa.Field | None:
    if left == right:
        return left
    if {left.type, right.type} == {pa.string(), pa.timestamp("s")}:
        return left.with_type(pa.string())
    try:
        return pa.unify_schemas([pa.schema([left]), pa.schema([right])], promote_options="permissive").field(
            0
        )
    except pa.ArrowException:
        return None


def _largest(column: pa.ChunkedArray) -> float:
    values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return pc.max(pc.abs(values)).as_py() or 0.0
