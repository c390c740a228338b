"""Fits all the steps that have the same rows, and do not depend on one another, in one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.execution.large_table import LargeTable
from headrace.ops.base import FittedOp
from headrace.ops.graph import Node
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow.evaluation import evaluate
from headrace.workflow.plan import Plan, StateKey, Step, steps_behind, values_behind
from headrace.workflow.stages import Stages


def fit_states(
    graph: Node,
    inputs: Schema,
    stages: Stages,
    fixed: Mapping[StateKey, Any],
    earlier: Mapping[StateKey, Any],
) -> tuple[dict[StateKey, Any], Plan]:
    """The states, and the plan that applies them to the rows that they were fitted on.

    The `fixed` states stay as they are, and the `earlier` ones are extended. Neither is changed.
    """
    states = dict(fixed)
    while True:
        plan = Plan(graph, inputs, states, on_fitted_rows=True, pending=earlier)
        if not (ready := _ready(plan)):
            return states, plan
        # Chunks are sized for all that a transform reads, so that it can use the ones that are kept.
        table = stages.before([value for step in ready for value in step.inputs], plan.values)
        fitted = table.executor.aggregate(_Fit(ready, earlier), table.columns())
        states |= _finished_together(dict(zip(ready, fitted, strict=True)))


def _ready(plan: Plan) -> list[Step]:
    """Steps with the same rows that can be fitted now."""
    unfitted = [step for step in plan.steps if step.needs_fit]
    blocked = {
        step for step in unfitted if any(each.needs_fit for each in steps_behind(step.inputs, plan.values))
    }
    held_back = {step.key[0] for step in blocked if fitted_op(step).fits_units_together}
    ready = [step for step in unfitted if step not in blocked and step.key[0] not in held_back]
    return [step for step in ready if step.rows_from is ready[0].rows_from]


def _finished_together(states: dict[Step, Any]) -> dict[StateKey, Any]:
    for place in {step.key[0] for step in states if fitted_op(step).fits_units_together}:
        steps = sorted(
            (step for step in states if step.key[0] == place), key=lambda step: step.op.binding.number
        )
        finished = fitted_op(steps[0]).finish_together([(fitted_op(step), states[step]) for step in steps])
        states |= dict(zip(steps, finished, strict=True))
    return {step.key: state for step, state in states.items()}


class _Fit:
    """The Aggregation that fits some steps. Those with an `earlier` state extend it."""

    def __init__(self, steps: Sequence[Step], earlier: Mapping[StateKey, Any]) -> None:
        self.combiners = [_StepCombiner(step, earlier.get(step.key)) for step in steps]
        behind = values_behind((value for step in steps for value in step.inputs), within_stage=True)
        self.names = [value.slot for value in behind if value.is_read]

    def summarise(self, chunk: Table) -> list[Table]:
        steps = [combiner.step for combiner in self.combiners]
        targets = [step.inputs for step in steps]
        return evaluate(chunk, targets, lambda number, found: fitted_op(steps[number]).summarise(found))


@dataclass(frozen=True)
class _StepCombiner:
    step: Step
    earlier: Any

    @property
    def label(self) -> str:
        return type(self.step.op).__name__

    @property
    def can_spill(self) -> bool:
        return fitted_op(self.step).can_spill

    def merge(self, summaries: Table) -> Table:
        return fitted_op(self.step).merge(summaries)

    def finish(self, summary: Table) -> Any:
        op, inputs = fitted_op(self.step), self.step.input_schema
        return (
            op.finish(summary, inputs) if self.earlier is None else op.extend(self.earlier, summary, inputs)
        )

    def keys(self, summary: Table) -> Sequence[str]:
        return fitted_op(self.step).summary_keys(summary)

    def finish_large(self, summary: LargeTable, room: int) -> Any:
        op = fitted_op(self.step)
        if self.earlier is not None:
            raise op.too_large_to_extend()
        return op.finish_large(summary, self.step.input_schema, room)


def fitted_op(step: Step) -> FittedOp[Any]:
    assert isinstance(step.op, FittedOp)
    return step.op
