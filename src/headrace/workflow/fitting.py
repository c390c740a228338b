"""Fits all the steps that have the same rows, and do not depend on one another, in one pass."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from headrace.dataset import Dataset
from headrace.ops.base import FittedOp
from headrace.ops.graph import Node
from headrace.runtime.memory import Budget, budget_for
from headrace.runtime.ranks import on_every_rank
from headrace.runtime.threads import Crew
from headrace.runtime.world import current_world
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow.evaluation import evaluate
from headrace.workflow.gathering import Gathering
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
        dataset = stages.before([value for step in ready for value in step.inputs], plan.values)
        states |= _finished_together(dict(zip(ready, _fit_steps(ready, dataset, earlier), strict=True)))


def _ready(plan: Plan) -> list[Step]:
    """Steps with the same rows that can be fitted now."""
    unfitted = [step for step in plan.steps if step.needs_fit]
    blocked = {
        step for step in unfitted if any(each.needs_fit for each in steps_behind(step.inputs, plan.values))
    }
    held_back = {step.key[0] for step in blocked if _op(step).fits_units_together}
    ready = [step for step in unfitted if step not in blocked and step.key[0] not in held_back]
    return [step for step in ready if step.rows_from is ready[0].rows_from]


def _finished_together(states: dict[Step, Any]) -> dict[StateKey, Any]:
    for place in {step.key[0] for step in states if _op(step).fits_units_together}:
        steps = sorted(
            (step for step in states if step.key[0] == place), key=lambda step: step.op.binding.number
        )
        finished = _op(steps[0]).finish_together([(_op(step), states[step]) for step in steps])
        states |= dict(zip(steps, finished, strict=True))
    return {step.key: state for step, state in states.items()}


def _fit_steps(steps: Sequence[Step], dataset: Dataset, earlier: Mapping[StateKey, Any]) -> list[Any]:
    def finish(number: int, summary: Table) -> Any:
        step = steps[number]
        if step.key in earlier:
            return _op(step).extend(earlier[step.key], summary, step.input_schema)
        return _op(step).finish(summary, step.input_schema)

    with ExitStack() as cleanup:
        gathering = _of_all_ranks(steps, dataset, cleanup) if current_world().size > 1 else None
        gathering = gathering or _summarise(steps, dataset, range(dataset.num_rows), cleanup)
        with Crew(dataset.device) as crew:
            large, room = gathering.settle(crew)
            if extended := [steps[number] for number in large if steps[number].key in earlier]:
                raise _op(extended[0]).too_large_to_extend()
            states = gathering.for_each(crew, finish)
        for number in list(large):
            step = steps[number]
            states[number] = _op(step).finish_large(large.pop(number), step.input_schema, room)
    return [states[number] for number in range(len(steps))]


def _of_all_ranks(steps: Sequence[Step], dataset: Dataset, cleanup: ExitStack) -> Gathering | None:
    """Each rank summarises its share of the rows. It is None if some rank's summaries spill."""
    world, rows = current_world(), dataset.num_rows
    share = range(rows * world.rank // world.size, rows * (world.rank + 1) // world.size)

    def for_sending() -> dict[int, pa.Table] | None:
        with ExitStack() as own_cleanup, Crew(dataset.device) as crew:
            own = _summarise(steps, dataset, share, own_cleanup, until_spilled=True)
            return None if own.spilled else own.for_each(crew, lambda _, summary: summary.to_arrow())

    dataset.check_same_on_every_rank()
    by_rank = [summaries for summaries in on_every_rank(for_sending) if summaries is not None]
    if len(by_rank) < world.size:
        return None
    gathering = _gathering(steps, budget_for(dataset.device, dataset.memory_limit), cleanup)
    with Crew(dataset.device) as crew:
        for summaries in by_rank:
            tables = [summaries.pop(number) for number in range(len(steps))]
            uploaded = crew.map(lambda rows: Table.from_arrow(rows, crew.device), tables, len(tables))
            gathering.add(crew, list(uploaded))
    return gathering


def _summarise(
    steps: Sequence[Step], dataset: Dataset, rows: range, cleanup: ExitStack, *, until_spilled: bool = False
) -> Gathering:
    """For each step, some summaries that together cover the rows."""

    def summarise(table: Table, first_row: int) -> list[Table]:
        return evaluate(
            table, [step.inputs for step in steps], lambda index, found: _op(steps[index]).summarise(found)
        )

    behind = values_behind((value for step in steps for value in step.inputs), within_stage=True)
    names = [value.slot for value in behind if value.is_read]
    with dataset.start_pass(rows, keep=True) as scan:
        gathering = _gathering(steps, scan.budget, cleanup)
        for summaries in scan.map("Fitting", summarise, names):
            gathering.add(scan.crew, summaries)
            if until_spilled and gathering.spilled:
                break
        if not rows:
            empty = dataset.schema.select(names).to_arrow().empty_table()
            (found,) = scan.crew.map(
                lambda rows: summarise(Table.from_arrow(rows, dataset.device), 0), [empty], 1
            )
            gathering.add(scan.crew, found)
    return gathering


def _gathering(steps: Sequence[Step], budget: Budget, cleanup: ExitStack) -> Gathering:
    ops = [_op(step) for step in steps]
    return cleanup.enter_context(Gathering(ops, lambda number, parts: _merge(steps[number], parts), budget))


def _merge(step: Step, parts: list[Table]) -> Table:
    return _op(step).merge(Table.concat(parts))


def _op(step: Step) -> FittedOp[Any]:
    assert isinstance(step.op, FittedOp)
    return step.op
