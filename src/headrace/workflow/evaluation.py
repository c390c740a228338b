"""Running the steps of a plan on one table."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from headrace.runtime.threads import spread_on
from headrace.table import Column, Table
from headrace.workflow.plan import NO_STATES, Group, Plan, States, Step, Value, steps_behind, values_behind

Result = TypeVar("Result")


def outputs_of_whole(plan: Plan, table: Table, names: Sequence[str], states: States = NO_STATES) -> Table:
    """The outputs for a table that holds all the rows there are. Temporal steps may get other `states`."""
    if not plan.has_stages:
        return computed(plan.outputs, table, names)
    return values_of_whole({name: plan.outputs[name] for name in names}, table, states)


def values_of_whole(values: dict[str, Value], table: Table, states: States) -> Table:
    """Likewise for any values of a plan."""
    targets = list(values.values())
    in_use = values_behind(targets)
    for step in steps_behind(targets, in_use):
        if step.ends_stage:
            inputs = inputs_in_use(step, in_use)
            made = applied(step, outputs_in_use(step, in_use), computed(inputs, table, list(inputs)), states)
            table = (
                made
                if step.op.changes_rows
                else Table(table.columns | made.columns, made.num_rows, made.device)
            )
    return computed(values, table, list(values))


def inputs_in_use(step: Step, in_use: Collection[Value]) -> dict[str, Value]:
    return {value.name: value for value in step.inputs if value in in_use}


def outputs_in_use(step: Step, in_use: Iterable[Value]) -> list[Value]:
    return [value for value in in_use if value.step is step]


def applied(step: Step, outputs: Iterable[Value], inputs: Table, states: States = NO_STATES) -> Table:
    """Some outputs of a step that ends a stage, under the names by which the next stage reads them."""
    made = step.op.apply(inputs, states.get(step.key, step.state))
    rows = len(next(iter(made.values())))
    return Table({value.slot: made[value.name] for value in outputs}, rows, inputs.device)


def slots_behind(values: dict[str, Value], names: Sequence[str]) -> list[str]:
    """The columns that a chunk must have for `computed`."""
    behind = values_behind((values[name] for name in names), within_stage=True)
    return [value.slot for value in behind if value.is_read]


def computed(values: dict[str, Value], table: Table, names: Sequence[str]) -> Table:
    columns = evaluate(
        table, [(values[name],) for name in names], lambda index, found: found[values[names[index]].name]
    )
    return Table(dict(zip(names, columns, strict=True)), table.num_rows, table.device)


def evaluate(table: Table, targets: Sequence[Group], then: Callable[[int, Table], Result]) -> list[Result]:
    """Compute each target's columns from `table`, and return `then(its index, its columns)` for each.

    Targets that share no step run side by side, and each frees its intermediate columns as it ends.
    """

    def run(indices: list[int]) -> dict[int, Result]:
        wanted = [value for index in indices for value in targets[index]]
        in_use = values_behind(wanted, within_stage=True)
        made: dict[Step | None, dict[str, Column]] = {}

        def gather(values: Iterable[Value]) -> Table:
            columns = {
                value.name: made[value.step][value.name] if value.step in made else table[value.slot]
                for value in values
            }
            return Table(columns, table.num_rows, table.device)

        for step in steps_behind(wanted, in_use):
            if not step.ends_stage:
                made[step] = step.op.apply(gather(inputs_in_use(step, in_use).values()), step.state)
        return {index: then(index, gather(targets[index])) for index in indices}

    results: dict[int, Result] = {}
    for found in spread_on(table.device, run, _independent(targets)):
        results |= found
    return [results[index] for index in range(len(targets))]


def _independent(targets: Sequence[Group]) -> list[list[int]]:
    """The targets' indices, in sets that share no step."""
    sets: dict[int, list[int]] = {}
    owners: dict[Step | None, int] = {}
    steps = [
        {value.step for value in values_behind(target, within_stage=True) if not value.is_read}
        for target in targets
    ]
    for index in range(len(targets)):
        sets[index] = [index]
        for other in {owners[step] for step in steps[index] if step in owners}:
            sets[index] += sets.pop(other)
        owners |= {step: index for member in sets[index] for step in steps[member]}
    return list(sets.values())
