"""Posted events as the further past of a workflow's temporal ops, such as Rolling and History.

Each worker follows the state's log and holds its events in a few sorted runs. Small runs are merged into
larger ones, so a write costs little, and a request looks its keys up in only a few.

An event that was posted before the model last learnt may be among those that it has saved. It counts only
if it goes beyond what the model, or --history, has of its key.
"""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.models.features import MAX_MAGNITUDE
from headrace.recipes.ranking.negatives import EVENT
from headrace.serving.history import read_history
from headrace.serving.messages import Row
from headrace.serving.posted_events import PostedEvents, stored_events
from headrace.serving.rows import RowReader
from headrace.serving.state.store import StateStore
from headrace.workflow.fitted_graph import FittedGraph
from headrace.workflow.plan import States
from headrace.workflow.temporal import Lookback, recent_states

_log = logging.getLogger(__name__)

_PAGE_EVENTS = 10_000
_MIN_RUN, _RUN_RATIO = 1_024, 8
_OFFSET = "headrace_offset"


class _Run(NamedTuple):
    """Some events, and the states that have them and all the runs before."""

    events: pa.Table
    states: States


class RecentEvents:
    """The temporal ops' `states`, kept up with a store. Its owner lets one thread at a time change it.

    `times` are the raw columns of time, and `aggregated` are all others of an event that are not keys.
    """

    def __init__(
        self, fitted: FittedGraph, lookbacks: Sequence[Lookback], reader: RowReader, history: Dataset | None
    ) -> None:
        self._fitted, self._reader = fitted, reader
        self._names = names = list(dict.fromkeys(name for each in lookbacks for name in each.columns))
        self.times = list(dict.fromkeys(each.time for each in lookbacks))
        keys = {name for each in lookbacks for name in each.keys}
        self.aggregated = [name for name in names if name not in (*keys, *self.times)]
        # A recipe marks the rows of a log that has no label, to tell them from the negatives that it draws.
        self._defaults: Row = {EVENT: True} if EVENT in names else {}
        self._latest = [each.latest for each in lookbacks if each.latest is not None]
        # Times alone do not show that the past has grown, since a day may come in parts.
        extent = [f"{each.latest} {each.at_latest}" for each in lookbacks]
        self._before_posts: States = {}
        if history is not None and len(events := read_history(history, reader, names, list(self._defaults))):
            self._before_posts = recent_states(fitted, events, are_new=False)
            self._latest.append(pc.max(events[self.times[0]]).as_py())
            extent.append(f"{self._latest[-1]} {len(events)}")
        required = [name for name in names if name not in self._defaults]
        known_until = hashlib.sha256(repr(extent).encode()).hexdigest()[:16]
        self.posted = PostedEvents(reader, names, required, self.times, None, known_until)
        self._base, self._runs = self._before_posts, list[_Run]()

    @property
    def states(self) -> States:
        return self._runs[-1].states if self._runs else self._base

    def are_new(self, times: pa.Array) -> bool:
        """Whether rows of these times are later than all that the model and --history have."""
        with suppress(TypeError):  # The workflow may compute its times from text.
            return all(pc.min(times).as_py() > latest for latest in self._latest)
        return False

    def try_events(self, rows: Sequence[Row]) -> None:
        """Raise if the ops refuse any of these events, or if one would overflow its key's sums."""
        events = self._table(rows)
        for name in self.aggregated:
            if (
                events[name].type == pa.float64()
                and (pc.max(pc.abs(events[name])).as_py() or 0) > MAX_MAGNITUDE
            ):
                raise HeadraceError(
                    f"A value of {name!r} is beyond {MAX_MAGNITUDE:g}, and too large to add up."
                )
        recent_states(self._fitted, events, self._before_posts)

    def catch_up(self, store: StateStore, offset: int, head: int) -> int:
        """Add the events after `offset`, or start afresh if that is 0. Return the offset of the last."""
        earlier, later, end = list[pa.Table](), list[pa.Table](), offset
        while end < head and (page := store.events_after(end, _PAGE_EVENTS)):
            rows: tuple[list[Row], list[Row]] = [], []
            offsets, values = zip(*page, strict=True)
            for own, event in zip(offsets, stored_events(values), strict=True):
                is_later = offset > 0 or event.known_until == self.posted.known_until
                rows[is_later].append(event.row | {_OFFSET: own})
            end = offsets[-1]
            earlier += self._readable(rows[False])
            later += self._readable(rows[True])
        if offset == 0:
            self._base, self._runs = self._before_posts, []
        if earlier:
            self._base = recent_states(self._fitted, _joined(earlier), self._before_posts, are_new=False)
        if later:
            self._add(_joined(later), end - store.capacity)
        return max(end, head)

    def _add(self, events: pa.Table, dropped_until: int) -> None:
        runs = self._runs
        while runs and len(runs[-1].events) < max(_MIN_RUN, _RUN_RATIO * len(events)):
            events, runs = _joined([runs[-1].events, events]), runs[:-1]
        if events[_OFFSET][0].as_py() <= dropped_until:
            events = events.filter(pc.greater(events[_OFFSET], dropped_until))
        states = recent_states(self._fitted, events, runs[-1].states if runs else self._base)
        self._runs = [*runs, _Run(events, states)]

    def _readable(self, rows: Sequence[Row]) -> list[pa.Table]:
        """Events that were posted to another model may not suit this one."""
        try:
            offsets = pa.array([row[_OFFSET] for row in rows], pa.int64())
            return [self._table(rows).append_column(_OFFSET, offsets)] if rows else []
        except HeadraceError as error:
            if len(rows) == 1:
                _log.warning("Posted events that the model cannot read are left out. %s", error)
                return []
        return self._readable(rows[: len(rows) // 2]) + self._readable(rows[len(rows) // 2 :])

    def _table(self, rows: Sequence[Row]) -> pa.Table:
        rows = [self._defaults | row for row in rows] if self._defaults else rows
        return pa.table(self._reader.arrays(rows, self._names))


def _joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive").combine_chunks()
