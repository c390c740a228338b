"""Names that have moved, for modules that still import them from here."""

from headrace.tasks.family import Scorer
from headrace.tasks.ranking import Probabilities

__all__ = ["Probabilities", "Scorer"]
