"""Sources that are a row range of another, or computed from it."""

from collections.abc import Callable, Sequence

import torch

from headrace.formats.source import ReadPath, Source, SourceView, Span
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.dtypes import bytes_per_value

Needs = Callable[[Sequence[str]], Sequence[str]]
Compute = Callable[[Table, Sequence[str]], Table]


class RowRange(SourceView):
    def __init__(self, parent: Source, rows: range) -> None:
        super().__init__(parent)
        self._rows, self._origins = rows, parent.spans(rows)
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


class Derived(SourceView):
    """The same rows with other columns. `Dataset.derive` describes the arguments."""

    def __init__(self, parent: Source, schema: Schema, needs: Needs, compute: Compute) -> None:
        super().__init__(parent)
        self.schema, self._needs, self._compute = schema, needs, compute

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        return self._compute(self.parent.read(spans, self._needs(names), device), names)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        """The larger of the input and the output, counting one value a row for the latter."""
        row_bytes = sum(bytes_per_value(self.schema[name].value_dtype) for name in names)
        inputs = self.parent.decoded_bytes(spans, self._needs(names))
        return [max(nbytes, span.rows * row_bytes) for nbytes, span in zip(inputs, spans, strict=True)]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return self.parent.read_paths(self._needs(names), device)
