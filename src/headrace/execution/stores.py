"""Stores: sources that hold rows which Headrace has computed, in memory or on disk."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.io.source import ReadPath, Source, Span
from headrace.schema import Schema
from headrace.table import Column, Lists, Numbers, Opaque, Strings, Table
from headrace.table.runs import joined_ranges

# Fixed, because the order of a shuffled epoch depends on the segments.
_SEGMENT_ROWS = 1 << 17
_SIZE_SAMPLES = 1 << 16

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Provenance:
    """Where a store's rows came from: the step `label` made them from `source`.

    With `keeps_rows` they stand in its segments. Rows that no dataset shows have no source, which they
    would otherwise keep alive.
    """

    source: Source | None = None
    label: str = ""
    keeps_rows: bool = False


class Store(Source):
    """A source of computed rows. `bytes_before` is each column's size up to the rows `marks`."""

    def __init__(
        self, schema: Schema, provenance: Provenance, marks: Counts, bytes_before: Mapping[str, Counts]
    ) -> None:
        rows = int(marks[-1])
        self.schema, self.provenance = schema, provenance
        self._marks, self._bytes_before = marks, bytes_before
        own_segments = [min(_SEGMENT_ROWS, rows - first) for first in range(0, rows, _SEGMENT_ROWS)]
        self.segment_rows = (
            provenance.source.segment_rows if provenance.source and provenance.keeps_rows else own_segments
        )
        self._firsts = list(accumulate(self.segment_rows, initial=0))

    @abstractmethod
    def read_runs(self, runs: Sequence[range], names: Sequence[str], device: torch.device) -> Table:
        """Like `read`, for rows that are counted from the store's first."""

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        runs = joined_ranges((self._firsts[span.segment] + span.start, span.rows) for span in spans)
        return self.read_runs(runs, names, device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        starts = np.array([self._firsts[span.segment] + span.start for span in spans])
        bounds = np.array([starts, starts + [span.rows for span in spans]])
        sizes = np.zeros(len(spans))
        for name in names:
            sizes += np.diff(np.interp(bounds, self._marks, self._bytes_before[name]), axis=0)[0]
        return [int(size) + 1 for size in sizes]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        source = self.provenance.source
        return source.read_paths(source.schema.names, device) if source else {}

    def fingerprint(self) -> str:
        assert self.provenance.source is not None
        return f"{self.provenance.source.fingerprint()} >> {self.provenance.label}"


class InMemoryStore(Store):
    """A store whose rows are one table without dictionaries, in the memory of its device."""

    def __init__(self, schema: Schema, provenance: Provenance, table: Table) -> None:
        rows, self._table = table.num_rows, table
        # Lists differ in length, so sizes are looked up in a sample that needs no wait for the device.
        marks = np.append(np.arange(0, rows, rows // _SIZE_SAMPLES + 1), rows)
        sample = torch.from_numpy(marks).to(table.device)
        sizes = {name: _bytes_before(column, sample).cpu().numpy() for name, column in table.columns.items()}
        super().__init__(schema, provenance, marks, sizes)

    def read_runs(self, runs: Sequence[range], names: Sequence[str], device: torch.device) -> Table:
        parts = [self._rows(names, run) for run in runs]
        if device != self._table.device:
            parts = [Table.from_arrow(part.to_arrow(self.schema.select(names)), device) for part in parts]
        return Table.concat(parts)

    def _rows(self, names: Sequence[str], run: range) -> Table:
        columns = {name: _trimmed(self._table[name].slice(run.start, run.stop)) for name in names}
        return Table(columns, len(run), self._table.device)


def _trimmed(column: Column) -> Column:
    """A slice of strings would otherwise carry, and be measured by, the bytes of all the rows."""
    if isinstance(column, Opaque):
        return column
    return column.map_values(lambda values: values.trimmed() if isinstance(values, Strings) else values)


def _bytes_before(column: Column, rows: Tensor) -> Tensor:
    if isinstance(column, Lists):
        return rows * column.offsets.itemsize + _bytes_before(column.elements, column.offsets[rows])
    if isinstance(column, Strings):
        return rows * column.offsets.itemsize + column.offsets[rows]
    return rows * (
        column.values.itemsize if isinstance(column, Numbers) else column.nbytes // (len(column) or 1)
    )
