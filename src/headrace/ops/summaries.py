"""Fitted ops whose state is their merged summary, so that more data can later be merged into it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.execution.dask.tasks import SentOnce
from headrace.execution.large_table import LargeTable
from headrace.ops.base import Unit
from headrace.ops.conversion import both
from headrace.ops.mixins.partial_fit import Extendable, ExtendableOnDisk, SpillSpace
from headrace.runtime.device import CPU
from headrace.runtime.prepared import Prepared
from headrace.schema import Schema
from headrace.table import Column, Numbers, Table
from headrace.table.arrow import to_arrow
from headrace.table.groups import Groups
from headrace.table.ordering import ordered_words, present_rows

Built = TypeVar("Built")


class Summary(SentOnce):
    """The state of a SummaryOp: its merged summary, as Arrow `rows` on the host.

    If `rows` are only a part of it, `findings` must be what the op concluded from the whole.
    """

    def __init__(self, rows: pa.Table, findings: dict[str, Any] | None = None) -> None:
        self.rows, self.findings, self._prepared = rows, findings, Prepared()

    def all_rows(self) -> pa.Table:
        return self.rows

    def on(self, device: torch.device) -> Table:
        """The summary as `merge` takes it."""
        return Table.from_arrow(self.rows, device)

    def prepared(self, device: torch.device, build: Callable[[Table], Built]) -> Built:
        """`build(summary)`, made once for each device."""
        return self._prepared.get(build.__name__, device, lambda: build(self.on(device)))


class StoredSummary(Summary):
    """A summary that stays in spill files. Its `rows` are empty, and give only the types of the columns."""

    def __init__(self, stored: LargeTable, findings: dict[str, Any]) -> None:
        super().__init__(stored.slice(0, 0).to_arrow(), findings)
        self._stored = stored

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary, (self.all_rows(),)

    def by_reference(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def all_rows(self) -> pa.Table:
        return self._stored.to_arrow()


class SummaryOp(Extendable[Summary]):
    """A fitted op whose state is its merged summary. A subclass writes `conclude` in place of `finish`."""

    @abstractmethod
    def conclude(self, summary: Table) -> dict[str, Any]:
        """What was fitted, in plain numbers."""

    def findings(self, state: Summary) -> dict[str, Any]:
        return state.findings or state.prepared(CPU, self.conclude)

    def finish(self, summary: Table, inputs: Schema) -> Summary:
        return Summary(summary.to_arrow())

    def extend(self, state: Summary, summary: Table, inputs: Schema) -> Summary:
        with self._mixing_types(inputs):
            rows = pa.concat_tables([state.rows, summary.to_arrow()], promote_options="permissive")
        return self.finish(self.merge(Table.from_arrow(rows, summary.device)), inputs)

    def save_state(self, state: Summary) -> pa.Table:
        return state.all_rows()

    def load_state(self, saved: pa.Table) -> Summary:
        return Summary(saved)

    @contextmanager
    def _mixing_types(self, inputs: Schema) -> Iterator[None]:
        """The new data may have narrower or wider types. A value that the common type lacks raises."""
        try:
            yield
        except pa.ArrowException as error:
            raise HeadraceError(
                f"{type(self).__name__} cannot add the new values of {', '.join(map(repr, inputs.names))} to "
                f"those it was fitted on ({error}). Read them in the same type with Dataset(..., dtypes=...)."
            ) from error


class SpillableSummaryOp(SummaryOp, ExtendableOnDisk[Summary]):
    """A SummaryOp whose summary is in ascending order of key, and need not fit in memory."""

    @abstractmethod
    def conclude_large(self, summary: LargeTable) -> dict[str, Any]:
        """What `conclude` would give."""

    def finish_large(self, summary: LargeTable, inputs: Schema, room: int) -> Summary:
        return StoredSummary(summary, self.conclude_large(summary))

    def load_large(self, saved: LargeTable, described: pa.Schema, room: int) -> Summary:
        return self.finish_large(saved, Schema(), room)

    def is_on_disk(self, state: Summary) -> bool:
        return isinstance(state, StoredSummary)

    def extend_large(self, state: Summary, summary: pa.Table, inputs: Schema, space: SpillSpace) -> Summary:
        tables = [state.all_rows(), summary]
        with self._mixing_types(inputs):
            types = pa.unify_schemas([each.schema for each in tables], promote_options="permissive")
            both = LargeTable.of(
                type(self).__name__, tables, space.device, space.budget, lambda rows, _: rows.cast(types)
            )
        keys = self.summary_keys(both.slice(0, 0).loaded())
        return self.finish_large(both.merged(keys, self.merge), inputs, space.room)


class CountingOp(SpillableSummaryOp):
    """An op whose summary is each "value" with its "count", in ascending order, with the nulls last."""

    def summarise(self, inputs: Table) -> Table:
        (column,) = inputs.columns.values()
        values, counts = column.weighted_values()
        if counts is None:
            counts = torch.ones(len(values), dtype=torch.int64, device=inputs.device)
        return self.merge(table_of({"value": values, "count": Numbers(pa.int64(), counts)}))

    def merge(self, summaries: Table) -> Table:
        groups = Groups([summaries["value"]])
        counts = groups.add_up(summaries.tensor("count").index_select(0, groups.order))
        used = counts.nonzero().view(-1)
        values = groups.first(summaries["value"]).take(used)
        return table_of({"value": values, "count": Numbers(pa.int64(), counts.index_select(0, used))})

    def summary_keys(self, summary: Table) -> Unit:
        return ("value",)

    def _without_nulls(self, summary: Table) -> Table:
        present = present_rows(summary["value"])
        return summary if present is None else summary.slice(0, int(present.sum()))


class RangeOp(SummaryOp):
    """An op whose summary is the lowest and the highest "value", or no rows if there were only nulls."""

    def summarise(self, inputs: Table) -> Table:
        (column,) = inputs.columns.values()
        values, counts = column.weighted_values()
        return _range(values, both(values.present(), None if counts is None else counts > 0))

    def merge(self, summaries: Table) -> Table:
        return _range(summaries["value"], None)

    def conclude(self, summary: Table) -> dict[str, Any]:
        lowest, highest = to_arrow(summary["value"]).to_pylist() or (None, None)
        return {"min": lowest, "max": highest}


def _range(values: Column, counted: torch.Tensor | None) -> Table:
    if counted is not None:
        values = values.take(counted.nonzero().view(-1))
    if len(values):
        words = ordered_words(values)
        values = values.take(torch.stack([words.argmin(), words.argmax()]))
    return table_of({"value": values})


def table_of(columns: dict[str, Column]) -> Table:
    """A table from at least one column that is not opaque."""
    first = next(iter(columns.values()))
    return Table(columns, len(first), first.device)
