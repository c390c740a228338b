"""The mixin of fitted ops that do not always need a fit."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from headrace.ops.base import FittedOp, State


class MayBeGiven(FittedOp[State]):
    """A fitted op whose state may come from its arguments, or from a workflow that Merlin saved."""

    @abstractmethod
    def given_state(self, imported: Mapping[str, Any]) -> State | None:
        """The state, or None if it must be fitted. `imported` has the vocabularies from Merlin, by name."""
