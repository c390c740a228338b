"""Names that have moved, for modules that still import them from here."""

from headrace.tasks.next_item import Amount, default_arguments

__all__ = ["Amount", "default_arguments"]
