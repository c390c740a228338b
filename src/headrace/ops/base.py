"""The contract between ops and the workflow.

An op is a frozen dataclass of its arguments. The workflow cuts its input into units, by default one
column each, and fits and applies every unit on its own: so it can skip the unused ones and run the
rest side by side. An op sees tables on some device, and never a thread, a file or a scheduler.

A plain `Op` gives a value for each row of a chunk. A `RowOp` drops or repeats rows, and a `KeyedOp`
is shown all the rows of a key together.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import Field, fields, is_dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.execution.large_table import LargeTable
from headrace.ops.graph import Apply, Columns, Node, as_node
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Numbers, Table
from headrace.table.dtypes import is_numeric, is_opaque

State = TypeVar("State")
Unit = tuple[str, ...]


ROW_NUMBER = "\0row"
"""The name of the input that an op with `numbers_rows` gets: each row's place in the whole dataset."""


class Binding(NamedTuple):
    """Where one copy of an op stands: its unit, which is `number` of `total`, and what it `also_reads`."""

    columns: Unit = ()
    dtypes: tuple[pa.DataType, ...] = ()
    """The types of the values in `columns`, as the schema has them."""
    others: Unit = ()
    number: int = 0
    total: int = 1
    on_fitted_rows: bool = False
    """Whether the rows are the very ones that the workflow is fitted on."""


class Op(ABC):
    keeps_values: ClassVar[bool] = False
    """Whether each output is its input of the same name, with only the schema changed."""
    numbers_rows: ClassVar[bool] = False
    binding = Binding()

    @property
    def changes_rows(self) -> bool:
        return False

    def also_reads(self) -> Node | Unit:
        """Columns that every unit gets besides its own, such as a key or a target."""
        return ()

    def sources(self, output: str, inputs: Unit) -> Unit:
        """The inputs behind one output. `apply` may be given only those of the outputs in use."""
        return inputs

    def origin(self, output: str) -> str | None:
        """The input whose values an output holds unchanged, if there is one."""
        return output if self.keeps_values else None

    def arguments(self) -> list[Field[Any]]:
        subject: Any = self
        return list(fields(subject)) if is_dataclass(subject) else []

    def bound(self, binding: Binding) -> Self:
        op = copy.copy(self)
        op._settle("binding", binding)
        return op

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        """Which columns must be seen together. A column outside any nested list is a group of one."""
        return [(name,) for group in groups for name in group]

    @abstractmethod
    def describe(self, inputs: Schema, state: Any) -> Schema:
        """The outputs of one unit. It refuses unfit inputs. `state` is None until the unit is fitted."""

    @abstractmethod
    def apply(self, inputs: Table, state: Any) -> dict[str, Column]: ...

    def fusion_key(self, state: Any) -> Hashable | None:
        """Not None if `apply` maps each value of one column on its own, to a column of the same name.

        For a few rows, the op's flat columns that have one type and fusion_key then stand end to end as
        one, and `apply` runs once with their `stacked_state`.
        """
        return None

    def stacked_state(self, states: Sequence[Any]) -> Any:
        return None

    def __rrshift__(self, columns: Columns) -> Node:
        return Apply(as_node(columns), self)

    def _settle(self, attribute: str, value: object) -> None:
        """Store an argument in its checked form, although the op is frozen."""
        object.__setattr__(self, attribute, value)

    def _require_readable(self, column: ColumnSchema, *, lists: bool = True) -> None:
        if is_opaque(column.dtype) or (column.is_list and not lists):
            kinds = "numbers, text or times" + (", or lists of those" if lists else ", one in each row")
            raise HeadraceError(
                f"{type(self).__name__} cannot use column {column.name!r}, which is {column.dtype}. "
                f"Give it {kinds}."
            )

    def _require_numbers(self, column: ColumnSchema) -> None:
        if not is_numeric(column.value_dtype):
            raise HeadraceError(
                f"{type(self).__name__} needs numbers, but column {column.name!r} is {column.dtype}. "
                "Give it a numeric type with Dataset(..., dtypes=...), or use Categorify on it."
            )


class JointOp(Op):
    """An op that sees all of its columns as one unit."""

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        return [tuple(dict.fromkeys(name for group in groups for name in group))]


class RowOp(JointOp):
    """Keeps, drops or repeats each row on its own, in order. `apply` returns at least one column."""

    keeps_values = True

    @property
    def changes_rows(self) -> bool:
        return True

    def deciding(self, inputs: Unit) -> Unit:
        """The columns that `repeats` reads."""
        return inputs

    @abstractmethod
    def repeats(self, inputs: Table) -> torch.Tensor:
        """How many rows `apply` makes of each row."""

    def sources(self, output: str, inputs: Unit) -> Unit:
        return self.deciding(inputs) + ((output,) if output in inputs else ())


class KeyedOp(JointOp):
    """`apply` gets every row of the keys that it is shown, in the dataset's order.

    If it changes the rows, it returns its keys too, in ascending order.
    """

    @abstractmethod
    def keys(self) -> Unit: ...


class RowNumbers(Op):
    """The step behind ROW_NUMBER. Applied to a table, it takes that for the whole dataset."""

    def describe(self, inputs: Schema, state: None) -> Schema:
        return Schema([ColumnSchema(ROW_NUMBER, pa.int64())])

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return {ROW_NUMBER: Numbers(pa.int64(), torch.arange(inputs.num_rows, device=inputs.device))}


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

    def summary_keys(self, summary: Table) -> Unit:
        """The columns by which `merge` joins rows, if the op has `finish_large`. Then summaries may spill."""
        return ()

    def finish_large(self, summary: LargeTable, inputs: Schema, room: int) -> State:
        """`finish` for a summary that does not fit in memory. The state may keep `room` bytes of it there."""
        raise TypeError(f"{type(self).__name__} has no summary_keys")

    def load_large(self, saved: LargeTable, described: pa.Schema, room: int) -> State:
        """Likewise `load_state`. `described` is the saved table's schema, with its metadata."""
        raise TypeError(f"{type(self).__name__} has no summary_keys")

    @property
    def can_spill(self) -> bool:
        return type(self).summary_keys is not FittedOp.summary_keys

    def too_large_to_extend(self) -> HeadraceError:
        return HeadraceError(
            f"partial_fit cannot extend {type(self).__name__} of {list(self.binding.columns)}: "
            "its statistics do not fit the memory budget. Use fit on all of the data, or raise memory_limit."
        )

    def given_state(self, imported: Mapping[str, Any]) -> State | None:
        """A state that takes no fitting. `imported` has the vocabularies from Merlin, by name."""
        return None

    @property
    def fits_units_together(self) -> bool:
        """Whether the states of all its units must pass through `finish_together` before they are used."""
        return False

    def finish_together(self, units: Sequence[tuple[Self, State]]) -> list[State]:
        return [state for _, state in units]

    @abstractmethod
    def extend(self, state: State, summary: Table, inputs: Schema) -> State:
        """A new state from an earlier one, which stays as it is, and the merged summary of more data."""

    def can_extend(self, state: State) -> bool:
        """False if the state is fixed. It raises if the state should follow the data but cannot."""
        return True

    def extending_changes_values(self, state: State) -> bool:
        """Whether rows that it was fitted on may give other outputs after `extend`."""
        return not self.keeps_values

    @abstractmethod
    def save_state(self, state: State) -> pa.Table: ...

    @abstractmethod
    def load_state(self, saved: pa.Table) -> State: ...
