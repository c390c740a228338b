"""Names that have moved, for modules that still import them from here."""

from headrace.tasks.next_item import TopItems

__all__ = ["TopItems"]
