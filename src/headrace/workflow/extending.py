"""Which statistics `partial_fit` adds to, and why it sometimes cannot."""

import warnings
from collections.abc import Collection
from typing import Any

from headrace.errors import HeadraceError
from headrace.ops.base import FittedOp, KeyedOp
from headrace.workflow.plan import Plan, StateKey, Step, values_behind


def states_to_extend(plan: Plan) -> dict[StateKey, Any]:
    """The states of the plan that more data adds to. Those that dropped out of its outputs count too."""
    steps = [
        step for step in plan.fitted_steps if isinstance(step.op, FittedOp) and step.op.can_extend(step.state)
    ]
    changing = {
        step
        for step in steps
        if isinstance(step.op, FittedOp) and step.op.extending_changes_values(step.state)
    }
    grouping: dict[str, None] = {}
    for step in steps:
        for earlier in (value.step for value in values_behind(step.inputs) if value.step):
            if earlier in changing:
                raise HeadraceError(
                    f"partial_fit cannot extend {_named(step)}: it was fitted on the output of "
                    f"{_named(earlier)}, which more data changes. Use fit on all the data."
                )
            if isinstance(earlier.op, KeyedOp):
                grouping[type(earlier.op).__name__] = None
    if grouping:
        warnings.warn(
            f"In partial_fit, {' and '.join(grouping)} sees only the new rows. The statistics after it equal "
            "those of one fit only if no key has rows in the earlier data too.",
            stacklevel=3,
        )
    return {step.key: step.state for step in steps}


def refuse_new_statistics(steps: Collection[Step], extended: Collection[StateKey]) -> None:
    """A column that DropLowCardinality lets through only now has no statistics of the earlier data."""
    for step in steps:
        if step.key not in extended:
            raise HeadraceError(
                f"partial_fit cannot extend {_named(step)}, which the earlier data never reached. "
                "Use fit on all the data."
            )


def _named(step: Step) -> str:
    return f"{type(step.op).__name__} of {', '.join(map(repr, step.key[1]))}"
