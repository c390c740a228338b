"""A job that writes predictions: find the rows that are left, score them, join short parts, and commit.

Every rank runs the same steps. The first holds the draft, and each scores a share of the rows.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Protocol

from headrace.dataset import Dataset
from headrace.dataset.checkpoints import CheckpointWriter, runs_to_join
from headrace.dataset.destination import Destination
from headrace.dataset.job_draft import Identity, JobDraft, stamped
from headrace.dataset.output import Output, commit, rows_left
from headrace.dataset.shelf import Receipt, Shelf
from headrace.execution.passes import Pass
from headrace.inference.headroom import with_headroom
from headrace.inference.lockstep import Alone
from headrace.inference.predictor import CHUNK_ROWS, Predictor
from headrace.runtime.memory import budget_for
from headrace.runtime.ranks import on_every_rank
from headrace.runtime.world import current_world
from headrace.schema import Schema

Run = Sequence[Receipt]


class Labour(Protocol):
    """Who does the work. Both methods return the receipts of all who took part."""

    def score(self, writer: CheckpointWriter, left: Sequence[range]) -> list[Receipt]: ...

    def join(self, writer: CheckpointWriter, runs: Sequence[Run]) -> list[Receipt]: ...


def run_job(
    rows: Dataset,
    labour: Labour,
    schema: Schema,
    identity: Identity,
    destination: Destination,
    file_size: int,
) -> None:
    output = Output(stamped(schema, identity), Schema(), "auto", file_size, None)
    draft, is_first = JobDraft(destination, identity), current_world().rank == 0
    with destination.write_errors(), ExitStack() as cleanup:

        def begin() -> tuple[Shelf, list[Receipt]] | None:
            if is_first and not cleanup.enter_context(draft).is_finished:
                return draft.shelf, draft.reused
            cleanup.close()
            return None

        def finish() -> None:
            if is_first:
                commit(output, draft, num_rows, receipts)
                cleanup.close()

        if (begun := on_every_rank(begin)[0]) is None:
            return
        shelf, receipts = begun
        on_every_rank(shelf.check_visible)
        writer, num_rows = CheckpointWriter(output, shelf), on_every_rank(lambda: rows.num_rows)[0]
        receipts = [*receipts, *labour.score(writer, rows_left(receipts, num_rows))]
        runs = runs_to_join(receipts, file_size)
        replaced = {receipt.start for run in runs for receipt in run}
        receipts = [each for each in receipts if each.start not in replaced] + labour.join(writer, runs)
        on_every_rank(finish)


def score_rows(predictor: Predictor, writer: CheckpointWriter, scan: Pass, ranks: Alone) -> list[Receipt]:
    """It closes `scan`."""
    chunks = with_headroom(scan.map("Scoring", predictor.inputs.of_chunk), scan)
    return writer.write(predictor.slabs(chunks, ranks, scan.crew), scan.rows, scan)


class Ranks:
    """This process, with the other ranks if there are any."""

    def __init__(self, rows: Dataset, predictor: Predictor) -> None:
        self._rows, self._predictor, self._world = rows, predictor, current_world()

    def score(self, writer: CheckpointWriter, left: Sequence[range]) -> list[Receipt]:
        receipts = []
        with self._predictor.lockstep() as ranks:
            for rows in share_of(left, self._world.rank, self._world.size):
                scan = self._rows._start_pass(rows, most_rows=CHUNK_ROWS)
                receipts += score_rows(self._predictor, writer, scan, ranks)
        return [receipt for share in on_every_rank(lambda: receipts) for receipt in share]

    def join(self, writer: CheckpointWriter, runs: Sequence[Run]) -> list[Receipt]:
        device = self._rows.device

        def join_run(run: Run) -> Receipt:
            joined = writer.join(run, device, budget_for(device, self._rows.memory_limit))
            for receipt in run:
                writer.shelf.remove(receipt)
            return joined

        own = runs[self._world.rank :: self._world.size]
        return [receipt for share in on_every_rank(lambda: list(map(join_run, own))) for receipt in share]


def share_of(left: Sequence[range], rank: int, ranks: int) -> list[range]:
    """A rank's part of the rows. The parts are within one row of each other."""
    total, before, share = sum(map(len, left)), 0, []
    start, stop = total * rank // ranks, total * (rank + 1) // ranks
    for rows in left:
        share.append(rows[max(0, start - before) : max(0, stop - before)])
        before += len(rows)
    return [rows for rows in share if rows]
