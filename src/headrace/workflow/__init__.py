"""Graphs of ops: fitting, applying, saving and loading them."""

from headrace.workflow.workflow import Workflow

__all__ = ["Workflow"]
