"""Row keys: a column that is made from each row's number, by which rows are shuffled or put back."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import pyarrow as pa
import torch
from torch import Tensor

from headrace.execution.partitions import taken
from headrace.io.source import ReadPath, Source, SourceView, Span
from headrace.schema import ColumnSchema, Schema
from headrace.table import Numbers, Table
from headrace.table.ordering import order_by
from headrace.table.runs import joined_ranges

ROW_KEY = ColumnSchema("\0row key", pa.int64())


class WithRowKey(SourceView):
    """A source with the parent's columns `schema` and ROW_KEY: the row's number, or `key_of` that."""

    def __init__(
        self, parent: Source, schema: Schema, key_of: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__(parent)
        self.schema, self._key_of = Schema([*schema, ROW_KEY]), key_of
        self._firsts = list(accumulate(parent.segment_rows, initial=0))

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        columns = dict(self.parent.read(spans, own, device).columns) if (own := _stored(names)) else {}
        if ROW_KEY.name in names:
            runs = joined_ranges((self._firsts[span.segment] + span.start, span.rows) for span in spans)
            rows = torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs])
            columns[ROW_KEY.name] = Numbers(ROW_KEY.dtype, self._key_of(rows) if self._key_of else rows)
        return Table(columns, sum(span.rows for span in spans), device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        sizes = self.parent.decoded_bytes(spans, own) if (own := _stored(names)) else [0] * len(spans)
        key_bytes = ROW_KEY.dtype.byte_width * (ROW_KEY.name in names)
        return [size + key_bytes * span.rows for size, span in zip(sizes, spans, strict=True)]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return self.parent.read_paths(_stored(names), device)


def in_row_key_order(table: Table) -> Table:
    """The other columns."""
    return taken(table.select(_stored(list(table.columns))), order_by([table.tensor(ROW_KEY.name)]))


def _stored(names: Sequence[str]) -> list[str]:
    return [name for name in names if name != ROW_KEY.name]
