"""The Source that reads CSV and TSV files. Its segments are the survey's blocks."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import torch

from headrace.errors import HeadraceError, unknown_column
from headrace.io.files import InputFile
from headrace.io.source import ReadPath, Span
from headrace.io.text import value_kinds as kind
from headrace.io.text.column_types import TextColumn
from headrace.io.text.csv.decoding import BlockRows, batches, read_quoted, read_unquoted, split_by_arrow
from headrace.io.text.csv.layout import CsvLayout, layout_warnings, read_layout
from headrace.io.text.csv.records import joined_lines
from headrace.io.text.csv.survey import BLOCK_BYTES, JOINED_ROWS, SEPARATORS, survey
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import NO_SETTINGS, TextSettings
from headrace.io.text.source import TextSource, TextWarning
from headrace.io.text.unpacking import Unpacker
from headrace.runtime.threads import on_all_cores
from headrace.schema import ColumnSchema, Schema
from headrace.table import Table
from headrace.table.dtypes import bytes_per_value, is_bytes

_MIN_BATCH_BYTES = 16 << 20


class CsvSource(TextSource):
    """The rows of CSV or TSV files.

    Making one reads every byte. Values are validated against `dtypes` later, when they are read.
    """

    def __init__(
        self,
        files: Sequence[InputFile],
        options: TextOptions,
        dtypes: Mapping[str, pa.DataType],
        block_bytes: int = BLOCK_BYTES,
        *,
        remembered: TextSettings = NO_SETTINGS,
        unpacker: Unpacker | None = None,
    ) -> None:
        super().__init__(options, remembered)
        self.files = [file.original for file in files]
        layout_of = partial(
            read_layout, options=options, remembered=remembered, unpacker=unpacker or Unpacker()
        )
        for has_text in (False, True):
            layouts = list(filter(None, on_all_cores(partial(layout_of, has_text=has_text), files)))
            self._survey(layouts, dtypes, block_bytes)
            if all(each.is_trimmed for each in layouts) or not any(
                is_bytes(each.dtype) for each in self.schema
            ):
                break
        if layouts:
            self._settled = layouts[0].settings(self._settled)
            self._warn_of_layout(layouts[0])
            self.hidden = layouts[0].row_numbers

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        spans = [span for span in spans if span.rows]
        if not spans:
            return Table.from_arrow(self.schema.select(names).to_arrow().empty_table(), device)
        if not names:
            return Table({}, sum(span.rows for span in spans), device)
        columns = [self._columns[name] for name in dict.fromkeys(names)]
        parts = [BlockRows(self._blocks[segment], start, stop) for segment, start, stop in spans]
        # The caller made room for the result. The text of a few narrow columns' rows may be far larger.
        limit = max(_MIN_BATCH_BYTES, 2 * sum(self.decoded_bytes(spans, names)))
        tables = []
        for (has_quotes, _, _), alike in groupby(parts, _way_of_reading):
            if has_quotes:
                tables.append(read_quoted(list(alike), columns, device))
            else:
                tables += [read_unquoted(batch, columns, device) for batch in batches(list(alike), limit)]
        return Table.concat(tables)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        columns = [self._columns[name] for name in names]
        per_row = sum(bytes_per_value(column.dtype) + bool(column.kinds & kind.EMPTY) for column in columns)
        strings = [self._positions[column.name] for column in columns if is_bytes(column.dtype)]
        characters = self._sizes[[span.segment for span in spans]][:, strings].sum(axis=1).tolist()
        return [
            span.rows * per_row + size * span.rows // self.segment_rows[span.segment]
            for span, size in zip(spans, characters, strict=True)
        ]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        quoted = sum(block.has_quotes for block in self._blocks)

        def path(column: TextColumn) -> ReadPath:
            if quoted:
                return ReadPath("pyarrow", f"quoted fields in {quoted} of {len(self._blocks)} blocks")
            if column.needs_cast:
                work = (
                    "words for null are found"
                    if is_bytes(column.dtype)
                    else f"text is converted to {column.dtype}"
                )
                return ReadPath("pyarrow", f"{work} on the host")
            return ReadPath("gpu" if device.type == "cuda" else "cpu")

        return {name: path(self._columns[name]) for name in names}

    def fingerprint(self) -> str:
        columns = [each.identity for each in self._columns.values()]
        digest = hashlib.sha256(repr(columns).encode())
        for way, blocks in groupby(self._blocks, lambda block: (block.layout.separator, block.layout.names)):
            digest.update(
                repr((way, [(block.rows, block.size, block.checksum) for block in blocks])).encode()
            )
        return digest.hexdigest()

    def _text(self, segment: int, names: Sequence[str], rows: int | None = None) -> pa.Table:
        block = self._blocks[segment].first_rows(rows or self.segment_rows[segment])
        return split_by_arrow(BlockRows(block, 0, block.rows), list(names))

    def _place(self, segment: int, row: int) -> str:
        return f"{self._blocks[segment].layout.file}, line {self._blocks[segment].line_of(row)}"

    def _survey(
        self, layouts: Sequence[CsvLayout], dtypes: Mapping[str, pa.DataType], block_bytes: int
    ) -> None:
        given = self._options.names or (None if layouts else self._remembered.names)
        names = given or _common_names(self.files, layouts)
        self._positions = {name: position for position, name in enumerate(names)}
        for name in dtypes:
            if name not in self._positions:
                raise unknown_column(name, names, f"{self.files[0]}, but dtypes (--dtypes) names it")
        self._blocks = survey(layouts, block_bytes)
        self.segment_rows = [block.rows for block in self._blocks]
        self.segment_files = [block.layout.file.original for block in self._blocks]
        kinds, self._sizes = self._by_block_and_column()
        self.warnings.clear()
        self._type_columns(dict(zip(names, kinds.T, strict=True)), dtypes)
        self.schema = Schema(ColumnSchema(name, column.dtype) for name, column in self._columns.items())

    def _warn_of_layout(self, layout: CsvLayout) -> None:
        self.warnings += [TextWarning(None, message) for message in layout_warnings(layout)]
        if self._options.quote is None and (joined := self._first_odd_line(JOINED_ROWS)):
            self.warnings.append(TextWarning(None, joined_lines(*joined)))
        if empty := self._first_odd_line(SEPARATORS):
            message = (
                "has only separators, and is read as a row of nulls. Delete such lines if they are not rows."
            )
            self.warnings.append(TextWarning(None, f"{empty[0]}, line {empty[1]} {message}"))
        if layout.dialect.sep == self._remembered.sep or len(self.schema) == 1 or self._options.decimal:
            return
        for name, column in self._columns.items():
            is_unproven = column.is_localised and not column.kinds & (kind.SURE_POINT | kind.SURE_COMMA)
            if (
                is_unproven
                and column.kinds & (kind.COMMA | kind.DECIMAL)
                and self._remembered.column(name).decimal
            ):
                message = (
                    f"Column {name!r} of {layout.file} is read with the decimal mark {column.decimal!r}, "
                    "although the model was trained on files of another form. "
                    "If that is wrong, give decimal (--decimal)."
                )
                self.warnings.append(TextWarning(name, message))

    def _first_odd_line(self, oddity: int) -> tuple[InputFile, int] | None:
        odd = (block for block in self._blocks if block.odd_lines[oddity] >= 0)
        return next(
            ((block.layout.file, block.first_line + int(block.odd_lines[oddity])) for block in odd), None
        )

    def _by_block_and_column(self) -> tuple[np.ndarray, np.ndarray]:
        """The blocks' kinds and sizes, with the columns of every file in the schema's order."""
        kinds, sizes = np.zeros((2, len(self._blocks), len(self._positions)), np.int64)
        first = 0
        for names, run in groupby(self._blocks, lambda block: block.layout.names):
            blocks, order = list(run), [self._positions[name] for name in names]
            kinds[first : first + len(blocks), order] = [block.kinds for block in blocks]
            sizes[first : first + len(blocks), order] = [block.sizes for block in blocks]
            first += len(blocks)
        return kinds, sizes


def _way_of_reading(part: BlockRows) -> tuple[bool, str, tuple[str, ...]]:
    return part.block.has_quotes, part.block.layout.separator, part.block.layout.names


def _common_names(files: Sequence[InputFile], layouts: Sequence[CsvLayout]) -> tuple[str, ...]:
    if not layouts:
        raise HeadraceError(f"{files[0]} is empty. Give a file that has a header, or give names (--names).")
    first = layouts[0]
    for layout in layouts:
        if different := set(first.names) ^ set(layout.names):
            name = next(name for name in (*first.names, *layout.names) if name in different)
            has, lacks = (first, layout) if name in first.names else (layout, first)
            raise HeadraceError(
                f"{has.file} has the column {name!r}, but {lacks.file} does not. "
                "Give the files the same columns, or read them as separate datasets."
            )
    return first.names
