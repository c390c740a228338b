"""Names that have moved, for modules that still import them from here."""

from headrace.tasks.ranking import count_positives

__all__ = ["count_positives"]
