"""The Source that reads JSON Lines files, which pyarrow parses on the host, a block of lines at a time.

One survey of all the bytes validates every line, and finds the types that hold the whole data. Strings, and
the values of a key that has several kinds, are typed by the code that types the fields of CSV files.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import torch

from headrace.errors import HeadraceError
from headrace.io.casting import cast_column, common_schema
from headrace.io.files import InputFile
from headrace.io.source import ReadPath, Span
from headrace.io.text import value_kinds as kind
from headrace.io.text.column_types import inferred_type
from headrace.io.text.conversion import as_text_advice, cast_text, dtypes_advice
from headrace.io.text.json_blocks import JsonBlock, blocks_of, parse_keys, survey_block
from headrace.io.text.limits import check_columns
from headrace.io.text.odd_values import list_spelling_warning
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import TextSettings
from headrace.io.text.source import TextSource, TextWarning, surveyed
from headrace.io.text.unpacking import Unpacker
from headrace.runtime.threads import on_all_cores, spread
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.dtypes import is_bytes

_SAMPLED_LISTS = 100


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
        survey = partial(survey_block, keeps_times=remembered.is_version_1)
        blocks = [
            each
            for some in on_all_cores(lambda file: list(blocks_of(file, unpacker)), files)
            for each in some
        ]
        surveys = surveyed(files, survey.keywords, survey, blocks)
        filled = [pair for pair in zip(blocks, surveys, strict=True) if pair[1].rows]
        self._blocks, self._surveys = [block for block, _ in filled], [each for _, each in filled]
        self.segment_rows = [each.rows for each in self._surveys]
        self.files = [file.original for file in files]
        self.segment_files = [block.file.original for block in self._blocks]

        self._quoted: dict[str, tuple[JsonBlock, int]] = {}
        """The keys that are read from their characters, each with the block and row that call for that."""
        self._stored = self._stored_schema(dtypes)
        if self._quoted:
            survey = partial(survey, quoted=list(self._quoted))
            self._surveys = surveyed(files, survey.keywords, survey, self._blocks)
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
            return parse_keys(text, schema, self._quoted.keys() & names)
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
        if all(_largest(parse_keys(block.text(), pa.schema([field]))[0]) < 2**53 for block in suspects):
            return field
        exact = field.with_type(pa.list_(pa.uint64()) if is_list else pa.uint64())
        try:
            for block in self._blocks:
                parse_keys(block.text(), pa.schema([exact]))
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
