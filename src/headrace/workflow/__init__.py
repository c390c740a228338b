"""Graphs of ops: fitting, applying, saving and loading them."""

from headrace.workflow.workflow import Workflow, fitted_graph_of

__all__ = ["Workflow", "fitted_graph_of"]
