"""A fit on a cluster. Summaries stay on the workers and merge in trees, and only the states come back.

The steps are dealt into teams with about equal summaries. Each team has its own tree, so that large
vocabularies are merged and sorted side by side.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.execution.cluster.cutting import RowCutter
from headrace.execution.cluster.handle import Cluster
from headrace.execution.cluster.tasks import Columns, Left, Place, Task
from headrace.runtime.progress import progress
from headrace.runtime.threads import Crew
from headrace.table import Table
from headrace.workflow.summarising import Fit

Summaries = dict[int, pa.Table]
"""By the number of the step."""

_FAN_IN = 8
# Summaries are merged after every wave of tasks, so that they do not pile up.
_WAVE_PER_WORKER = 8
# They exist as received, end to end, hashed and merged.
_COPIES = 5


class _Branch(NamedTuple):
    """The summaries of one team over some rows."""

    summaries: Left
    nbytes: int


def fit_on_workers(cluster: Cluster, fit: Fit, columns: Columns) -> list[Any]:
    rows = range(columns.source.num_rows)
    with cluster.job("Fitting", _Work(fit, columns)) as job, progress("Fitting", len(rows)) as advance:

        def branches(results: Sequence[Left]) -> list[_Branch]:
            sizes = job.fetch([job.beside(result, _sizes) for result in results])
            return [_Branch(result, sum(each.values())) for result, each in zip(results, sizes, strict=True)]

        def merge_while_tall(trees: list[list[_Branch]]) -> None:
            room = job.places()[0].budget.smallest
            while merges := [(tree, batch) for tree in trees for batch in _taken_batches(tree, room)]:
                merged = job.run(_task(_Work.merge, batch, stays=True) for _, batch in merges)
                for (tree, _), branch in zip(merges, branches(merged), strict=True):
                    tree.append(branch)

        cutter = RowCutter(columns, rows, len(job.places()))
        trees: dict[tuple[int, ...], list[_Branch]] = {}
        while cutter.left or not trees:
            places = job.places()
            leaves = job.over_next_rows(
                cutter, advance, _Work.summarise, leave=_WAVE_PER_WORKER * len(places)
            )
            leaves = leaves or job.run([Task(_Work.summarise, (rows,), stays=True)])
            sizes = job.fetch([job.beside(leaf, _sizes) for leaf in leaves])
            if not trees:
                growth = max(1, len(rows)) / max(1, len(rows) - len(cutter.left))
                trees = {team: [] for team in _teams(sizes, growth, places)}
            for team, tree in trees.items():
                tree += [
                    _Branch(job.beside(leaf, partial(_picked, team)), sum(each[number] for number in team))
                    for leaf, each in zip(leaves, sizes, strict=True)
                ]
            del leaves
            merge_while_tall(list(trees.values()))
        finished = job.run(_task(_Work.finish, tree) for tree in trees.values())
    states = {number: state for team in finished for number, state in team.items()}
    return [states[number] for number in range(len(fit.steps))]


def _teams(sizes: Sequence[dict[int, int]], growth: float, places: Sequence[Place]) -> list[tuple[int, ...]]:
    """One for each worker, or more if a team might outgrow the smallest. The largest come first."""
    totals = {number: sum(each[number] for each in sizes) for number in sizes[0]}
    fitting = int(sum(totals.values()) * growth * _COPIES / places[-1].budget.smallest) + 1
    teams: list[list[int]] = [[] for _ in range(max(len(places), min(len(totals), fitting)))]
    for number in sorted(totals, key=totals.__getitem__, reverse=True):
        min(teams, key=lambda team: sum(totals[member] for member in team)).append(number)
    return [tuple(team) for team in teams if team]


def _taken_batches(tree: list[_Branch], room: int) -> list[list[_Branch]]:
    """Remove the smallest branches in batches to merge, until one task can take all that there are."""
    tree.sort(key=attrgetter("nbytes"))
    batches: list[list[_Branch]] = []
    while len(tree) > 1 and (len(tree) + len(batches) > _FAN_IN or _needs(tree) > room):
        most = min(_FAN_IN, len(tree))
        count = next((count for count in range(most, 2, -1) if _needs(tree[:count]) <= room), 2)
        batches.append(tree[:count])
        del tree[:count]
    return batches


def _needs(branches: Sequence[_Branch]) -> int:
    return _COPIES * sum(branch.nbytes for branch in branches)


def _task(work: Any, branches: Sequence[_Branch], *, stays: bool = False) -> Task:
    return Task(work, (), [branch.summaries for branch in branches], _needs(branches), stays=stays)


def _sizes(summaries: Summaries) -> dict[int, int]:
    return {number: summary.nbytes for number, summary in summaries.items()}


def _picked(team: Sequence[int], summaries: Summaries) -> Summaries:
    return {number: summaries[number] for number in team}


@dataclass(frozen=True)
class _Work:
    """Its methods are the tasks."""

    fit: Fit
    columns: Columns

    def summarise(self, place: Place, rows: range) -> Summaries:
        with ExitStack() as cleanup, Crew(place.device) as crew:
            gathering = self.fit.summarise(self.columns.start_pass(place, rows), cleanup)
            for number, large in gathering.settle(crew)[0].items():
                gathering.parts[number] = [large.loaded()]
            return gathering.for_each(crew, lambda _, summary: summary.to_arrow())

    def merge(self, place: Place, *branches: Summaries) -> Summaries:
        return self._merged(place, branches, lambda _, summary: summary.to_arrow())

    def finish(self, place: Place, *branches: Summaries) -> dict[int, Any]:
        return self._merged(place, branches, self.fit.finish)

    def _merged(self, place: Place, branches: Sequence[Summaries], then: Any) -> dict[int, Any]:
        def run(number: int) -> Any:
            parts = [Table.from_arrow(branch[number], place.device) for branch in branches]
            return then(number, self.fit.merge(number, parts))

        numbers = sorted(branches[0], key=lambda number: -branches[0][number].nbytes)
        with Crew(place.device) as crew:
            return dict(zip(numbers, crew.map(run, numbers, len(numbers)), strict=True))
