"""Adding or changing the items of a ranking model, whose workflow joins an item table to each row."""

from dataclasses import replace

import pyarrow as pa
import torch

from headrace.inference.catalogue import Catalogue, checked_rows
from headrace.ops import JoinExternal
from headrace.ops.graph import Apply, Node, in_order
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.fitted_graph import FittedGraph
from headrace.workflow.graph_edits import rewritten
from headrace.workflow.workflow import with_states

_ORIGIN = "the table given to with_items"


def joins_items(workflow: Workflow, catalogue: Catalogue | None) -> bool:
    """Whether the workflow looks up the features of the catalogue's items."""
    return catalogue is not None and any(
        _is_join_on(catalogue.item, node) for node in in_order(fitted_graph_of(workflow).graph)
    )


def with_joined_items(
    workflow: Workflow, catalogue: Catalogue, table: pa.Table, device: torch.device
) -> tuple[Workflow, Catalogue]:
    """New copies of the two, in which the raw rows of `table` are added or replaced.

    No statistic changes, so a category that training never had is unseen. Text is encoded on `device`.
    """
    item, encoder, fitted = catalogue.item, catalogue.encoder, fitted_graph_of(workflow)
    given = checked_rows(table, item, catalogue.rows[item].type, _ORIGIN)
    catalogue, rows = catalogue.with_rows(given, _ORIGIN)
    if encoder is None or not rows.num_rows or set(encoder.names).isdisjoint(given.column_names):
        return workflow, catalogue
    features = encoder.inputs(rows, device, _ORIGIN).append_column(item, rows[item])

    def change(node: Node) -> Node:
        if not (isinstance(node, Apply) and _is_join_on(item, node)):
            return node
        joined = Catalogue(node.op.df_ext, item).with_rows(features, _ORIGIN)[0].rows
        return replace(node, op=JoinExternal(joined, on=item))

    changed = FittedGraph(
        rewritten(fitted.graph, change), fitted.inputs, fitted.states, fitted.text_settings, fitted.captured
    )
    return with_states(changed, {}), catalogue


def _is_join_on(key: str, node: Node) -> bool:
    return isinstance(node, Apply) and isinstance(node.op, JoinExternal) and list(node.op.on) == [key]
