"""What the ops with statistics by key share. Their summary has a row for each key, in ascending order."""

from collections.abc import Sequence
from itertools import count, takewhile

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.ops.base import Unit
from headrace.ops.summaries import Summary, SummaryOp
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Table
from headrace.table.dtypes import is_numeric
from headrace.table.groups import Groups
from headrace.table.keys import comparable


class ByKeyOp(SummaryOp):
    """Each column is a key, and a nested list is one key of several columns. Null is a key too."""

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        return list(groups)

    def _keys(self, inputs: Table) -> list[Column]:
        return [inputs[name] for name in self.binding.columns]

    def _summary_keys(self, summary: Table) -> list[Column]:
        return [summary[_key_name(number)] for number in range(len(self.binding.columns))]

    def _named_keys(self, keys: Sequence[Column], groups: Groups | None = None) -> dict[str, Column]:
        """Keys under their names in a summary: as they are, or one for each group."""
        return {
            _key_name(number): key if groups is None else groups.first(key).expanded()
            for number, key in enumerate(keys)
        }

    def _check_inputs(self, inputs: Schema, state: Summary | None) -> None:
        for number, name in enumerate(self.binding.columns):
            self._require_readable(inputs[name], lists=False)
            if state is not None:
                require_comparable(
                    inputs[name], state.rows[_key_name(number)].type, f"{type(self).__name__} was fitted on"
                )
        for name in self.binding.others if state is None else ():
            if not is_numeric(inputs[name].dtype):
                raise HeadraceError(
                    f"{type(self).__name__} needs one number in each row of column {name!r}, which is "
                    f"{inputs[name].dtype}. Give it a numeric type with Dataset(..., dtypes=...)."
                )


def require_comparable(column: ColumnSchema, dtype: pa.DataType, holder: str) -> None:
    if not comparable(column.dtype, dtype):
        raise HeadraceError(
            f"Column {column.name!r} is {column.dtype}, but the key that {holder} is {dtype}. "
            "Give them one type with Dataset(..., dtypes=...)."
        )


def key_names_in(summary: Table) -> Unit:
    """An op that is loading its summary is not yet bound to its columns."""
    return tuple(takewhile(summary.columns.__contains__, map(_key_name, count())))


def _key_name(number: int) -> str:
    return f"key {number}"
