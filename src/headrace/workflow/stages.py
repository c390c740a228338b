"""A plan as a chain of lazy datasets.

Within a stage every chunk is computed on its own. A step that changes the rows, or must see other
chunks, ends a stage: its outputs become the columns of a new dataset, which the next stage reads.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial

from headrace.dataset import LazyTable
from headrace.dataset.recounted import RowChange
from headrace.execution.exchange import Exchange
from headrace.io.source import Source
from headrace.io.views import Numbering
from headrace.ops.base import KeyedOp, RowOp
from headrace.ops.temporal import TemporalOp
from headrace.ops.temporal.past import Past
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow.digest import plan_digest
from headrace.workflow.evaluation import applied, computed, inputs_in_use, outputs_in_use, slots_behind
from headrace.workflow.facts import plan_facts
from headrace.workflow.graph_text import op_text
from headrace.workflow.plan import Plan, StateKey, States, Step, Value, steps_behind, values_behind
from headrace.workflow.timeline import Timeline, sort_identity


class Stages:
    """The stages of one graph over one table. Each is made once, however many passes read it."""

    def __init__(self, table: LazyTable) -> None:
        self._table = table
        self._made: dict[tuple[StateKey, ...], LazyTable] = {}
        self._timelines: dict[StateKey, Timeline] = {}

    def outputs(self, plan: Plan, schema: Schema) -> LazyTable:
        """The columns `schema` of the plan's output."""
        values = {name: plan.outputs[name] for name in schema.names}
        derived = _derived(self.before(list(values.values()), values_behind(values.values())), values)
        device = derived.executor.driver_device
        return derived.made_from(self._table, partial(plan_digest, plan, device))

    def before(self, values: Sequence[Value], in_use: Collection[Value]) -> LazyTable:
        """The dataset from whose chunks the values are computed. It has only columns that are in use."""
        table = self._table.select([value.name for value in in_use if value.step is None])
        table = table.noting(
            partial(plan_facts, list(dict.fromkeys(value.step for value in in_use if value.step)))
        )
        passed: tuple[StateKey, ...] = ()
        steps = [step for step in steps_behind(values, in_use) if step.ends_stage]
        for step in steps:
            if step.key in passed:
                continue
            if isinstance(step.op, TemporalOp):
                if step.key not in self._timelines:
                    self._add_timeline(_sharing_a_sort(step, steps, passed, in_use), table, in_use)
                timeline = self._timelines[step.key]
                outputs = [value for value in in_use if value.step and value.step.key in timeline.keys]
                table, passed = table.with_columns(timeline.answers(outputs)), (*passed, *timeline.keys)
                continue
            passed += (step.key,)
            if passed not in self._made:
                self._made[passed] = _after(step, table, in_use)
            table = self._made[passed]
        return table

    def fit_pasts(
        self, steps: Sequence[Step], in_use: Collection[Value], earlier: States
    ) -> dict[StateKey, Past]:
        """The states of temporal steps that have the same rows. Those with an `earlier` one advance it."""
        alike: dict[Hashable, list[Step]] = {}
        for step in steps:
            alike.setdefault(sort_identity(step), []).append(step)
        states: dict[StateKey, Past] = {}
        for own in alike.values():
            table = self.before([value for step in own for value in step.inputs], in_use)
            timeline = self._add_timeline(own, table, in_use)
            states |= zip(
                timeline.keys, timeline.fit(own, [earlier.get(step.key) for step in own]), strict=True
            )
        return states

    def _add_timeline(self, steps: Sequence[Step], table: LazyTable, in_use: Collection[Value]) -> Timeline:
        temporal = {value.step for value in in_use if value.step and isinstance(value.step.op, TemporalOp)}
        timeline = Timeline(steps, table, len(set(map(sort_identity, temporal))))
        self._timelines |= dict.fromkeys(timeline.keys, timeline)
        return timeline


def _sharing_a_sort(
    step: Step, steps: Sequence[Step], passed: Collection[StateKey], in_use: Collection[Value]
) -> list[Step]:
    """The temporal steps with the events of `step`, whose inputs need no stage but those `passed`."""
    return [
        other
        for other in steps
        if isinstance(other.op, TemporalOp)
        and other.key not in passed
        and sort_identity(other) == sort_identity(step)
        and all(each.key in passed for each in steps_behind(other.inputs, in_use) if each.ends_stage)
    ]


def _derived(table: LazyTable, values: dict[str, Value]) -> LazyTable:
    schema = Schema(value.schema for value in values.values())
    return table.derive(schema, partial(slots_behind, values), partial(computed, values))


def _after(step: Step, table: LazyTable, in_use: Collection[Value]) -> LazyTable:
    inputs = _derived(table, inputs_in_use(step, in_use))
    outputs = {value.slot: value for value in outputs_in_use(step, in_use)}
    op, schema = step.op, Schema(replace(value.schema, name=slot) for slot, value in outputs.items())
    if isinstance(op, KeyedOp):
        work = partial(applied, step, list(outputs.values()))
        exchange = Exchange(op_text(op), op.keys(), len(op.binding.others), not op.changes_rows, schema, work)
        made = inputs.exchange(exchange)
    elif isinstance(op, RowOp):
        needs, compute = partial(_sources, outputs), partial(_changed, step, outputs)
        deciding = op.deciding(tuple(step.input_schema.names))
        made = inputs.change_rows(RowChange(op_text(op), schema, deciding, op.repeats, needs, compute))
    else:
        made = table.with_source(schema, partial(_numbering, table, schema))
    return made if op.changes_rows else table.with_columns(made)


def _numbering(table: LazyTable, schema: Schema) -> Source:
    return Numbering(table.source, schema)


def _sources(outputs: dict[str, Value], slots: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(source.name for slot in slots for source in outputs[slot].sources))


def _changed(step: Step, outputs: dict[str, Value], inputs: Table, slots: Sequence[str]) -> Table:
    return applied(step, [outputs[slot] for slot in slots], inputs)
