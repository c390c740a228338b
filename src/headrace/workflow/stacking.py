"""The former name of a module."""

from headrace.workflow.fusion import MAX_FUSED_ROWS as MAX_ROWS
from headrace.workflow.fusion import FusedPlan as StackedPlan

__all__ = ["MAX_ROWS", "StackedPlan"]
