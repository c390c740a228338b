"""The Past: the state of a temporal op, which holds the events that its keys still need."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from headrace.execution.stored_events import Asker, HeldEvents, SortedEvents
from headrace.table import Numbers
from headrace.table.events import Events, Queries, value_at, wide_times

DROPPED_SINCE = "dropped since"
"""A column that is null but on a key's first saved event. There it has the time of the key's very first."""

Given = Literal["any", "new", "queries"]


class Past:
    """The `saved` events of one op, and any `recent` ones that a server has added. It never changes.

    `given` says how the rows of a transform relate to these. "any" rows hide their key's saved events from
    their own earliest time on, "new" rows hide none, and "queries" are not events at all.
    """

    def __init__(self, saved: SortedEvents) -> None:
        self.saved, self.schema = saved, saved.schema
        self.recent: Sequence[HeldEvents] = ()
        self.given: Given = "any"

    def __len__(self) -> int:
        return len(self.saved)

    def with_recent(self, events: HeldEvents) -> Past:
        past = copy.copy(self)
        past.recent = (*self.recent, events)
        return past

    def taking(self, given: Given) -> Past:
        past = copy.copy(self)
        past.given = given
        return past

    def parts(self, queries: Queries, asker: Asker) -> Iterator[Events]:
        """All the events that the queries may need. A key's come in order of time."""
        for events in (self.saved, *self.recent):
            yield from events.parts(queries, asker)


def dropped_since(events: Events, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The time of the very first event of the keys that begin at `starts`, and whether it is dropped."""
    times = events.time_at(starts)
    if not isinstance(column := events.table.columns.get(DROPPED_SINCE), Numbers):
        return times, torch.zeros(len(starts), dtype=torch.bool, device=events.device)
    since = value_at(events.prepared(DROPPED_SINCE, lambda: wide_times(column)), starts)
    if column.valid is None:
        return since, torch.ones(len(starts), dtype=torch.bool, device=events.device)
    has_gap = value_at(column.valid, starts)
    return torch.where(has_gap, since, times), has_gap
