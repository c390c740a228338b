"""A graph of ops with its statistics, and the plans that apply it to datasets and to frames."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import pyarrow as pa
import torch

from headrace.dataset import LazyTable
from headrace.errors import HeadraceError, unknown_column
from headrace.io.text.settings import TextSettings, for_columns
from headrace.ops.graph import Node
from headrace.ops.temporal.past import Past
from headrace.schema import Schema, Tags
from headrace.table import Column, Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.workflow.evaluation import outputs_of_whole
from headrace.workflow.fusion import MAX_FUSED_ROWS, FusedPlan, Place
from headrace.workflow.input_types import (
    Conversion,
    conversions_for,
    converted_arrays,
    converted_schema,
    converted_table,
)
from headrace.workflow.plan import NO_STATES, Plan, StateKey, States
from headrace.workflow.saved_functions import Captured
from headrace.workflow.stages import Stages

MAX_FRAME_ROWS = 1 << 15
"""A longer frame is read as a Dataset. Up to here, starting threads would cost more than they save."""
_MAX_CACHED_PLANS = 256


class FittedGraph:
    """What a Workflow holds between one fit and the next. It never changes, so threads may share it.

    `inputs` are the columns that the graph read when it was fitted, or None if it has not been.
    `text_settings` say how those were read, if they came from text files. `captured` is what the graph's
    functions were then, if this process fitted it.
    """

    def __init__(
        self,
        graph: Node,
        inputs: Schema | None,
        states: Mapping[StateKey, Any],
        text_settings: Mapping[str, Any] | None = None,
        captured: Captured | None = None,
    ) -> None:
        self.captured = captured
        self.graph, self.inputs, self.states, self.text_settings = graph, inputs, states, text_settings
        self._has_past = any(isinstance(state, Past) for state in states.values())
        # The caches do not refer back to this object, so its spill files go as soon as it does.
        self._plan_for_types = lru_cache(_MAX_CACHED_PLANS)(partial(_plan_for_types, graph, inputs, states))
        self._frame_plan = lru_cache(_MAX_CACHED_PLANS)(
            partial(_frame_plan, graph, inputs, states, text_settings)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """The plans stay behind, since they hold hash indexes that belong to this process's devices."""
        return FittedGraph, (self.graph, self.inputs, self.states, self.text_settings, self.captured)

    def inputs_for(self, given: Schema) -> Schema:
        """The fitted columns and tags, in the types that the data has now."""
        return _inputs_for(self.inputs, given)

    def plan_for(self, given: Schema) -> Plan:
        """The plan for data with these columns."""
        if self.inputs is None:
            return _ready_plan(self.graph, given, self.states)
        if given == self.inputs:
            return self._fitted_plan
        # Equal list types can differ in their element's name, which unfinished jobs hold a digest of.
        types = tuple(column.dtype for column in self.inputs_for(given))
        absent = tuple(name for name in self.inputs.names if name not in given) if self._has_past else ()
        return self._plan_for_types(types, str(types), absent)

    def frame_plan(self, arrays: Mapping[str, pa.Array]) -> "FramePlan":
        """The plan for a frame with these columns. Planning takes longer than transforming a few rows."""
        return self._frame_plan(tuple(arrays), tuple([array.type for array in arrays.values()]))

    def conversions_for(self, given: Schema) -> dict[str, Conversion]:
        """Those that bring these columns to the fitted types."""
        if self.inputs is None:
            return {}
        return conversions_for(given, self.inputs, self.plan_for, TextSettings.from_json(self.text_settings))

    @property
    def remembered_text(self) -> Mapping[str, Any] | None:
        """The settings by which to read text files as the fit's rows were read."""
        return None if self.inputs is None else for_columns(self.text_settings, self.inputs)

    def as_fitted(self, table: LazyTable) -> LazyTable:
        """The table's rows, read and typed as those of the fit were."""
        table = table.read_like(self.remembered_text)
        return converted_table(table, self.conversions_for(table.schema))

    def transform(self, table: LazyTable) -> LazyTable:
        table = self.as_fitted(table)
        plan = self.plan_for(table.schema)
        return Stages(table).outputs(plan, _computable(plan, table.schema))

    @cached_property
    def _fitted_plan(self) -> Plan:
        return _ready_plan(self.graph, self.inputs or Schema(), self.states)


