"""Parts of a fitted graph that keep its statistics: a Subgraph, or all that does without some inputs."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from headrace import ops
from headrace.compat.merlin.dag import SUBGRAPH
from headrace.compat.nvtabular.adapting import names_at, with_known_settings
from headrace.errors import HeadraceError
from headrace.ops.graph import Apply, Drop, Node, Select, in_order
from headrace.schema import Schema
from headrace.workflow.fitted_graph import FittedGraph
from headrace.workflow.graph_edits import rewritten_nodes
from headrace.workflow.plan import IMPORTED, Plan, Resolution, values_behind


def subgraphs_of(graph: Node) -> dict[str, Node]:
    ends = (
        node for node in in_order(graph) if isinstance(node, Apply) and type(node.op) is ops.AddProperties
    )
    return {node.op.properties[SUBGRAPH]: node for node in ends if SUBGRAPH in node.op.properties}


def up_to(fitted: FittedGraph, inputs: Schema, node: Node) -> FittedGraph:
    states = _with_graph(fitted, node, {each: each for each in in_order(node)}).states
    selected = Plan(node, inputs, states).selected_inputs
    return FittedGraph(node, selected, states, fitted.text_settings, fitted.captured)


def without_inputs(
    fitted: FittedGraph, inputs: Schema, removed: Collection[str], outputs: Collection[str]
) -> FittedGraph:
    """The graph without these outputs and those that need the `removed` inputs.

    It ends by dropping those inputs, so a save records them.
    """
    made: dict[Node, Node] = {}

    def needing(node: Node) -> list[str]:
        values = Resolution(node, inputs, _with_graph(fitted, node, made).states).values_at(node)
        return [
            value.name
            for value in values
            if any(each.step is None and each.name in removed for each in values_behind([value]))
        ]

    def change(node: Node, original: Node) -> Node:
        if isinstance(node, Select):
            left = names_at(node.parent, inputs)
            kept = (each for each in node.choices if not isinstance(each, str) or each in left)
            node = replace(node, choices=tuple(kept))
        elif isinstance(node, Apply) and isinstance(node.op, ops.Filter | ops.Dropna):
            # These read all their columns, so every output would need the removed ones.
            node = replace(node, parent=node.parent - needing(node.parent))
        elif isinstance(node, Apply):
            if isinstance(others := node.op.also_reads(), Node) and not names_at(others, inputs):
                raise HeadraceError(
                    f"{type(node.op).__name__} reads one of {sorted(removed)} after a Filter or Dropna, so "
                    "it cannot be removed. Change the rows after that op."
                )
            node = with_known_settings(node, inputs, warn=False)
        made[original] = node
        return node

    graph = rewritten_nodes(fitted.graph, change)[fitted.graph]
    kept = graph - list(dict.fromkeys([*needing(graph), *outputs]))
    pruned = _with_graph(fitted, Drop(kept, Select(None, tuple(removed))), made)
    pruned.plan_for(inputs)  # It refuses a graph that is left without outputs.
    return pruned


def removed_inputs(fitted: FittedGraph, inputs: Schema) -> list[str]:
    last = fitted.graph
    if not (isinstance(last, Drop) and isinstance(last.dropped, Select) and last.dropped.parent is None):
        return []
    plan = fitted.plan_for(inputs)
    needed = plan.needs(plan.output_schema.names)
    return [name for name in inputs.names if name in last.dropped.choices and name not in needed]


def _with_graph(fitted: FittedGraph, graph: Node, made: Mapping[Node, Node]) -> FittedGraph:
    """Each state moves to the place that its node has in the new graph, if it has one."""
    old, places = in_order(fitted.graph), {node: place for place, node in enumerate(in_order(graph))}
    moved = {place: places[made[node]] for place, node in enumerate(old) if made.get(node) in places}
    moved[IMPORTED] = IMPORTED
    states = {(moved[place], unit): state for (place, unit), state in fitted.states.items() if place in moved}
    return FittedGraph(graph, fitted.inputs, states, fitted.text_settings, fitted.captured)
