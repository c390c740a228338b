"""Names that have moved, for modules that still import them from here."""

from headrace.tasks.family import Task

__all__ = ["Task"]
