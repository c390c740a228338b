"""Which events a temporal op saves when it is fitted, and how `partial_fit` advances them.

A fit keeps what queries need from each key's latest time on. `partial_fit` cuts the earlier events down to
that, and adds all the new ones, so that the new rows themselves can still be transformed.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.execution.executor import Executor
from headrace.execution.passes import SourceColumns
from headrace.execution.spill import Spilled, spill_table
from headrace.execution.stored_events import HeldEvents, SortedEvents, settled, sorted_events
from headrace.execution.stores import Provenance
from headrace.ops.temporal.base import TemporalOp, time_in_python
from headrace.ops.temporal.past import DROPPED_SINCE, Past, dropped_since
from headrace.runtime.device import CPU
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import ThreadPool
from headrace.schema import Schema
from headrace.table import Numbers, Table
from headrace.table.arrow import from_arrow
from headrace.table.casts import CAST_ERRORS, cast_array
from headrace.table.events import TIME, WORD, Events, Queries, Ranges, key_names, taken
from headrace.table.keys import key_type
from headrace.table.words import key_words


def fitted_past(op: TemporalOp, events: SortedEvents, executor: Executor, sharers: int) -> Past:
    """`sharers` is the number of states that share the budget."""

    def fit(device: torch.device) -> SortedEvents:
        if isinstance(events, HeldEvents):
            return HeldEvents(_pruned(op, events.on(device)))
        schema = _pruned(op, Events(Table.from_arrow(events.schema.empty_table(), CPU))).to_arrow().schema
        return settled(_spilled(_pruned_blocks(op, events, device), schema), executor, sharers)

    with ThreadPool(executor.driver_device) as pool:
        (saved,) = pool.map(fit, [pool.device], 1)
    return Past(saved)


def advanced_past(op: TemporalOp, past: Past, events: SortedEvents, executor: Executor, sharers: int) -> Past:
    schema = _common_schema(op, past.schema, events.schema)

    def tables(device: torch.device) -> Iterator[Table]:
        for table in _pruned_blocks(op, past.saved, device):
            yield _in_types(op, table, schema)
        for block, _ in events.each_block(device):
            _refuse_late_events(op, past, block)
            yield _in_types(op, block.table, schema)

    with ThreadPool(executor.driver_device) as pool:
        (both,) = pool.map(lambda device: _spilled(tables(device), schema), [pool.device], 1)
    _, merged = sorted_events(type(op).__name__, executor, SourceColumns(both, schema.names), numbered=False)
    return Past(merged if isinstance(merged, HeldEvents) else settled(merged.store, executor, sharers))


def latest_times(op: TemporalOp, past: Past, queries: Queries) -> tuple[Tensor, Tensor] | None:
    """Whether each query's key has a past, and the time of its latest event. None if no key has one."""
    found = None
    never = torch.inf if queries.times.is_floating_point() else torch.iinfo(torch.int64).max
    for events in past.parts(queries._replace(times=torch.full_like(queries.times, never)), op):
        ranges = events.ranges(queries)
        is_known, latest = ranges.numbers > 0, events.time_at(ranges.stops - 1)
        if found is not None:
            is_later = is_known & (~found[0] | (latest > found[1]))
            is_known, latest = is_known | found[0], torch.where(is_later, latest, found[1])
        found = is_known, latest
    return found


def _refuse_late_events(op: TemporalOp, past: Past, events: Events) -> None:
    starts = events.offsets[:-1]
    keys = [events.table[name].take(starts) for name in key_names(events.table)]
    firsts = Queries(keys, events.time_at(starts))
    if (found := latest_times(op, past, firsts)) and (is_late := found[0] & (firsts.times < found[1])).any():
        row = int(is_late.nonzero()[0])
        (key, time), latest = op.describe_row(firsts, row), found[1][row].item()
        raise HeadraceError(
            f"{type(op).__name__} cannot add the event of {key} at {time}: it is older than the saved state, "
            f"which has that key's events up to {time_in_python(latest, op.time_column.dtype)}. Leave out "
            "the rows from before that, or fit on all the data."
        )


