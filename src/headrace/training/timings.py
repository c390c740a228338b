"""Names that have moved, for modules that still import them from here."""

from headrace.training.loop import Timings

__all__ = ["Timings"]
