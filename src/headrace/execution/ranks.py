"""The executor of one of torchrun's ranks.

Jobs and aggregations are divided among the ranks. An exchange or a scan may be started by one rank alone, so
it is divided only where the ranks are in lockstep.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic

from headrace.distributed.lockstep import offers_for, step
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import World
from headrace.execution import rank_exchange
from headrace.execution.aggregation import Aggregation
from headrace.execution.exchange import Exchange
from headrace.execution.executor import Item, Job, Result, Scan, Subject
from headrace.execution.local import LocalExecutor
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.execution.rank_aggregation import aggregated_between_ranks
from headrace.io.source import Source
from headrace.table import Table


@dataclass(frozen=True)
class RankExecutor(LocalExecutor):
    """Does this rank's share of the work, and gathers the others' results."""

    world: World

    @property
    def max_shares(self) -> int:
        return self.world.size

    def job(self, label: str, subject: Subject) -> AbstractContextManager[Job[Subject]]:
        return nullcontext(_RankJob(self, subject))

    def scan(self, columns: SourceColumns) -> AbstractContextManager[Scan]:
        rows = len(columns.rows)
        is_offered = rows >= rank_exchange.MIN_SHARED_ROWS and offers_for((list(columns.names), rows), None)
        if is_offered and len(set(step(columns.source.fingerprint))) == 1:
            return nullcontext(_RankScan(self, columns))
        return super().scan(columns)

    def exchange(self, exchange: Exchange, columns: SourceColumns) -> Source:
        shared = rank_exchange.exchanged_between_ranks(exchange, columns, self.context(), self.world)
        return shared or super().exchange(exchange, columns)

    def aggregate(self, aggregation: Aggregation, columns: SourceColumns) -> list[Any]:
        columns.check_same_on_every_rank()
        return aggregated_between_ranks(aggregation, columns, self.context(), self.world)


@dataclass(frozen=True)
class _RankScan:
    executor: RankExecutor
    columns: SourceColumns

    def map(
        self, description: str, work: Callable[[Table, int], Result], names: Sequence[str] | None = None
    ) -> list[Result]:
        def own_results() -> list[Result]:
            own = self.executor.world.share_of(len(self.columns.rows))
            with self.columns.start_pass(self.executor.context(), own) as scan:
                return list(scan.map(description, work, names))

        return [each for results in step(own_results) for each in results]


@dataclass(frozen=True)
class _RankJob(Generic[Subject]):
    executor: RankExecutor
    subject: Subject

    def map(
        self,
        work: Callable[[Subject, WorkerContext, Item], Result],
        items: Sequence[Item],
        rows: Callable[[Item], int] | None = None,
    ) -> list[Result]:
        world = self.executor.world
        own = items[world.rank :: world.size]
        by_rank = on_every_rank(lambda: [work(self.subject, self.executor.context(), item) for item in own])
        return [by_rank[number % world.size][number // world.size] for number in range(len(items))]

    def map_rows(
        self,
        work: Callable[[Subject, WorkerContext, Sequence[range]], Result],
        columns: SourceColumns,
        rows: Sequence[range],
        *,
        in_lockstep: bool = False,
    ) -> list[Result]:
        def run() -> Result:
            return work(self.subject, self.executor.context(), share_of(rows, self.executor.world))

        if not in_lockstep:
            return on_every_rank(run)
        # After a failure inside one of the work's collectives, the others would never come to this one.
        result = run()
        return on_every_rank(lambda: result)


def share_of(rows: Sequence[range], world: World) -> list[range]:
    """A rank's part of the rows. The parts are within one row of each other."""
    own, before, share = world.share_of(sum(map(len, rows))), 0, []
    for run in rows:
        share.append(run[max(0, own.start - before) : max(0, own.stop - before)])
        before += len(run)
    return [run for run in share if run]