def _pruned(op: TemporalOp, events: Events, last_key_ends: float | None = None) -> Table:
    """The events that queries need from each key's latest time on.

    `last_key_ends` is that time for the last key, if its events go on in another part.
    """
    events = events if op.keep_all else op.without_unreachable(events)
    starts, stops = events.offsets[:-1].int(), events.offsets[1:].int()
    latest = events.time_at(stops - 1)
    if last_key_ends is not None:
        latest[-1:] = last_key_ends
    firsts = starts if op.keep_all else op.first_needed(events, Ranges(starts, stops, starts), latest)
    lengths = stops - firsts
    size = int(lengths.sum())
    heads = lengths.cumsum(0) - lengths
    rows = torch.repeat_interleave(firsts - heads, lengths, output_size=size)
    rows += torch.arange(size, device=events.device)
    since, has_gap = dropped_since(events, starts)
    time = events.table[TIME]
    assert isinstance(time, Numbers)
    stands_for_more = has_gap.new_zeros(size).index_copy_(0, heads, has_gap | (firsts > starts))
    since = time.values.new_zeros(size).index_copy_(0, heads, since.to(time.values.dtype))
    added = {DROPPED_SINCE: Numbers(time.dtype, since, stands_for_more)}
    added |= op.totals_to_keep(events, rows, stands_for_more)  # type: ignore[arg-type]
    kept = taken(events.table.select(name for name in events.table.columns if name not in added), rows)
    return Table(kept.columns | added, size, events.device)


def _pruned_blocks(op: TemporalOp, events: SortedEvents, device: torch.device) -> Iterator[Table]:
    """A key may go on in the next block, so the last rows that one block keeps are pruned again with it."""
    carried = None
    for block, last_key_ends in events.each_block(device):
        if carried is not None:
            block = Events(Table.concat([carried, _with_columns_of(carried, block.table)]))
        kept = _pruned(op, block, last_key_ends)
        cut = max(0, kept.num_rows - op.rows_to_carry)
        yield kept.slice(0, cut)
        carried = kept.slice(cut, kept.num_rows)
    if carried is not None:
        yield carried


def _with_columns_of(model: Table, table: Table) -> Table:
    """Those that pruning adds are null."""
    columns = {
        name: from_arrow(pa.nulls(table.num_rows, column.dtype), table.device)
        for name, column in model.columns.items()
        if name not in table.columns and isinstance(column, Numbers)
    }
    return Table(table.columns | columns, table.num_rows, table.device)


def _spilled(tables: Iterable[Table], schema: pa.Schema) -> Spilled:
    scratch, columns = Scratch(), Schema.from_arrow(schema)
    with scratch.removed_on_error():
        blocks = [block for table in tables for block in spill_table(scratch, columns, table)]
    return Spilled(columns, Provenance(), blocks, scratch)


def _common_schema(op: TemporalOp, saved: pa.Schema, new: pa.Schema) -> pa.Schema:
    """Types that hold the values of both. A key stays of its kind, as integers do that arrive as floats."""
    for name in key_names(saved):
        own = saved.field(name)
        if own.type != pa.null() and key_type(own.type) != key_type(new.field(name).type):
            new = new.set(new.get_field_index(name), own)
    try:
        common = pa.unify_schemas([saved, new], promote_options="permissive")
    except pa.ArrowException as error:
        raise _other_types(op, error) from error
    return common.set(common.get_field_index(DROPPED_SINCE), common.field(TIME).with_name(DROPPED_SINCE))


def _in_types(op: TemporalOp, table: Table, schema: pa.Schema) -> Table:
    rows = table.to_arrow()
    try:
        arrays = [
            cast_array(rows[each.name], each.type)
            if each.name in table.columns
            else pa.nulls(len(rows), each.type)
            for each in schema
        ]
    except CAST_ERRORS as error:
        raise _other_types(op, error) from error
    cast, keys = Table.from_arrow(pa.table(arrays, schema=schema), CPU), key_names(schema)
    words = key_words([cast[name] for name in keys], [schema.field(name).type for name in keys])
    return Table(cast.columns | {WORD: Numbers(pa.int64(), words)}, cast.num_rows, CPU)


def _other_types(op: TemporalOp, error: Exception) -> HeadraceError:
    names = ", ".join(map(repr, dict.fromkeys(op.also_reads() + op.values)))
    return HeadraceError(
        f"{type(op).__name__} cannot add the new values of {names} to those that it has saved ({error}). "
        "Read them in the same types with Dataset(..., dtypes=...)."
    )
