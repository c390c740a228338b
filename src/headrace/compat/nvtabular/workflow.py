"""NVTabular's Workflow. It extends Headrace's, so a Recommender can hold one."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

import headrace.dataset
import headrace.schema
import headrace.workflow.workflow as core
from headrace.compat.merlin.dag import Node, node_of
from headrace.compat.merlin.io import Dataset, with_client
from headrace.compat.merlin.schema import Schema, listed, plain
from headrace.compat.names import Advising, complete
from headrace.compat.nvtabular.adapting import adapted
from headrace.compat.nvtabular.categories import write_categories
from headrace.compat.nvtabular.pruning import removed_inputs, subgraphs_of, up_to, without_inputs
from headrace.compat.nvtabular.user_code import portable
from headrace.dataset import LazyTable, dataset_of, lazy_table_of
from headrace.errors import HeadraceError
from headrace.io.remote import Location, StorageOptions, located
from headrace.ops import TargetEncoding, graph
from headrace.runtime.device import DeviceLike
from headrace.table.dtypes import is_numeric
from headrace.workflow.fitted_graph import FittedGraph
from headrace.workflow.graph_edits import rewritten
from headrace.workflow.plan import IMPORTED, Plan
from headrace.workflow.storage import save_workflow
from headrace.workflow.workflow import as_dataset, fitted_graph_of, rebind

__all__ = ["Workflow", "WorkflowNode"]

WorkflowNode = Node


class _OutOfFold(NamedTuple):
    """What a fit with folds made of its own rows."""

    fitted: FittedGraph
    inputs: LazyTable
    outputs: LazyTable


class Workflow(core.Workflow, Advising):
    """A graph of operators with its statistics. A `client` does the work on datasets of files."""

    def __init__(self, output_node: Any, client: Any = None) -> None:
        self.output_node, self.client = node_of(output_node), client
        super().__init__(self.output_node)
        self._unfitted_plan: Plan | None = None
        self._removed: list[str] = []
        self._out_of_fold: _OutOfFold | None = None

    @property
    def input_schema(self) -> Schema:
        if self._unfitted_plan:
            return Schema(self._unfitted_plan.selected_inputs)
        inputs = super().input_schema
        return Schema(inputs).without(removed_inputs(fitted_graph_of(self), inputs))

    @property
    def output_schema(self) -> Schema:
        plan = self._unfitted_plan or fitted_graph_of(self).plan_for(super().input_schema)
        schema = Schema(plan.output_schema)
        schema.on_change = _warn_of_copy
        return schema

    @property
    def input_dtypes(self) -> dict[str, np.dtype[Any]]:
        return {column.name: _numpy_type(column.value_dtype) for column in self.input_schema}

    @property
    def output_dtypes(self) -> dict[str, np.dtype[Any]]:
        return {column.name: _numpy_type(column.value_dtype) for column in self.output_schema}

    @property
    def subworkflows(self) -> list[str]:
        return list(subgraphs_of(fitted_graph_of(self).graph))

    def fit(self, dataset: Any) -> Self:
        self.fit_transform(as_dataset(dataset))  # Its result is lazy.
        return self

    def partial_fit(self, dataset: Any) -> Self:
        if fitted_graph_of(self).inputs is None:
            self._fitting(super().partial_fit, dataset)
        else:
            super().partial_fit(self._on_client(dataset))
        return self

    def fit_transform(self, dataset: Any) -> Any:
        result = self._fitting(super().fit_transform, dataset)
        if isinstance(result, headrace.dataset.Dataset) and _has_folds(fitted := fitted_graph_of(self)):
            self._out_of_fold = _OutOfFold(fitted, lazy_table_of(dataset), lazy_table_of(result))
        self.remove_inputs(self._removed)
        return self.transform(dataset) if self._removed else result

    def transform(self, data: Any, *, device: DeviceLike = None) -> Any:
        """On the dataset of the fit, TargetEncoding leaves out each row's own fold, as in NVTabular."""
        fitted, folded = fitted_graph_of(self), self._out_of_fold
        if fitted.inputs is None:
            self._plan_without_fit(lazy_table_of(as_dataset(data)))
        elif folded and folded.fitted is fitted and _has_rows_of(data, folded.inputs):
            result = dataset_of(folded.outputs, like=data)
            return result if device is None else result.with_device(device)
        return super().transform(self._on_client(data), device=device)

    def fit_schema(self, input_schema: headrace.schema.Schema) -> Self:
        """Find the schemas without data. What a fit would add, such as cardinalities, is missing."""
        columns = headrace.schema.Schema(map(plain, input_schema))
        if fitted_graph_of(self).inputs is None:
            self._plan_without_fit(lazy_table_of(Dataset(columns.empty_table(), schema=columns, cpu=True)))
        return self

    def clear_stats(self) -> None:
        rebind(self, FittedGraph(self.output_node.as_node(), None, {}))
        self._unfitted_plan = None

    def remove_inputs(self, input_cols: Sequence[str]) -> Self:
        """Leave out these inputs, such as the targets, and all the outputs that need them.

        A name that only an output has, such as a renamed target's, leaves out that output.
        """
        fitted, inputs, names = fitted_graph_of(self), super().input_schema, listed(input_cols)
        unwanted = {*names, *removed_inputs(fitted, inputs)}
        removed = [name for name in inputs.names if name in unwanted]
        outputs = [name for name in self.output_schema.names if name in names and name not in inputs]
        if removed or outputs:
            rebind(self, without_inputs(fitted, inputs, removed, outputs))
            self._removed = list(dict.fromkeys([*self._removed, *removed, *outputs]))
        return self

    def get_subworkflow(self, subgraph_name: str) -> Workflow:
        """The Subgraph of this name, with the statistics that it has here."""
        fitted = fitted_graph_of(self)
        if (node := subgraphs_of(fitted.graph).get(subgraph_name)) is None:
            raise HeadraceError(
                f"There is no Subgraph {subgraph_name!r} that reads the workflow's input. "
                f"Those that do are {self.subworkflows}."
            )
        workflow = Workflow(node, self.client)
        if fitted.inputs is not None:
            rebind(workflow, up_to(fitted, fitted.inputs, node))
        return workflow

    def save(
        self,
        path: Location,
        modules_byvalue: object = None,
        *,
        overwrite: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write Headrace's format, and the vocabularies in `categories/`. Modules are saved only by name."""
        if modules_byvalue:
            raise HeadraceError(
                "Headrace saves no modules by value. Leave out modules_byvalue: the script's own functions "
                "are saved as source, and other modules must be importable where the workflow is loaded."
            )
        fitted = fitted_graph_of(self)
        steps = [] if fitted.inputs is None else fitted.plan_for(fitted.inputs).fitted_steps
        last = rewritten(fitted.graph, portable)
        saved = FittedGraph(last, fitted.inputs, fitted.states, fitted.text_settings, fitted.captured)
        save_workflow(
            located(path, storage_options),
            saved,
            overwrite,
            add_categories=partial(write_categories, steps=steps),
        )

    @classmethod
    def load(cls, path: Location, client: Any = None, **options: Any) -> Workflow:
        """A workflow that holds a script's code needs `allow_imports=True`, since loading runs that code."""
        workflow = super().load(path, **options)
        assert isinstance(workflow, Workflow)
        workflow.client = client
        if (fitted := fitted_graph_of(workflow)).inputs is not None:
            workflow.output_node.learn({fitted.graph: list(fitted.plan_for(fitted.inputs).outputs.values())})
        return workflow

    def _on_client(self, data: Any) -> Any:
        return with_client(data, self.client) if isinstance(data, headrace.dataset.Dataset) else data

    def _adapt_to(self, table: LazyTable, *, may_fit: bool) -> dict[graph.Node, graph.Node]:
        """Start afresh, with the graph as it runs on these rows."""
        written, earlier = self.output_node.as_node(), fitted_graph_of(self).states
        made = adapted(written, table, may_fit=may_fit)
        imported = {key: state for key, state in earlier.items() if key[0] == IMPORTED}
        rebind(self, FittedGraph(made[written], None, imported))
        return made

    def _fitting(self, fit: Callable[[Any], Any], data: Any) -> Any:
        data, earlier = self._on_client(data), fitted_graph_of(self)
        try:
            made = self._adapt_to(lazy_table_of(as_dataset(data)), may_fit=True)
            result = fit(data)
        except BaseException:
            rebind(self, earlier)
            raise
        self._unfitted_plan = None
        plan = Plan(made[self.output_node.as_node()], super().input_schema, fitted_graph_of(self).states)
        self.output_node.learn({node: plan.values_at(each) for node, each in made.items() if each in plan})
        return result

    def _plan_without_fit(self, table: LazyTable) -> None:
        self._adapt_to(table, may_fit=False)
        fitted = fitted_graph_of(self)
        self._unfitted_plan = Plan(fitted.graph, table.schema, fitted.states)


def _warn_of_copy(before: Schema, after: Schema) -> None:
    warnings.warn(
        "This changes a copy of the workflow's output_schema, and neither the workflow nor its outputs. "
        "For those, put AddTags or AddProperties in the graph.",
        stacklevel=3,
    )


def _has_folds(fitted: FittedGraph) -> bool:
    ops = (node.op for node in graph.in_order(fitted.graph) if isinstance(node, graph.Apply))
    return any(isinstance(op, TargetEncoding) and op.kfold > 1 for op in ops)


def _has_rows_of(data: object, table: LazyTable) -> bool:
    """Scripts often open their training files again."""
    if not isinstance(data, headrace.dataset.Dataset):
        return False
    other = lazy_table_of(data)
    if other.origin is table.origin:
        return True
    return (digest := other.lineage.digest()) is not None and digest == table.lineage.digest()


def _numpy_type(dtype: pa.DataType) -> np.dtype[Any]:
    if pa.types.is_timestamp(dtype):
        return np.dtype(f"datetime64[{dtype.unit}]")
    numpy_type: np.dtype[Any] = np.dtype(dtype.to_pandas_dtype() if is_numeric(dtype) else object)
    return numpy_type


complete(__name__)
