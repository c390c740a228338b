"""Ops that compute several columns at once, with a user's function of a pandas frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.ops.arguments import columns_in, dtypes_in, names_in
from headrace.ops.base import JointOp, KeyedOp, Unit
from headrace.ops.functions import as_pandas, column_of_result
from headrace.ops.graph import Columns, Node
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.mixins.user_code import RunsUserCode
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Table
from headrace.table.arrow import from_arrow


@dataclass(frozen=True, eq=False)
class _OnFrames(JointOp):
    """What FrameOp and GroupedFrameOp share."""

    f: Callable[[Any], Any]
    dtypes: Mapping[str, Any]

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not callable(self.f):
            raise HeadraceError(f"{name} needs a function of a pandas frame, not {self.f!r}.")
        self._settle("dtypes", dtypes_in(f"{name}'s dtypes", self.dtypes))

    def describe(self, inputs: Schema, state: None) -> Schema:
        return Schema(
            replace(inputs[name], dtype=dtype, cardinality=None)
            if name in inputs
            else ColumnSchema(name, dtype)
            for name, dtype in self.dtypes.items()
        )

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        if not inputs.num_rows:
            return {name: from_arrow(pa.nulls(0, each), inputs.device) for name, each in self.dtypes.items()}
        result, outputs = self.f(as_pandas(inputs).copy()), {}
        culprit = f"{type(self).__name__}'s function"
        for name, dtype in self.dtypes.items():
            if not hasattr(result, "keys") or name not in result:
                raise HeadraceError(f"{culprit} gave no column {name!r}. Return a frame or dict that has it.")
            array = column_of_result(result[name], inputs.num_rows, culprit, name)
            try:
                outputs[name] = from_arrow(array.cast(dtype), inputs.device)
            except pa.ArrowException as error:
                raise HeadraceError(
                    f"{culprit} gave {array.type} for {name!r}, which does not fit the type {dtype}. "
                    "Declare a type that holds all its values."
                ) from error
        return outputs


@dataclass(frozen=True, eq=False)
class FrameOp(_OnFrames, RunsUserCode):
    """New columns from a function of all the op's columns, on the host. Derive is much faster.

    Args:
        f: It gets some rows as a pandas frame, and returns a frame or a dict with a value for each row. It
            must treat each row on its own: there is a warning if its result is found to depend on the chunk.
        dtypes: The outputs' names and types. One that is named like an input keeps that one's tags.
        dependency: More columns for the frame.

    >>> from headrace import Workflow
    >>> def halves(frame):
    ...     return frame["path"].str.extract("(?P<shop>.*)/(?P<item>.*)")
    >>> graph = ["path"] >> FrameOp(halves, {"shop": "string", "item": "int64"})
    >>> Workflow(graph).transform(pa.table({"path": ["north/7"]})).to_pydict()
    {'shop': ['north'], 'item': [7]}
    """

    dependency: "Columns | None" = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("dependency", columns_in("FrameOp's dependency", self.dependency))

    def also_reads(self) -> Node | Unit:
        assert isinstance(self.dependency, Node | tuple)
        return self.dependency

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        computed = super().apply
        outputs = computed(inputs, None)
        self._warn_if_chunk_matters(inputs, lambda rows: computed(rows, None))
        return outputs


@dataclass(frozen=True, eq=False)
class GroupedFrameOp(_OnFrames, KeyedOp, ReadsIds):
    """A FrameOp whose frame holds all the rows of some values of the key `by`, in the dataset's order.

    >>> from headrace import Workflow
    >>> def running(frame):
    ...     return {"total": frame.groupby("user")["price"].cumsum()}
    >>> graph = ["price"] >> GroupedFrameOp(running, {"total": "int64"}, by="user")
    >>> Workflow(graph).transform(pa.table({"user": [1, 2, 1], "price": [3, 4, 5]})).to_pydict()
    {'total': [3, 4, 8]}
    """

    _: KW_ONLY
    by: str | Sequence[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("by", names_in("GroupedFrameOp's by", self.by, required=True))

    def keys(self) -> Unit:
        return tuple(self.by)

    also_reads = id_columns = keys

    def describe(self, inputs: Schema, state: None) -> Schema:
        for name in self.keys():
            self._require_readable(inputs[name], lists=False)
        return super().describe(inputs, state)

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        # An exchange that spills adds a column of its own.
        return super().apply(inputs.select(dict.fromkeys((*self.binding.columns, *self.keys()))), state)
