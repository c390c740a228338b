"""Summaries that stay on a cluster's workers, in trees that are merged until one task can finish each.

The statistics are dealt into teams with about equal summaries. Each team has its own tree, so that large
vocabularies are merged and sorted side by side.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from headrace.execution.dask.tasks import RemoteResult
from headrace.execution.passes import WorkerContext

Sizes = dict[int, int]
"""Bytes, by the number of the statistic."""

COPIES = 5
"""Summaries exist as received, end to end, hashed and merged."""

_FAN_IN = 8


class Branch(NamedTuple):
    """The summaries of one team over some rows."""

    summaries: RemoteResult
    sizes: Sizes

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


def total_sizes(sizes: Iterable[Sizes]) -> Sizes:
    totals = Counter[int]()
    for each in sizes:
        totals.update(each)
    return totals


def held_bytes(trees: Iterable[Sequence[Branch]]) -> Counter[str]:
    """By the worker's address."""
    held = Counter[str]()
    for branch in chain.from_iterable(trees):
        held[branch.summaries.address] += branch.nbytes
    return held


def teams(sizes: Sequence[Sizes], growth: float, workers: Sequence[WorkerContext]) -> list[tuple[int, ...]]:
    """One for each worker, or more if a team might outgrow the smallest. The largest come first."""
    totals = total_sizes(sizes)
    fitting = int(sum(totals.values()) * growth * COPIES / workers[-1].budget.smallest) + 1
    found: list[list[int]] = [[] for _ in range(max(len(workers), min(len(totals), fitting)))]
    for number in sorted(totals, key=totals.__getitem__, reverse=True):
        min(found, key=lambda team: sum(totals[member] for member in team)).append(number)
    return [tuple(team) for team in found if team]


def taken_batches(tree: list[Branch], room: int) -> list[list[Branch]]:
    """Remove the smallest branches in batches to merge, until one task can take all, or no two fit `room`."""
    tree.sort(key=attrgetter("nbytes"))
    batches: list[list[Branch]] = []
    while len(tree) + len(batches) > _FAN_IN or needs(tree) > room:
        counts = range(min(_FAN_IN, len(tree)), 1, -1)
        if not (count := next((count for count in counts if needs(tree[:count]) <= room), 0)):
            break
        batches.append(tree[:count])
        del tree[:count]
    return batches


def needs(branches: Sequence[Branch]) -> int:
    return COPIES * sum(branch.nbytes for branch in branches)
