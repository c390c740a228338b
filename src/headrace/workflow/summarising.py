"""The steps that one pass fits: how to summarise rows for them, merge the summaries, and finish."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from headrace.execution.passes import Pass
from headrace.ops.base import FittedOp
from headrace.runtime.memory import Budget
from headrace.table import Table
from headrace.workflow.evaluation import evaluate
from headrace.workflow.gathering import Gathering
from headrace.workflow.plan import StateKey, Step, values_behind


class Fit:
    """A step is known by its number. Those with an `earlier` state extend it."""

    def __init__(self, steps: Sequence[Step], earlier: Mapping[StateKey, Any]) -> None:
        self.steps = steps
        self.earlier = {number: earlier[step.key] for number, step in enumerate(steps) if step.key in earlier}
        behind = values_behind((value for step in steps for value in step.inputs), within_stage=True)
        self.names = [value.slot for value in behind if value.is_read]

    def gathering(self, budget: Budget, cleanup: ExitStack) -> Gathering:
        return cleanup.enter_context(Gathering(list(map(fitted_op, self.steps)), self.merge, budget))

    def summarise(self, scan: Pass, cleanup: ExitStack, *, until_spilled: bool = False) -> Gathering:
        """For each step, some summaries that together cover the rows of `scan`, which it closes."""
        with scan:
            gathering = self.gathering(scan.budget, cleanup)
            for summaries in scan.map("Fitting", lambda table, _: self._of_chunk(table), self.names):
                gathering.add(scan.crew, summaries)
                if until_spilled and gathering.spilled:
                    break
            if not scan.rows:
                empty, device = scan.schema.select(self.names).to_arrow().empty_table(), scan.crew.device
                (found,) = scan.crew.map(
                    lambda rows: self._of_chunk(Table.from_arrow(rows, device)), [empty], 1
                )
                gathering.add(scan.crew, found)
        return gathering

    def merge(self, number: int, parts: list[Table]) -> Table:
        return fitted_op(self.steps[number]).merge(Table.concat(parts))

    def finish(self, number: int, summary: Table) -> Any:
        step = self.steps[number]
        if number in self.earlier:
            return fitted_op(step).extend(self.earlier[number], summary, step.input_schema)
        return fitted_op(step).finish(summary, step.input_schema)

    def _of_chunk(self, table: Table) -> list[Table]:
        targets = [step.inputs for step in self.steps]
        return evaluate(table, targets, lambda number, found: fitted_op(self.steps[number]).summarise(found))


def fitted_op(step: Step) -> FittedOp[Any]:
    assert isinstance(step.op, FittedOp)
    return step.op
