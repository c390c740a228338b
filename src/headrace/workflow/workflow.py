"""A graph of ops together with its fitted statistics."""

from __future__ import annotations

import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.errors import HeadraceError, unknown_column
from headrace.io.frames import arrow_to_pandas, frame_like, frame_to_arrow, is_frame
from headrace.io.small_frames import arrays_of, frame_of
from headrace.ops import Categorify
from headrace.ops.graph import Columns, as_node
from headrace.runtime.device import CPU, DeviceLike, device_scope, resolve_device
from headrace.runtime.memory import parse_size
from headrace.schema import Schema, Tags
from headrace.table import Table
from headrace.workflow.evaluation import outputs_of_whole
from headrace.workflow.extending import refuse_new_statistics, states_to_extend
from headrace.workflow.fitting import fit_states
from headrace.workflow.importing import import_states
from headrace.workflow.input_types import arrays_as_fitted, dataset_as_fitted
from headrace.workflow.plan import IMPORTED, Plan, StateKey
from headrace.workflow.printing import workflow_text
from headrace.workflow.stacking import MAX_ROWS, StackedPlan
from headrace.workflow.stages import Stages
from headrace.workflow.storage import load_workflow, save_workflow

# Up to this many rows, starting threads would cost more than they save.
_SMALL_FRAME_ROWS = 1 << 15
_MAX_STACKED_PLANS = 256


