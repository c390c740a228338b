"""A write on a cluster. The client holds the draft, and each file is a task."""

from collections.abc import Callable
from functools import partial

from headrace.dataset.destination import Destination
from headrace.dataset.draft import Draft
from headrace.dataset.lineage import Lineage
from headrace.dataset.output import Output, commit, cut_pieces, sample_ranges, sample_sizes, write_piece
from headrace.dataset.pieces import Piece
from headrace.dataset.shelf import Receipt
from headrace.execution.cluster.handle import Cluster
from headrace.execution.cluster.tasks import Columns, Place, Task

# Beyond this, a task writes several files.
_MOST_TASKS = 4096


def write_on_workers(
    cluster: Cluster, output: Output, destination: Destination, lineage: Lineage, rows: Callable[[], Columns]
) -> None:
    """`rows` is called once the folder is claimed, because it may take passes over the data."""
    with destination.write_errors(), Draft(destination, lineage.then(output.description)) as draft:
        columns = rows()
        num_rows = columns.source.num_rows
        with cluster.job("Writing", columns) as job:
            sampled = [] if output.file_count else sample_ranges(num_rows)
            samples = job.run(Task(_sample, (output, each)) for each in sampled)
            shares = cut_pieces(output, draft, num_rows, samples, _MOST_TASKS)
            written = job.run(
                Task(_write, (piece,), rows=len(piece.rows)) for share in shares for piece in share
            )
        commit(output, draft, num_rows, [*draft.reused, *(each for receipts in written for each in receipts)])


def _sample(columns: Columns, place: Place, output: Output, rows: range) -> list[tuple[str, int]]:
    return sample_sizes(output, columns.start_pass(place, rows))


def _write(columns: Columns, place: Place, piece: Piece) -> list[Receipt]:
    return write_piece(piece, partial(columns.start_pass, place))
