"""Dealing rows into files by ranges of their key, so that the files in turn hold the keys in order.

A sample of the keys gives the fences between the ranges. The rows of each fence's own key get a file to
themselves. That sets apart a key too large for any range, and makes every round of dealing a step forward.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from headrace.execution.passes import Pass
from headrace.execution.spill import Piece, SpillFile, as_batch
from headrace.kernels.buffers import upload
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import spread_on
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.concat import concat
from headrace.table.groups import Groups
from headrace.table.ordering import order_by, sort_fields

_SAMPLES_PER_RANGE = 128


class Partition(NamedTuple):
    """The rows of a key keep their order."""

    pieces: list[Piece]
    is_one_key: bool


def partitioned(scan: Pass, keys: Sequence[str], ranges: int, scratch: Scratch) -> list[Partition]:
    """The rows of the pass, which has some, in about `ranges` ranges. None of the partitions is empty."""
    share = min(1.0, ranges * _SAMPLES_PER_RANGE / len(scan.rows))
    samples = list(scan.map("Sampling keys", partial(sample_keys, scan.schema.select(keys), share), keys))
    (fences,) = scan.crew.map(partial(choose_fences, ranges, scan.crew.device), [samples], 1)
    files = [SpillFile(scratch, scan.schema) for _ in range(2 * fences.num_rows + 1)]

    def spill(table: Table, first_row: int) -> list[list[Piece]]:
        batches = deal(scan.schema, fences, table)
        return [file.append(batch) for file, batch in zip(files, batches, strict=True)]

    partitions = [Partition([], number % 2 == 1) for number in range(len(files))]
    for dealt in scan.map("Spilling", spill):
        for partition, pieces in zip(partitions, dealt, strict=True):
            partition.pieces.extend(pieces)
    return [partition for partition in partitions if partition.pieces]


def sample_keys(keys: Schema, share: float, table: Table, first_row: int) -> pa.RecordBatch:
    count = int(table.num_rows * share) + 1
    rows = upload(np.random.default_rng(first_row).integers(table.num_rows, size=count), table.device)
    return as_batch(Table({name: table[name].take(rows) for name in keys.names}, count, table.device), keys)


def choose_fences(ranges: int, device: torch.device, samples: Sequence[pa.RecordBatch]) -> pa.Table:
    """At least one key, distinct and in ascending order."""
    sample = Table.from_arrow(pa.Table.from_batches(samples), device)
    groups = Groups(list(sample.columns.values()))
    places = torch.arange(1, max(2, ranges), device=device) * sample.num_rows // max(2, ranges)
    rows = groups.order[groups.offsets[groups.ids[places].unique()]]
    return taken(sample, rows).to_arrow()


def deal(schema: Schema, fences: pa.Table, table: Table) -> list[pa.RecordBatch]:
    """The rows below the first fence, those equal to it, those between it and the next, and so on."""
    order, cuts = _order_and_cuts(Table.from_arrow(fences, table.device), table)
    batch = as_batch(taken(table, order), schema)
    return [batch.slice(start, stop - start) for start, stop in pairwise([0, *cuts, table.num_rows])]


def taken(table: Table, rows: torch.Tensor) -> Table:
    columns = spread_on(table.device, lambda column: column.take(rows), list(table.columns.values()))
    return Table(dict(zip(table.columns, columns, strict=True)), len(rows), table.device)


def _order_and_cuts(fences: Table, table: Table) -> tuple[torch.Tensor, list[int]]:
    # The sort is stable, so a fence's two copies end up just before and just after its own rows.
    keys = [concat([fence, table[name], fence]) for name, fence in fences.columns.items()]
    order = order_by([field for key in keys for field in sort_fields(key)]) - fences.num_rows
    is_row = (order >= 0) & (order < table.num_rows)
    places = (~is_row).nonzero().view(-1).tolist()
    return order[is_row], [place - number for number, place in enumerate(places)]
