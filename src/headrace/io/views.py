"""Sources made from another source: a range of its rows, computed or added columns, or added rows."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby

import pyarrow as pa
import torch

from headrace.io.source import ReadPath, Source, SourceView, Span
from headrace.schema import ColumnSchema, Schema
from headrace.table import Numbers, Table
from headrace.table.dtypes import bytes_per_value
from headrace.table.runs import joined_ranges

Needs = Callable[[Sequence[str]], Sequence[str]]
Compute = Callable[[Table, Sequence[str]], Table]


class RowRange(SourceView):
    """A source of some consecutive rows of another."""

    def __init__(self, parent: Source, rows: range) -> None:
        super().__init__(parent)
        self._rows, self._origins, self.is_columnar = rows, parent.spans(rows), parent.is_columnar
        self.segment_rows = [span.rows for span in self._origins]

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        return self.parent.read(self._in_parent(spans), names, device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        return self.parent.decoded_bytes(self._in_parent(spans), names)

    def fingerprint(self) -> str:
        return f"{self.parent.fingerprint()}[{self._rows.start}:{self._rows.stop}]"

    def _in_parent(self, spans: Sequence[Span]) -> list[Span]:
        origins = (self._origins[span.segment] for span in spans)
        return [
            Span(origin.segment, origin.start + span.start, origin.start + span.stop)
            for origin, span in zip(origins, spans, strict=True)
        ]


class Computed(SourceView):
    """A source of the same rows with computed columns. `LazyTable.derive` describes the arguments."""

    def __init__(self, parent: Source, schema: Schema, needs: Needs, compute: Compute) -> None:
        super().__init__(parent)
        self.schema, self._needs, self._compute = schema, needs, compute

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        return self._compute(self.parent.read(spans, self._needs(names), device), names)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        """The larger of the input and the output, of which only the least size is known."""
        row_bytes = sum(_least_row_bytes(self.schema[name]) for name in names)
        inputs = self.parent.decoded_bytes(spans, self._needs(names))
        return [max(nbytes, span.rows * row_bytes) for nbytes, span in zip(inputs, spans, strict=True)]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return self.parent.read_paths(self._needs(names), device)


class Beside(SourceView):
    """A source of the columns of two sources that have the same segments."""

    def __init__(self, parent: Source, added: Source) -> None:
        super().__init__(parent)
        self.schema, self._added = Schema([*parent.schema, *added.schema]), added

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        tables = [source.read(spans, own, device) for source, own in self._shares(names)]
        columns = {name: column for table in tables for name, column in table.columns.items()}
        return Table(columns, sum(span.rows for span in spans), device).select(names)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        sizes = [source.decoded_bytes(spans, own) for source, own in self._shares(names)]
        return [sum(each[index] for each in sizes) for index in range(len(spans))]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        paths = [source.read_paths(own, device) for source, own in self._shares(names)]
        return {name: path for each in paths for name, path in each.items()}

    def _shares(self, names: Sequence[str]) -> list[tuple[Source, list[str]]]:
        added = [name for name in names if name in self._added.schema]
        shares = [(self.parent, [name for name in names if name not in added]), (self._added, added)]
        return [(source, own) for source, own in shares if own]


class Chained(SourceView):
    """A source of the rows of one source and then those of another, which has its columns."""

    def __init__(self, parent: Source, added: Source) -> None:
        super().__init__(parent)
        self._added, self.segment_rows = added, [*parent.segment_rows, *added.segment_rows]

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        return Table.concat([source.read(own, names, device) for source, own in self._runs(spans)])

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        return [size for source, own in self._runs(spans) for size in source.decoded_bytes(own, names)]

    def fingerprint(self) -> str:
        return f"{self.parent.fingerprint()} + {self._added.fingerprint()}"

    def _runs(self, spans: Sequence[Span]) -> list[tuple[Source, list[Span]]]:
        first = len(self.parent.segment_rows)
        return [
            (self._added, [span._replace(segment=span.segment - first) for span in run])
            if is_added
            else (self.parent, list(run))
            for is_added, run in groupby(spans, lambda span: span.segment >= first)
        ]


class Numbering(SourceView):
    """A source of one column, which numbers the rows of the parent from 0."""

    def __init__(self, parent: Source, schema: Schema) -> None:
        super().__init__(parent)
        self.schema, self._firsts = schema, list(accumulate(parent.segment_rows, initial=0))

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        runs = joined_ranges((self._firsts[span.segment] + span.start, span.rows) for span in spans)
        numbers = torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs])
        return Table(dict.fromkeys(names, Numbers(pa.int64(), numbers)), len(numbers), device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        return [span.rows * pa.int64().byte_width for span in spans]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return {}


def _least_row_bytes(column: ColumnSchema) -> int:
    """One value, or as many as a padded list is known to hold."""
    lengths = column.properties.get("value_count")
    values = lengths.get("min") if isinstance(lengths, dict) else None
    return bytes_per_value(column.value_dtype) * int(values or 1)
