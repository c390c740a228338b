"""The former name of a module."""

from headrace.workflow.graph_text import op_text, workflow_text

__all__ = ["op_text", "workflow_text"]
