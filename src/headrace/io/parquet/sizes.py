"""How much memory spans of a file take once they are decoded, judged from its metadata."""

from contextlib import suppress

import numpy as np

from headrace.io.parquet.decoder import GroupSpan
from headrace.io.parquet.footer import ParquetFile
from headrace.io.parquet.page_index import page_index
from headrace.io.parquet.staging import UnsupportedPageError
from headrace.kernels.cpu.primitives import Array
from headrace.schema import ColumnSchema, Schema
from headrace.table.dtypes import bytes_per_value, is_fixed_bytes, storage_dtype

_OFFSET_BYTES = 8
# Indexing a chunk's pages means reading it, which shorter text is not worth.
_LONG_TEXT_BYTES = 16 << 20


def _rates(column: ColumnSchema) -> tuple[int, int, int]:
    """Bytes for each row, for each value, and for each byte of its inflated pages."""
    per_row = _OFFSET_BYTES if column.is_list else 0
    if storage_dtype(column.value_dtype) is not None or is_fixed_bytes(column.value_dtype):
        return per_row, max(bytes_per_value(column.value_dtype), 4), 0
    # A string's 4-byte length becomes an 8-byte offset, which at worst doubles its page.
    return per_row, 4, 2


class SizeModel:
    """Estimates the decoded size of some columns, in files of one layout."""

    def __init__(self, parquet: ParquetFile, columns: Schema) -> None:
        self._per_row = 0
        self._per_slot, self._per_byte = np.zeros((2, parquet.chunks.shape[1]))
        self._uneven: dict[str, tuple[int, int, int, int]] = {}
        for column in columns:
            if (name := column.name) not in parquet.layout.schema:
                self._per_row += sum(_rates(column)[:2])
                continue
            per_row, per_slot, per_byte = _rates(parquet.layout.schema[name])
            placement = parquet.layout.columns[name]
            self._per_row += per_row
            self._per_slot[placement.indices], self._per_byte[placement.indices] = per_slot, per_byte
            if placement.leaf and (per_row or per_byte):
                self._uneven[name] = (placement.indices.start, per_row, per_slot, per_byte)

    def of_groups(self, parquet: ParquetFile) -> Array:
        slots, inflated = parquet.chunks["slots"].clip(0), parquet.chunks["inflated"].clip(0)
        by_rows = np.array(parquet.group_rows) * self._per_row
        sizes: Array = by_rows + (slots * self._per_slot + inflated * self._per_byte).sum(1)
        return sizes

    def of_span(self, span: GroupSpan, whole: float) -> int:
        """A share of `whole` by rows, except that lists and long text count all the pages they touch."""
        parquet, group, start, stop = span
        by_pages = 0.0
        for name, (leaf, per_row, per_slot, per_byte) in () if span.is_whole else self._uneven.items():
            chunk = parquet.chunks[group, leaf]
            if name in parquet.obstacles or not (per_row or chunk["inflated"] > _LONG_TEXT_BYTES):
                continue
            with suppress(UnsupportedPageError):
                index = page_index(parquet, group, name)
                first, last = index.pages_of(start, stop, is_list=per_row > 0)
                inflated = index.dictionary_inflated + index.inflated[last] - index.inflated[first]
                by_pages += (index.slots[last] - index.slots[first]) * per_slot + inflated * per_byte
                whole -= chunk["slots"] * per_slot + chunk["inflated"] * per_byte
        return int(by_pages + whole * (stop - start) / parquet.group_rows[group])
