"""Datasets of sessions, and lazy views of them whose lists of events are cut short or divided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.dataset.recounted import RowChange
from headrace.errors import HeadraceError
from headrace.io.views import Compute
from headrace.kernels.gather import offsets_from_lengths, range_positions
from headrace.models.next_item.columns import Roles
from headrace.recipes.splits import rows_where
from headrace.schema import Schema, Tags
from headrace.table import Column, Lists, Table

MIN_TO_HOLD_OUT = 3
"""Shorter sessions only train."""


@dataclass(frozen=True)
class Sessions:
    """A Dataset with a row for each session. `lists` have a value for each event, the items first."""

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
        return self._shortened(
            f"without the last {events}",
            torch.ones_like,
            lambda length: length - events * (length >= MIN_TO_HOLD_OUT),
        )

    def to_evaluate(self, *, shortest: int, dropping: int = 0) -> "Sessions":
        """The sessions of at least `shortest` events, less their last `dropping`."""
        return self._shortened(
            f"of at least {shortest}, without the last {dropping}",
            lambda length: (length >= shortest).long(),
            lambda length: length - dropping,
        )

    def divided(self, label: str, deciding: str, is_first: Callable[[Lists], Tensor]) -> "Sessions":
        """Each session cut into several, or these same sessions if none is cut.

        `is_first` says for each event whether a new session starts there, from the lists `deciding`.
        """
        divided = self._divided(label, deciding, is_first)
        return self if divided.dataset.num_rows == self.dataset.num_rows else divided

    def in_pieces(self, *, longest: int, piece: int) -> "Sessions":
        """With each session of more than `longest` events cut into sessions of up to `piece`."""

        def is_first(items: Lists) -> Tensor:
            lengths, size = items.offsets.diff(), len(items.elements)
            rows = torch.repeat_interleave(lengths, output_size=size)
            place = torch.arange(size, device=items.device) - items.offsets[rows]
            return (lengths > longest)[rows] & (place % piece == 0)

        return self.divided(f"of over {longest} in pieces of {piece}", self.lists[0], is_first)

    def filtered(self, label: str, deciding: str, keeps: Callable[[Table], Tensor]) -> "Sessions":
        """The sessions for which `keeps`, which reads the column `deciding`, is true."""
        return Sessions(rows_where(self.dataset, f"sessions {label}", deciding, keeps), self.lists)

    def events(self) -> Dataset:
        """A row for each event again. A session's other columns are repeated."""
        lists = self.lists
        single = self._divided(
            "as events",
            lists[0],
            lambda items: torch.ones(len(items.elements), dtype=torch.bool, device=items.device),
        ).dataset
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

    def _shortened(
        self, label: str, keeps: Callable[[Tensor], Tensor], new_length: Callable[[Tensor], Tensor]
    ) -> "Sessions":
        """The first `new_length(length)` events of the sessions for which `keeps(length)` is 1."""
        # The functions below may be sent to workers, so they must not hold the dataset.
        lists, items = self.lists, self.lists[0]

        def repeats(table: Table) -> Tensor:
            return keeps(lists_in(table, items).offsets.diff())

        def compute(table: Table, names: Sequence[str]) -> Table:
            rows, before = repeats(table).nonzero().view(-1), lists_in(table, items).offsets
            offsets = offsets_from_lengths(new_length(before.diff()[rows]))
            positions = range_positions(before[rows], offsets, int(offsets[-1]))
            columns = {
                name: Lists(offsets, _events_in(table, name, items).take(positions))
                if name in lists
                else table[name].take(rows)
                for name in names
            }
            return Table(columns, len(rows), table.device)

        return self._changed(label, items, repeats, compute)

    def _divided(self, label: str, deciding: str, is_first: Callable[[Lists], Tensor]) -> "Sessions":
        lists = self.lists

        def firsts_and_counts(table: Table) -> tuple[Tensor, Tensor]:
            own = lists_in(table, deciding)
            flags = pad(is_first(own), (0, 1)).index_fill_(0, own.offsets, True)
            firsts = flags.nonzero().view(-1)
            return firsts, torch.searchsorted(firsts, own.offsets.contiguous()).diff()

        def compute(table: Table, names: Sequence[str]) -> Table:
            offsets, counts = firsts_and_counts(table)
            rows = torch.repeat_interleave(counts, output_size=len(offsets) - 1)
            columns = {
                name: Lists(offsets, _events_in(table, name, deciding))
                if name in lists
                else table[name].take(rows)
                for name in names
            }
            return Table(columns, len(rows), table.device)

        return self._changed(
            label, deciding, lambda table: firsts_and_counts(table)[1], compute, divides=True
        )

    def _changed(
        self,
        label: str,
        deciding: str,
        repeats: Callable[[Table], Tensor],
        compute: Compute,
        *,
        divides: bool = False,
    ) -> "Sessions":
        def needs(names: Sequence[str]) -> list[str]:
            return list(dict.fromkeys([deciding, *names]))

        schema = self.dataset.schema
        change = RowChange(f"sessions {label}", schema, [deciding], repeats, needs, compute, divides)
        table = lazy_table_of(self.dataset)
        return Sessions(dataset_of(table.change_rows(change).made_from(table, change.label)), self.lists)


def _events_in(table: Table, name: str, like: str) -> Column:
    """The values of a list that must have one for each of the list `like`."""
    own = lists_in(table, name)
    if name != like and not torch.equal(own.offsets, lists_in(table, like).offsets):
        raise HeadraceError(
            f"Column {name!r} does not have one value for each item of {like!r}. Slice both alike or, if it "
            "describes the whole session, tag it 'context'."
        )
    return own.elements


def lists_in(table: Table, name: str) -> Lists:
    column = table[name]
    assert isinstance(column, Lists)
    return column
