"""The exchange by key: it brings all the rows of each key together, works on them, and holds the result.

Rows that fit the budget are one table on the device. Others are partitioned on disk by ranges of the key,
and worked on range by range. The result is the same either way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from headrace.errors import HeadraceError
from headrace.execution.chunks import ChunkLimits
from headrace.execution.partitions import partitioned
from headrace.execution.passes import Pass
from headrace.execution.row_keys import ROW_KEY, WithRowKey, in_row_key_order
from headrace.execution.spill import SpillBlock, Spilled, discard, spill_table
from headrace.execution.stores import InMemoryStore, Provenance
from headrace.io.source import Source
from headrace.runtime.allocators import Sweeper, unless_out_of_memory
from headrace.runtime.memory import Budget, format_size
from headrace.runtime.progress import progress
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema
from headrace.table import Lists, Table
from headrace.table.dtypes import bytes_per_value
from headrace.table.table import KeyInParts

# The rows exist as gathered, as sorted, and as the result.
_COPIES = 3
# For each row: positions and the sort's own buffers, and the words of each column that is sorted by.
_SORT_BYTES, _SORT_COLUMN_BYTES = 64, 32
# Positions within a column are int32.
_MAX_VALUES = 2**31 - 1
_SHARE_FOR_PARTITIONS = 0.9
# Ranges come from a sample, so they are planned short of what fits.
_FILL = 0.8
# More would make the blocks tiny. A range that is still too large is partitioned again.
_MAX_RANGES = 256
# Each chunk leaves a block in each range, and their records grow with the square of the data.
_BLOCK_RECORD_BYTES, _SHARE_FOR_BLOCKS, _MIN_RANGES = 400, 1 / 8, 32
# A chunk may weigh a megabyte under any budget, and partitioning it takes a copy.
MIN_BUDGET_TO_SPILL = 2 * 10**6


@dataclass(frozen=True)
class Exchange:
    """Work that must see all the rows of a key together, such as a Groupby.

    `work` makes the columns of `schema` from a table that holds every row of its `keys`, in order. With
    `keeps_rows` it answers each row in its place. Otherwise its rows are in ascending order of key, and
    with `takes_parts` it may be given a `KeyInParts`. It sorts by `sort_columns` columns, keys included.
    With `is_best_held`, what follows is faster if the result is in memory, so it spills only if it must.
    """

    label: str
    keys: Sequence[str]
    sort_columns: int
    keeps_rows: bool
    schema: Schema
    work: Callable[[Table], Table]
    takes_parts: bool = True
    is_best_held: bool = False

    def memory_needed(self, rows: int, nbytes: int) -> int:
        result_row_bytes = sum(bytes_per_value(column.value_dtype) for column in self.schema)
        row_bytes = _SORT_BYTES + _SORT_COLUMN_BYTES * self.sort_columns + result_row_bytes
        return rows * row_bytes + _COPIES * nbytes


def exchanged(exchange: Exchange, source: Source, scan: Pass) -> Source:
    """The result over all of `source`. It closes `scan`, which is a pass over that."""
    provenance = Provenance(source, exchange.label, exchange.keeps_rows)
    sweeper = Sweeper(scan.pool.device, scan.budget)
    held = unless_out_of_memory(partial(_in_memory, exchange, provenance, scan))
    sweeper.finish()
    if held is None and scan.budget.smallest < MIN_BUDGET_TO_SPILL:
        needed = exchange.memory_needed(len(scan.rows), scan.estimated_bytes())
        raise HeadraceError(
            f"{exchange.label} cannot hold {len(scan.rows):,} rows, which need about {format_size(needed)}, "
            f"and cannot spill them: the budget is {format_size(scan.budget.smallest)}. "
            f"Raise memory_limit to at least {format_size(MIN_BUDGET_TO_SPILL)}."
        )
    return held or exchanged_on_disk(exchange, source, scan.schema, provenance, scan.pool.device, scan.budget)


def exchanged_on_disk(
    exchange: Exchange,
    source: Source,
    columns: Schema,
    provenance: Provenance,
    device: torch.device,
    budget: Budget,
    within: Scratch | None = None,
) -> Spilled:
    """The result over the `columns` of `source`, in spill files that last as long as it does."""
    scratch = Scratch(within)
    on_disk = partial(_OnDisk, device=device, budget=budget, scratch=scratch)
    with scratch.removed_on_error():
        if exchange.keeps_rows:
            # Each answer takes its row's number along, and a second exchange puts it back in its place.
            schema, work = Schema([*exchange.schema, ROW_KEY]), partial(with_row_key, exchange.work)
            by_key = on_disk(replace(exchange, schema=schema, work=work))
            numbered = WithRowKey(source, columns)
            answers = by_key.spilled(schema, by_key.results(numbered, numbered.schema))
            by_row = replace(exchange, keys=[ROW_KEY.name], sort_columns=1, work=in_row_key_order)
            blocks = on_disk(by_row).results(answers, schema, partial(discard, answers.blocks))
        else:
            blocks = on_disk(exchange).results(source, columns)
    return Spilled(exchange.schema, provenance, blocks, scratch)


def room_for_range(budget: Budget, in_flight: int) -> int:
    return min(int(budget.smallest * _SHARE_FOR_PARTITIONS) // in_flight, _MAX_VALUES) + 1


def range_count(wanted: int, budget: Budget, chunks: int) -> int:
    """As many of the `wanted` ranges as it is worth cutting so many chunks into."""
    listable = int(budget.host * _SHARE_FOR_BLOCKS) // (_BLOCK_RECORD_BYTES * max(1, chunks))
    return min(_MAX_RANGES, max(_MIN_RANGES, listable), wanted)


def _in_memory(exchange: Exchange, provenance: Provenance, scan: Pass) -> InMemoryStore | None:
    device = scan.pool.device
    with scan:
        parts = _gathered(exchange, scan)
    if parts is None:
        return None
    with ThreadPool(device) as pool:
        if not parts:
            no_rows = scan.schema.empty_table()
            parts = list(pool.map(lambda rows: Table.from_arrow(rows, device), [no_rows], 1))
        # Two tasks, so that the parts are freed once their stream has copied them, and before the sort.
        (whole,) = pool.map(Table.concat, [parts], 1)
        del parts
        (held,) = pool.map(
            lambda table: InMemoryStore(exchange.schema, provenance, exchange.work(table)), [whole], 1
        )
    return held


def _gathered(exchange: Exchange, scan: Pass) -> list[Table] | None:
    """All the rows, unless they turn out not to fit."""

    def without_dictionaries(table: Table, first_row: int) -> Table:
        columns = {name: column.expanded() for name, column in table.columns.items()}
        return Table(columns, table.num_rows, table.device)

    rows = len(scan.rows)
    if rows and exchange.memory_needed(rows, 0) > scan.budget.device:
        return None
    parts, held_bytes, held_values = [], 0, rows
    for part in scan.map("Grouping", without_dictionaries):
        parts.append(part)
        held_bytes += part.nbytes
        lists = (column for column in part.columns.values() if isinstance(column, Lists))
        held_values += max((len(column.elements) for column in lists), default=0)
        if held_values > _MAX_VALUES or exchange.memory_needed(rows, held_bytes) > scan.budget.device:
            return None
    return parts


def with_row_key(work: Callable[[Table], Table], table: Table) -> Table:
    answers = work(table).columns | {ROW_KEY.name: table[ROW_KEY.name]}
    return Table(answers, table.num_rows, table.device)


class _OnDisk:
    """An exchange whose rows do not fit the budget, run one range of keys at a time."""

    def __init__(self, exchange: Exchange, device: torch.device, budget: Budget, scratch: Scratch) -> None:
        self._exchange, self._scratch = exchange, scratch
        self._device, self._budget, self._sweeper = device, budget, Sweeper(device, budget)
        self._in_flight = ChunkLimits.within(budget, device).in_flight
        self._room = room_for_range(budget, self._in_flight)

    def spilled(self, schema: Schema, blocks: Sequence[SpillBlock]) -> Spilled:
        return Spilled(schema, Provenance(), blocks, self._scratch)

    def results(
        self, source: Source, columns: Schema, once_partitioned: Callable[[], None] = lambda: None
    ) -> list[SpillBlock]:
        if not source.num_rows:
            return []
        with Pass.over(source, columns.names, self._device, self._budget) as scan:
            needed = self._exchange.memory_needed(source.num_rows, scan.estimated_bytes())
            ranges = range_count(int(needed / (self._room * _FILL)) + 1, self._budget, scan.chunk_count)
            partitions = partitioned(scan, self._exchange.keys, ranges, self._scratch)
        once_partitioned()
        stores = [self.spilled(columns, partition.blocks) for partition in partitions]
        fitting = [number for number, store in enumerate(stores) if self._needed(store) <= self._room]
        # The large keys go first, since one of them may have to be refused.
        found: dict[int, list[SpillBlock] | None] = {
            number: self._of_one_key(stores[number])
            for number, partition in enumerate(partitions)
            if partition.is_one_key and number not in fitting
        }
        with ThreadPool(self._device) as pool, progress("Grouping", source.num_rows) as advance:
            attempts = pool.map(self._attempt, [stores[number] for number in fitting], self._in_flight)
            for number, attempt in zip(fitting, attempts, strict=True):
                found[number] = attempt
                if attempt is not None:
                    advance(stores[number].num_rows)
        self._sweeper.finish()
        results = []
        for number, (partition, store) in enumerate(zip(partitions, stores, strict=True)):
            if (blocks := found.get(number)) is None:
                blocks = self._of_one_key(store) if partition.is_one_key else self.results(store, columns)
            results += blocks
        discard(block for store in stores for block in store.blocks)
        return results

    def _needed(self, store: Spilled) -> int:
        return self._exchange.memory_needed(store.num_rows, store.nbytes)

    def _attempt(self, store: Spilled) -> list[SpillBlock] | None:
        """None if an allocation failed."""
        read = partial(store.read_runs, [range(store.num_rows)], store.schema.names, self._device)
        blocks = unless_out_of_memory(lambda: self._answer(read()))
        self._sweeper.note(self._needed(store))
        return blocks

    def _answer(self, table: Table) -> list[SpillBlock]:
        return spill_table(self._scratch, self._exchange.schema, self._exchange.work(table))

    def _of_one_key(self, store: Spilled) -> list[SpillBlock]:
        needed, blocks = self._needed(store), None
        with ThreadPool(self._device) as pool:
            if needed <= self._budget.smallest and max(store.num_rows, store.nbytes // 4) <= _MAX_VALUES:
                (blocks,) = pool.map(self._attempt, [store], 1)
            if blocks is None:
                (blocks,) = pool.map(lambda rows: self._answer(self._in_parts(rows)), [store], 1)
        return blocks

    def _in_parts(self, store: Spilled) -> KeyInParts:
        names = store.schema.names

        def each_part(work: Callable[[Table], object]) -> list[object]:
            with Pass.over(store, names, self._device, self._budget) as scan:
                return list(scan.map("Grouping", lambda table, _: work(table)))

        (key,) = store.mapped([range(1)], self._exchange.keys).to_pylist()
        rows = "one row" if ROW_KEY.name in key else f"all {store.num_rows:,} rows of the key {key}"
        refusal = (
            f"{self._exchange.label} must hold {rows} at once. That needs about "
            f"{format_size(self._needed(store))} on {self._device}, and the budget is "
            f"{format_size(self._budget.smallest)}. Raise memory_limit, or leave that out with a Filter."
        )
        if self._exchange.keeps_rows or not self._exchange.takes_parts:
            raise HeadraceError(refusal)
        first = store.read_runs([range(1)], names, self._device)
        return KeyInParts(first.columns, 1, self._device, each_part, refusal)
