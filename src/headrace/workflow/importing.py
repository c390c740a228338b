"""The former name of a module."""

from headrace.workflow.merlin_import import import_states

__all__ = ["import_states"]
