"""Fits all the steps that have the same rows, and do not depend on one another, in one pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from headrace.dataset import Dataset
from headrace.ops.base import FittedOp
from headrace.ops.graph import Node
from headrace.runtime.ranks import on_every_rank
from headrace.runtime.threads import Crew
from headrace.runtime.world import current_world
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow.evaluation import evaluate
from headrace.workflow.plan import Plan, StateKey, Step, steps_behind, values_behind
from headrace.workflow.stages import Stages

Result = TypeVar("Result")

_SHARE_FOR_SUMMARIES = 0.1
_MOST_UNMERGED_BYTES = 4 << 30
# What a summary costs beyond its values, so that millions of tiny ones do not pile up.
_OVERHEAD_BYTES = 4096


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
    world, rows = current_world(), dataset.num_rows
    share = range(rows * world.rank // world.size, rows * (world.rank + 1) // world.size)
    if world.size == 1:
        summaries = _summarise(steps, dataset, share)
    else:
        dataset.check_same_on_every_rank()
        by_rank = on_every_rank(lambda: _for_sending(steps, _summarise(steps, dataset, share), dataset))
        summaries = [list(parts) for parts in zip(*by_rank, strict=True)]

    def finish(step: Step, parts: list[Any]) -> Any:
        tables = [
            part if isinstance(part, Table) else Table.from_arrow(part, dataset.device) for part in parts
        ]
        if step.key in earlier:
            return _op(step).extend(earlier[step.key], _merge(step, tables), step.input_schema)
        return _op(step).finish(_merge(step, tables), step.input_schema)

    with Crew(dataset.device) as crew:
        return _for_each_step(crew, finish, steps, summaries)


def _summarise(steps: Sequence[Step], dataset: Dataset, rows: range) -> list[list[Table]]:
    """For each step, some summaries that together cover the rows."""

    def summarise(table: Table, first_row: int) -> list[Table]:
        return evaluate(
            table, [step.inputs for step in steps], lambda index, found: _op(steps[index]).summarise(found)
        )

    behind = values_behind((value for step in steps for value in step.inputs), within_stage=True)
    names = [value.slot for value in behind if value.is_read]
    summaries: list[list[Table]] = [[] for _ in steps]
    held = merged = 0
    with dataset.start_pass(rows, keep=True) as scan:
        for chunk_summaries in scan.map("Fitting", summarise, names):
            for parts, summary in zip(summaries, chunk_summaries, strict=True):
                parts.append(summary)
                held += summary.nbytes + _OVERHEAD_BYTES
            # Waiting until the summaries double keeps the total work of merging linear.
            if held > max(min(scan.budget.device * _SHARE_FOR_SUMMARIES, _MOST_UNMERGED_BYTES), 2 * merged):
                summaries = [[summary] for summary in _for_each_step(scan.crew, _merge, steps, summaries)]
                held = merged = sum(parts[0].nbytes for parts in summaries)
        if not rows:
            empty = dataset.schema.select(names).to_arrow().empty_table()
            (found,) = scan.crew.map(
                lambda rows: summarise(Table.from_arrow(rows, dataset.device), 0), [empty], 1
            )
            summaries = [[summary] for summary in found]
    return summaries


def _for_sending(steps: Sequence[Step], summaries: list[list[Table]], dataset: Dataset) -> list[pa.Table]:
    with Crew(dataset.device) as crew:
        return _for_each_step(crew, lambda step, parts: _merge(step, parts).to_arrow(), steps, summaries)


def _for_each_step(
    crew: Crew, work: Callable[[Step, list[Any]], Result], steps: Sequence[Step], summaries: list[list[Any]]
) -> list[Result]:
    # The largest go first, so that no thread is left with a long one at the end.
    order = sorted(range(len(steps)), key=lambda index: -sum(part.nbytes for part in summaries[index]))
    found = crew.map(lambda index: work(steps[index], summaries[index]), order, len(order))
    results = dict(zip(order, found, strict=True))
    return [results[index] for index in range(len(steps))]


def _merge(step: Step, parts: list[Table]) -> Table:
    return _op(step).merge(Table.concat(parts))


def _op(step: Step) -> FittedOp[Any]:
    assert isinstance(step.op, FittedOp)
    return step.op
