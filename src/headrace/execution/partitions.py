"""Range partitioning: rows go to spill files by ranges of their key, and the ranges are in order.

A sample of the keys gives the bounds between the ranges. A bound that is common in the sample gets a range
to itself, which sets apart any key that is too large to share one.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from headrace.execution.passes import Pass
from headrace.execution.spill import SpillBlock, as_batch, spill
from headrace.kernels.buffers import upload
from headrace.kernels.gather import gather_runs
from headrace.kernels.sorting import order_by_bounds
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import spread_on
from headrace.schema import Schema
from headrace.table import Coded, Column, Numbers, Table
from headrace.table.concat import concat
from headrace.table.groups import Groups
from headrace.table.ordering import order_by, sort_fields

_SAMPLES_PER_RANGE = 256
_COMMON_KEYS_PER_RANGE = 8


class Partition(NamedTuple):
    """The spilled rows of one range of keys. The rows of a key keep their order."""

    blocks: list[SpillBlock]
    is_one_key: bool


class RangeBounds(NamedTuple):
    """The keys at which ranges start: at least one, in ascending order. A common one also ends its own."""

    keys: pa.Table
    is_common: list[bool]

    def one_key_ranges(self) -> list[bool]:
        """For each range, whether it holds only one key."""
        after_bounds = ([True, False] if is_common else [False] for is_common in self.is_common)
        return [False, *chain.from_iterable(after_bounds)]


def partitioned(scan: Pass, keys: Sequence[str], ranges: int, scratch: Scratch) -> list[Partition]:
    """The rows of the pass, which has some, in about `ranges` ranges. None of the partitions is empty."""
    share = min(1.0, ranges * _SAMPLES_PER_RANGE / len(scan.rows))
    samples = list(scan.map("Sampling keys", partial(sample_keys, scan.schema.select(keys), share), keys))
    (bounds,) = scan.pool.map(partial(choose_bounds, ranges, scan.pool.device), [samples], 1)
    partitions = map(Partition, spill_by_range(scan, bounds, scratch), bounds.one_key_ranges())
    return [partition for partition in partitions if partition.blocks]


def spill_by_range(scan: Pass, bounds: RangeBounds, scratch: Scratch) -> list[list[SpillBlock]]:
    """The blocks of each range. A chunk makes one file, as a write for each range would cost far more."""
    schema = scan.schema
    return by_range(
        scan.map("Spilling", lambda table, _: spill(scratch, schema, _cut(schema, bounds, table)))
    )


def by_range(results: Iterable[list[list[SpillBlock]]]) -> list[list[SpillBlock]]:
    """The blocks of several chunks or tasks, by range."""
    ranges: list[list[SpillBlock]] = []
    for result in results:  # One at a time, as each has a list for every range.
        ranges = ranges or [[] for _ in result]
        for blocks, more in zip(ranges, result, strict=True):
            blocks += more
    return ranges


def sample_keys(keys: Schema, share: float, table: Table, first_row: int) -> pa.RecordBatch:
    count = int(table.num_rows * share) + 1
    rows = upload(np.random.default_rng(first_row).integers(table.num_rows, size=count), table.device)
    return as_batch(Table({name: table[name].take(rows) for name in keys.names}, count, table.device), keys)


def choose_bounds(ranges: int, device: torch.device, samples: Sequence[pa.RecordBatch]) -> RangeBounds:
    sample = Table.from_arrow(pa.Table.from_batches(samples), device)
    groups, ranges = Groups(list(sample.columns.values())), max(2, ranges)
    chosen = groups.ids[torch.arange(1, ranges, device=device) * sample.num_rows // ranges].unique()
    # A key that is not common has others before it, so that partitioning always divides the rows.
    is_common = groups.offsets.diff()[chosen] * ranges * _COMMON_KEYS_PER_RANGE >= sample.num_rows
    return RangeBounds(taken(sample, groups.order[groups.offsets[chosen]]).to_arrow(), is_common.tolist())


def taken(table: Table, rows: torch.Tensor) -> Table:
    return _mapped(table, lambda column: column.take(rows), len(rows))


def _mapped(table: Table, take: Callable[[Column], Column], num_rows: int) -> Table:
    columns = spread_on(table.device, take, list(table.columns.values()))
    return Table(dict(zip(table.columns, columns, strict=True)), num_rows, table.device)


def _cut(schema: Schema, bounds: RangeBounds, table: Table) -> list[pa.RecordBatch]:
    """The rows of each range."""
    order, around = _order_and_cuts(Table.from_arrow(bounds.keys, table.device), table)
    cuts = [cut for place, cut in enumerate(around) if place % 2 == 0 or bounds.is_common[place // 2]]
    batch = as_batch(_taken_in_runs(table, order, around), schema)
    return [batch.slice(start, stop - start) for start, stop in pairwise([0, *cuts, table.num_rows])]


def _taken_in_runs(table: Table, rows: torch.Tensor, cuts: Sequence[int]) -> Table:
    def take(column: Column) -> Column:
        if isinstance(column, Coded):
            return Coded(gather_runs(column.codes, rows, cuts), column.entries)
        if isinstance(column, Numbers):
            valid = None if column.valid is None else gather_runs(column.valid, rows, cuts)
            return Numbers(column.dtype, gather_runs(column.values, rows, cuts), valid)
        return column.take(rows)

    return _mapped(table, take, len(rows)) if rows.is_cpu else taken(table, rows)


def _order_and_cuts(bounds: Table, table: Table) -> tuple[torch.Tensor, list[int]]:
    keys = [concat([bound, table[name], bound]) for name, bound in bounds.columns.items()]
    fields, count = [field for key in keys for field in sort_fields(key)], bounds.num_rows
    if len(fields) == 1 and table.device.type == "cpu":
        return order_by_bounds(fields[0][count:-count], fields[0][:count])
    # The sort is stable, so a bound's two copies end up just before and just after its own rows.
    order = order_by(fields) - count
    is_row = (order >= 0) & (order < table.num_rows)
    places = (~is_row).nonzero().view(-1).tolist()
    return order[is_row], [place - number for number, place in enumerate(places)]
