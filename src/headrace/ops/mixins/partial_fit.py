"""The mixins of fitted ops that `Workflow.partial_fit` can add data to."""

from abc import abstractmethod
from typing import NamedTuple

import pyarrow as pa
import torch

from headrace.ops.base import FittedOp, State
from headrace.ops.mixins.spilling import Spillable
from headrace.runtime.memory import Budget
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


class SpillSpace(NamedTuple):
    """Where work on a large table runs, and the bytes of the resulting state that may stay in memory."""

    device: torch.device
    budget: Budget
    room: int


class ExtendableOnDisk(Extendable[State], Spillable[State]):
    """An Extendable op that can also extend statistics which are larger than memory."""

    @abstractmethod
    def is_on_disk(self, state: State) -> bool:
        """Whether any of the state lies in spill files."""

    @abstractmethod
    def extend_large(self, state: State, summary: pa.Table, inputs: Schema, space: SpillSpace) -> State:
        """`extend`, if the state or the summary is on disk. In the latter case `summary` is mapped."""
