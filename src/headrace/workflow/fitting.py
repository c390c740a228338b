"""The fit of a graph, and its extension by `partial_fit`.

Steps that have the same rows and do not depend on one another are fitted in one pass, as one Aggregation.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.dataset import LazyTable
from headrace.errors import HeadraceError
from headrace.execution.large_table import LargeTable
from headrace.ops.base import FittedOp, KeyedOp
from headrace.ops.graph import Node
from headrace.ops.mixins.joint_finish import FinishedTogether
from headrace.ops.mixins.partial_fit import Extendable, ExtendableOnDisk, SpillSpace
from headrace.ops.mixins.spilling import Spillable
from headrace.ops.temporal import TemporalOp
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow.evaluation import evaluate
from headrace.workflow.plan import Plan, StateKey, Step, steps_behind, values_behind
from headrace.workflow.stages import Stages

# With their indexes, statistics take about three times their size.
_SHARE_FOR_STATES = 1 / 8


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
        if not (ready := ready_steps(plan)):
            return states, plan
        if isinstance(ready[0].op, TemporalOp):
            states |= stages.fit_pasts(ready, plan.values, earlier)
            continue
        # Chunks are sized for all that a transform reads, so that it can use the ones that are kept.
        table = stages.before([value for step in ready for value in step.inputs], plan.values)
        fitted = _aggregated(table, ready, earlier)
        states |= _finished_together(dict(zip(ready, fitted, strict=True)))


def ready_steps(plan: Plan) -> list[Step]:
    """Steps with the same rows that can be fitted now."""
    unfitted = [step for step in plan.steps if step.needs_fit]
    blocked = {
        step for step in unfitted if any(each.needs_fit for each in steps_behind(step.inputs, plan.values))
    }
    held_back = {step.key[0] for step in blocked if _is_fitted_together(step)}
    ready = [step for step in unfitted if step not in blocked and step.key[0] not in held_back]
    # Temporal steps go last, so that as many as possible share a sort.
    ready = [step for step in ready if not isinstance(step.op, TemporalOp)] or ready
    return [step for step in ready if step.rows_from is ready[0].rows_from]


def _is_fitted_together(step: Step) -> bool:
    return isinstance(step.op, FinishedTogether) and step.op.fits_units_together


def _finished_together(states: dict[Step, Any]) -> dict[StateKey, Any]:
    units: dict[int, dict[Step, Any]] = {}
    for step in sorted(filter(_is_fitted_together, states), key=lambda step: step.op.binding.number):
        units.setdefault(step.key[0], {})[step] = step.op
    for ops in units.values():
        pairs = [(op, states[step]) for step, op in ops.items()]
        states |= dict(zip(ops, pairs[0][0].finish_together(pairs), strict=True))
    return {step.key: state for step, state in states.items()}


class _NewSummary(NamedTuple):
    """The merged summary of the new rows, where it or the state that it extends is on disk."""

    rows: pa.Table | LargeTable


def _aggregated(table: LazyTable, steps: Sequence[Step], earlier: Mapping[StateKey, Any]) -> list[Any]:
    """Each step's state. One on disk is extended in this process, since no worker need see its files."""
    states = table.aggregate(_Fit(steps, earlier))
    large = [number for number, each in enumerate(states) if isinstance(each, _NewSummary)]
    for number in large:
        step, rows, context = steps[number], states[number].rows, table.placement.local_context()
        assert isinstance(step.op, ExtendableOnDisk)
        room = int(context.budget.smallest * _SHARE_FOR_STATES) // len(large)
        summary = rows.to_arrow() if isinstance(rows, LargeTable) else rows
        space = SpillSpace(context.device, context.budget, room)
        states[number] = step.op.extend_large(earlier[step.key], summary, step.input_schema, space)
    return states


