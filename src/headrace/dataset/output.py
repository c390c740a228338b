"""Writing a pass to Parquet files of the right size, in row order."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError
from headrace.execution.passes import Pass
from headrace.formats.files import InputFile
from headrace.formats.parquet.footer import FooterReader
from headrace.formats.parquet.writer import FileWriter, ParquetWriter, RowGroup, Write
from headrace.runtime.folders import whole_folder
from headrace.runtime.ranks import on_every_rank
from headrace.runtime.world import current_world
from headrace.table import Table

# Enough files in flight to keep many cores writing. One file takes only one writer at a time.
_MOST_UNWRITTEN_BYTES = 2 << 30


@dataclass(frozen=True)
class Output:
    path: str
    writer: ParquetWriter[Any]
    file_size: int
    file_count: int | None
    overwrite: bool


def is_our_part(path: Path) -> bool:
    try:
        return path.match("part-*.parquet") and FooterReader().open(InputFile.at(path)).layout.is_ours
    except HeadraceError:
        return False


def write_output(output: Output, num_rows: int, nbytes: int, start_pass: Callable[[range], Pass]) -> None:
    """Every rank calls this. They share the rows, as far as that leaves the files their size."""
    world = current_world()
    if output.file_count:
        base, longer = divmod(num_rows, output.file_count)
        bounds = [base * file + min(file, longer) for file in range(output.file_count + 1)]
        first, last = (output.file_count * rank // world.size for rank in (world.rank, world.rank + 1))
        file_bounds: list[int] | None = bounds[first : last + 1]
        rows = range(bounds[first], bounds[last])
    else:
        writers = max(1, min(world.size, nbytes // (4 * output.file_size)))
        start, stop = (num_rows * min(rank, writers) // writers for rank in (world.rank, world.rank + 1))
        rows = range(start, stop)
        # A dataset without rows still gets one file, to hold its schema.
        file_bounds = [0, 0] if num_rows == 0 and world.rank == 0 else None

    with ExitStack() as cleanup:

        def open_draft() -> Path | None:
            folder = whole_folder(output.path, overwrite=output.overwrite, is_ours=is_our_part)
            return cleanup.enter_context(folder) if world.rank == 0 else None

        def write_share() -> list[Path]:
            if draft is None or not draft.is_dir():
                raise HeadraceError(
                    f"Rank {world.rank} cannot see {output.path}. Write to a shared file system."
                )
            with start_pass(rows) as scan:
                return _write_rows(scan, output, file_bounds, draft / f"rank-{world.rank}")

        def publish() -> None:
            for number, part in enumerate(parts if world.rank == 0 else []):
                part.rename(part.with_name(f"part-{number:0{max(5, len(str(len(parts))))}}.parquet"))
            cleanup.close()

        draft = on_every_rank(open_draft)[0]
        parts = [part for share in on_every_rank(write_share) for part in share]
        on_every_rank(publish)


def _write_rows(scan: Pass, output: Output, file_bounds: list[int] | None, stem: Path) -> list[Path]:
    def encode(table: Table, first_row: int) -> list[tuple[int, RowGroup]]:
        """Row groups, each with the number of its file if that is fixed."""
        bounds = file_bounds or []
        cuts = {bound - first_row for bound in bounds if 0 < bound - first_row < table.num_rows}
        return [
            (bisect_right(bounds, first_row + start) - 1, group)
            for start, stop in pairwise([0, *sorted(cuts), table.num_rows])
            for group in output.writer.row_groups(table.slice(start, stop))
        ]

    files = _Files(scan, output.writer, stem)
    current, filled = 0, 0
    for encoded in scan.map("Writing", encode):
        numbered = []
        for number, group in encoded:
            if filled and filled + group.nbytes > output.file_size:
                current, filled = current + 1, 0
            filled += group.nbytes
            numbered.append((current if file_bounds is None else number, group))
        for number, run in groupby(numbered, lambda pair: pair[0]):
            files.add(number, [group for _, group in run])
    if file_bounds is not None and len(file_bounds) > 1:
        files.add(len(file_bounds) - 2, [])
    return files.finish()


class _Files:
    """Numbered files that are filled in order, while the crew writes their bytes in the background."""

    def __init__(self, scan: Pass, writer: ParquetWriter[Any], stem: Path) -> None:
        self._crew, self._writer, self._stem = scan.crew, writer, stem
        self._most_unwritten = min(_MOST_UNWRITTEN_BYTES, scan.budget.host // 8)
        self._unwritten: deque[tuple[Future[None], int]] = deque()
        self._open: FileWriter[Any] | None = None
        self._paths: list[Path] = []

    def add(self, number: int, groups: Sequence[RowGroup]) -> None:
        while self._open is None or len(self._paths) <= number:
            self._finish_open_file()
            self._paths.append(self._stem.with_name(f"{self._stem.name}-{len(self._paths)}"))
            self._open = self._writer.start_file(self._paths[-1])
        self._queue(self._open.add(groups))

    def finish(self) -> list[Path]:
        self._finish_open_file()
        for write, _ in self._unwritten:
            write.result()
        return self._paths

    def _finish_open_file(self) -> None:
        if self._open is not None:
            self._queue(self._open.finish())

    def _queue(self, writes: list[Write]) -> None:
        self._unwritten.extend((self._crew.submit_host(Write.run, write), write.nbytes) for write in writes)
        while sum(nbytes for _, nbytes in self._unwritten) > self._most_unwritten:
            self._unwritten.popleft()[0].result()
