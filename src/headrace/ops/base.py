"""The contract between ops and the workflow.

An op is a frozen dataclass of its arguments. The workflow cuts its input into units, by default one
column each, and fits and applies every unit on its own: so it can skip the unused ones and run the
rest side by side. An op sees tables on some device, and never a thread, a file or a scheduler.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.ops.graph import Apply, Columns, Node, as_node
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Table
from headrace.table.dtypes import is_numeric

State = TypeVar("State")
Unit = tuple[str, ...]


class Op(ABC):
    keeps_values: ClassVar[bool] = False
    """Whether each output is its input of the same name, with only the schema changed."""

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        """Which columns must be seen together. A column outside any nested list is a group of one."""
        return [(name,) for group in groups for name in group]

    @abstractmethod
    def describe(self, inputs: Schema, state: Any) -> Schema:
        """The outputs of one unit. It refuses unfit inputs. `state` is None until the unit is fitted."""

    @abstractmethod
    def apply(self, inputs: Table, state: Any) -> dict[str, Column]: ...

    def __rrshift__(self, columns: Columns) -> Node:
        return Apply(as_node(columns), self)

    def _require_numbers(self, column: ColumnSchema) -> None:
        if not is_numeric(column.value_dtype):
            raise HeadraceError(
                f"{type(self).__name__} needs numbers, but column {column.name!r} is {column.dtype}. "
                "Give it a numeric type with Dataset(..., dtypes=...), or use Categorify on it."
            )


class FittedOp(Op, Generic[State]):
    """An op with statistics. Summaries are tables, so they can be measured, sent and stored."""

    @abstractmethod
    def summarise(self, inputs: Table) -> Table:
        """The statistics of one chunk, which may be empty."""

    @abstractmethod
    def merge(self, summaries: Table) -> Table:
        """One summary from several that stand end to end. It runs at least once before `finish`."""

    @abstractmethod
    def finish(self, summary: Table, inputs: Schema) -> State: ...

    @abstractmethod
    def save_state(self, state: State) -> pa.Table: ...

    @abstractmethod
    def load_state(self, saved: pa.Table) -> State: ...
