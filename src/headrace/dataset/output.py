"""Writing a dataset: cut the rows that no earlier attempt finished into tasks, run those, and commit."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from headrace.dataset.hive import split_by_folder
from headrace.dataset.lazy_table import LazyTable
from headrace.dataset.listing import table_around
from headrace.dataset.part_writer import PartWriter
from headrace.distributed.lockstep import in_lockstep
from headrace.distributed.ranks import check_same_on_every_rank, from_first_rank, on_every_rank, on_first_rank
from headrace.errors import HeadraceError
from headrace.execution.passes import Pass, SourceColumns, WorkerContext
from headrace.io.commit.destination import Destination
from headrace.io.commit.output_committer import OutputCommitter, abandon
from headrace.io.commit.staging import Manifest, PartFile, StagingFolder
from headrace.io.parquet.writer import ROW_GROUP_ROWS, ParquetWriter, RowGroup, parquet_writer
from headrace.io.remote import StorageOptions, as_path, same_protocol
from headrace.schema import Schema
from headrace.table import Table
from headrace.version import __version__

StartPass = Callable[[range], Pass]

# A manifest needs the file of every key closed. With this many full files for each, the short ones are few.
_FULL_FILES_PER_KEY = 4

Samples = Sequence[Sequence[tuple[str, int]]]

_SIZE_SAMPLES = 4
_MAX_SAMPLE_BYTES, _SHORT_SAMPLE_BYTES = 32 << 20, 8 << 20
# Files whose rows were chosen from an estimate are cut again only if it was far off.
_MAX_OVERSIZE = 1.5


@dataclass
class Output:
    """What a write makes. `schema` includes the `keys`, whose values become the names of folders."""

    schema: Schema
    keys: Schema
    compression: str | None
    file_size: int
    file_count: int | None
    writer: ParquetWriter[Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.keys and self.file_count:
            raise HeadraceError("output_files cannot be met with partition_on. Use file_size instead.")
        self.writer = parquet_writer(self.schema, self.compression, self.file_size, self.keys.names)

    def facts(self, destination: Destination) -> dict[str, object]:
        """What the ranks that write it must agree on."""
        return {
            "the path": str(destination.folder),
            "overwrite": destination.overwrite,
            "resume": destination.resume,
            "partition_on": self.keys.names,
            "compression": self.compression,
            "file_size": self.file_size,
            "output_files": self.file_count,
        }

    def description(self) -> str:
        return f"{__version__} {self!r}"


@dataclass(frozen=True)
class WriteTask:
    """A range of rows that becomes finished part files. It can run in any process, and again after a failure.

    A file starts at each row of `cuts`, and wherever one would outgrow `file_size`.
    """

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
            if unsettled >= _FULL_FILES_PER_KEY * self.file_size * len(folders):
                files.settle(stop)
                folders, unsettled = set(), 0


def destination_of(
    table: LazyTable,
    path: str | os.PathLike[str],
    overwrite: bool,
    options: StorageOptions,
    *,
    resume: bool = False,
) -> Destination:
    """The folder to write the table's rows to. It is refused if it holds the table's own input."""
    folder = as_path(path, options_for(table, path, options))
    # On a store this would take five requests for each folder above. There, opening the output refuses it.
    if isinstance(folder, Path) and (around := table_around(folder)):
        raise HeadraceError(
            f"{folder} lies in the table {around.root}, whose log would not list the new files. "
            "Choose a folder outside it."
        )
    return Destination(folder, overwrite, table.inputs, resume=resume)


def options_for(table: LazyTable, path: str | os.PathLike[str], given: StorageOptions) -> StorageOptions:
    """The storage options that were given, or else the table's own if it reads that kind of URL."""
    is_like_input = given is None and any(same_protocol(path, each) for each in table.inputs)
    return table.storage_options if is_like_input else given


def write_output(
    output: Output, destination: Destination, table: LazyTable, count: Callable[[], int]
) -> None:
    """Write the `count()` rows of `table`. Every rank calls this, and rank 0 holds the committer."""
    check_same_on_every_rank("arguments to to_parquet", lambda: table.facts() | output.facts(destination))
    committer = OutputCommitter(destination, table.lineage.then(output.description))
    with destination.write_errors(), ExitStack() as cleanup:

        def begin() -> tuple[StagingFolder, list[Manifest]]:
            cleanup.enter_context(committer)
            return committer.staging, committer.reused

        def finish() -> None:
            commit(output, committer, num_rows, manifests)
            cleanup.close()

        # The folder is locked first, because opening the rows may take passes over the data.
        staging, manifests = from_first_rank(begin)
        num_rows = on_every_rank(count)[0]
        if left := rows_left(manifests, num_rows):
            in_lockstep(lambda: table.num_rows)
            manifests = [*manifests, *_write_rows(output, staging, table, left)]
        on_first_rank(finish)


def _write_rows(
    output: Output, staging: StagingFolder, table: LazyTable, left: Sequence[range]
) -> list[Manifest]:
    executor, num_rows = table.executor, table.num_rows
    with executor.job("Writing", (output, table.columns())) as job:
        is_sampled = executor.max_shares > 1 and not output.file_count
        samples = job.map(_sample_sizes, sample_ranges(num_rows) if is_sampled else [])
        shares = plan_tasks(output, staging, num_rows, left, samples, executor.max_shares)
        written = job.map(_write_share, shares, rows=lambda share: sum(len(task.rows) for task in share))
    return [manifest for manifests in written for manifest in manifests]


