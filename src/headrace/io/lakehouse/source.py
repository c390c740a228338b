"""The source of a table's rows: those of its Parquet files that are not deleted."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.io.lakehouse.snapshot import Rows, Snapshot, TableFile
from headrace.io.parquet import ParquetSource
from headrace.io.parquet.projection import Declared
from headrace.io.source import SourceView, Span
from headrace.kernels.buffers import upload
from headrace.runtime.threads import spread_on
from headrace.table import Table


class InTable(NamedTuple):
    """A data file and the snapshot that lists it."""

    snapshot: Snapshot
    file: TableFile


def versions_of(places: Sequence[InTable | None]) -> str:
    return " and ".join(each.version for each in files_by_snapshot(places))


class TableSource(SourceView):
    """The rows of Parquet files, of which those with a place in a table are read as its log says.

    Its segments are the row groups that have rows left. It keeps no snapshot, so that it can be pickled.
    """

    is_columnar = True

    def __init__(
        self, files: Sequence[InputFile], places: Sequence[InTable | None], dtypes: Mapping[str, pa.DataType]
    ) -> None:
        declared = [each and Declared(each.snapshot.stored_fields, each.file.constants) for each in places]
        parquet = ParquetSource(files, dtypes, declared)
        super().__init__(parquet)
        self.files, self.hidden, self._versions = parquet.files, parquet.hidden, versions_of(places)

        deleted, firsts = _deleted_rows(parquet, places), np.cumsum([0, *parquet.segment_rows])
        # For each deleted row, how many are kept before it. For each row group, the two counts before it.
        self._kept_before = deleted - np.arange(len(deleted))
        self._group_deleted = deleted.searchsorted(firsts)
        self._group_kept = firsts - self._group_deleted
        self._groups = np.flatnonzero(np.diff(self._group_kept)).tolist()
        self.segment_rows = np.diff(self._group_kept)[self._groups].tolist()
        self.segment_files = [parquet.segment_files[group] for group in self._groups]

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        origins, deletions = zip(*map(self._locate, spans), strict=True)
        table = self.parent.read(origins, names, device)
        if not any(deletions):
            return table
        is_kept, first = np.ones(table.num_rows, bool), 0
        for span, origin, own in zip(spans, origins, deletions, strict=True):
            kept = self._kept_before[own.start : own.stop] - (self._group_kept[origin.segment] + span.start)
            is_kept[first + kept + np.arange(len(own))] = False
            first += origin.rows
        rows = upload(np.flatnonzero(is_kept), device)
        columns = spread_on(device, lambda name: table[name].take(rows), names)
        return Table(dict(zip(names, columns, strict=True)), len(rows), device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        return self.parent.decoded_bytes([self._locate(span)[0] for span in spans], names)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.parent.fingerprint().encode())
        digest.update(self._kept_before.data)
        return f"{self._versions}: {digest.hexdigest()}"

    def _locate(self, span: Span) -> tuple[Span, range]:
        """The stored rows behind a span, and which of all the deleted rows are among them."""
        group = self._groups[span.segment]
        ends = self._group_kept[group] + np.array([span.start, span.stop - 1])
        first, stop = self._kept_before.searchsorted(ends, "right").tolist()
        before, after = self._group_deleted[group : group + 2].tolist()
        # A whole row group is read without an index of its pages.
        first = first if span.start else before
        stop = stop if span.stop < self.segment_rows[span.segment] else after
        return Span(group, span.start + first - before, span.stop + stop - before), range(first, stop)


def files_by_snapshot(places: Sequence[InTable | None]) -> dict[Snapshot, dict[int, TableFile]]:
    """The files of each snapshot, by their numbers among `places`."""
    found: defaultdict[Snapshot, dict[int, TableFile]] = defaultdict(dict)
    for number, place in enumerate(places):
        if place:
            found[place.snapshot][number] = place.file
    return found


def _deleted_rows(parquet: ParquetSource, places: Sequence[InTable | None]) -> Rows:
    """In order, and numbered through all the files."""
    firsts, found = np.cumsum([0, *parquet.file_rows]), {-1: np.empty(0, np.int64)}
    for snapshot, files in files_by_snapshot(places).items():
        for number, rows in zip(files, snapshot.deleted_rows(list(files.values())), strict=True):
            if len(rows) and not 0 <= rows.min() <= rows.max() < parquet.file_rows[number]:
                raise HeadraceError(
                    f"The table {snapshot.root} deletes rows that {parquet.files[number]} does not have. "
                    "Restore the file."
                )
            found[number] = firsts[number] + rows
    return np.concatenate([found[number] for number in sorted(found)])