class Workflow:
    """Feature engineering that is fitted once and then gives the same values on every device.

    >>> import pyarrow as pa
    >>> from headrace import ops
    >>> frame = pa.table({"item": ["b", "a", "b", None]})
    >>> Workflow(["item"] >> ops.Categorify()).fit_transform(frame)["item"].to_pylist()
    [3, 4, 3, 1]
    """

    def __init__(self, node: Columns) -> None:
        self._graph = as_node(node)
        self._set_fit(None, {})

    @property
    def input_schema(self) -> Schema:
        """The columns that the workflow reads, as they were when it was fitted."""
        if self._inputs is None:
            raise _not_fitted()
        return self._inputs

    @property
    def output_schema(self) -> Schema:
        return self._plan_for(self.input_schema).output_schema

    def __repr__(self) -> str:
        return workflow_text(self._graph, self._inputs, self._states)

    def __getstate__(self) -> dict[str, Any]:
        """The plans stay behind, since they hold hash indexes that belong to this process's devices."""
        return vars(self) | {"_last_plan": None, "_stacked_plans": {}}

    def fit(self, data: Any) -> Workflow:
        """Fit all statistics afresh on a Dataset or a frame. Under torchrun every rank must call it.

        Vocabularies from Merlin stay as they were imported.
        """
        self._fit(data)
        return self

    def partial_fit(self, data: Any) -> Workflow:
        """Add more data to the fit. New values get new ids, and no id moves.

        Counts carry over, and other statistics become those of one fit on all the data. Where that cannot
        hold it is refused, and a call that fails changes nothing. Under torchrun every rank must call it.
        """
        dataset = dataset_as_fitted(_as_dataset(data), self._inputs)
        inputs = self._inputs_for(dataset.schema)
        earlier = states_to_extend(Plan(self._graph, inputs, self._states))
        fixed = {key: state for key, state in self._states.items() if key not in earlier}
        states, plan = fit_states(self._graph, inputs, Stages(lazy_table_of(dataset)), fixed, earlier)
        if self._inputs is not None:
            refuse_new_statistics(
                [step for step in plan.fitted_steps if step.key in states], {*earlier, *fixed}
            )
        self._set_fit(plan.selected_inputs, earlier | states)
        return self

    def transform(self, data: Any, *, device: DeviceLike = None) -> Any:
        """A lazy Dataset from a Dataset, or at once a frame of the same kind from a frame.

        A target may be absent from the data, and is then left out of the result. `device` is by default
        the Dataset's own; for a frame, the CPU if it is small and otherwise as for a Dataset.
        """
        if isinstance(data, Dataset):
            return self._transform_dataset(data if device is None else data.with_device(device))
        place = CPU if device is None else resolve_device(device)
        if 0 < len(_checked_frame(data)) <= MAX_ROWS and self._graph.rows_from is None:
            arrays = arrays_as_fitted(arrays_of(data, self._inputs), self._inputs)
            if stacked := self._stacked_plan_for(arrays):
                with device_scope(place):
                    return frame_of(data, stacked.run(arrays, len(data), place), stacked.schema)
        table = frame_to_arrow(data, None if self._inputs is None else self._inputs.names)
        if table.num_rows > _SMALL_FRAME_ROWS:
            return self._like(data, self._transform_dataset(Dataset(table, device=device)).to_arrow())
        schema = Schema.from_arrow(table.schema)
        if schema:
            table = pa.table(
                arrays_as_fitted(dict(zip(schema.names, table.columns, strict=True)), self._inputs)
            )
            schema = Schema.from_arrow(table.schema)
        plan = self._plan_for(schema)
        outputs = _computable(plan, schema)
        with device_scope(place):
            result = outputs_of_whole(plan, Table.from_arrow(table, place), outputs.names)
            return self._like(data, result.to_arrow(outputs))

    def fit_transform(self, data: Any) -> Any:
        """`fit` and then `transform`, except that TargetEncoding leaves out each row's own fold."""
        stages, plan = self._fit(data)
        result = dataset_of(stages.outputs(plan, plan.output_schema))
        return result if isinstance(data, Dataset) else self._like(data, result.to_arrow())

    def decode(self, column: str, ids: Any) -> NDArray[np.object_]:
        """The values behind a Categorify column's ids, in the same shape. Reserved ids give None."""
        outputs = self._plan_for(self.input_schema).outputs
        if column not in outputs:
            raise unknown_column(column, outputs, "the workflow's output")
        step = outputs[column].origin.step
        if step is None or not isinstance(step.op, Categorify):
            raise HeadraceError(
                f"Column {column!r} is not the output of Categorify, so it has no ids to decode."
            )
        array = np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids)
        if array.size and array.dtype.kind not in "iu":
            raise HeadraceError(f"The ids for column {column!r} are {array.dtype}. Give whole numbers.")
        values = step.op.decode(step.state, array.astype(np.int64).reshape(-1))
        return np.fromiter(values, object, len(values)).reshape(array.shape)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder of JSON and Parquet, which appears only when whole. Call it on one rank."""
        save_workflow(path, self._graph, self._inputs, self._states, overwrite)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_imports: bool = False,
        memory_limit: int | str | None = None,
    ) -> Workflow:
        """`allow_imports` lets it import the functions and ops that it names. That runs their code.

        Statistics that are too large for `memory_limit`, by default a share of what is free, stay on disk.
        """
        limit = None if memory_limit is None else parse_size("memory_limit", memory_limit)
        graph, inputs, states = load_workflow(path, allow_imports, limit)
        workflow = cls(graph)
        workflow._set_fit(inputs, states)
        return workflow

    @classmethod
    def from_merlin(cls, node: Columns, folder: str | os.PathLike[str]) -> Workflow:
        """The graph `node` with the vocabularies, and so the ids, of a workflow that NVTabular saved.

        It warns of statistics that still need `fit`, and of hashed buckets. Nothing is unpickled.
        """
        workflow = cls(node)
        workflow._set_fit(None, import_states(workflow._graph, folder))
        return workflow

    def _fit(self, data: Any) -> tuple[Stages, Plan]:
        dataset = _as_dataset(data)
        imported = {key: state for key, state in self._states.items() if key[0] == IMPORTED}
        stages = Stages(lazy_table_of(dataset))
        states, plan = fit_states(self._graph, dataset.schema, stages, imported, {})
        self._set_fit(plan.selected_inputs, states)
        return stages, plan

    def _like(self, frame: Any, table: pa.Table) -> Any:
        """A pandas frame keeps its index, unless the rows have changed."""
        has_stale_index = self._graph.rows_from is not None and hasattr(frame, "iloc")
        return arrow_to_pandas(table) if has_stale_index else frame_like(frame, table)

    def _set_fit(self, inputs: Schema | None, states: dict[StateKey, Any]) -> None:
        self._inputs, self._states = inputs, states
        self._last_plan: tuple[Schema, Plan] | None = None
        self._stacked_plans: dict[Hashable, StackedPlan | None] = {}

    def _stacked_plan_for(self, arrays: dict[str, pa.Array]) -> StackedPlan | None:
        """None if the plan has stages."""
        plans = self._stacked_plans
        types = [array.type for array in arrays.values()]
        key = (*arrays, *types)
        with suppress(KeyError):
            return plans[key]
        schema = Schema.from_arrow(pa.schema(zip(arrays, types, strict=True)))
        plan = self._plan_for(schema)
        if len(plans) >= _MAX_STACKED_PLANS:
            plans.clear()
        found = plans[key] = None if plan.has_stages else StackedPlan(plan, _computable(plan, schema))
        return found

    def _transform_dataset(self, dataset: Dataset) -> Dataset:
        dataset = dataset_as_fitted(dataset, self._inputs)
        plan = self._plan_for(dataset.schema)
        return dataset_of(Stages(lazy_table_of(dataset)).outputs(plan, _computable(plan, dataset.schema)))

    def _plan_for(self, given: Schema) -> Plan:
        """The plan for the fitted columns and tags, in the types that the data has now."""
        if (last := self._last_plan) and last[0] == given:
            return last[1]
        plan = Plan(self._graph, self._inputs_for(given), self._states)
        if unfitted := dict.fromkeys(type(step.op).__name__ for step in plan.steps if step.needs_fit):
            raise _not_fitted(f": {', '.join(unfitted)} needs statistics")
        self._last_plan = (given, plan)
        return plan

    def _inputs_for(self, given: Schema) -> Schema:
        if self._inputs is None:
            return given
        return Schema(
            replace(column, dtype=given[column.name].dtype) if column.name in given else column
            for column in self._inputs
        )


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


def _as_dataset(data: object) -> Dataset:
    return data if isinstance(data, Dataset) else Dataset(_checked_frame(data))


def _checked_frame(data: object) -> Any:
    if not is_frame(data):
        raise HeadraceError(
            f"A workflow needs a Dataset or an Arrow, pandas or Polars frame, not {type(data).__name__}. "
            "For files, pass hr.Dataset(path)."
        )
    return data


def _not_fitted(cause: str = "") -> HeadraceError:
    return HeadraceError(
        f"The workflow is not fitted{cause}. Call workflow.fit(dataset) first, and save it after that."
    )