class _Fit:
    """The Aggregation that fits some steps. Those with an `earlier` state extend it."""

    def __init__(self, steps: Sequence[Step], earlier: Mapping[StateKey, Any]) -> None:
        self.combiners = [_StepCombiner.of(step, earlier.get(step.key)) for step in steps]
        behind = values_behind((value for step in steps for value in step.inputs), within_stage=True)
        self.names = [value.slot for value in behind if value.is_read]

    def summarise(self, chunk: Table) -> list[Table]:
        steps = [combiner.step for combiner in self.combiners]
        targets = [step.inputs for step in steps]
        return evaluate(chunk, targets, lambda number, found: _fitted_op(steps[number]).summarise(found))


@dataclass(frozen=True)
class _StepCombiner:
    """The Combiner of one step's summaries. `earlier` is the state to extend, if that is in memory."""

    step: Step
    earlier: Any
    extends: bool

    @classmethod
    def of(cls, step: Step, earlier: Any) -> "_StepCombiner":
        if earlier is not None and isinstance(step.op, ExtendableOnDisk) and step.op.is_on_disk(earlier):
            return cls(step, None, extends=True)
        return cls(step, earlier, extends=earlier is not None)

    @property
    def label(self) -> str:
        return type(self.step.op).__name__

    @property
    def can_spill(self) -> bool:
        return isinstance(self.step.op, Spillable)

    @property
    def is_same_on_every_rank(self) -> bool:
        # Each rank's budget decides whether its earlier state is on disk.
        return not self.extends

    def merge(self, summaries: Table) -> Table:
        return _fitted_op(self.step).merge(summaries)

    def finish(self, summary: Table) -> Any:
        if not self.extends:
            return _fitted_op(self.step).finish(summary, self.step.input_schema)
        if self.earlier is None:
            return _NewSummary(summary.to_arrow())
        return _extendable(self.step).extend(self.earlier, summary, self.step.input_schema)

    def keys(self, summary: Table) -> Sequence[str]:
        return self.step.op.summary_keys(summary) if isinstance(self.step.op, Spillable) else ()

    def merge_sorted(self, summaries: Table) -> Table:
        return _spillable(self.step).merge_sorted(summaries)

    def finish_sorted(self, summary: Table) -> Any:
        if self.extends:
            return self.finish(summary)
        return _spillable(self.step).finish_sorted(summary, self.step.input_schema)

    def finish_large(self, summary: LargeTable, room: int) -> Any:
        if self.extends:
            return _NewSummary(summary)
        return _spillable(self.step).finish_large(summary, self.step.input_schema, room)


def _spillable(step: Step) -> Spillable[Any]:
    assert isinstance(step.op, Spillable)
    return step.op


def _fitted_op(step: Step) -> FittedOp[Any]:
    assert isinstance(step.op, FittedOp)
    return step.op


def _extendable(step: Step) -> Extendable[Any]:
    if not isinstance(step.op, Extendable):
        raise HeadraceError(
            f"partial_fit cannot extend {_named(step)}, which cannot add to its statistics. "
            "Use fit on all the data."
        )
    return step.op


def states_to_extend(plan: Plan) -> dict[StateKey, Any]:
    """The states of the plan that more data adds to. Those that dropped out of its outputs count too."""
    ops = {step: _extendable(step) for step in plan.fitted_steps if not isinstance(step.op, TemporalOp)}
    steps = [step for step, op in ops.items() if op.can_extend(step.state)]
    changing = {step for step in steps if ops[step].extending_changes_values(step.state)}
    steps += [step for step in plan.fitted_steps if step not in ops]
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
    """Refuse steps that lack the earlier data, as for a column that DropLowCardinality keeps only now."""
    for step in steps:
        if step.key not in extended:
            raise HeadraceError(
                f"partial_fit cannot extend {_named(step)}, which the earlier data never reached. "
                "Use fit on all the data."
            )


def _named(step: Step) -> str:
    return f"{type(step.op).__name__} of {', '.join(map(repr, step.key[1]))}"
