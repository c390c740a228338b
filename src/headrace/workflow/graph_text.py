"""A workflow as text: a numbered line for each node, and under it what was fitted."""

from collections.abc import Mapping, Sized
from typing import Any

import pyarrow as pa

from headrace.ops.base import Op, StatefulOp
from headrace.ops.graph import Apply, Join, Node, Select, Tagged, in_order
from headrace.ops.summaries import SummaryOp
from headrace.schema import Schema
from headrace.workflow.plan import IMPORTED, StateKey


def workflow_text(graph: Node, inputs: Schema | None, states: Mapping[StateKey, Any]) -> str:
    nodes = in_order(graph)
    labels = {node: f"#{place}" for place, node in enumerate(nodes)}
    lines = [f"Workflow ({'not fitted' if inputs is None else 'fitted'})"]
    for place, node in enumerate(nodes):
        lines.append(f"  {labels[node]} = {node_text(node, labels)}")
        if isinstance(node, Apply) and isinstance(node.op, StatefulOp):
            fitted = [(unit, state) for (at, unit), state in states.items() if at == place]
            lines += [f"         {', '.join(unit)}: {_state_text(node.op, state)}" for unit, state in fitted]
    imported = [f"{unit[0]} ({len(state):,})" for (place, unit), state in states.items() if place == IMPORTED]
    return "\n".join(lines + ([f"  Vocabularies from Merlin: {', '.join(imported)}"] if imported else []))


def op_text(op: Op, labels: Mapping[Node, str] | None = None) -> str:
    """The op with the arguments that differ from their defaults. It is the same in every process."""
    shown = [
        f"{field.name}={_argument_text(value, labels or {})}"
        for field in op.arguments()
        if not _is_default(value := getattr(op, field.name), field.default)
    ]
    return f"{type(op).__name__}({', '.join(shown)})"


def _is_default(value: object, default: object) -> bool:
    if isinstance(value, pa.DataType):
        return isinstance(default, str) and bool(value == pa.type_for_alias(default))
    if isinstance(value, tuple | dict) and not value:
        return True
    return type(value) is type(default) and value == default


def _argument_text(value: Any, labels: Mapping[Node, str]) -> str:
    if isinstance(value, Node):
        return labels.get(value, "<columns>")
    if isinstance(value, pa.Table):
        return f"<{value.num_rows:,} rows>"
    if isinstance(value, dict) and any(isinstance(each, pa.Table) for each in value.values()):
        return (
            "{" + ", ".join(f"{name!r}: {_argument_text(each, labels)}" for name, each in value.items()) + "}"
        )
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return str(value) if isinstance(value, pa.DataType) else repr(value)


def node_text(node: Node, labels: Mapping[Node, str]) -> str:
    parents = [labels[parent] for parent in node.parents]
    if isinstance(node, Select):
        choices = (f"tag {each.tag!r}" if isinstance(each, Tagged) else repr(each) for each in node.choices)
        return f"{''.join(parents)}[{', '.join(choices)}]"
    if isinstance(node, Apply):
        return f"{parents[0]} >> {op_text(node.op, labels)}"
    return (" + " if isinstance(node, Join) else " - ").join(parents)


def _state_text(op: Op, state: Any) -> str:
    if isinstance(state, Sized):
        return f"{len(state):,} values"
    if not hasattr(state, "__dict__"):
        return str(state)
    findings = op.findings(state) if isinstance(op, SummaryOp) else vars(state)
    return ", ".join(
        f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in findings.items()
    )
