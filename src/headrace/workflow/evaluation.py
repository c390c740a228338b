"""Running the steps of a plan on one table."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from headrace.runtime.threads import spread_on
from headrace.table import Column, Table
from headrace.workflow.plan import Group, Plan, Step, steps_behind

Result = TypeVar("Result")


def outputs_of(plan: Plan, table: Table, names: Sequence[str]) -> Table:
    targets = [(plan.outputs[name],) for name in names]
    columns = evaluate(table, targets, lambda index, found: found[names[index]])
    return Table(dict(zip(names, columns, strict=True)), table.num_rows, table.device)


def evaluate(table: Table, targets: Sequence[Group], then: Callable[[int, Table], Result]) -> list[Result]:
    """Compute each target's columns from `table`, and return `then(its index, its columns)` for each.

    Targets that share no step run side by side, and each frees its intermediate columns as it ends.
    """

    def run(indices: list[int]) -> dict[int, Result]:
        made: dict[Step, dict[str, Column]] = {}

        def gather(values: Group) -> Table:
            columns = {
                value.name: (made[value.step] if value.step else table)[value.name] for value in values
            }
            return Table(columns, table.num_rows, table.device)

        for step in steps_behind(value for index in indices for value in targets[index]):
            made[step] = step.op.apply(gather(step.inputs), step.state)
        return {index: then(index, gather(targets[index])) for index in indices}

    results: dict[int, Result] = {}
    for found in spread_on(table.device, run, _independent(targets)):
        results |= found
    return [results[index] for index in range(len(targets))]


def _independent(targets: Sequence[Group]) -> list[list[int]]:
    """The targets' indices, in sets that share no step."""
    sets: dict[int, list[int]] = {}
    owners: dict[Step, int] = {}
    for index, target in enumerate(targets):
        sets[index] = [index]
        for other in {owners[step] for step in steps_behind(target) if step in owners}:
            sets[index] += sets.pop(other)
        owners |= dict.fromkeys(
            steps_behind(value for member in sets[index] for value in targets[member]), index
        )
    return list(sets.values())
