"""A plan as a chain of lazy datasets.

Within a stage every chunk is computed on its own. A step that changes the rows, or must see other
chunks, ends a stage: its outputs become the columns of a new dataset, which the next stage reads.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from headrace.dataset import Dataset
from headrace.dataset.recounted import RowChange
from headrace.dataset.views import Numbering
from headrace.execution.cluster.exchange import exchanged_on_cluster
from headrace.execution.exchange import Exchange, exchanged
from headrace.formats.source import Source
from headrace.ops.base import KeyedOp, RowOp
from headrace.runtime.device import CPU
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow.digest import plan_digest
from headrace.workflow.evaluation import applied, computed, inputs_in_use, outputs_in_use, slots_behind
from headrace.workflow.plan import Plan, StateKey, Step, Value, steps_behind, values_behind
from headrace.workflow.printing import op_text


class Stages:
    """The stages of one graph over one dataset. Each is made once, however many passes read it."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._made: dict[tuple[StateKey, ...], Dataset] = {}

    def outputs(self, plan: Plan, schema: Schema) -> Dataset:
        """The columns `schema` of the plan's output."""
        values = {name: plan.outputs[name] for name in schema.names}
        derived = _derived(self.before(list(values.values()), values_behind(values.values())), values)
        device = CPU if derived._cluster else derived.device
        return derived._made_from(self._dataset, partial(plan_digest, plan, device))

    def before(self, values: Sequence[Value], in_use: Collection[Value]) -> Dataset:
        """The dataset from whose chunks the values are computed. It has only columns that are in use."""
        dataset = self._dataset.select([value.name for value in in_use if value.step is None])
        passed: tuple[StateKey, ...] = ()
        for step in steps_behind(values, in_use):
            if step.ends_stage:
                passed += (step.key,)
                if passed not in self._made:
                    self._made[passed] = _after(step, dataset, in_use)
                dataset = self._made[passed]
        return dataset


def _derived(dataset: Dataset, values: dict[str, Value]) -> Dataset:
    schema = Schema(value.schema for value in values.values())
    return dataset._derive(schema, partial(slots_behind, values), partial(computed, values))


def _after(step: Step, dataset: Dataset, in_use: Collection[Value]) -> Dataset:
    inputs = _derived(dataset, inputs_in_use(step, in_use))
    outputs = {value.slot: value for value in outputs_in_use(step, in_use)}
    op, schema = step.op, Schema(replace(value.schema, name=slot) for slot, value in outputs.items())
    if isinstance(op, KeyedOp):
        work = partial(applied, step, list(outputs.values()))
        exchange = Exchange(op_text(op), op.keys(), len(op.binding.others), not op.changes_rows, schema, work)
        make = partial(_exchanged, inputs, exchange)
    elif isinstance(op, RowOp):
        needs, compute = partial(_sources, outputs), partial(_changed, step, outputs)
        deciding = op.deciding(tuple(step.input_schema.names))
        make = partial(
            inputs._recounted, RowChange(op_text(op), schema, deciding, op.repeats, needs, compute)
        )
    else:
        make = partial(_numbering, dataset, schema)
    return (
        dataset._with_other_rows(schema, make)
        if op.changes_rows
        else dataset._with_more_columns(schema, make)
    )


def _exchanged(inputs: Dataset, exchange: Exchange) -> Source:
    if inputs._cluster:
        return exchanged_on_cluster(inputs._cluster, exchange, inputs._source, inputs.schema)
    return exchanged(exchange, inputs._source, inputs._start_pass(range(inputs.num_rows)))


def _numbering(dataset: Dataset, schema: Schema) -> Source:
    return Numbering(dataset._source, schema)


def _sources(outputs: dict[str, Value], slots: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(source.name for slot in slots for source in outputs[slot].sources))


def _changed(step: Step, outputs: dict[str, Value], inputs: Table, slots: Sequence[str]) -> Table:
    return applied(step, [outputs[slot] for slot in slots], inputs)
