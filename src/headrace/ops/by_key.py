"""The base class of TargetEncoding and JoinGroupby, which fit statistics for each key."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.execution.large_table import LargeTable
from headrace.ops.base import Unit
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.ops.summaries import SpillableSummaryOp, StoredSummary, Summary, table_of
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Table
from headrace.table.dtypes import is_numeric
from headrace.table.groups import Groups
from headrace.table.keys import comparable
from headrace.table.words import key_words

# A row may fetch a row of statistics for each fold, and those are copied, sorted and indexed.
_COPIES_OF_FETCHED = 64
_MIN_ROWS = 1024


class LargeSummary(StoredSummary):
    """Statistics by key that stay in spill files. Each chunk fetches those of its own keys."""

    def __init__(self, stored: LargeTable, keys: Unit, findings: dict[str, Any]) -> None:
        super().__init__(stored, findings)
        self._dtypes = [stored.schema[name].dtype for name in keys]
        self._index = stored.index(
            lambda table: key_words([table[name] for name in keys], self._dtypes), stored.schema.names
        )
        affordable = stored.budget.smallest * len(stored) // (_COPIES_OF_FETCHED * stored.nbytes)
        self.rows_at_once = max(_MIN_ROWS, affordable)

    def near(self, keys: Sequence[Column]) -> Summary:
        """A summary that has all that this one has of these keys."""
        rows = self._index.matching(key_words(keys, self._dtypes))
        return Summary(rows.select(self.rows.column_names), self.findings)


class ByKeyOp(SpillableSummaryOp, ReadsIds, ReadsNumbers):
    """An op that fits statistics for each key, and joins them back to the rows.

    Each column is a key, and a nested list is one key of several columns. Null is a key too. The summary
    is in ascending order of key, and need not fit in memory.
    """

    @abstractmethod
    def joined(self, inputs: Table, state: Summary) -> dict[str, Column]:
        """`apply`, for a summary that is in memory."""

    def summary_keys(self, summary: Table) -> Unit:
        return _key_names_in(summary)

    def finish_large(self, summary: LargeTable, inputs: Schema, room: int) -> Summary:
        keys = self.summary_keys(summary.slice(0, 0).loaded())
        return LargeSummary(summary, keys, self.conclude_large(summary))

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        if not isinstance(state, LargeSummary):
            return self.joined(inputs, state)
        parts = []
        for first in range(0, max(1, inputs.num_rows), state.rows_at_once):
            part = inputs.slice(first, min(first + state.rows_at_once, inputs.num_rows))
            parts.append(table_of(self.joined(part, state.near(self._keys(part)))))
        return Table.concat(parts).columns

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        return list(groups)

    def number_columns(self, own: Schema, others: Unit) -> Unit:
        return others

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


def _key_names_in(summary: Table) -> Unit:
    """The key columns of a summary. An op that is being loaded has no binding that could tell."""
    return tuple(takewhile(summary.columns.__contains__, map(_key_name, count())))


def _key_name(number: int) -> str:
    return f"key {number}"
