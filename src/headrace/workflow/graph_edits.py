"""Copies of a graph in which some nodes are replaced. The graph itself never changes."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from headrace.ops.graph import Apply, Node, Select, in_order


def rewritten(graph: Node, change: Callable[[Node], Node]) -> Node:
    """The graph with `change(node)` in place of each node, whose parents have been changed already."""
    return rewritten_nodes(graph, lambda node, original: change(node))[graph]


def rewritten_nodes(graph: Node, change: Callable[[Node, Node], Node]) -> dict[Node, Node]:
    """What takes the place of each node in the `rewritten` graph. `change` also gets the node as it was."""
    made: dict[Node, Node] = {}

    def relinked(holder: Any) -> Any:
        links: dict[str, Any] = {}
        for field in fields(holder):
            value = getattr(holder, field.name)
            if isinstance(value, Node):
                links[field.name] = made[value]
            elif isinstance(value, tuple) and value and isinstance(value[0], Node):
                links[field.name] = tuple(made[each] for each in value)
        if isinstance(holder, Apply) and isinstance(holder.op.also_reads(), Node):
            links["op"] = relinked(holder.op)
        return replace(holder, **links)

    for node in in_order(graph):
        made[node] = change(relinked(node), node)
    return made


def reading_from(source: Node, graph: Node) -> Node:
    """The graph with the columns of `source` in place of the workflow's input."""

    def change(node: Node) -> Node:
        return replace(node, parent=source) if isinstance(node, Select) and node.parent is None else node

    return rewritten(graph, change)
