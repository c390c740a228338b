"""DifferenceLag, which gives differences between the rows of one key."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.ops.arguments import integer, names_in
from headrace.ops.base import KeyedOp, Unit
from headrace.ops.conversion import both, numbers_of, refuse_wrapping
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table import Column, Numbers, Table
from headrace.table.dtypes import is_numeric
from headrace.table.groups import Groups
from headrace.table.ordering import present_rows


@dataclass(frozen=True)
class DifferenceLag(KeyedOp, ReadsIds, ReadsNumbers):
    """x minus the x of `shift` rows earlier with the same key, as `<column>_difference_lag_<shift>`.

    Rows count in the dataset's order, and keep it. A negative shift looks ahead, and a list gives several
    columns. The result is null where there is no such row or no key. Integers give int64, and
    timestamps durations.

    >>> from headrace import Workflow
    >>> rows = pa.table({"user": [1, 2, 1], "time": [3, 5, 9]})
    >>> Workflow(["time"] >> DifferenceLag("user")).transform(rows).to_pydict()
    {'time_difference_lag_1': [None, None, 6]}
    """

    partition_cols: str | Sequence[str]
    shift: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        self._settle(
            "partition_cols", names_in("DifferenceLag's partition_cols", self.partition_cols, required=True)
        )
        shifts = self.shift if isinstance(self.shift, list | tuple) else [self.shift]
        self._settle("shift", tuple(dict.fromkeys(integer("DifferenceLag's shift", each) for each in shifts)))

    def keys(self) -> Unit:
        return tuple(self.partition_cols)

    def id_columns(self) -> Unit:
        return self.keys()

    def also_reads(self) -> Unit:
        return self.keys()

    def sources(self, output: str, inputs: Unit) -> Unit:
        return self.keys() + tuple(column for name, column, _ in self._outputs() if name == output)

    def describe(self, inputs: Schema, state: None) -> Schema:
        for name in self.keys():
            self._require_readable(inputs[name], lists=False)
        tags = frozenset({Tags.CONTINUOUS})
        return Schema(
            ColumnSchema(name, _difference_type(column, inputs[column].dtype), tags)
            for name, column, _ in self._outputs()
        )

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        groups, has_key = Groups([inputs[name] for name in self.keys()]), None
        for name in self.keys():
            has_key = both(has_key, present_rows(inputs[name]))
        outputs: dict[str, Column] = {}
        partners: dict[int, tuple[Tensor, Tensor]] = {}
        for name, column, shift in self._outputs():
            if column in inputs.columns:
                if shift not in partners:
                    partners[shift] = _partners(groups, shift)
                rows, exists = partners[shift]
                numbers = numbers_of(inputs[column])
                outputs[name] = _difference(name, numbers, numbers.take(rows), both(exists, has_key))
        return outputs

    def _outputs(self) -> list[tuple[str, str, int]]:
        """Each output's name, column and shift."""
        assert isinstance(self.shift, tuple)
        return [
            (f"{column}_difference_lag_{shift}", column, shift)
            for column in self.binding.columns
            for shift in self.shift
        ]


def _difference_type(name: str, dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(dtype) or pa.types.is_duration(dtype):
        return pa.duration(dtype.unit)
    if not is_numeric(dtype):
        raise HeadraceError(
            f"DifferenceLag needs numbers or timestamps, but column {name!r} is {dtype}. "
            "Leave it out of the op's input."
        )
    return dtype if pa.types.is_floating(dtype) else pa.int64()


def _partners(groups: Groups, shift: int) -> tuple[Tensor, Tensor]:
    """For each row, in the dataset's order: the row `shift` before it in its group, and if there is one."""
    order, rows = groups.order, len(groups.order)
    wanted = torch.arange(-shift, rows - shift, device=order.device)
    places = wanted.clamp(0, max(rows - 1, 0))
    exists = (places == wanted) & (groups.ids.index_select(0, places) == groups.ids)
    back = torch.empty_like(places).index_copy_(0, order.long(), wanted.add_(shift))
    return order.index_select(0, places).index_select(0, back), exists.index_select(0, back)


def _difference(name: str, later: Numbers, earlier: Numbers, exists: Tensor | None) -> Numbers:
    dtype, valid = _difference_type(name, later.dtype), both(exists, both(later.present(), earlier.present()))
    if later.values.is_floating_point():
        return Numbers(dtype, later.values - earlier.values, valid)
    values = later.values.long() - earlier.values.long()
    if later.values.dtype == torch.int64:
        refuse_wrapping(values, later.as_float64() - earlier.as_float64(), valid, f"The difference {name!r}")
    return Numbers(dtype, values, valid)
