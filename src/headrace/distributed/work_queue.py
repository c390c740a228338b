"""A queue of work in the job's key-value store, for work that one rank may also do alone.

Each rank that comes takes the next batch until none is left, and then reads the others' results. It does
again what another has failed at or is slow with, so every rank gets what it would alone, errors included.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from headrace.distributed import meeting
from headrace.distributed.world import current_world

Item = TypeVar("Item")
Result = TypeVar("Result")

MIN_ITEMS = 8
_BATCHES_PER_RANK, _MAX_BATCH_ITEMS = 4, 32
# The store drops a connection that sends 8 MB.
_MAX_POSTED_BYTES = 4 << 20


def map_between_ranks(
    identity: Callable[[], str | None], run: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """`run(items)`, with help from the ranks that come from the same lines with the same `identity()`.

    `run` gives a small result for each item. An identity of None says that the work cannot be recognised.
    """
    if len(items) >= MIN_ITEMS and meeting.can_meet() and (name := identity()) is not None:
        size = min(_MAX_BATCH_ITEMS, -(-len(items) // (_BATCHES_PER_RANK * current_world().size)))
        batches = [items[start : start + size] for start in range(0, len(items), size)]
        with suppress(dist.DistError):  # The process that held the store has ended.
            return _mapped(meeting.store_of_visit([name, len(items)]), run, batches)
    return run(items)


def _mapped(
    store: Any, run: Callable[[Sequence[Item]], list[Result]], batches: Sequence[Sequence[Item]]
) -> list[Result]:
    own: dict[int, list[Result]] = {}
    while (number := store.add("next", 1) - 1) < len(batches):
        posted = b""
        with suppress(Exception):  # It is raised below, unless an earlier batch fails too.
            own[number] = run(batches[number])
            posted = pickle.dumps(own[number])
        store.set(str(number), posted if len(posted) <= _MAX_POSTED_BYTES else b"")

    def results_of(number: int) -> list[Result]:
        has_come = meeting.wait_for(store, [str(number)], time.monotonic() + meeting.MAX_WAIT_SECONDS)
        return (
            pickle.loads(posted) if has_come and (posted := store.get(str(number))) else run(batches[number])
        )

    results = [each for number in range(len(batches)) for each in own.get(number) or results_of(number)]
    if store.add("done", 1) == current_world().size:
        for number in range(len(batches)):
            store.delete_key(str(number))
    return results
