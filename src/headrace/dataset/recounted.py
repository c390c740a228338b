"""A source whose rows are another's, each dropped, kept or repeated.

One pass tallies the rows that come of every short block of the parent. After that any span can be
read on its own, by changing only the blocks that it comes from. No rows are stored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.execution.executor import Scan
from headrace.io.source import ReadPath, Source, Span
from headrace.io.views import Compute, Needs
from headrace.kernels.buffers import upload
from headrace.kernels.gather import offsets_from_lengths
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.dtypes import bytes_per_value
from headrace.table.runs import joined_ranges

_BLOCK_ROWS = 1024

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class RowChange:
    """A step that drops, keeps or repeats each row.

    `repeats` reads the columns `deciding`, and says how many rows `compute` makes of each row.
    With `divides`, those rows share out the row's lists, and do not each repeat them.
    """

    label: str
    schema: Schema
    deciding: Sequence[str]
    repeats: Callable[[Table], torch.Tensor]
    needs: Needs
    compute: Compute
    divides: bool = False


class ChangedRows(Source):
    """The rows after a RowChange, in the parent's segments. `scan` is a pass over all of the parent."""

    def __init__(self, parent: Source, change: RowChange, scan: Scan) -> None:
        self.schema, self._parent, self._change = change.schema, parent, change
        self._parent_firsts = np.cumsum([0, *parent.segment_rows])
        tallies = list(scan.map("Counting rows", self._tally, change.deciding))
        # Block i is the parent's rows from _bounds[i] on, and gives the rows from _made[i] on.
        self._bounds = np.concatenate([[0], *(ends for ends, _ in tallies)])
        self._made = np.concatenate([[0], *(counts for _, counts in tallies)]).cumsum()
        firsts = self._made[self._bounds.searchsorted(self._parent_firsts)]
        self._segments = np.flatnonzero(np.diff(firsts))
        self._firsts, self.segment_rows = firsts[self._segments], np.diff(firsts)[self._segments].tolist()

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        origins, made, skipped = self._locate(spans)
        table = self._change.compute(self._parent.read(origins, self._change.needs(names), device), names)
        if table.num_rows != made.sum():
            raise HeadraceError(
                f"{self._change.label} gave other rows than when they were counted. "
                "It must decide on each row by that row alone, and the same way every time."
            )
        starts = (made.cumsum() - made + skipped).tolist()
        runs = joined_ranges((start, span.rows) for start, span in zip(starts, spans, strict=True))
        return Table.concat([table.slice(run.start, run.stop) for run in runs])

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        origins, made, _ = self._locate(spans)
        row_bytes = sum(bytes_per_value(self.schema[name].value_dtype) for name in names)
        sizes = self._parent.decoded_bytes(origins, self._change.needs(names))
        return [
            nbytes + rows * row_bytes
            if self._change.divides
            else max(nbytes, nbytes * rows // origin.rows, rows * row_bytes)
            for nbytes, origin, rows in zip(sizes, origins, made.tolist(), strict=True)
        ]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return self._parent.read_paths(self._change.needs(names), device)

    def fingerprint(self) -> str:
        return f"{self._parent.fingerprint()} >> {self._change.label}"

    def _tally(self, table: Table, first_row: int) -> tuple[Rows, Rows]:
        """Where each block of a chunk ends, and the rows that come of it. No block crosses a segment."""
        stop = first_row + table.num_rows
        firsts = self._parent_firsts[slice(*self._parent_firsts.searchsorted([first_row, stop]))]
        bounds = np.union1d(np.arange(first_row, stop, _BLOCK_ROWS), [*firsts, stop])
        before = offsets_from_lengths(self._change.repeats(table).long())
        return bounds[1:], before[upload(bounds - first_row, table.device)].diff().cpu().numpy()

    def _locate(self, spans: Sequence[Span]) -> tuple[list[Span], Rows, Rows]:
        """For each span: the parent's blocks behind it, the rows they give, and how many come before it."""
        segments, starts, stops = np.array(spans, np.int64).reshape(-1, 3).T
        starts, stops = starts + self._firsts[segments], stops + self._firsts[segments]
        first, last = self._made.searchsorted(starts, "right") - 1, self._made.searchsorted(stops)
        parents = self._segments[segments]
        within = self._bounds[[first, last]] - self._parent_firsts[parents]
        origins = [Span(*each) for each in zip(parents.tolist(), *within.tolist(), strict=True)]
        return origins, self._made[last] - self._made[first], starts - self._made[first]
