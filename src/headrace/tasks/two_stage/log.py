"""The events to train a two-stage model on: all of them in batches, and a sample of users in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from headrace import ops
from headrace.dataset import Dataset
from headrace.distributed.ranks import all_gather_int
from headrace.errors import HeadraceError
from headrace.kernels.gather import offsets_from_lengths
from headrace.loader import Loader
from headrace.models.two_stage.events import TimedColumns, UserEvents
from headrace.runtime.memory import budget_for
from headrace.schema import Tags, with_compounds
from headrace.tasks.two_stage.examples import draws
from headrace.workflow import Workflow

_BATCH_USERS = {"cpu": 4096, "cuda": 65_536}
# The sample, the copies that are cut from it, and the room to sort them.
_BYTES_PER_EVENT = 400
_MAX_EVENTS = {"cpu": 10_000_000, "cuda": 100_000_000}
_SALT = 1 << 40


@dataclass(frozen=True)
class EventLog:
    """`rows` has one for each user. Every rank reads all of them, so their number cannot change a result."""

    columns: TimedColumns
    rows: Dataset
    seed: int

    @cached_property
    def budget(self) -> int:
        return min(all_gather_int(budget_for(self.rows.device, self.rows.memory_limit).device))

    def batches(self) -> Iterator[UserEvents]:
        """A user's key is a hash of the column tagged "user_id" or, if there is none, their row's number."""
        rows, names, start = self.rows, self.columns.schema.names, 0
        user = user_column(rows, self.columns)
        if user is not None:
            rows = Workflow(([user] >> ops.HashBucket(2**62)) + names).transform(rows)
        size = _BATCH_USERS[rows.device.type]
        with Loader(rows, size, columns=[*names, user] if user else names, rank=0, world_size=1) as loader:
            for batch in loader:
                numbers = torch.arange(start, start := start + batch.num_rows, device=rows.device)
                yield self.columns.events(batch, batch[user] if user else numbers)

    def sample(self) -> tuple[UserEvents, bool]:
        """The users whose events fit the memory budget, in order of key; and whether those are all."""
        most = min(_MAX_EVENTS[self.rows.device.type], self.budget // _BYTES_PER_EVENT)
        parts: list[UserEvents] = []
        share, held = 1.0, 0

        def within(events: UserEvents) -> UserEvents:
            return events.take((draws(events.keys, self.seed + _SALT) < share).nonzero().view(-1))

        for events in self.batches():
            parts.append(events if share == 1 else within(events))
            held += len(parts[-1].items)
            while held > most:
                share *= 0.8
                parts = list(map(within, parts))
                held = sum(len(part.items) for part in parts)
        if not held:
            raise HeadraceError(
                f"No list of {self.columns.history.item!r} in the training data has an event to learn from."
                if share == 1
                else "No user's events fit the memory budget. Raise memory_limit (--memory-limit)."
            )
        whole = UserEvents.joined(parts)
        return whole.take(whole.keys.argsort()), share == 1


def user_column(rows: Dataset, columns: TimedColumns) -> str | None:
    others = rows.schema.excluding_by_name(columns.schema.names)
    return next((each.name for each in others if Tags.USER_ID in with_compounds(each.tags)), None)


def merged(past: UserEvents, new: UserEvents) -> tuple[UserEvents, torch.Tensor]:
    """The users of `new`, each with their events of both; and whether each event is from `new`."""
    new = new.take(new.keys.argsort())
    both = UserEvents.joined([past.take(torch.isin(past.keys, new.keys).nonzero().view(-1)), new])
    owners = torch.searchsorted(new.keys, both.keys)[both.rows]
    order = both.times.argsort(stable=True)
    order = order[owners[order].argsort(stable=True)]
    offsets = offsets_from_lengths(owners.bincount(minlength=len(new)))
    events = UserEvents(
        offsets, both.items[order], both.times[order], both.labels[order], new.keys, new.segments
    )
    return events, order >= len(order) - len(new.items)
