"""The mixin of fitted ops that `Workflow.partial_fit` can add data to."""

from abc import abstractmethod

from headrace.errors import HeadraceError
from headrace.ops.base import FittedOp, Op, State
from headrace.schema import Schema
from headrace.table import Table


class Extendable(FittedOp[State]):
    """A fitted op that can update its state from the summary of more data."""

    @abstractmethod
    def extend(self, state: State, summary: Table, inputs: Schema) -> State:
        """A new state from an earlier one, which stays as it is, and the merged summary of more data."""

    def can_extend(self, state: State) -> bool:
        """False if the state is fixed. It raises if the state should follow the data but cannot."""
        return True

    def extending_changes_values(self, state: State) -> bool:
        """Whether rows that it was fitted on may give other outputs after `extend`."""
        return not self.keeps_values


def too_large_to_extend(op: Op) -> HeadraceError:
    return HeadraceError(
        f"partial_fit cannot extend {type(op).__name__} of {list(op.binding.columns)}: "
        "its statistics do not fit the memory budget. Use fit on all of the data, or raise memory_limit."
    )
