"""A few real rows at any point of a graph that is not fitted, and the types that functions give on them."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from headrace.dataset import LazyTable
from headrace.ops import LambdaOp
from headrace.ops.base import FittedOp, JointOp, Unit
from headrace.ops.graph import Apply, Node, in_order
from headrace.runtime.device import CPU, device_scope
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.workflow.evaluation import outputs_of_whole, values_of_whole
from headrace.workflow.fitting import ready_steps
from headrace.workflow.graph_edits import rewritten
from headrace.workflow.plan import NO_STATES, Plan, Resolution, StateKey

# The runs are spread over the data, whose first rows may all be of one day or key.
_RUNS, _ROWS_PER_RUN = 4, 512


class Sample:
    """Some rows of a table, on the host. A column is read when it is first needed."""

    def __init__(self, table: LazyTable) -> None:
        self._table = table
        self._columns: dict[str, Column] = {}

    def inputs_of(self, node: Apply[Any]) -> pa.Table | None:
        """All that the node's op reads, with the ops before it fitted on the sample.

        It is None if no rows get there, or if anything fails: the real pass reports that.
        """
        with suppress(Exception), warnings.catch_warnings(action="ignore"), device_scope(CPU):
            graph = Apply(node.parent, _Inputs(node.op.also_reads()))
            states: dict[StateKey, Any] = {}
            plan = Plan(graph, self._table.schema, states)
            rows = self._read(plan.selected_inputs.names)
            while steps := ready_steps(plan):
                for step in steps:
                    if not isinstance(op := step.op, FittedOp):
                        return None
                    given = values_of_whole({each.name: each for each in step.inputs}, rows, NO_STATES)
                    states[step.key] = op.finish(op.merge(op.summarise(given)), step.input_schema)
                plan = Plan(graph, self._table.schema, states)
            found = outputs_of_whole(plan, rows, plan.output_schema.names).to_arrow(plan.output_schema)
            return found if found.num_rows else None
        return None

    def _read(self, names: list[str]) -> Table:
        source = self._table.source
        total = source.num_rows
        stride = max(_ROWS_PER_RUN, -(-total // _RUNS))
        runs = (range(start, min(start + _ROWS_PER_RUN, total)) for start in range(0, total, stride))
        spans = [span for run in runs for span in source.spans(run)]
        if missing := [name for name in names if name not in self._columns]:
            self._columns |= source.read(spans, missing, CPU).columns
        return Table({name: self._columns[name] for name in names}, sum(span.rows for span in spans), CPU)


@dataclass(frozen=True, eq=False)
class _Inputs(JointOp):
    """The op whose outputs are its columns and the `others`."""

    others: Node | Unit

    def also_reads(self) -> Node | Unit:
        return self.others

    def describe(self, inputs: Schema, state: None) -> Schema:
        return inputs

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return inputs.columns


def with_real_types(graph: Node, table: LazyTable) -> Node:
    """The graph with a dtype for each LambdaOp whose results do not fit the type that made-up rows gave."""
    sample, retyped = Sample(table), []

    def change(node: Node) -> Node:
        if not (isinstance(node, Apply) and isinstance(op := node.op, LambdaOp) and op.dtype is None):
            return node
        if (rows := sample.inputs_of(node)) is None:
            return node
        names = [value.name for value in Resolution(node, table.schema).values_at(node)]
        if not (found := op.types_on(rows, names, only_misfits=True)):
            return node
        retyped.append(node)
        return replace(node, op=replace(op, dtype=found))

    if not any(isinstance(node, Apply) and isinstance(node.op, LambdaOp) for node in in_order(graph)):
        return graph
    changed = rewritten(graph, change)
    return changed if retyped else graph