class FramePlan:
    """A plan for a frame of up to MAX_FRAME_ROWS, which runs in the calling thread and gives `outputs`.

    For a few rows, the like steps of many columns are fused into one call. Any `states` that a call is
    given take the place of those steps' own.
    """

    def __init__(self, plan: Plan, outputs: Schema, conversions: Mapping[str, Conversion]) -> None:
        self._plan, self._outputs, self._needs = plan, outputs, plan.needs(outputs.names)
        self._conversions = {name: each for name, each in conversions.items() if name in self._needs}
        self.arrow_schema = outputs.to_arrow()

    def is_fused(self, rows: int) -> bool:
        return 0 < rows <= MAX_FUSED_ROWS

    def to_arrays(
        self, arrays: Mapping[str, pa.Array], rows: int, device: torch.device, states: States = NO_STATES
    ) -> list[pa.Array]:
        arrays = converted_arrays(arrays, self._conversions)
        if self.is_fused(rows):
            return self._fused.run(arrays, rows, device, states)
        given = table_of_arrays(arrays, self._needs, rows, device)
        table = outputs_of_whole(self._plan, given, self._outputs.names, states)
        return [to_arrow(table[column.name], column.dtype) for column in self._outputs]

    def to_stacks(
        self, arrays: Mapping[str, pa.Array], rows: int, device: torch.device, states: States
    ) -> tuple[dict[int, Column], int]:
        """For a frame that `is_fused`: the stacks that hold the outputs at their `places`, and their rows."""
        return self._fused.stacks(converted_arrays(arrays, self._conversions), rows, device, states)

    @property
    def places(self) -> Mapping[str, Place]:
        return self._fused.places

    @cached_property
    def _fused(self) -> FusedPlan:
        return FusedPlan(self._plan, self._outputs)


def table_of_arrays(
    arrays: Mapping[str, pa.Array], names: Sequence[str], rows: int, device: torch.device
) -> Table:
    return Table({name: from_arrow(arrays[name], device) for name in names}, rows, device)


def not_fitted(cause: str = "") -> HeadraceError:
    return HeadraceError(
        f"The workflow is not fitted{cause}. Call workflow.fit(dataset) first, and save it after that."
    )


def _inputs_for(fitted: Schema | None, given: Schema) -> Schema:
    if fitted is None:
        return given
    return Schema(
        replace(column, dtype=given[column.name].dtype) if column.name in given else column
        for column in fitted
    )


def _ready_plan(
    graph: Node, inputs: Schema, states: Mapping[StateKey, Any], absent: Sequence[str] = ()
) -> Plan:
    plan = Plan(graph, inputs, states, absent=absent)
    if unfitted := dict.fromkeys(type(step.op).__name__ for step in plan.steps if step.needs_fit):
        raise not_fitted(f": {', '.join(unfitted)} needs statistics")
    return plan


def _plan_for_types(
    graph: Node,
    fitted: Schema | None,
    states: Mapping[StateKey, Any],
    types: tuple[pa.DataType, ...],
    spelling: str,
    absent: tuple[str, ...],
) -> Plan:
    columns = (replace(column, dtype=dtype) for column, dtype in zip(fitted or (), types, strict=True))
    return _ready_plan(graph, Schema(columns), states, absent)


def _frame_plan(
    graph: Node,
    fitted: Schema | None,
    states: Mapping[StateKey, Any],
    text_settings: Mapping[str, Any] | None,
    names: tuple[str, ...],
    types: tuple[pa.DataType, ...],
) -> FramePlan:
    given = Schema.from_arrow(pa.schema(zip(names, types, strict=True)))
    own = FittedGraph(graph, fitted, states, text_settings)
    conversions = own.conversions_for(given)
    plan = own.plan_for(converted_schema(given, conversions))
    return FramePlan(plan, _computable(plan, given), conversions)


def _computable(plan: Plan, given: Schema) -> Schema:
    """The plan's outputs, less the targets that the data lacks."""
    if all(name in given for name in plan.selected_inputs.names):
        return plan.output_schema
    columns = []
    for column in plan.output_schema:
        missing = [name for name in plan.needs([column.name]) if name not in given]
        if not missing:
            columns.append(column)
        elif Tags.TARGET not in column.tags:
            raise unknown_column(missing[0], given.names, "the data, and the workflow needs it")
    return Schema(columns)
