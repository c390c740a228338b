"""A temporal op outside a workflow: its outputs for any keys and moments, over a table of events."""

from collections.abc import Sequence

from headrace.ops.base import Binding, Producer, bound
from headrace.ops.temporal.base import TemporalOp
from headrace.schema import Schema
from headrace.table import Column, Table


class EventLookup:
    """Events that are sorted once, and then answer queries as `columns >> op` would. Threads may share it.

    >>> import pyarrow as pa, torch
    >>> from headrace.ops import Rolling
    >>> events = Table.from_arrow(pa.table({"user": [1, 1], "time": [2, 7]}), torch.device("cpu"))
    >>> lookup = EventLookup(Rolling("user", "time", windows=9, aggs="count"), ["time"], events)
    >>> lookup(events)["user_time_count_9"].values.tolist()
    [0, 1]
    """

    def __init__(self, op: TemporalOp, columns: Sequence[str], events: Table) -> None:
        self._op = bound(op, Binding(tuple(columns), others=op.also_reads()), Producer())
        no_rows = events.select(dict.fromkeys([*columns, *op.also_reads()])).slice(0, 0).to_arrow()
        self.schema = self._op.describe(Schema.from_arrow(no_rows.schema), None)
        self._events = self._op.events(events)

    def __call__(self, queries: Table) -> dict[str, Column]:
        """`queries` has the op's key and time, in the events' units and on their device."""
        return self._op.answered(self._op.queries(queries), [self._events], None)


def features_at(op: TemporalOp, columns: Sequence[str], events: Table, queries: Table) -> dict[str, Column]:
    """The outputs of `columns >> op` for queries that are not events themselves."""
    return EventLookup(op, columns, events)(queries)
