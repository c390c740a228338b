"""The input pipeline of a prediction: it turns raw rows into a Batch, and the columns to keep beside it.

A workflow that drops or repeats rows runs chunk by chunk, and the kept columns follow its choice of rows.
So the work is cut by raw rows, and needs no pass to count. One that looks across rows runs in stages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import torch

from headrace.dataset import LazyTable
from headrace.errors import HeadraceError, unknown_column
from headrace.inference.monitor import InputCounts, InputMonitor
from headrace.loader import Batch
from headrace.loader.batching import Batcher, StackBatcher
from headrace.ops.base import KeyedOp, RowOp
from headrace.runtime.device import CPU
from headrace.schema import Schema, Tags
from headrace.table import Table
from headrace.workflow.evaluation import applied, computed, inputs_in_use, outputs_in_use, outputs_of_whole
from headrace.workflow.fitted_graph import FittedGraph, FramePlan, table_of_arrays
from headrace.workflow.input_types import converted_arrays, converted_chunk, converted_schema, converted_table
from headrace.workflow.plan import NO_STATES, Plan, States, Step, Value, steps_behind, values_behind
from headrace.workflow.stages import Stages

# A kept column often has the name of the feature that is made from it.
_KEPT = "\0kept "


class ModelInput(NamedTuple):
    """The batch and kept columns made from some raw `rows`. With `is_row_for_row`, they match one to one."""

    batch: Batch
    kept: Table
    rows: range
    is_row_for_row: bool
    counts: InputCounts | None


class InputPipeline:
    """Makes the `features` that a model reads from rows with the columns `raw`. It never changes.

    `keep` names raw columns, or outputs of the plan if its rows cannot be traced to raw ones.
    """

    def __init__(
        self, fitted: FittedGraph, raw: Schema, features: Sequence[str], keep: Sequence[str]
    ) -> None:
        self.conversions = conversions = fitted.conversions_for(raw)
        self._kept_conversions = {
            name: each for name, each in conversions.items() if each.is_kept_converted and name in keep
        }
        plan = fitted.plan_for(converted_schema(raw, conversions))
        self.plan, self._features = plan, plan.output_schema.select(features)
        values = [plan.outputs[name] for name in features]
        self._in_use = values_behind(values)
        self._stage_ends = stage_ends = [
            step for step in steps_behind(values, self._in_use) if step.ends_stage
        ]
        self.changes_rows = any(step.op.changes_rows for step in stage_ends)
        self._is_staged = not all(isinstance(step.op, RowOp) for step in stage_ends)
        self._keeps_outputs = self._is_staged and self.changes_rows
        if self._keeps_outputs:
            self.kept = _kept_outputs(plan, stage_ends, keep)
            self._outputs, raw_kept = list(dict.fromkeys([*features, *self.kept.names])), []
        else:
            self.kept = converted_schema(raw, self._kept_conversions).select(dict.fromkeys(keep))
            self._outputs, raw_kept = list(features), self.kept.names
        self._needed = needed = plan.needs(self._outputs)
        for name in needed:
            if name not in raw:
                raise unknown_column(name, raw.names, "the data, and the model needs it")
        _check_lists(fitted, plan, features)
        self.raw_names = list(dict.fromkeys([*needed, *raw_kept]))
        self._batcher = Batcher(self._features, is_brief=True)
        self._frames = FramePlan(plan, plan.output_schema.select(self._outputs), conversions)
        # A column that was always null says nothing by being so again, and new rows have no labels yet.
        labels = plan.output_schema.tagged(Tags.TARGET)
        raw_features = [
            name
            for name in plan.needs(features)
            if name not in labels and (fitted.inputs is None or fitted.inputs[name].dtype != pa.null())
        ]
        self.monitor = InputMonitor(plan, self._features, raw_features)

    def rows(self, raw: LazyTable) -> LazyTable:
        """The dataset whose chunks `of_chunk` takes."""
        if not self._is_staged:
            return raw.select(self.raw_names)
        outputs = Stages(converted_table(raw, self.conversions)).outputs(
            self.plan, self.plan.output_schema.select(self._outputs)
        )
        if self._keeps_outputs or not self.kept:
            return outputs
        schema = Schema(replace(column, name=_KEPT + column.name) for column in self.kept)
        return outputs.with_columns(
            converted_table(raw, self._kept_conversions).derive(schema, _unmarked, _marked)
        )

    def of_chunk(self, table: Table, first_row: int) -> ModelInput:
        if not self._is_staged:
            ready = self._of_raw(table, first_row)
            return ready._replace(counts=self.monitor.count_chunk(ready.batch, table))
        mark = "" if self._keeps_outputs else _KEPT
        kept = Table({name: table[mark + name] for name in self.kept.names}, table.num_rows, table.device)
        batch, rows = self._batcher.batch(table), range(first_row, first_row + table.num_rows)
        return ModelInput(batch, kept, rows, True, self.monitor.count_chunk(batch, None))

    def of_arrays(
        self, arrays: Mapping[str, pa.Array], rows: int, device: torch.device, states: States = NO_STATES
    ) -> ModelInput:
        """For a whole frame, without `counts`. `states` take the place of the workflow's own.

        A few rows are transformed on the CPU and stay there, which takes fewer and cheaper calls.
        """
        if not self._frames.is_fused(rows) or (self.kept and self.changes_rows and not self._keeps_outputs):
            return self._of_raw(table_of_arrays(arrays, self.raw_names, rows, device), 0, states)
        (stacks, made), places = self._frames.to_stacks(arrays, rows, CPU, states), self._frames.places

        def outputs(names: Sequence[str]) -> Table:
            return Table({name: places[name].cut_from(stacks, made) for name in names}, made, CPU)

        if (batch := self._stack_batcher.batch(stacks, made)) is None:
            batch = self._batcher.batch(outputs(self._features.names))
        if self._keeps_outputs or not self.kept:
            kept = outputs(self.kept.names)
        else:
            kept = table_of_arrays(
                converted_arrays(arrays, self._kept_conversions), self.kept.names, made, CPU
            )
        return ModelInput(batch, kept, range(rows), not self.changes_rows, None)

    def no_rows(self, device: torch.device) -> Batch:
        return self._batcher.empty(device)

    @cached_property
    def _stack_batcher(self) -> StackBatcher:
        return StackBatcher(self._batcher, self._frames.places)

    def _of_raw(self, table: Table, first_row: int, states: States = NO_STATES) -> ModelInput:
        """If the workflow looks across rows, `table` must hold all of them."""
        rows = range(first_row, first_row + table.num_rows)
        kept = (
            {}
            if self._keeps_outputs
            else converted_chunk(self._kept_conversions, table, self.kept.names).columns
        )
        table = converted_chunk(self.conversions, table, self._needed)
        if kept and self.changes_rows:
            outputs, origins = self._traced(table)
            kept = {name: column.take(origins) for name, column in kept.items()}
        else:
            outputs = outputs_of_whole(self.plan, table, self._outputs, states)
        if self._keeps_outputs:
            kept = outputs.select(self.kept.names).columns
        beside = Table(kept, outputs.num_rows, table.device)
        return ModelInput(self._batcher.batch(outputs), beside, rows, not self.changes_rows, None)

    def _traced(self, table: Table) -> tuple[Table, torch.Tensor]:
        """The outputs, and for each of their rows the row of `table` that it came of."""
        origins = torch.arange(table.num_rows, device=table.device)
        for step in self._stage_ends:
            assert isinstance(step.op, RowOp)
            values = inputs_in_use(step, self._in_use)
            inputs = computed(values, table, list(values))
            table = applied(step, outputs_in_use(step, self._in_use), inputs)
            origins = origins.repeat_interleave(step.op.repeats(inputs).long(), output_size=table.num_rows)
        return computed(self.plan.outputs, table, self._outputs), origins


def _check_lists(fitted: FittedGraph, plan: Plan, features: Sequence[str]) -> None:
    """A workflow takes lists for single values and the reverse, but a model does not."""
    if fitted.inputs is None:
        return
    trained_on = fitted.plan_for(fitted.inputs).output_schema
    changed = [name for name in features if plan.output_schema[name].is_list != trained_on[name].is_list]
    for name in plan.needs(changed):
        given, wanted = plan.selected_inputs[name], fitted.inputs[name]
        if given.is_list != wanted.is_list:
            raise HeadraceError(
                f"Column {name!r} is {given.dtype}, but the model was trained on {wanted.dtype}. "
                f"Give {'a list' if wanted.is_list else 'one value'} in each row."
            )


def _unmarked(names: Sequence[str]) -> list[str]:
    return [name.removeprefix(_KEPT) for name in names]


def _marked(table: Table, names: Sequence[str]) -> Table:
    return Table({name: table[name.removeprefix(_KEPT)] for name in names}, table.num_rows, table.device)


def _kept_outputs(plan: Plan, stage_ends: Sequence[Step], keep: Sequence[str]) -> Schema:
    """The keys of the groups come first, asked for or not: nothing else says what a row is about."""
    for name in keep:
        if name not in plan.outputs:
            where = "the workflow's output (it regroups the raw rows, so only its outputs can be kept)"
            raise unknown_column(name, plan.outputs, where)
    groupings = [step for step in stage_ends if isinstance(step.op, KeyedOp) and step.op.changes_rows]
    keys = [name for name, value in plan.outputs.items() if groupings and _is_key(value, groupings[-1])]
    return plan.output_schema.select(dict.fromkeys([*keys, *keep]))


def _is_key(value: Value, grouping: Step) -> bool:
    assert isinstance(grouping.op, KeyedOp)
    while value.step and value.step is not grouping and (earlier := value.step.origin_of(value)):
        value = earlier
    return value.step is grouping and value.name in grouping.op.keys()  # noqa: SIM118
