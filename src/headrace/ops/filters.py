"""Ops that drop rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.buffers import upload
from headrace.ops.base import RowOp, Unit
from headrace.ops.calculation import calculate, result_type
from headrace.ops.conversion import numbers_of, zero_where_missing
from headrace.ops.expressions import Expression
from headrace.ops.functions import as_pandas
from headrace.ops.mixins.user_code import RunsUserCode
from headrace.schema import Schema
from headrace.table import Column, Numbers, Opaque, Table
from headrace.table.ordering import present_rows


class _Dropping(RowOp):
    """An op that keeps the rows for which `repeats` is true."""

    def describe(self, inputs: Schema, state: None) -> Schema:
        return inputs.select(self.binding.columns)

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        rows = self.repeats(inputs).nonzero().view(-1)
        return {name: column.take(rows) for name, column in inputs.columns.items()}


@dataclass(frozen=True)
class Dropna(_Dropping):
    """Drop the rows with a null or NaN in any column. A null inside a list does not count."""

    def repeats(self, inputs: Table) -> Tensor:
        keep = torch.ones(inputs.num_rows, dtype=torch.bool, device=inputs.device)
        for column in inputs.columns.values():
            if isinstance(column, Opaque):
                keep &= upload(column.array.is_valid().to_numpy(zero_copy_only=False), inputs.device)
            elif (present := present_rows(column)) is not None:
                keep &= present
        return keep


@dataclass(frozen=True, eq=False)
class Filter(_Dropping, RunsUserCode):
    """Keep the rows where an expression, such as `hr.col("length") >= 2`, is true and not null.

    `f` may also be a function, which runs on the host. It gets some rows as a pandas frame, and returns
    those to keep or a boolean for each.

    >>> from headrace import Workflow, col
    >>> rows = pa.table({"x": [1, None, 3]})
    >>> Workflow(["x"] >> Filter(col("x") > 1)).transform(rows).to_pydict()
    {'x': [3]}
    """

    f: Expression | Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not isinstance(self.f, Expression) and not callable(self.f):
            raise HeadraceError(
                f"Filter needs an expression such as hr.col('x') > 0, or a function, not {self.f!r}."
            )

    def also_reads(self) -> Unit:
        return self.f.columns if isinstance(self.f, Expression) else ()

    def deciding(self, inputs: Unit) -> Unit:
        return self.also_reads() or inputs

    def describe(self, inputs: Schema, state: None) -> Schema:
        if isinstance(self.f, Expression) and (dtype := result_type(self.f, inputs)) not in (
            pa.bool_(),
            pa.null(),
        ):
            raise HeadraceError(
                f"Filter needs true or false for each row, but {self.f} is {dtype}. Compare it with a value."
            )
        return super().describe(inputs, state)

    def repeats(self, inputs: Table) -> Tensor:
        if isinstance(self.f, Expression):
            keep = numbers_of(calculate(self.f, inputs))
            return zero_where_missing(keep.values, keep.valid)
        own = inputs.select(self.binding.columns)
        flags = self._called(own)
        self._warn_if_chunk_matters(
            own,
            lambda rows: {"keep": Numbers(pa.bool_(), self._called(rows))},
            getattr(self.f, "__name__", None),
        )
        return flags

    def _called(self, inputs: Table) -> Tensor:
        assert callable(self.f)
        frame = as_pandas(inputs)
        # A function need not cope with a frame without rows.
        flags = _kept(frame, self.f(frame.copy())) if inputs.num_rows else np.zeros(0, bool)
        return upload(flags, inputs.device)


def _kept(frame: Any, result: Any) -> Any:
    if isinstance(result, type(frame)):
        flags = frame.index.isin(result.index)
        shared = [name for name in frame.columns if name in result.columns]
        # Rows that were renumbered, reordered or edited cannot be told by their index.
        if frame.loc[flags, shared].equals(result[shared]):
            return flags
    elif getattr(result, "shape", None) == (len(frame),) and result.dtype.kind == "b":
        if not hasattr(result, "index"):
            return result
        if result.index.equals(frame.index):
            return result.to_numpy(bool, na_value=False)
    raise HeadraceError(
        "Filter's function must return a boolean for each row, or some of the frame's rows with their "
        "order, index and values unchanged, such as `df[df['x'] > 0]`."
    )
