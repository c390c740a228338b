"""Lazy views of sessions whose lists of events are cut short, or undone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.dataset.recounted import RowChange
from headrace.errors import HeadraceError
from headrace.io.views import Compute
from headrace.kernels.gather import offsets_from_lengths, range_positions
from headrace.models.next_item.columns import Roles
from headrace.schema import Schema, Tags
from headrace.table import Column, Lists, Table

MIN_TO_HOLD_OUT = 3
"""Shorter sessions only train."""


@dataclass(frozen=True)
class Sessions:
    """A row for each session. `lists` are the columns with a value for each event, the items first."""

    dataset: Dataset
    lists: Sequence[str]

    @classmethod
    def of(cls, dataset: Dataset, item: str | None) -> "Sessions":
        """A user's own sessions. Every list follows the events, unless its tags say that it is context."""
        if not isinstance(dataset, Dataset):
            raise HeadraceError(
                f"The sessions must be a Dataset, not a {type(dataset).__name__}. "
                "Pass workflow.transform(hr.Dataset(events))."
            )
        roles = Roles.of(dataset.schema, item, [])
        if roles.item.fixed_length is not None:
            raise HeadraceError(
                f"The lists of {roles.item.name!r} are padded, so their last item is not the latest event. "
                "Leave out pad=True: NextItem needs no padding."
            )
        others = dataset.schema.excluding_by_name([roles.item.name, *roles.context.names])
        lists = [column.name for column in others if column.is_list and Tags.CONTEXT not in column.tags]
        return cls(dataset, [roles.item.name, *lists])

    def without_last(self, events: int) -> "Sessions":
        """What is left to train on."""
        if events == 0:
            return self
        return self._cut(
            f"without the last {events}",
            torch.ones_like,
            lambda length, _: (length * 0, length - events * (length >= MIN_TO_HOLD_OUT)),
        )

    def to_evaluate(self, *, shortest: int, dropping: int = 0) -> "Sessions":
        """The sessions of at least `shortest` events, less their last `dropping`."""
        return self._cut(
            f"of at least {shortest}, without the last {dropping}",
            lambda length: (length >= shortest).long(),
            lambda length, _: (length * 0, length - dropping),
        )

    def filtered(self, label: str, deciding: str, keeps: Callable[[Table], Tensor]) -> "Sessions":
        """The sessions for which `keeps`, which reads the column `deciding`, is true."""

        def compute(table: Table, names: Sequence[str]) -> Table:
            rows = keeps(table).nonzero().view(-1)
            return Table({name: table[name].take(rows) for name in names}, len(rows), table.device)

        return self._changed(label, deciding, keeps, compute)

    def events(self) -> Dataset:
        """A row for each event again. A session's other columns are repeated."""
        lists = self.lists
        single = self._cut("as events", lambda length: length, lambda _, event: (event, event + 1)).dataset
        schema = Schema(
            replace(column, dtype=column.value_dtype, tags=column.tags - {Tags.LIST})
            if column.name in lists
            else column
            for column in single.schema
        )

        def flattened(table: Table, names: Sequence[str]) -> Table:
            flat = {name: lists_in(table, name).elements for name in names if name in lists}
            return Table({name: table[name] for name in names} | flat, table.num_rows, table.device)

        return dataset_of(lazy_table_of(single).derive(schema, list, flattened))

    def _cut(
        self,
        label: str,
        count: Callable[[Tensor], Tensor],
        bounds: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> "Sessions":
        """`count(lengths)` rows come of each session; row `index` has the events `bounds(length, index)`."""
        # The functions below may be sent to workers, so they must not hold the dataset.
        lists, items = self.lists, self.lists[0]

        def repeats(table: Table) -> Tensor:
            return count(lists_in(table, items).offsets.diff())

        def compute(table: Table, names: Sequence[str]) -> Table:
            lengths, counts = lists_in(table, items).offsets.diff(), repeats(table)
            rows = torch.repeat_interleave(counts)
            index = torch.arange(len(rows), device=table.device) - offsets_from_lengths(counts)[rows]
            start, stop = bounds(lengths[rows], index)
            offsets = offsets_from_lengths(stop - start)
            size = int(offsets[-1])

            def cut(name: str) -> Column:
                if name not in lists:
                    return table[name].take(rows)
                whole = lists_in(table, name)
                if name != items and not torch.equal(whole.offsets.diff(), lengths):
                    raise HeadraceError(
                        f"Column {name!r} does not have one value for each item of {items!r}. Slice both "
                        "alike or, if it describes the whole session, tag it 'context'."
                    )
                positions = range_positions(whole.offsets[rows] + start, offsets, size)
                return Lists(offsets, whole.elements.take(positions))

            return Table({name: cut(name) for name in names}, len(rows), table.device)

        return self._changed(label, items, repeats, compute)

    def _changed(
        self, label: str, deciding: str, repeats: Callable[[Table], Tensor], compute: Compute
    ) -> "Sessions":
        def needs(names: Sequence[str]) -> list[str]:
            return list(dict.fromkeys([deciding, *names]))

        schema = self.dataset.schema
        change = RowChange(f"sessions {label}", schema, [deciding], repeats, needs, compute)
        table = lazy_table_of(self.dataset)
        return Sessions(dataset_of(table.change_rows(change).made_from(table, change.label)), self.lists)


def lists_in(table: Table, name: str) -> Lists:
    column = table[name]
    assert isinstance(column, Lists)
    return column
