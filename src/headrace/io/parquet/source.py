"""Parquet files as a source. The kernels decode the columns that they cover, and pyarrow the others."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from headrace.io.casting import cast_column, common_schema
from headrace.io.files import InputFile
from headrace.io.merlin.schema import described_by, schema_file_of
from headrace.io.parquet import spec
from headrace.io.parquet.decoder import GroupSpan, decode_columns
from headrace.io.parquet.footer import (
    ARROW_ERRORS,
    ENCRYPTED,
    REMOTE_TAIL_BYTES,
    FooterReader,
    ParquetFile,
    ParquetLayout,
    damaged,
    encrypted,
    read_footer_bytes,
)
from headrace.io.parquet.projection import Declared, projected
from headrace.io.parquet.sizes import SizeModel
from headrace.io.parquet.staging import UnsupportedPageError
from headrace.io.source import SAMPLES_EVERY_FILE, ReadPath, Source, Span, frame_indexes
from headrace.kernels.cpu.primitives import Array, Bytes
from headrace.kernels.inflate import has_nvcomp
from headrace.runtime.threads import on_all_cores, spread, spread_on
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Table

_FINGERPRINT_SAMPLES, _SAMPLE_BYTES = 16, 4096
# A file on a store that is no larger is fetched whole, so that it has the fingerprint of a local copy.
_MAX_FETCHED_BYTES = 4 << 20
# A few columns at a time stay in the processor's cache from the read to the last step of decoding.
_VALUES_PER_CPU_TASK = 1 << 22
_BATCH_ROWS = 1 << 16
_BUFFER_BYTES = 1 << 20


class ParquetSource(Source):
    """The rows of some Parquet files with the same columns. Each row group is a segment.

    `declared` has, for each file, what the log of its table says of it, if it belongs to one.
    """

    is_columnar = True

    def __init__(
        self,
        files: Sequence[InputFile],
        dtypes: Mapping[str, pa.DataType],
        declared: Sequence[Declared | None] | None = None,
    ) -> None:
        self.files = list(files)
        self._remote_digests: dict[tuple[InputFile, bool], bytes] = {}
        self._parquets = projected(FooterReader().open_all(files), declared or [None] * len(files))
        self.file_rows = [sum(parquet.group_rows) for parquet in self._parquets]
        schemas = _with_all_indexes(_schemas(self._parquets))
        self.schema = common_schema(schemas, dtypes)
        # Headrace writes an index only if it was asked to.
        if not all(each.layout.is_ours for each in self._parquets):
            self.hidden = frame_indexes(self.schema)
        self._casts = {
            layout: self._casts_from(layout) for layout in {each.layout for each in self._parquets}
        }
        self._groups = [
            (parquet, group)
            for parquet in self._parquets
            for group, rows in enumerate(parquet.group_rows)
            if rows
        ]
        self.segment_rows = [parquet.group_rows[group] for parquet, group in self._groups]
        self.segment_files = [parquet.file for parquet, _ in self._groups]

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        located = [self._locate(span) for span in spans]
        while True:
            runs = groupby(located, lambda span: (span.parquet.layout, self._obstacles(span.parquet).keys()))
            try:
                return Table.concat([self._read_alike(list(run), names, device) for _, run in runs])
            except UnsupportedPageError as error:
                for span in located:
                    if span.parquet.file is error.file:
                        span.parquet.obstacles[error.column] = "a page has an encoding that the kernels lack"

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        located = [self._locate(span) for span in spans]
        models: dict[ParquetLayout, SizeModel] = {}
        wholes: dict[ParquetFile, Array] = {}
        for parquet in dict.fromkeys(span.parquet for span in located):
            if parquet.layout not in models:
                models[parquet.layout] = SizeModel(parquet, self.schema.select(names))
            wholes[parquet] = models[parquet.layout].of_groups(parquet)
        return [
            models[span.parquet.layout].of_span(span, wholes[span.parquet][span.group]) for span in located
        ]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        obstacles = {
            name: f"in {parquet.file.path.name} {reason}"
            for parquet in reversed(self._parquets)
            for name, reason in self._obstacles(parquet).items()
        }
        return {
            name: ReadPath("pyarrow", obstacles[name])
            if name in obstacles
            else self._kernel_path(name, device)
            for name in names
        }

    def fingerprint(self) -> str:
        """Covers each footer, and samples of the pages: reading every byte would cost a whole pass.

        On a store the samples of a large file would be a request each, so its version stands in for them.
        """

        def digest(file: InputFile) -> bytes:
            if isinstance(file.path, Path):
                return _sampled_digest(file, file.peek)
            key = (file, is_sampled or file.size <= _MAX_FETCHED_BYTES or not file.version)
            if key not in self._remote_digests:
                self._remote_digests[key] = _remote_digest(*key)
            return self._remote_digests[key]

        is_sampled = SAMPLES_EVERY_FILE.get()
        return hashlib.sha256(b"".join(on_all_cores(digest, self.files))).hexdigest()

    def _locate(self, span: Span) -> GroupSpan:
        return GroupSpan(*self._groups[span.segment], span.start, span.stop)

    def _casts_from(self, layout: ParquetLayout) -> dict[str, str]:
        stored = {column.name: column.dtype for column in layout.schema}
        return {
            each.name: f"it is cast from {stored[each.name]} to {each.dtype}"
            if each.name in stored
            else "it is absent"
            for each in self.schema
            if stored.get(each.name) != each.dtype
        }

    def _obstacles(self, parquet: ParquetFile) -> dict[str, str]:
        return self._casts[parquet.layout] | parquet.obstacles

    def _kernel_path(self, name: str, device: torch.device) -> ReadPath:
        if device.type == "cpu":
            return ReadPath("cpu")
        codecs = {
            codec
            for parquet in self._parquets
            for codec in np.unique(parquet.chunks["codec"][:, parquet.layout.columns[name].indices])
        }
        if codecs - {spec.UNCOMPRESSED} and not has_nvcomp(device):
            return ReadPath("gpu", "the host decompresses its pages, because nvCOMP is not installed")
        if spec.ZSTD in codecs:
            return ReadPath("gpu", "the host decompresses those of its zstd pages that have no checksum")
        return ReadPath("gpu")

    def _read_alike(self, spans: list[GroupSpan], names: Sequence[str], device: torch.device) -> Table:
        rows, obstacles = sum(span.stop - span.start for span in spans), self._obstacles(spans[0].parquet)
        ours = [name for name in names if name not in obstacles]
        per_task = max(1, _VALUES_PER_CPU_TASK // rows if device.type == "cpu" else len(ours))
        tasks = [ours[first : first + per_task] for first in range(0, len(ours), per_task)]
        columns: dict[str, Column] = {}
        for decoded in spread_on(device, lambda task: decode_columns(spans, task, device), tasks):
            columns |= decoded
        if others := self.schema.select(name for name in names if name in obstacles):
            pieces = spread(lambda span: _read_with_arrow(span, others), spans)
            columns |= Table.concat([Table.from_arrow(piece, device) for piece in pieces]).columns
        return Table({name: columns[name] for name in names}, rows, device)


def _sampled_digest(file: InputFile, read: Callable[[int, int], Bytes]) -> bytes:
    found = hashlib.sha256(read_footer_bytes(file, read).data)
    for at in range(0, file.size, max(file.size // _FINGERPRINT_SAMPLES, _SAMPLE_BYTES)):
        found.update(read(at, _SAMPLE_BYTES).data)
    return found.digest()


def _remote_digest(file: InputFile, is_sampled: bool) -> bytes:
    if not is_sampled:
        tail, version = file.peek(file.size - REMOTE_TAIL_BYTES, REMOTE_TAIL_BYTES), str(file.version)
        return hashlib.sha256(tail.tobytes() + version.replace('"', "").encode()).digest()
    if file.size > _MAX_FETCHED_BYTES:
        return _sampled_digest(file, file.peek)
    whole = file.peek(0, file.size)
    return _sampled_digest(file, lambda at, length: whole[at : at + length])


def _schemas(parquets: Sequence[ParquetFile]) -> list[tuple[str, Schema]]:
    """Each distinct schema, after the first file that has it. Merlin keeps tags beside its files."""
    beside, schemas = cache(schema_file_of), {}
    for each in parquets:
        table = each.layout.declared
        side = None if each.layout.is_ours or table is not None else beside(each.file.path.parent)
        if (key := (each.layout, side)) not in schemas:
            schemas[key] = (
                str(each.file),
                described_by(side, each.layout.schema) if table is None else table,
            )
    return list(schemas.values())


def _with_all_indexes(schemas: list[tuple[str, Schema]]) -> list[tuple[str, Schema]]:
    """pandas saves no index that merely counts from 0, so only some files of a dataset may have one."""
    names = sorted({name for _, schema in schemas for name in frame_indexes(schema)})
    return [
        (origin, Schema([*schema, *(ColumnSchema(name, pa.null()) for name in names if name not in schema)]))
        for origin, schema in schemas
    ]


def _read_with_arrow(span: GroupSpan, schema: Schema) -> pa.Table:
    """The columns of `schema` in its types, read by pyarrow because the kernels do not cover them."""
    file, layout = span.parquet.file, span.parquet.layout
    name, arrays = None, {}
    try:
        with file.for_arrow() as stored, ExitStack() as readers:

            @cache
            def reader(int96_unit: str) -> pq.ParquetFile:
                return readers.enter_context(
                    pq.ParquetFile(
                        stored,
                        page_checksum_verification=True,
                        pre_buffer=False,
                        buffer_size=_BUFFER_BYTES,
                        coerce_int96_timestamp_unit=int96_unit,
                    )
                )

            for column in schema:
                if span.parquet.obstacles.get(name := column.name) == ENCRYPTED:
                    raise encrypted(file, name)
                if name not in layout.schema:
                    value = span.parquet.constants.get(name, pa.scalar(None, column.dtype))
                    arrays[name] = pa.chunked_array([pa.repeat(value, span.stop - span.start)])
                    continue
                arrays[name] = _read_column(reader(layout.int96_unit or "us"), span, name)
                if (
                    name in layout.int96
                    and not layout.int96_unit
                    and pa.types.is_timestamp(arrays[name].type)
                ):
                    arrays[name] = _int96_times(
                        arrays[name], _read_column(reader("ns"), span, name), column, file
                    )
    except MemoryError:
        raise
    except ARROW_ERRORS as error:
        raise damaged(file, name, f"pyarrow cannot read it ({str(error).strip()})") from error
    return pa.table({column.name: cast_column(arrays[column.name], column, str(file)) for column in schema})


def _int96_times(
    micros: pa.ChunkedArray, nanos: pa.ChunkedArray, column: ColumnSchema, file: InputFile
) -> pa.ChunkedArray:
    """The right one of two readings: microseconds may drop digits, and nanoseconds may wrap around."""
    if getattr(column.dtype, "unit", None) == "ns":
        cast_column(micros, column, str(file))  # It refuses the times that wrapped.
        return nanos
    # The product wraps just as the nanoseconds did.
    if pc.any(pc.not_equal(pc.multiply(micros.cast(pa.int64()), 1000), nanos.cast(pa.int64()))).as_py():
        warnings.warn(
            f"Column {column.name!r} has nanoseconds, and its INT96 times are read in microseconds. "
            f"To keep them, use Dataset(..., dtypes={{{column.name!r}: 'timestamp[ns]'}}) "
            f"or --dtypes '{column.name}=timestamp[ns]'.",
            stacklevel=1,
        )
    return micros


def _read_column(parquet: pq.ParquetFile, span: GroupSpan, name: str) -> pa.ChunkedArray:
    # pyarrow cannot start inside a row group, so the rows before the span are read and dropped.
    batch_rows = span.stop if span.is_whole else _BATCH_ROWS
    layout, pieces, row = span.parquet.layout, [], 0
    stored = layout.stored_names.get(name, name)
    for batch in parquet.iter_batches(batch_rows, [span.group], [stored], use_threads=False):
        if row + len(batch) > span.start:
            pieces.append(batch[stored][max(span.start - row, 0) : span.stop - row])
        row += len(batch)
        if row >= span.stop:
            array = pa.chunked_array(pieces)
            array.validate(full=False)
            return layout.reshapes[name](array) if name in layout.reshapes else array
    raise ValueError("it has fewer rows than the footer gives")
