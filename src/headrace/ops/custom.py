"""The public way to write an op: functions of tensors, which run on the data's device."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.ops.conversion import converted, numbers_of
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.ops.mixins.user_code import RunsUserCode
from headrace.ops.summaries import Summary, SummaryOp
from headrace.schema import Schema, as_dtype
from headrace.table import Column, Flat, Lists, Numbers, Table
from headrace.table.dtypes import is_numeric, is_time


class _OnTensors(RunsUserCode, ReadsNumbers):
    """What TensorOp and FittedTensorOp share."""

    dtype: ClassVar[Any] = "float32"
    """The type of the result."""

    def describe(self, inputs: Schema, state: Any) -> Schema:
        (column,) = inputs
        if not is_time(column.value_dtype):
            self._require_numbers(column)
        if not is_numeric(self._result_type):
            raise HeadraceError(f"{type(self).__name__}'s dtype is {self.dtype}. Use a type of numbers.")
        if pa.types.is_floating(self._result_type):
            return Schema([column.as_continuous(self._result_type)])
        return Schema([replace(column.with_value_dtype(self._result_type), cardinality=None)])

    @property
    def _result_type(self) -> pa.DataType:
        return as_dtype(self.dtype, f"{type(self).__name__}'s dtype")

    def _mapped(self, inputs: Table, function: Callable[[Tensor], Tensor]) -> dict[str, Column]:
        outputs = self._mapped_once(inputs, function)
        self._warn_if_chunk_matters(inputs, lambda rows: self._mapped_once(rows, function))
        return outputs

    def _mapped_once(self, inputs: Table, function: Callable[[Tensor], Tensor]) -> dict[str, Column]:
        ((name, column),) = inputs.columns.items()
        culprit = f"{type(self).__name__}.transform"

        def mapped(flat: Flat) -> Flat:
            values, present = _present_values(flat)
            results = function(values) if len(values) else values
            if not isinstance(results, Tensor) or (results.shape, results.device) != (
                values.shape,
                values.device,
            ):
                raise HeadraceError(f"{culprit} must return a tensor with the shape and device of its input.")
            refusal = f"{culprit} gave {name!r} a value outside {self._result_type}. Widen the op's dtype."
            numbers = converted(_widened(results), self._result_type, refusal)
            if present is None:
                return numbers
            valid = present if numbers.valid is None else present.masked_scatter(present, numbers.valid)
            return Numbers(
                numbers.dtype,
                numbers.values.new_zeros(len(flat)).masked_scatter_(present, numbers.values),
                valid,
            )

        return {name: column.expanded().map_values(mapped)}


class TensorOp(_OnTensors):
    """The base class of your own op on numbers. Subclass it as a frozen dataclass, and write `transform`.

    >>> from headrace import Workflow
    >>> class Half(TensorOp):
    ...     def transform(self, values):
    ...         return values / 2
    >>> Workflow(["x"] >> Half()).transform(pa.table({"x": [1, None, 4]})).to_pydict()
    {'x': [0.5, None, 2.0]}
    """

    @abstractmethod
    def transform(self, values: Tensor) -> Tensor:
        """A result for each of some values of one column. There is at least one, and none is null."""

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return self._mapped(inputs, self.transform)


class FittedTensorOp(_OnTensors, SummaryOp):
    """The base class of your own op with statistics for each column, which are named numbers or vectors.

    >>> from headrace import Workflow
    >>> class ShareOfTotal(FittedTensorOp):
    ...     def measure(self, values):
    ...         return {"total": values.sum()}
    ...
    ...     def combine(self, parts):
    ...         return {"total": parts["total"].sum()}
    ...
    ...     def transform(self, values, statistics):
    ...         return values / statistics["total"]
    >>> Workflow(["x"] >> ShareOfTotal()).fit_transform(pa.table({"x": [1, 3]})).to_pydict()
    {'x': [0.25, 0.75]}
    """

    @abstractmethod
    def measure(self, values: Tensor) -> dict[str, Tensor]:
        """The statistics of some values."""

    @abstractmethod
    def combine(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """One set of statistics from several, which are stacked along the first dimension."""

    @abstractmethod
    def transform(self, values: Tensor, statistics: dict[str, Tensor]) -> Tensor: ...

    def summarise(self, inputs: Table) -> Table:
        (column,) = inputs.columns.values()
        values, _ = _present_values(column.expanded().weighted_values()[0])
        # Without values, one made-up value shows the columns that the summary would have.
        summary = self._one_row(self.measure(values if len(values) else values.new_ones(1)), inputs.device)
        return summary if len(values) else summary.slice(0, 0)

    def merge(self, summaries: Table) -> Table:
        return (
            self._one_row(self.combine(_stacked(summaries)), summaries.device)
            if summaries.num_rows
            else summaries
        )

    def finish(self, summary: Table, inputs: Schema) -> Summary:
        if not summary.num_rows:
            raise HeadraceError(
                f"{type(self).__name__} found no values in column {inputs.names[0]!r}. Fit it on some."
            )
        return super().finish(summary, inputs)

    def conclude(self, summary: Table) -> dict[str, Any]:
        return {name: each.tolist() for name, each in _statistics(summary).items()}

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        statistics = state.prepared(inputs.device, _statistics)
        return self._mapped(inputs, lambda values: self.transform(values, statistics))

    def _one_row(self, statistics: dict[str, Any], device: torch.device) -> Table:
        columns: dict[str, Column] = {}
        for name, given in statistics.items():
            tensor = torch.as_tensor(
                given, dtype=torch.float64 if isinstance(given, float) else None, device=device
            )
            if tensor.ndim > 1:
                raise HeadraceError(
                    f"{type(self).__name__}'s statistic {name!r} has {tensor.ndim} dimensions. Flatten it."
                )
            numbers = _widened(tensor.reshape(-1))
            columns[name] = (
                Lists(torch.tensor([0, len(numbers)], device=device), numbers) if tensor.ndim else numbers
            )
        return Table(columns, 1, device)


def _present_values(flat: Flat) -> tuple[Tensor, Tensor | None]:
    """A copy of the values that are not null, which an op may change in place, and where they are."""
    values, present = numbers_of(flat).values, flat.present()
    return values.clone() if present is None else values[present], present


def _widened(values: Tensor) -> Numbers:
    if values.is_floating_point():
        return Numbers(pa.float64(), values.double().contiguous())
    return Numbers(pa.int64(), values.long().contiguous())


def _stacked(summaries: Table) -> dict[str, Tensor]:
    return {
        name: numbers_of(column.elements).values.view(len(column), -1)
        if isinstance(column, Lists)
        else summaries.tensor(name)
        for name, column in summaries.columns.items()
    }


def _statistics(summary: Table) -> dict[str, Tensor]:
    return {name: each[0] for name, each in _stacked(summary).items()}
