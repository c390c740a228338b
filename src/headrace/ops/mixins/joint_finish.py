"""The mixin of fitted ops whose columns have states that depend on one another."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from headrace.ops.base import FittedOp, State


class FinishedTogether(FittedOp[State]):
    """A fitted op that adjusts the states of all its units after `finish`, as for one shared id range."""

    @property
    @abstractmethod
    def fits_units_together(self) -> bool:
        """Whether its arguments call for that. All of its units are then fitted in the same pass."""

    @abstractmethod
    def finish_together(self, units: Sequence[tuple[Self, State]]) -> list[State]:
        """The final state of each unit, from the bound ops and their states in the order of the units."""
