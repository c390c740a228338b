"""The WriteTask: a range of rows that becomes finished part files in the staging folder.

A task needs nothing from another. It can be pickled, run in any process, and run again after a failure.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from headrace.dataset.hive import split_by_folder
from headrace.dataset.part_writer import PartWriter
from headrace.execution.passes import Pass
from headrace.io.commit.staging import Manifest, StagingFolder
from headrace.io.parquet.writer import ParquetWriter, RowGroup
from headrace.schema import Schema
from headrace.table import Table

StartPass = Callable[[range], Pass]

# A manifest needs the file of every key closed. With this many full files for each, the short ones are few.
FULL_FILES_PER_KEY = 4


@dataclass(frozen=True)
class WriteTask:
    """Rows to write. A file starts at each row of `cuts`, and wherever one would outgrow `file_size`."""

    rows: range
    cuts: tuple[int, ...]
    file_size: float
    writer: ParquetWriter[Any]
    keys: Schema
    staging: StagingFolder

    def write(self, start_pass: StartPass) -> list[Manifest]:
        scan = start_pass(self.rows)
        with closing(PartWriter(self.writer, self.staging, self.rows.start, scan)) as files, scan:
            (self._write_by_key if self.keys else self._write_in_order)(scan, files)
            files.settle(self.rows.stop)
            return files.manifests()

    def _write_in_order(self, scan: Pass, files: PartWriter) -> None:
        def encode(table: Table, first_row: int) -> list[RowGroup]:
            inner = [cut - first_row for cut in self.cuts if 0 < cut - first_row < table.num_rows]
            tables = (table.slice(start, stop) for start, stop in pairwise([0, *inner, table.num_rows]))
            return [group for each in tables for group in self.writer.row_groups(each)]

        row, filled, cuts = self.rows.start, 0, set(self.cuts)
        for groups in scan.map("Writing", encode):
            first = 0
            for index, group in enumerate(groups):
                if filled and (row in cuts or filled + group.nbytes > self.file_size):
                    files.add("", groups[first:index])
                    files.settle(row)
                    first, filled = index, 0
                row, filled = row + group.num_rows, filled + group.nbytes
            files.add("", groups[first:])

    def _write_by_key(self, scan: Pass, files: PartWriter) -> None:
        def encode(table: Table, first_row: int) -> tuple[int, list[tuple[str, RowGroup]]]:
            tables = split_by_folder(table, self.keys)
            groups = [(folder, group) for folder, rows in tables for group in self.writer.row_groups(rows)]
            return first_row + table.num_rows, groups

        folders, unsettled = set(), 0
        for stop, groups in scan.map("Writing", encode):
            for folder, group in groups:
                if files.size(folder) + group.nbytes > self.file_size:
                    files.finish(folder)
                files.add(folder, [group])
                folders.add(folder)
                unsettled += group.nbytes
            if unsettled >= FULL_FILES_PER_KEY * self.file_size * len(folders):
                files.settle(stop)
                folders, unsettled = set(), 0
