"""The base classes of ops: the contract between an op and the workflow.

An op is a frozen dataclass of its arguments. It sees tables on some device, and never a thread, a file or
a scheduler. The workflow cuts an op's input into units, by default one column each. It fits and applies
each unit on its own, so it can skip the unused ones and run the others in parallel.

- An `Op` gives a value for each row of a chunk. It needs `describe` and `apply`.
- A `FittedOp` has statistics, and also needs `summarise`, `merge` and `finish`.
- A `RowOp` drops or repeats rows, and a `KeyedOp` is given all the rows of a key together.
- A `TemporalOp`, in `ops.temporal`, looks at the earlier events of each row's key.

Optional abilities, such as spilling and fusing, are in `ops.mixins`.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import Field, fields, is_dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.ops.graph import Applicable
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Numbers, Table
from headrace.table.dtypes import is_numeric, is_opaque

State = TypeVar("State")
AnyOp = TypeVar("AnyOp", bound="Op")
Unit = tuple[str, ...]
"""The names of the columns that an op must see together."""

ROW_NUMBER = "\0row"
"""The name of the input that a `NumberedOp` gets: each row's position in the whole dataset."""


class Binding(NamedTuple):
    """The place of one copy of an op in a plan.

    Its unit is `columns`, which is unit `number` of the op's `total`. `others` are what it `also_reads`.
    """

    columns: Unit = ()
    dtypes: tuple[pa.DataType, ...] = ()
    """The types of the values in `columns`, as the schema has them."""
    others: Unit = ()
    number: int = 0
    total: int = 1
    on_fitted_rows: bool = False
    """Whether the rows are the very ones that the workflow is fitted on."""


class Producer(NamedTuple):
    """The op that computed a column, with its state. Both are None for a column of the input."""

    op: Op | None = None
    state: Any = None


class Op(Applicable, ABC):
    """A transformation of columns. A subclass needs only `describe` and `apply`."""

    keeps_values: ClassVar[bool] = False
    """Whether each output is its input of the same name, with only the schema changed."""
    binding = Binding()
    _producer = Producer()
    """What computed the unit's first column. Ops in between that keep the values do not count."""

    @abstractmethod
    def describe(self, inputs: Schema, state: Any) -> Schema:
        """The output columns of one unit. It refuses unsuitable inputs. `state` is None until fitted."""

    @abstractmethod
    def apply(self, inputs: Table, state: Any) -> dict[str, Column]:
        """The outputs of one unit for one chunk, which may be empty."""

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        """Which columns must be seen together. A column outside any nested list is a group of one."""
        return [(name,) for group in groups for name in group]

    def sources(self, output: str, inputs: Unit) -> Unit:
        """The inputs behind one output. `apply` may be given only those of the outputs in use."""
        return inputs

    def origin(self, output: str) -> str | None:
        """The input whose values an output holds unchanged, if there is one."""
        return output if self.keeps_values else None

    def arguments(self) -> list[Field[Any]]:
        """The dataclass fields, which are saved and printed."""
        subject: Any = self
        return list(fields(subject)) if is_dataclass(subject) else []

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


class StatefulOp(Op, Generic[State]):
    """An op that a fit gives a state. One that is an Arrow table needs no code to be saved and loaded."""

    def save_state(self, state: State) -> pa.Table:
        if not isinstance(state, pa.Table):
            raise HeadraceError(
                f"{type(self).__name__} cannot be saved, because its state is a {type(state).__name__}. "
                "Return an Arrow table from finish, or write save_state and load_state."
            )
        return state

    def load_state(self, saved: pa.Table) -> State:
        return cast(State, saved)


class FittedOp(StatefulOp[State]):
    """An op with statistics, in four steps: `summarise`, `merge`, `finish` and `apply`.

    A summary is a table, so that an executor can measure, send and store it. The result must not depend on
    how the rows are cut into chunks.
    """

    @abstractmethod
    def summarise(self, inputs: Table) -> Table:
        """The statistics of one chunk, which may be empty."""

    @abstractmethod
    def merge(self, summaries: Table) -> Table:
        """One summary from several that are concatenated. It runs at least once before `finish`."""

    @abstractmethod
    def finish(self, summary: Table, inputs: Schema) -> State:
        """The state that `apply` gets, from the summary of all rows. It is never None, and never changes."""


class JointOp(Op):
    """An op that sees all of its columns as one unit."""

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        return [tuple(dict.fromkeys(name for group in groups for name in group))]


class AddsColumns(JointOp):
    """An op whose inputs pass by it as the very same columns. It describes only those that it adds."""


class RowOp(JointOp):
    """An op that keeps, drops or repeats each row, in order. `apply` returns at least one column."""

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
    """An op whose `apply` gets all the rows of some keys, in the dataset's order.

    If it changes the rows, it returns its keys too, in ascending order.
    """

    @abstractmethod
    def keys(self) -> Unit:
        """The columns of the key."""


class NumberedOp(Op):
    """An op that also gets the column ROW_NUMBER."""


class RowNumbers(Op):
    """The op that computes ROW_NUMBER for a table that holds the whole dataset."""

    def describe(self, inputs: Schema, state: None) -> Schema:
        return Schema([ColumnSchema(ROW_NUMBER, pa.int64())])

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return {ROW_NUMBER: Numbers(pa.int64(), torch.arange(inputs.num_rows, device=inputs.device))}


def bound(op: AnyOp, binding: Binding, producer: Producer) -> AnyOp:
    """A copy of the op for one unit of a plan."""
    copied = copy.copy(op)
    copied._settle("binding", binding)
    copied._settle("_producer", producer)
    return copied
