"""The mixin of fitted ops whose statistics may be larger than memory."""

from abc import abstractmethod

import pyarrow as pa

from headrace.execution.large_table import LargeTable
from headrace.ops.base import FittedOp, State, Unit
from headrace.schema import Schema
from headrace.table import Table


class Spillable(FittedOp[State]):
    """A fitted op whose summary has a row for each key, so that it can be merged range by range."""

    @abstractmethod
    def summary_keys(self, summary: Table) -> Unit:
        """The columns by which `merge` joins rows."""

    def merge_sorted(self, summaries: Table) -> Table:
        """`merge`, in ascending order of key. An op overrides it if `merge` gives another order."""
        return self.merge(summaries)

    def finish_sorted(self, summary: Table, inputs: Schema) -> State:
        """`finish`, which may count on that order."""
        return self.finish(summary, inputs)

    @abstractmethod
    def finish_large(self, summary: LargeTable, inputs: Schema, room: int) -> State:
        """`finish` for a summary on disk. The state may keep `room` bytes of it in memory."""

    @abstractmethod
    def load_large(self, saved: LargeTable, described: pa.Schema, room: int) -> State:
        """`load_state` for a table on disk. `described` is the saved table's schema, with its metadata."""
