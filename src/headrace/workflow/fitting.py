"""Fits all the steps that have the same rows, and do not depend on one another, in one pass."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from headrace.dataset import Dataset
from headrace.ops.graph import Node
from headrace.runtime.memory import budget_for
from headrace.runtime.ranks import on_every_rank
from headrace.runtime.threads import Crew
from headrace.runtime.world import current_world
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow.gathering import Gathering
from headrace.workflow.on_workers import fit_on_workers
from headrace.workflow.plan import Plan, StateKey, Step, steps_behind
from headrace.workflow.stages import Stages
from headrace.workflow.summarising import Fit, fitted_op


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
        states |= _finished_together(dict(zip(ready, _fit_steps(Fit(ready, earlier), dataset), strict=True)))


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


def _fit_steps(fit: Fit, dataset: Dataset) -> list[Any]:
    if dataset._cluster:
        return fit_on_workers(dataset._cluster, fit, dataset.select(fit.names)._for_workers())
    steps = fit.steps
    with ExitStack() as cleanup:
        gathering = _of_all_ranks(fit, dataset, cleanup) if current_world().size > 1 else None
        gathering = gathering or fit.summarise(
            dataset._start_pass(range(dataset.num_rows), keep=True), cleanup
        )
        with Crew(dataset.device) as crew:
            large, room = gathering.settle(crew)
            if extended := [steps[number] for number in large if number in fit.earlier]:
                raise fitted_op(extended[0]).too_large_to_extend()
            states = gathering.for_each(crew, fit.finish)
        for number in list(large):
            step = steps[number]
            states[number] = fitted_op(step).finish_large(large.pop(number), step.input_schema, room)
    return [states[number] for number in range(len(steps))]


def _of_all_ranks(fit: Fit, dataset: Dataset, cleanup: ExitStack) -> Gathering | None:
    """Each rank summarises its share of the rows. It is None if some rank's summaries spill."""
    world = current_world()
    share = world.share_of(dataset.num_rows)

    def for_sending() -> dict[int, pa.Table] | None:
        with ExitStack() as own_cleanup, Crew(dataset.device) as crew:
            own = fit.summarise(dataset._start_pass(share, keep=True), own_cleanup, until_spilled=True)
            return None if own.spilled else own.for_each(crew, lambda _, summary: summary.to_arrow())

    dataset._check_same_on_every_rank()
    by_rank = [summaries for summaries in on_every_rank(for_sending) if summaries is not None]
    if len(by_rank) < world.size:
        return None
    gathering = fit.gathering(budget_for(dataset.device, dataset.memory_limit), cleanup)
    with Crew(dataset.device) as crew:
        for summaries in by_rank:
            tables = [summaries.pop(number) for number in range(len(fit.steps))]
            uploaded = crew.map(lambda rows: Table.from_arrow(rows, crew.device), tables, len(tables))
            gathering.add(crew, list(uploaded))
    return gathering