def plan_tasks(
    output: Output,
    staging: StagingFolder,
    num_rows: int,
    left: Sequence[range],
    samples: Samples,
    shares: int,
) -> list[list[WriteTask]]:
    """The rows `left`, in at most `shares` lists. Those begin where a file does, so more make no more files.

    `samples` are the sizes of the row groups in all the `sample_ranges`, or in none.
    """
    count, file_size = 1, float(output.file_size)
    if output.file_count:
        count, file_size = output.file_count, math.inf
    elif samples:
        count = _estimated_count(output, num_rows, samples)
        file_size *= 1 if output.keys else _MAX_OVERSIZE
    base, longer = divmod(num_rows, count)
    bounds = {base * file + min(file, longer) for file in range(count + 1)}
    runs = [
        run
        for gap in left
        for run in pairwise(sorted({gap.start, gap.stop} | {bound for bound in bounds if bound in gap}))
    ]

    def tasks(share: int) -> list[WriteTask]:
        joined: list[list[int]] = []
        for start, stop in runs[len(runs) * share // shares : len(runs) * (share + 1) // shares]:
            if joined and joined[-1][-1] == start and not output.keys:
                joined[-1].append(stop)
            else:
                joined.append([start, stop])
        return [
            WriteTask(range(start, stop), tuple(cuts), file_size, output.writer, output.keys, staging)
            for start, *cuts, stop in joined
        ]

    return list(filter(None, map(tasks, range(shares))))


def rows_left(manifests: Sequence[Manifest], num_rows: int) -> list[range]:
    bounds = [0, *(row for manifest in manifests for row in (manifest.start, manifest.stop)), num_rows]
    return [range(start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if start < stop]


def commit(output: Output, committer: OutputCommitter, num_rows: int, manifests: Sequence[Manifest]) -> None:
    """Publish the parts of `manifests`, which must hold each row once."""
    manifests = sorted(manifests)
    if [0, *(each.stop for each in manifests)] != [*(each.start for each in manifests), num_rows]:
        raise RuntimeError("The parts of the write do not hold each row exactly once.")
    parts = [part for manifest in manifests for part in manifest.parts]
    # A dataset without rows still gets one file, to hold its schema.
    empty_files = (output.file_count or 1) - len(parts)
    committer.commit(parts + [_empty_part(output, committer.staging) for _ in range(empty_files)])


def _write_share(
    subject: tuple[Output, SourceColumns], worker: WorkerContext, tasks: Sequence[WriteTask]
) -> list[Manifest]:
    start_pass, staging = partial(subject[1].start_pass, worker), tasks[0].staging
    staging.check_visible()
    try:
        return [manifest for task in tasks for manifest in task.write(start_pass)]
    except HeadraceError as error:
        # A read that failed may succeed next time. A fault in the data needs other data.
        if not isinstance(error.__cause__, OSError):
            abandon(staging)
        raise


def sample_ranges(num_rows: int) -> list[range]:
    starts = range(0, num_rows, max(ROW_GROUP_ROWS, -(-num_rows // _SIZE_SAMPLES)))
    return [range(start, min(start + ROW_GROUP_ROWS, num_rows)) for start in starts]


def _sample_sizes(
    subject: tuple[Output, SourceColumns], worker: WorkerContext, rows: range
) -> list[tuple[str, int]]:
    """The folder and the size of each row group that `rows` make."""
    output, columns = subject

    def measure(table: Table, first_row: int) -> list[tuple[str, int]]:
        tables = split_by_folder(table, output.keys) if output.keys else [("", table)]
        return [(folder, group.nbytes) for folder, rows in tables for group in output.writer.row_groups(rows)]

    # A row group of long lists may be much of the data, and its first rows say as much.
    nbytes = columns.estimated_bytes(rows)
    scale = nbytes // _SHORT_SAMPLE_BYTES if nbytes > _MAX_SAMPLE_BYTES else 1
    first = rows[: max(1, len(rows) // scale)]
    # What a fit has kept must stay for the write.
    with replace(columns, kept=None).start_pass(worker, first) as scan:
        sizes = [size for chunk in scan.map("Sizing files", measure) for size in chunk]
    return [(folder, size * len(rows) // len(first)) for folder, size in sizes]


def _estimated_count(output: Output, num_rows: int, samples: Samples) -> int:
    """The runs of rows that each fill a file, or several for every key, judging by a few row groups."""
    sizes, sampled = [size for sample in samples for size in sample], sum(map(len, sample_ranges(num_rows)))
    files = sum(nbytes for _, nbytes in sizes) * num_rows / sampled / output.file_size
    if output.keys:
        return max(1, int(files / _FULL_FILES_PER_KEY / len({folder for folder, _ in sizes})))
    return math.ceil(files)


def _empty_part(output: Output, staging: StagingFolder) -> PartFile:
    file = parquet_writer(output.schema, output.compression, output.file_size).start_file()
    name, data = staging.new_name(), b"".join(file.finish())
    (staging.folder / name).write_bytes(data)
    return PartFile(name, "", len(data))
