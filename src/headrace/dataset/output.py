"""Writing a dataset: cut the rows that no earlier attempt finished into pieces, run those, and commit."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from headrace.dataset.destination import Destination
from headrace.dataset.draft import Draft, abandon
from headrace.dataset.hive import split_by_folder
from headrace.dataset.lineage import Lineage
from headrace.dataset.pieces import FULL_FILES_PER_KEY, Piece, StartPass
from headrace.dataset.shelf import Part, Receipt, Shelf
from headrace.errors import HeadraceError
from headrace.execution.passes import Pass
from headrace.formats.parquet.writer import ROW_GROUP_ROWS, ParquetWriter, parquet_writer
from headrace.runtime.ranks import on_every_rank
from headrace.runtime.world import current_world
from headrace.schema import Schema
from headrace.table import Table
from headrace.version import __version__

Samples = Sequence[Sequence[tuple[str, int]]]

_SIZE_SAMPLES = 4
# Files whose rows were chosen from an estimate are cut again only if it was far off.
_MOST_OVERSIZE = 1.5


@dataclass
class Output:
    """What is written. `schema` includes the `keys`, whose values become the names of folders."""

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

    def description(self) -> str:
        return f"{__version__} {self!r}"


def write_output(
    output: Output, destination: Destination, lineage: Lineage, num_rows: int, start_pass: StartPass
) -> None:
    """Every rank calls this. Rank 0 holds the draft, and all of them write pieces."""
    world = current_world()
    draft = Draft(destination, lineage.then(output.description))
    with destination.write_errors(), ExitStack() as cleanup:

        def plan() -> list[list[Piece]]:
            if world.rank:
                return []
            return plan_pieces(output, cleanup.enter_context(draft), num_rows, start_pass, world.size)

        def write_share() -> list[Receipt]:
            return [receipt for piece in shares[world.rank] for receipt in write_piece(piece, start_pass)]

        def finish() -> None:
            if world.rank == 0:
                commit(output, draft, num_rows, [*draft.reused, *receipts])
                cleanup.close()

        shares = on_every_rank(plan)[0]
        receipts = [receipt for share in on_every_rank(write_share) for receipt in share]
        on_every_rank(finish)


def plan_pieces(
    output: Output, draft: Draft, num_rows: int, start_pass: StartPass, shares: int
) -> list[list[Piece]]:
    """The work that is left, in `shares` lists. They begin where a file does, so more make no more files."""
    sampled = sample_ranges(num_rows) if shares > 1 and not output.file_count else []
    samples = [sample_sizes(output, start_pass(rows)) for rows in sampled]
    return cut_pieces(output, draft, num_rows, samples, shares)


def cut_pieces(
    output: Output, draft: Draft, num_rows: int, samples: Samples, shares: int
) -> list[list[Piece]]:
    """`plan_pieces`, given the `sample_sizes` of all the `sample_ranges` or of none."""
    count, file_size = 1, float(output.file_size)
    if output.file_count:
        count, file_size = output.file_count, math.inf
    elif samples:
        count = _estimated_count(output, num_rows, samples)
        file_size *= 1 if output.keys else _MOST_OVERSIZE
    base, longer = divmod(num_rows, count)
    bounds = {base * file + min(file, longer) for file in range(count + 1)}
    runs = [
        run
        for gap in rows_left(draft.reused, num_rows)
        for run in pairwise(sorted({gap.start, gap.stop} | {bound for bound in bounds if bound in gap}))
    ]

    def pieces(share: int) -> list[Piece]:
        joined: list[list[int]] = []
        for start, stop in runs[len(runs) * share // shares : len(runs) * (share + 1) // shares]:
            if joined and joined[-1][-1] == start and not output.keys:
                joined[-1].append(stop)
            else:
                joined.append([start, stop])
        return [
            Piece(range(start, stop), tuple(cuts), file_size, output.writer, output.keys, draft.shelf)
            for start, *cuts, stop in joined
        ]

    return [pieces(share) for share in range(shares)]


def rows_left(receipts: Sequence[Receipt], num_rows: int) -> list[range]:
    bounds = [0, *(row for receipt in receipts for row in (receipt.start, receipt.stop)), num_rows]
    return [range(start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if start < stop]


def commit(output: Output, draft: Draft, num_rows: int, receipts: Sequence[Receipt]) -> None:
    """Publish the parts of `receipts`, which must hold each row once."""
    receipts = sorted(receipts)
    if [0, *(each.stop for each in receipts)] != [*(each.start for each in receipts), num_rows]:
        raise RuntimeError("The parts of the write do not hold each row exactly once.")
    parts = [part for receipt in receipts for part in receipt.parts]
    # A dataset without rows still gets one file, to hold its schema.
    empty_files = (output.file_count or 1) - len(parts)
    draft.commit(parts + [_empty_part(output, draft.shelf) for _ in range(empty_files)])


def write_piece(piece: Piece, start_pass: StartPass) -> list[Receipt]:
    piece.shelf.check_visible()
    try:
        return piece.write(start_pass)
    except HeadraceError as error:
        # A read that failed may succeed next time. A fault in the data needs other data.
        if not isinstance(error.__cause__, OSError):
            abandon(piece.shelf)
        raise


def sample_ranges(num_rows: int) -> list[range]:
    starts = range(0, num_rows, max(ROW_GROUP_ROWS, -(-num_rows // _SIZE_SAMPLES)))
    return [range(start, min(start + ROW_GROUP_ROWS, num_rows)) for start in starts]


def sample_sizes(output: Output, scan: Pass) -> list[tuple[str, int]]:
    """The folder and the size of each row group that the rows of `scan` make. It closes `scan`."""

    def measure(table: Table, first_row: int) -> list[tuple[str, int]]:
        tables = split_by_folder(table, output.keys) if output.keys else [("", table)]
        return [(folder, group.nbytes) for folder, rows in tables for group in output.writer.row_groups(rows)]

    with scan:
        return [size for chunk in scan.map("Sizing files", measure) for size in chunk]


def _estimated_count(output: Output, num_rows: int, samples: Samples) -> int:
    """The runs of rows that each fill a file, or several for every key, judging by a few row groups."""
    sizes, sampled = [size for sample in samples for size in sample], sum(map(len, sample_ranges(num_rows)))
    files = sum(nbytes for _, nbytes in sizes) * num_rows / sampled / output.file_size
    if output.keys:
        return max(1, int(files / FULL_FILES_PER_KEY / len({folder for folder, _ in sizes})))
    return math.ceil(files)


def _empty_part(output: Output, shelf: Shelf) -> Part:
    file = parquet_writer(output.schema, output.compression, output.file_size).start_file()
    name, data = shelf.new_name(), b"".join(file.finish())
    (shelf.folder / name).write_bytes(data)
    return Part(name, "", len(data))
