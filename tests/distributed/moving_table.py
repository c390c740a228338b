"""A Delta table that gets a commit while the ranks of a test job open it."""

from importlib.util import find_spec

import pyarrow as pa

import headrace as hr
from headrace.distributed.ranks import on_every_rank, on_first_rank


def ids_read(folder, this):
    """The last rank opens the table before the second commit, and the others after it."""
    if not find_spec("deltalake"):
        return None
    from deltalake import write_deltalake

    table = folder / "table"
    on_first_rank(lambda: write_deltalake(table, pa.table({"id": [1]})))
    for is_last in (True, False):
        if is_last == (this.rank == this.world_size - 1):
            rows = hr.Dataset(table)
            if is_last:
                write_deltalake(table, pa.table({"id": [2]}), mode="append")
        on_every_rank(lambda: None)
    return rows.to_arrow()["id"].to_pylist()
