"""The mixin of ops whose columns can be transformed in one call, which speeds up a few rows."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, Self

from headrace.ops.base import Op, Unit


class Fusable(Op):
    """An op that maps each value of one column on its own, to a column of the same name.

    For a few rows, its flat columns that have the same type and `fusion_key` are concatenated, and `apply`
    runs once on them with their `fused_state`.
    """

    fused_columns: Unit = ()
    """The names of the concatenated columns, for messages."""

    def fused(self, columns: Unit) -> Self:
        op = copy.copy(self)
        op._settle("fused_columns", columns)
        return op

    def fusion_key(self, state: Any) -> Hashable | None:
        """Equal for the columns that may be fused, or None if this one may not."""
        return ()

    def fused_state(self, states: Sequence[Any]) -> Any:
        """The state for the concatenated columns, which are equally long and have these states."""
        return None
