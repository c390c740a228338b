"""Reads through pyarrow the columns that the kernels do not cover."""

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.io.casting import cast_column
from headrace.io.parquet.decoder import GroupSpan
from headrace.io.parquet.footer import ARROW_ERRORS, damaged
from headrace.schema import Schema

_BATCH_ROWS = 1 << 16
_BUFFER_BYTES = 1 << 20


def read_with_arrow(span: GroupSpan, schema: Schema) -> pa.Table:
    """The columns of `schema`, in its types."""
    file = span.parquet.file
    name, arrays = None, []
    try:
        with (
            file.for_arrow() as stored,
            pq.ParquetFile(
                stored, page_checksum_verification=True, pre_buffer=False, buffer_size=_BUFFER_BYTES
            ) as parquet,
        ):
            for name in schema.names:
                arrays.append(_read_column(parquet, span, name))
    except MemoryError:
        raise
    except ARROW_ERRORS as error:
        raise damaged(file, name, f"pyarrow cannot read it ({str(error).strip()})") from error
    return pa.table(
        {
            column.name: cast_column(array, column, str(file))
            for column, array in zip(schema, arrays, strict=True)
        }
    )


def _read_column(parquet: pq.ParquetFile, span: GroupSpan, name: str) -> pa.ChunkedArray:
    # pyarrow cannot start inside a row group, so the rows before the span are read and dropped.
    batch_rows = span.stop if span.is_whole else _BATCH_ROWS
    pieces = []
    row = 0
    for batch in parquet.iter_batches(batch_rows, [span.group], [name], use_threads=False):
        if row + len(batch) > span.start:
            pieces.append(batch[name][max(span.start - row, 0) : span.stop - row])
        row += len(batch)
        if row >= span.stop:
            array = pa.chunked_array(pieces)
            array.validate(full=False)
            return array
    raise ValueError("it has fewer rows than the footer gives")
