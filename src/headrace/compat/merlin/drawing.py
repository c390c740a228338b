"""The picture of a graph, which `node.graph` gives."""

import json
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from headrace.errors import HeadraceError
from headrace.ops.graph import Node, in_order
from headrace.workflow.graph_text import node_text


class Drawing:
    """A graph as text, and in Graphviz's language as `source`. With `graphviz`, a notebook draws it."""

    def __init__(self, last: Node) -> None:
        self._labels = {node: f"#{place}" for place, node in enumerate(in_order(last))}
        self._lines = {
            node: f"{label} = {node_text(node, self._labels)}" for node, label in self._labels.items()
        }

    def __repr__(self) -> str:
        return "\n".join(self._lines.values())

    @property
    def source(self) -> str:
        lines = []
        for node, label in self._labels.items():
            lines.append(f'"{label}" [shape=box label={json.dumps(self._lines[node], ensure_ascii=False)}]')
            lines += [f'"{self._labels[parent]}" -> "{label}"' for parent in node.parents]
        return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    def render(self, *arguments: Any, **keywords: Any) -> Any:
        """Write a picture, with the arguments of `graphviz.Source.render`."""
        if not find_spec("graphviz"):
            raise HeadraceError(
                "A picture needs the package graphviz. Install it, or print the graph as text."
            )
        return import_module("graphviz").Source(self.source).render(*arguments, **keywords)

    def _repr_svg_(self) -> str | None:
        if not find_spec("graphviz"):
            return None
        return str(import_module("graphviz").Source(self.source).pipe(format="svg", encoding="utf-8"))
