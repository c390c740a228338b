"""The former name of a module."""

from headrace.workflow.fitting import refuse_new_statistics, states_to_extend

__all__ = ["refuse_new_statistics", "states_to_extend"]
