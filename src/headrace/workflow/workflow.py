"""A graph of ops together with its fitted statistics."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.dataset.dataset import with_hidden
from headrace.errors import HeadraceError, unknown_column
from headrace.io.frames import arrow_to_pandas, frame_like, frame_to_arrow, is_frame
from headrace.io.remote import Location, StorageOptions, located
from headrace.io.small_frames import arrays_of, frame_of
from headrace.ops import Categorify
from headrace.ops.graph import Columns, as_node
from headrace.runtime.device import CPU, DeviceLike, device_scope, resolve_device
from headrace.runtime.memory import parse_size
from headrace.schema import Schema
from headrace.workflow.facts import plan_facts
from headrace.workflow.fitted_graph import MAX_FRAME_ROWS, FittedGraph, not_fitted
from headrace.workflow.fitting import fit_states, refuse_new_statistics, states_to_extend
from headrace.workflow.graph_text import workflow_text
from headrace.workflow.input_types import types_after_partial_fit
from headrace.workflow.merlin_import import import_states
from headrace.workflow.plan import IMPORTED, Plan, StateKey
from headrace.workflow.sample import with_real_types
from headrace.workflow.saved_functions import Captured
from headrace.workflow.stages import Stages
from headrace.workflow.storage import load_workflow, save_workflow


class Workflow:
    """Feature engineering that is fitted once and then gives the same values on every device.

    >>> import pyarrow as pa
    >>> from headrace import ops
    >>> frame = pa.table({"item": ["b", "a", "b", None]})
    >>> Workflow(["item"] >> ops.Categorify()).fit_transform(frame)["item"].to_pylist()
    [3, 4, 3, 1]
    """

    def __init__(self, node: Columns) -> None:
        self._fitted = FittedGraph(as_node(node), None, {})

    @property
    def input_schema(self) -> Schema:
        """The columns that the workflow reads, as they were when it was fitted."""
        if self._fitted.inputs is None:
            raise not_fitted()
        return self._fitted.inputs

    @property
    def output_schema(self) -> Schema:
        return self._fitted.plan_for(self.input_schema).output_schema

    def __repr__(self) -> str:
        return workflow_text(self._fitted.graph, self._fitted.inputs, self._fitted.states)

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
        table = self._fitted.as_fitted(lazy_table_of(as_dataset(data)))
        inputs = self._fitted.inputs_for(table.schema)
        before = Plan(self._fitted.graph, inputs, self._fitted.states)
        earlier, table = states_to_extend(before), table.noting(partial(plan_facts, before.fitted_steps))
        captured = self._fitted.captured or Captured.by(self._fitted.graph)
        fixed = {key: state for key, state in self._fitted.states.items() if key not in earlier}
        states, plan = fit_states(self._fitted.graph, inputs, Stages(table), fixed, earlier)
        if self._fitted.inputs is not None:
            refuse_new_statistics(
                [step for step in plan.fitted_steps if step.key in states], {*earlier, *fixed}
            )
        text = self._fitted.text_settings or (table.text and table.text.settings)
        inputs = types_after_partial_fit(self._fitted.inputs or Schema(), plan)
        self._fitted = FittedGraph(self._fitted.graph, inputs, earlier | states, text, captured)
        return self

    def transform(self, data: Any, *, device: DeviceLike = None) -> Any:
        """A lazy Dataset from a Dataset, or at once a frame of the same kind from a frame.

        A target may be absent from the data, and is then left out of the result. `device` is by default
        the Dataset's own; for a frame, the CPU if it is small and otherwise as for a Dataset.
        """
        fitted = self._fitted
        if isinstance(data, Dataset):
            dataset = data if device is None else data.with_device(device)
            return dataset_of(fitted.transform(lazy_table_of(with_hidden(dataset))), like=dataset)
        if (rows := len(_checked_frame(data))) > MAX_FRAME_ROWS:
            table = frame_to_arrow(data, None if fitted.inputs is None else fitted.inputs.names)
            return self._like(data, self.transform(Dataset(table, device=device)).to_arrow())
        arrays = arrays_of(data, fitted.inputs)
        plan, place = fitted.frame_plan(arrays), CPU if device is None else resolve_device(device)
        with device_scope(place):
            outputs = plan.to_arrays(arrays, rows, place)
        if plan.is_fused(rows) and fitted.graph.rows_from is None:
            return frame_of(data, outputs, plan.arrow_schema)
        return self._like(data, pa.Table.from_arrays(outputs, schema=plan.arrow_schema))

    def fit_transform(self, data: Any) -> Any:
        """`fit` and then `transform`, except that TargetEncoding leaves out each row's own fold."""
        stages, plan = self._fit(data)
        outputs = stages.outputs(plan, plan.output_schema)
        if isinstance(data, Dataset):
            return dataset_of(outputs, like=data)
        return self._like(data, dataset_of(outputs).to_arrow())

    def decode(self, column: str, ids: Any) -> NDArray[np.object_]:
        """The values behind a Categorify column's ids, in the same shape. Reserved ids give None."""
        outputs = self._fitted.plan_for(self.input_schema).outputs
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

    def save(
        self, path: Location, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write a folder of JSON and Parquet, which appears only when whole. Any ranks may call it.

        `path` may be an fsspec URL, and `storage_options` are then what its file system needs.
        """
        save_workflow(located(path, storage_options), self._fitted, overwrite)

    @classmethod
    def load(
        cls,
        path: Location,
        *,
        allow_imports: bool = False,
        memory_limit: int | str | None = None,
        storage_options: StorageOptions = None,
    ) -> Workflow:
        """`allow_imports` lets it use the workflow's own functions and ops. That runs their code.

        Statistics that are too large for `memory_limit`, by default a share of what is free, stay on disk.
        """
        limit = None if memory_limit is None else parse_size("memory_limit", memory_limit)
        fitted = load_workflow(located(path, storage_options), allow_imports, limit)
        workflow = cls(fitted.graph)
        workflow._fitted = fitted
        return workflow

    @classmethod
    def from_merlin(cls, node: Columns, folder: str | os.PathLike[str]) -> Workflow:
        """The graph `node` with the vocabularies, and so the ids, of a workflow that NVTabular saved.

        It warns of statistics that still need `fit`, and of hashed buckets. Nothing is unpickled.
        """
        workflow = cls(node)
        graph = workflow._fitted.graph
        workflow._fitted = FittedGraph(graph, None, import_states(graph, folder))
        return workflow

    def _fit(self, data: Any) -> tuple[Stages, Plan]:
        table = lazy_table_of(as_dataset(data))
        imported = {key: state for key, state in self._fitted.states.items() if key[0] == IMPORTED}
        stages, captured = Stages(table), Captured.by(self._fitted.graph)
        graph = with_real_types(self._fitted.graph, table)
        states, plan = fit_states(graph, table.schema, stages, imported, {})
        self._fitted = FittedGraph(
            graph, plan.selected_inputs, states, table.text and table.text.settings, captured
        )
        return stages, plan

    def _like(self, frame: Any, table: pa.Table) -> Any:
        """A pandas frame keeps its index, unless the rows have changed."""
        has_stale_index = self._fitted.graph.rows_from is not None and hasattr(frame, "iloc")
        return arrow_to_pandas(table) if has_stale_index else frame_like(frame, table)


def fitted_graph_of(workflow: Workflow) -> FittedGraph:
    """The workflow's graph and statistics as they are now, for the rest of Headrace."""
    return workflow._fitted


def rebind(workflow: Workflow, fitted: FittedGraph) -> None:
    """Give the workflow another graph and statistics, for a subclass whose interface changes it in place."""
    workflow._fitted = fitted


def with_states(fitted: FittedGraph, states: Mapping[StateKey, Any]) -> Workflow:
    """A new workflow of this graph, with these statistics in place of its own."""
    workflow = Workflow(fitted.graph)
    workflow._fitted = FittedGraph(
        fitted.graph, fitted.inputs, {**fitted.states, **states}, fitted.text_settings, fitted.captured
    )
    return workflow


def as_dataset(data: object) -> Dataset:
    return with_hidden(data if isinstance(data, Dataset) else Dataset(_checked_frame(data)))


def _checked_frame(data: object) -> Any:
    if not is_frame(data):
        raise HeadraceError(
            f"A workflow needs a Dataset or an Arrow, pandas or Polars frame, not {type(data).__name__}. "
            "For files, pass hr.Dataset(path)."
        )
    return data
