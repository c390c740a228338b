"""Statistics by key that stay in spill files. Each chunk fetches those of its own keys."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from headrace.execution.large_table import LargeTable
from headrace.ops.base import Unit
from headrace.ops.by_key import ByKeyOp, key_names_in
from headrace.ops.summaries import Summary, table_of
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.table.words import key_words

# A row may fetch a row of statistics for each fold, and those are copied, sorted and indexed.
_COPIES_OF_FETCHED = 64
_MIN_ROWS = 1024


class LargeSummary(Summary):
    def __init__(self, stored: LargeTable, keys: Unit, findings: dict[str, Any]) -> None:
        super().__init__(stored.slice(0, 0).to_arrow(), findings)
        self._stored, self._dtypes = stored, [stored.schema[name].dtype for name in keys]
        self._index = stored.index(
            lambda table: key_words([table[name] for name in keys], self._dtypes), stored.schema.names
        )
        affordable = stored.budget.smallest * len(stored) // (_COPIES_OF_FETCHED * stored.nbytes)
        self.rows_at_once = max(_MIN_ROWS, affordable)

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary, (self.all_rows(),)

    def by_reference(self) -> tuple[Any, ...]:
        return object.__new__, (LargeSummary,), vars(self)

    def all_rows(self) -> pa.Table:
        return self._stored.to_arrow()

    def near(self, keys: Sequence[Column]) -> Summary:
        """A summary that has all that this one has of these keys."""
        rows = self._index.matching(key_words(keys, self._dtypes))
        return Summary(rows.select(self.rows.column_names), self.findings)


class JoinedByKeyOp(ByKeyOp):
    """It gives each row something of its key's statistics, which need not fit in memory."""

    @abstractmethod
    def joined(self, inputs: Table, state: Summary) -> dict[str, Column]:
        """`apply`, for a summary that is in memory."""

    @abstractmethod
    def conclude_large(self, summary: LargeTable) -> dict[str, Any]:
        """What `conclude` would give."""

    def summary_keys(self, summary: Table) -> Unit:
        return key_names_in(summary)

    def finish_large(self, summary: LargeTable, inputs: Schema, room: int) -> Summary:
        keys = self.summary_keys(summary.slice(0, 0).loaded())
        return LargeSummary(summary, keys, self.conclude_large(summary))

    def load_large(self, saved: LargeTable, described: pa.Schema, room: int) -> Summary:
        return self.finish_large(saved, Schema(), room)

    def can_extend(self, state: Summary) -> bool:
        if isinstance(state, LargeSummary):
            raise self.too_large_to_extend()
        return True

    def apply(self, inputs: Table, state: Summary) -> dict[str, Column]:
        if not isinstance(state, LargeSummary):
            return self.joined(inputs, state)
        parts = []
        for first in range(0, max(1, inputs.num_rows), state.rows_at_once):
            part = inputs.slice(first, min(first + state.rows_at_once, inputs.num_rows))
            parts.append(table_of(self.joined(part, state.near(self._keys(part)))))
        return Table.concat(parts).columns
