"""The writer for rows that come slowly, as predictions do. A crash loses little of its work.

It finishes a part file every so often, and joins the short ones at the end. A part is cut short only if it
would take long to fill, so joining rewrites few bytes for the time spent.
"""

import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from headrace.dataset.output import Output
from headrace.dataset.part_writer import PartWriter
from headrace.execution.passes import Pass
from headrace.io.commit.staging import Manifest, StagingFolder
from headrace.io.files import InputFile
from headrace.io.parquet import ParquetSource
from headrace.io.parquet.writer import RowGroup
from headrace.runtime.memory import Budget
from headrace.table import Table

CHECKPOINT_SECONDS = 30.0
_ENCODED_AHEAD = 2


class OutputChunk(NamedTuple):
    """Some rows of output. With those before them they answer the input up to row `stop`, if it is known."""

    table: Table
    stop: int | None


@dataclass(frozen=True)
class IncrementalWriter:
    """Writes output chunks as flushed part files in the staging folder."""

    output: Output
    staging: StagingFolder
    cuts_files: bool = True

    def write(self, chunks: Iterable[OutputChunk], rows: range, scan: Pass) -> list[Manifest]:
        """The output for `rows` of the input, on the thread pool of `scan`, which it closes."""
        flushes: list[Future[None]] = []

        def record(manifest: Manifest) -> None:
            flushes.append(flusher.submit(self.staging.add_durably, manifest))

        def encode(chunk: OutputChunk) -> tuple[list[RowGroup], int | None]:
            return self.output.writer.row_groups(chunk.table) if chunk.table.num_rows else [], chunk.stop

        # A backlog of writes would be held in pinned memory, which is never given back.
        files = PartWriter(self.output.writer, self.staging, rows.start, scan, record=record, max_unwritten=1)
        with ThreadPoolExecutor(1, "headrace-flush") as flusher, closing(files), scan:
            splitter = _FileSplitter(
                files, self.output.file_size if self.cuts_files else math.inf, rows.start
            )
            for groups, stop in scan.pool.map(encode, chunks, _ENCODED_AHEAD):
                splitter.add(groups, stop)
                while flushes and flushes[0].done():
                    flushes.pop(0).result()
            files.settle(rows.stop)
            manifests = files.manifests()
        for flush in flushes:
            flush.result()
        return manifests

    def join(self, run: Sequence[Manifest], device: torch.device, budget: Budget) -> Manifest:
        """One part that holds those of neighbouring manifests, and outranks them in the staging folder."""
        rows = range(run[0].start, run[-1].stop)
        files = [InputFile.at(self.staging.folder / part.name) for manifest in run for part in manifest.parts]
        scan = Pass.over(ParquetSource(files, {}), self.output.schema.names, device, budget)
        chunks = scan.map("Joining files", lambda table, _: OutputChunk(table, None))
        (joined,) = replace(self, cuts_files=False).write(chunks, rows, scan)
        return joined


def runs_to_join(manifests: Iterable[Manifest], file_size: int) -> list[list[Manifest]]:
    """Runs of neighbours that have several parts, and together fit in one file."""
    runs: list[list[Manifest]] = []
    filled = math.inf
    for manifest in sorted(manifests):
        size = sum(part.size for part in manifest.parts)
        if filled + size > file_size:
            runs.append([])
            filled = 0
        runs[-1].append(manifest)
        filled += size
    return [run for run in runs if sum(bool(manifest.parts) for manifest in run) > 1]


class _FileSplitter:
    """Ends files between chunks where it can, because only there can a manifest name the row."""

    def __init__(self, files: PartWriter, file_size: float, first_row: int) -> None:
        self._files, self._file_size = files, file_size
        self._row: int | None = first_row
        self._settled_at = time.monotonic()

    def add(self, groups: Sequence[RowGroup], stop: int | None) -> None:
        filled, coming = self._files.size(""), sum(group.nbytes for group in groups)
        if filled + coming > self._file_size and 2 * filled >= self._file_size:
            self._settle()
        first, filled = 0, self._files.size("")
        for index, group in enumerate(groups):
            if filled and filled + group.nbytes > self._file_size:
                self._files.add("", groups[first:index])
                self._files.finish("")
                first, filled = index, 0
            filled += group.nbytes
        self._files.add("", groups[first:])
        self._row = stop
        if time.monotonic() - self._settled_at >= CHECKPOINT_SECONDS:
            self._settle()

    def _settle(self) -> None:
        if self._row is not None:
            self._files.settle(self._row)
            self._settled_at = time.monotonic()
