"""What a fitted workflow knows of the past, and states that give it more, for servers and for updates."""

from datetime import timedelta
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch

from headrace.errors import unknown_column
from headrace.execution.stored_events import HeldEvents
from headrace.io.small_frames import arrays_of
from headrace.ops.temporal import JoinAsOf, Rolling, TemporalOp
from headrace.ops.temporal.durations import as_python
from headrace.ops.temporal.past import Given, Past
from headrace.ops.temporal.saving import latest_times
from headrace.runtime.device import CPU
from headrace.schema import Schema
from headrace.table.events import TIME, Events, Queries, kept_rows, key_names
from headrace.workflow.evaluation import values_of_whole
from headrace.workflow.fitted_graph import FittedGraph, table_of_arrays
from headrace.workflow.input_types import converted_arrays, converted_schema
from headrace.workflow.plan import Plan, States, Step, values_behind
from headrace.workflow.timeline import temporal_op


class Lookback(NamedTuple):
    """What one temporal step needs of the past, in the names of raw columns."""

    keys: tuple[str, ...]
    time: str
    columns: tuple[str, ...]
    """All that an event gives it, with the keys and the time."""
    where: str | None
    span: timedelta | float | None
    """How far back in time it looks. None if it counts events, or if a decayed sum looks at all of them."""
    length: int | None
    """How many events it looks back, or None if it goes by time."""
    latest: Any
    """The time of the newest saved event, or None."""
    at_latest: int
    """How many saved events have that time."""


def lookbacks(fitted: FittedGraph) -> list[Lookback]:
    """One for each temporal step. It reads all the saved times, so keep the result."""
    found = []
    for step in _temporal_steps(fitted.plan_for(fitted.inputs)) if fitted.inputs is not None else ():
        op, span = temporal_op(step), None
        if isinstance(op, Rolling) and "decayed" not in op.aggs:
            span = as_python(op.shifts()[-1], op.time_column.dtype)
        latest = pc.max(times := step.state.saved.to_arrow()[TIME])
        found.append(
            Lookback(
                _raw(step, op.keys),
                _raw(step, (op.time,))[0],
                _raw(step, (*op.also_reads(), *op.values)),
                _raw(step, (op.where,))[0] if op.where else None,
                span,
                getattr(op, "length", None),
                latest.as_py(),
                pc.sum(pc.equal(times, latest)).as_py() or 0,
            )
        )
    return found


def time_columns(fitted: FittedGraph) -> list[str]:
    """The raw columns from which the ops that look at the past take their times."""
    steps = fitted.plan_for(fitted.inputs).steps if fitted.inputs is not None else ()
    return [
        name
        for step in steps
        if isinstance(step.op, TemporalOp | JoinAsOf)
        for name in _raw(step, (step.op.time,))
    ]


def states_for(fitted: FittedGraph, given: Given, earlier: States | None = None) -> States:
    """States under which the rows of a transform are only "queries", or are all "new" events."""
    states = {**fitted.states, **(earlier or {})}
    return {key: state.taking(given) for key, state in states.items() if isinstance(state, Past)}


def recent_states(
    fitted: FittedGraph, events: Any, earlier: States | None = None, *, are_new: bool = True
) -> States:
    """The temporal steps' states, or the `earlier` ones, with a frame of raw events as further past.

    Unless they `are_new`, events that are older than their key's latest are taken to be in its past already.
    So are as many at that very time as the past has there.
    A `where` column that the frame lacks is true.
    """
    arrays, rows = arrays_of(events, fitted.inputs), len(events)
    for step in _temporal_steps(fitted.plan_for(fitted.inputs or Schema())):
        if (where := temporal_op(step).where) and _raw(step, (where,)) == (where,):
            arrays.setdefault(where, pa.repeat(True, rows))
    given = Schema.from_arrow(pa.schema([(name, array.type) for name, array in arrays.items()]))
    conversions = fitted.conversions_for(given)
    plan = fitted.plan_for(converted_schema(given, conversions))
    raw = table_of_arrays(converted_arrays(arrays, conversions), list(arrays), rows, CPU)
    before = {**fitted.states, **(earlier or {})}
    states = {}
    for step in _temporal_steps(plan):
        op, past = temporal_op(step), before[step.key]
        read = op.sources("", tuple(step.input_schema.names))
        for name in _raw(step, read):
            if name not in arrays:
                raise unknown_column(name, arrays, f"the events, and {type(op).__name__} needs it")
        inputs = {value.name: value for value in step.inputs if value.name in read}
        added = op.events(values_of_whole(inputs, raw, before))
        added = added if are_new else _not_yet_in(op, past, added)
        states[step.key] = past.with_recent(HeldEvents(added.table)) if len(added) else past
    return states


def _not_yet_in(op: TemporalOp, past: Past, events: Events) -> Events:
    queries = Queries([events.table[name] for name in key_names(events.table)], events.times)
    if (found := latest_times(op, past, queries)) is None:
        return events
    is_new, is_tied = ~found[0] | (events.times > found[1]), found[0] & (events.times == found[1])
    if is_tied.any():
        # They are counted and not compared, since a value may have been encoded otherwise when it was saved.
        held = torch.zeros(len(events), dtype=torch.int64)
        for block, _ in (each for part in (past.saved, *past.recent) for each in part.each_block(CPU)):
            ranges = block.ranges(queries)
            held += ranges.stops - block.edges(queries, ranges, (0,))[0]
        places = torch.arange(len(events)) - events.edges(queries, events.ranges(queries), (0,))[0]
        # A History that has saved its full length at one time may have dropped more there.
        is_new |= is_tied & (places >= held) & (held < getattr(op, "length", torch.inf))
    return Events(kept_rows(events.table, is_new))


def _temporal_steps(plan: Plan) -> list[Step]:
    return [step for step in plan.steps if isinstance(step.op, TemporalOp)]


def _raw(step: Step, names: tuple[str, ...]) -> tuple[str, ...]:
    inputs = {value.name: value for value in step.inputs}
    return tuple(value.name for value in values_behind(inputs[name] for name in names) if value.step is None)
